"""Makes the sandbox's workdir if it is missing. It runs before any of the instance's commands."""

from __future__ import annotations

import errno
import os

from sandkeeper_guest.errors import GuestError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.runtime.users import User


def make_workdir(path: str, user: User, *, required: bool) -> None:
    """A new one belongs to `user`. If it is `required`, a failure that leaves nothing there is an error."""
    if os.path.isdir(path):
        return
    try:
        _make(path, user)
    except OSError as error:
        if required and not os.path.lexists(path):
            message = f"spec.workdir: cannot make {path!r}: {error.strerror}"
            raise GuestError("INVALID_ARGUMENT", message, field="spec.workdir") from None


def _make(path: str, user: User) -> None:
    if user.is_guest:
        os.makedirs(path)
    elif _may_be_diverted(path, user):
        _make_as(user, path)
    else:
        try:
            os.makedirs(path)
            os.chown(path, user.uid, user.gid)
        except OSError as error:
            if error.errno != errno.EOVERFLOW:
                raise
            _make_as(user, path)  # In a directory of the host's, nobody else can make anything.


def _may_be_diverted(path: str, user: User) -> bool:
    """By leaving a link on the way, the user could have root give it a directory anywhere."""
    from sandkeeper_guest.runtime.permissions import can_be_changed

    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.path.realpath(path) != path and can_be_changed(path, [user])


def _make_as(user: User, path: str) -> None:
    if not (child := os.fork()):
        number = errno.EPERM
        try:
            user.become()
            os.makedirs(path)
            number = 0
        except OSError as error:
            number = error.errno or number
        finally:
            os._exit(number)
    if number := os.WEXITSTATUS(os.waitpid(child, 0)[1]):
        raise OSError(number, os.strerror(number))
