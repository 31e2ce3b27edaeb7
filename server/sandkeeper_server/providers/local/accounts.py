"""The users and groups of a sandbox that has root: its own, and those that the host's packages made."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from sandkeeper_server.providers.id_map import USER_ID
from sandkeeper_server.providers.local.entries import public_bytes
from sandkeeper_server.providers.local.identity import HOME, USER

NOBODY = 65534
_NO_HOME, _NO_SHELL = "/nonexistent", "/usr/sbin/nologin"


class Account(NamedTuple):
    uid: int
    gid: int
    home: str
    shell: str


@dataclass(frozen=True)
class Accounts:
    users: dict[str, Account]
    groups: dict[str, int]
    members: dict[str, list[str]]
    """By group."""

    @classmethod
    def of(cls, package_names: Collection[str], etc: Path = Path("/etc")) -> Self:
        """A host's account is kept, for its ids, only if it is a system account that a package names."""

        def system_rows(table: str, width: int) -> Iterator[list[str]]:
            for line in public_bytes(etc / table).decode(errors="replace").splitlines():
                row = line.split(":")
                is_system = len(row) == width and row[2].isdecimal() and 0 < int(row[2]) < USER_ID
                if is_system and row[0] in package_names and row[0] != USER:
                    yield row

        group_rows = list(system_rows("group", 4))
        groups = {"root": 0} | {name: int(gid) for name, _, gid, _ in group_rows}
        known_gids = {str(gid): gid for gid in groups.values()}
        users = {"root": Account(0, 0, "/root", "/bin/bash")}
        for name, _, uid, gid, _, home, shell in system_rows("passwd", 7):
            usual_home = home if home.startswith(("/var/", "/run/")) else _NO_HOME
            users[name] = Account(int(uid), known_gids.get(gid, NOBODY), usual_home, shell)
        members = {row[0]: [name for name in row[3].split(",") if name in users] for row in group_rows}
        users[USER] = Account(USER_ID, USER_ID, HOME, "/bin/bash")
        users["nobody"] = Account(NOBODY, NOBODY, _NO_HOME, _NO_SHELL)
        return cls(users, groups | {USER: USER_ID, "nogroup": NOBODY}, members)

    def tables(self) -> dict[str, str]:
        """By their names under /etc. No account has a password."""
        members = {name: ",".join(self.members.get(name, ())) for name in self.groups}
        return {
            "passwd": "".join(
                f"{name}:x:{user.uid}:{user.gid}:{name}:{user.home}:{user.shell}\n"
                for name, user in self.users.items()
            ),
            "shadow": "".join(f"{name}:*:::::::\n" for name in self.users),
            "group": "".join(f"{name}:x:{gid}:{members[name]}\n" for name, gid in self.groups.items()),
            "gshadow": "".join(f"{name}:*::{members[name]}\n" for name in self.groups),
        }
