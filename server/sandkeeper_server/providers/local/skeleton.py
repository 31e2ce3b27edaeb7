"""The lowest layer of a sandbox that has root and the host's tools: what a system has outside /usr.

It is a system that could have been installed from the host's packages, and that nobody has configured. What
the host's administrator wrote, or answered to a package, is left out.
"""

from __future__ import annotations

import os
import platform
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sandkeeper_server.providers.local import dpkg
from sandkeeper_server.providers.local.accounts import Accounts
from sandkeeper_server.providers.local.entries import Content, mode_for, public_bytes, public_entries
from sandkeeper_server.providers.local.etc import etc_entries
from sandkeeper_server.providers.local.view import View

if TYPE_CHECKING:
    from sandkeeper_guest.launcher.plan import Entry, Ids

_DIRECTORIES = """
    /etc /etc/profile.d /media /mnt /opt /srv
    /var /var/cache /var/lib /var/local /var/log /var/mail /var/opt /var/spool
""".split()  # noqa: SIM905
_FOR_APT = """
    /var/cache/apt/archives/partial /var/lib/apt/lists/partial /var/lib/dpkg-updates /var/log/apt
""".split()  # noqa: SIM905
_DPKG_STATE = ("status", "diversions", "arch", "alternatives", "triggers")
# The host's may name its directory service.
_PAM = {
    "common-auth": "auth required pam_unix.so\n",
    "common-account": "account required pam_unix.so\n",
    "common-password": "password required pam_unix.so\n",
    "common-session": "session required pam_unix.so\n",
    "common-session-noninteractive": "session required pam_unix.so\n",
}
_CERTIFICATES = "/usr/share/ca-certificates/"


def skeleton(view: View, root: Ids) -> dict[str, Entry]:
    """Parents first. `root` is the sandbox's root as the launcher knows it, and system ids follow on."""
    has_dpkg = dpkg.DATABASE in view.writable
    accounts = Accounts.of(dpkg.possible_account_names() if has_dpkg else ())
    etc = etc_entries(view.etc_patterns, toolchains=view.toolchains)
    files: dict[str, Content] = dict.fromkeys(_DIRECTORIES)
    files |= {"/var/run": "/run", "/var/lock": "/run/lock"}
    if has_dpkg:
        files |= _for_packages(accounts, etc)
    files |= {f"/etc/{name}": content for name, content in etc.items()}
    files |= {f"/etc/{name}": text.encode() for name, text in accounts.tables().items()}
    entries: dict[str, Entry] = {path: (content, mode_for(content), root) for path, content in files.items()}

    def owner(uid: int, gid: int) -> Ids:
        return root[0] + uid, root[1] + gid

    if has_dpkg:
        for path, mode, uid, gid in _package_directories(accounts):
            if files.get(path) is None and not path.startswith(f"{dpkg.DATABASE}/"):
                entries[path] = None, mode, owner(uid, gid)
    for path in ("/etc/shadow", "/etc/gshadow"):
        entries[path] = files[path], 0o640, owner(0, accounts.groups.get("shadow", 0))
    entries["/root"] = None, 0o700, root
    return _with_parents(entries, root)


def _for_packages(accounts: Accounts, etc: Mapping[Path, Content]) -> dict[str, Content]:
    """What dpkg, apt and packages' scripts expect, and no package ships as a file."""
    files: dict[str, Content] = dict.fromkeys(_FOR_APT) | _dpkg_database(accounts)
    links = (target for target in etc.values() if isinstance(target, str))
    trusted = {link.removeprefix(_CERTIFICATES) for link in links if link.startswith(_CERTIFICATES)}
    texts = {f"/etc/pam.d/{name}": text for name, text in _PAM.items()} | {
        "/etc/environment": "",
        "/etc/default/locale": "LANG=C.UTF-8\n",
        "/etc/ca-certificates.conf": "".join(f"{name}\n" for name in sorted(trusted)),
    }
    operators = ("apt/sources.list", "apt/sources.list.d/")
    if not any(content and str(name).startswith(operators) for name, content in etc.items()):
        with suppress(OSError):
            sources = public_archive(platform.freedesktop_os_release(), platform.machine())
            texts["/etc/apt/sources.list.d/distribution.sources"] = sources
    return files | {path: os.fsencode(text) for path, text in texts.items()}


