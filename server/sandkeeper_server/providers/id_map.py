"""Which of the host's ids a sandbox's users are, and so who owns its files on the host."""

from dataclasses import dataclass

ID_COUNT = 65536
USER_ID = 1000
"""The uid and gid of the default user, `sandbox`."""


@dataclass(frozen=True)
class IdMap:
    """A child process passes `argument` to `sandkeeper_guest.launcher.user_namespace.become_root`.

    It can then make, read and delete any of a sandbox's files, by their ids as the sandbox knows them. With
    one id, that id is 0 there, and changing a file's owner to any other fails.
    """

    uid: int
    gid: int
    """The default user on the host: the server's own user, or `local_uid` if the server is root."""
    first_uid: int | None = None
    first_gid: int | None = None
    """Where the range of `ID_COUNT` ids begins that all other users have. None if there is only one id."""

    @property
    def many(self) -> bool:
        return self.first_uid is not None

    @property
    def uids(self) -> list[tuple[int, int, int]]:
        return _ranges(self.uid, self.first_uid)

    @property
    def gids(self) -> list[tuple[int, int, int]]:
        return _ranges(self.gid, self.first_gid)

    @property
    def argument(self) -> str:
        return "/".join(",".join(":".join(map(str, each)) for each in ids) for ids in (self.uids, self.gids))


def _ranges(own: int, first: int | None) -> list[tuple[int, int, int]]:
    if first is None:
        return [(0, own, 1)]
    above = USER_ID + 1
    return [(0, first, USER_ID), (USER_ID, own, 1), (above, first + above, ID_COUNT - above)]
