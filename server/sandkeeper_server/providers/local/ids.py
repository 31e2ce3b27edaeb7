"""How many ids a sandbox gets on this host. Its files belong to them, so the choice is recorded."""

import grp
import os
import pwd
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from sandkeeper_server.errors import StartupError
from sandkeeper_server.providers.durable_files import write_durably
from sandkeeper_server.providers.id_map import ID_COUNT, IdMap
from sandkeeper_server.providers.local.settings import LocalSettings

# Above what `useradd` and systemd hand out, and below the ids that some programs take for negative.
_FREE_BLOCKS = range(0x70000000, 0x7FFE0000, ID_COUNT)


@dataclass(frozen=True)
class _Record:
    root_by_default: bool
    first_uid: int | None = None
    first_gid: int | None = None


_RECORD = TypeAdapter(_Record)


@dataclass(frozen=True)
class Ids:
    one: IdMap
    many: IdMap | None = None
    """Set when sandboxes' files may belong to the range, even if new ones are not to get it."""
    why_one: str = ""
    """The cause and the fix, if new sandboxes get only one id."""

    @property
    def current(self) -> IdMap:
        return self.one if self.why_one or not self.many else self.many


def copy_record(source: Path, target: Path) -> None:
    """Make `choose` decide in the new directory `target` as it would in `source`."""
    target.mkdir()
    _write(target, _read(source))


def choose(settings: LocalSettings, directory: Path, etc: Path = Path("/etc")) -> Ids:
    """Raises `StartupError` for a range that is not safe, or that is not the recorded one."""
    is_root, known = os.geteuid() == 0, _read(directory)
    one = IdMap(settings.local_uid, settings.local_uid) if is_root else IdMap(os.geteuid(), os.getegid())
    if known.first_uid is not None and settings.local_id_range not in (None, known.first_uid):
        raise StartupError(
            f"local_id_range: this data directory's files belong to the range from {known.first_uid}; "
            "leave the setting out, or use another data directory"
        )
    why_one = ""
    if not (known.root_by_default if settings.local_root is None else settings.local_root):
        cause = "local_root is off"
        if settings.local_root is None:
            cause += " in a data directory from before it existed"
        why_one = f"{cause}; set local_root = true to give sandboxes root and users"
    many = None
    if known.first_uid is not None or not why_one:
        first = known.first_uid or settings.local_id_range
        if is_root:
            first = _unused_range(first, one, etc)
            many = replace(one, first_uid=first, first_gid=first)
        elif isinstance(found := _subordinate_range(first, known.first_gid, one, etc), IdMap):
            many = found
        else:
            why_one = why_one or found
    record = replace(known, first_uid=many.first_uid, first_gid=many.first_gid) if many else known
    if record != known or not (directory / "ids").exists():
        _write(directory, record)
    return Ids(one, many, why_one)


def _write(directory: Path, record: _Record) -> None:
    write_durably(directory / "ids", _RECORD.dump_json(record), draft=directory / "ids.draft")


def _read(directory: Path) -> _Record:
    try:
        return _RECORD.validate_json((directory / "ids").read_bytes())
    except FileNotFoundError:
        # Its operator was promised that sandboxes have no root.
        return _Record(root_by_default=not (directory / "sandboxes").exists())


def _unused_range(asked: int | None, one: IdMap, etc: Path) -> int:
    taken = [("local_uid", one.uid, 1)]
    taken += [(f"the user {user.pw_name}", user.pw_uid, 1) for user in pwd.getpwall()]
    taken += [(f"the group {group.gr_name}", group.gr_gid, 1) for group in grp.getgrall()]
    for file in (etc / "subuid", etc / "subgid"):
        # The operator may reserve the range by granting it to root.
        taken += [(f"{who} in {file}", at, n) for who, at, n in _grants(file) if who not in ("root", "0")]
    for first in [asked] if asked else _FREE_BLOCKS:
        owners = [name for name, start, count in taken if start < first + ID_COUNT and first < start + count]
        if not owners:
            return first
    raise StartupError(
        f"local_id_range: the {ID_COUNT:,} ids from {first} overlap {owners[0]}; sandboxes need ids that "
        "nothing else on the host has"
    )


def _subordinate_range(first_uid: int | None, first_gid: int | None, one: IdMap, etc: Path) -> IdMap | str:
    """Or the reason why there is none."""
    names = [str(one.uid)]
    with suppress(KeyError):
        names.append(pwd.getpwuid(one.uid).pw_name)

    def granted(file: str, asked: int | None) -> int | None:
        for name, start, count in _grants(etc / file):
            if name in names and start <= (first := asked or start) <= start + count - ID_COUNT:
                return first
        return None

    uid, gid = granted("subuid", first_uid), granted("subgid", first_gid)
    if uid is None or gid is None:
        first = first_uid or _FREE_BLOCKS[-1]
        ids = f"{first}-{first + ID_COUNT - 1}"
        return (
            f"/etc/subuid and /etc/subgid do not grant the server's user {ID_COUNT:,} ids"
            f"{f' from {first_uid}' if first_uid else ''}; run the server as root, or grant them with "
            f"`sudo usermod --add-subuids {ids} --add-subgids {ids} {names[-1]}`"
        )
    if not (shutil.which("newuidmap") and shutil.which("newgidmap")):
        return (
            "newuidmap is not installed; install it with `sudo apt-get install uidmap` or "
            "`sudo dnf install shadow-utils`"
        )
    if "NoNewPrivs:\t1" in Path("/proc/self/status").read_text(errors="replace"):
        return (
            "the server may gain no privileges, so newuidmap cannot work; remove NoNewPrivileges from its "
            "systemd unit, with the options that imply it, or no-new-privileges from its container"
        )
    return replace(one, first_uid=uid, first_gid=gid)


def _grants(file: Path) -> Iterator[tuple[str, int, int]]:
    with suppress(FileNotFoundError):
        for line in file.read_text(errors="replace").splitlines():
            with suppress(ValueError):
                name, start, count = line.strip().split(":")
                yield name, int(start), int(count)