def _dpkg_database(accounts: Accounts) -> dict[str, Content]:
    """It lies over the host's, and covers all of that but the packages' own files."""
    covered = {*os.listdir(dpkg.DATABASE), "available", "lock", "lock-frontend"} - {dpkg.PACKAGE_FILES.name}
    files: dict[Path, Content] = dict.fromkeys(map(Path, covered), b"")
    for name in _DPKG_STATE:
        files |= public_entries(dpkg.DATABASE / name, Path(name))
    files[Path("triggers/Lock")] = b""
    # A directory would let the journal of a dpkg that runs on the host show through.
    files[Path("updates")] = "../dpkg-updates"
    # One line with an unknown account would stop dpkg altogether.
    rows = map(str.split, public_bytes(dpkg.DATABASE / "statoverride").decode("latin-1").splitlines())
    known = (row for row in rows if len(row) == 4 and row[0] in accounts.users and row[1] in accounts.groups)
    files[Path("statoverride")] = "".join(" ".join(row) + "\n" for row in known).encode("latin-1")
    return {str(dpkg.DATABASE / name): content for name, content in files.items()}


def public_archive(release: Mapping[str, str], machine: str) -> str:
    """Apt's sources for the system that os-release describes, or nothing if its archive is not known."""
    if name := release.get("UBUNTU_CODENAME"):
        keyring, components = "ubuntu", "main restricted universe multiverse"
        address = "archive.ubuntu.com/ubuntu" if machine == "x86_64" else "ports.ubuntu.com/ubuntu-ports"
        suites = {address: f"{name} {name}-updates {name}-security"}
    elif release.get("ID") == "debian" and (name := release.get("VERSION_CODENAME")):
        keyring, components = "debian", "main"
        suites = {
            "deb.debian.org/debian": f"{name} {name}-updates",
            "deb.debian.org/debian-security": f"{name}-security",
        }
    else:
        return ""
    return "\n".join(
        f"Types: deb\nURIs: http://{address}\nSuites: {names}\nComponents: {components}\n"
        f"Signed-By: /usr/share/keyrings/{keyring}-archive-keyring.gpg\n"
        for address, names in suites.items()
    )


def _package_directories(accounts: Accounts) -> Iterator[tuple[str, int, int, int]]:
    """Each with its mode, uid and gid. A new package's scripts count on those of its dependencies."""
    system = {user.uid: user for user in accounts.users.values() if user.home.startswith("/var/")}
    gids = {gid for name, gid in accounts.groups.items() if name in accounts.members}
    for path in dpkg.listed_paths() | {user.home for user in system.values()}:
        with suppress(OSError):
            info = os.lstat(path)
            if stat.S_ISDIR(info.st_mode) and path == os.path.normpath(path):
                uid, gid = info.st_uid, info.st_gid
                yield path, stat.S_IMODE(info.st_mode), uid if uid in system else 0, gid if gid in gids else 0


def _with_parents(entries: Mapping[str, Entry], root: Ids) -> dict[str, Entry]:
    """What would lie under a link is left out: the launcher would follow it, out of the skeleton."""
    complete: dict[str, Entry] = {}

    def is_directory(path: str) -> bool:
        if path != "/" and path not in complete and is_directory(os.path.dirname(path)):
            complete[path] = None, 0o755, root
        return path == "/" or (path in complete and complete[path][0] is None)

    for path in sorted(entries):
        if is_directory(os.path.dirname(path)):
            complete[path] = entries[path]
    return complete
