"""Which directories the sandbox's users have a say in, so that the guest does not trust them."""

from __future__ import annotations

import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from sandkeeper_guest.runtime.users import User

_MAX_LINKS = 40


def can_be_changed(path: str, users: Sequence[User]) -> bool:
    """Whether one of `users` can write in the directory, or make its path lead to another.

    A path that leads nowhere counts too, since what appears there later has not been checked.
    """
    directory, pending, links = "/", path.split("/")[::-1], 0
    try:
        while pending:
            name = pending.pop()
            entry = os.path.normpath(os.path.join(directory, name))
            if name not in ("", ".", "..") and _is_writable(directory, users) and not _is_mounted(entry):
                return True
            if not os.path.islink(entry):
                directory = entry
            elif (links := links + 1) > _MAX_LINKS:
                return True
            else:
                target = os.readlink(entry)
                pending += target.split("/")[::-1]
                directory = "/" if target.startswith("/") else directory
        return _is_writable(directory, users)
    except OSError:
        return True


def _is_mounted(entry: str) -> bool:
    """For an entry of a writable directory. `ismount` misses a mount from that directory's file system."""
    return os.path.ismount(entry) or (not os.path.islink(entry) and _is_read_only(entry))


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def _is_writable(directory: str, users: Sequence[User]) -> bool:
    """An owner counts whatever the mode is, because it can change the mode."""
    status = os.stat(directory)
    permitted = status.st_mode & stat.S_IWOTH or any(
        status.st_uid == user.uid or (status.st_mode & stat.S_IWGRP and status.st_gid in user.groups)
        for user in users
    )
    return bool(permitted) and not _is_read_only(directory)
