"""What dpkg's records prove to be the distribution's own on this host. Without dpkg, that is nothing."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandkeeper_server.providers.local.entries import is_public, public_bytes

DATABASE = Path("/var/lib/dpkg")
PACKAGE_FILES = DATABASE / "info"
"""What dpkg knows about each installed package.

It is too large to copy, so the database is shown like a tool directory. That must be all of the database,
because dpkg renames files from there into this one.
"""

# A company's own package may ship these, with its mirror or a login in them.
_NEVER = re.compile(r"ssh/|apt/(sources|auth)|.*(pip\.conf|npmrc|gitconfig|gemrc|netrc)$")
_MAKES_ACCOUNTS = (b"adduser", b"useradd", b"addgroup", b"groupadd")


def unchanged_conffiles(etc: Path) -> Iterator[tuple[Path, bytes]]:
    """The files that are still as their packages shipped them, by their paths under `etc`."""
    status = public_bytes(etc.parent / DATABASE.relative_to("/") / "status")
    is_open: dict[Path, bool] = {}
    for listed, digest in re.findall(rb"\n /etc/(.+) ([0-9a-f]{32})(?=\n)", status):
        name = os.fsdecode(listed)
        content = public_bytes(path := etc / name)
        is_unchanged = hashlib.md5(content, usedforsecurity=False).hexdigest().encode() == digest
        if content and is_unchanged and not _NEVER.match(name):
            if path.parent not in is_open:
                is_open[path.parent] = is_public(path, below=etc)
            if is_open[path.parent]:
                yield Path(name), content


def listed_paths() -> set[str]:
    """What installed packages have under /etc and /var."""
    found: set[bytes] = set()
    for listing in _package_files(".list"):
        # This is several times faster than one search for both.
        found.update(re.findall(rb"\n(/etc/.+)", listing), re.findall(rb"\n(/var/.+)", listing))
    return {os.fsdecode(path) for path in found if not (path + b"/").startswith(b"/etc/ssh/")}


def possible_account_names() -> set[str]:
    """Each word of the scripts and tables by which installed packages make their users and groups."""
    texts = [text for text in _package_files(".postinst", ".preinst") if _makes_accounts(text)]
    tables = (*Path("/usr/lib/sysusers.d").glob("*.conf"), *Path("/usr/share/base-passwd").glob("*.master"))
    texts += map(public_bytes, tables)
    without_comments = re.sub(rb"(?m)^\s*#.*", b"", b"\n".join(texts))
    return set(re.findall(r"\w[\w-]*", without_comments.decode(errors="replace")))


def _makes_accounts(script: bytes) -> bool:
    return any(command in script for command in _MAKES_ACCOUNTS)


def _package_files(*suffixes: str) -> Iterator[bytes]:
    for name in os.listdir(PACKAGE_FILES):
        if name.endswith(suffixes):
            with suppress(OSError), open(f"{PACKAGE_FILES}/{name}", "rb", buffering=0) as file:
                yield file.readall()
