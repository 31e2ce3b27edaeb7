"""The lowest layer of a sandbox that has root and the host's tools: what a system has outside /usr."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from sandkeeper_server.providers.local.etc import etc_entries, public_entries
from sandkeeper_server.providers.local.view import PACKAGE_FILES, View

if TYPE_CHECKING:
    from sandkeeper_guest.launcher.plan import Entry, Ids

_DIRECTORIES = """
    /etc /media /mnt /opt /srv /var /var/cache /var/lib /var/local /var/log /var/mail /var/opt /var/spool
""".split()  # noqa: SIM905
_FOR_APT = """
    /etc/apt /etc/apt/apt.conf.d /etc/apt/preferences.d /etc/apt/sources.list.d /var/log/apt
    /var/cache/apt /var/cache/apt/archives /var/cache/apt/archives/partial
    /var/lib/apt /var/lib/apt/lists /var/lib/apt/lists/partial /var/lib/dpkg /var/lib/dpkg/updates
""".split()  # noqa: SIM905
_DPKG_STATE = ("status", "diversions", "arch", "alternatives", "triggers")


def skeleton(view: View, root: Ids) -> dict[str, Entry]:
    """Parents first."""
    files: dict[Path, bytes | str | None] = dict.fromkeys(map(Path, _DIRECTORIES))
    files |= {"/etc" / name: content for name, content in etc_entries(view.etc_patterns).items()}
    if PACKAGE_FILES in view.writable:
        files |= dict.fromkeys(map(Path, _FOR_APT))
        for name in _DPKG_STATE:
            files |= public_entries(PACKAGE_FILES.with_name(name), PACKAGE_FILES.with_name(name))
    entries: dict[str, Entry] = {
        str(path): (content, 0o755 if content is None else 0o644, root) for path, content in files.items()
    }
    entries["/root"] = None, 0o700, root
    return dict(sorted(entries.items()))
