"""Entering a new user namespace. Only a process with one thread can."""

from __future__ import annotations

import _signal as signal
import errno
import os

from sandkeeper_guest.runtime import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    Ranges = Sequence[Sequence[int]]
    """Each is the first id inside, the first id outside, and a count."""

UNMAPPABLE = "cannot map ids into a user namespace"

_CLONE_NEWUSER = 0x10000000


def become_root(id_map: str) -> None:
    """Go on as root of a new user namespace, with every capability there. `id_map` is `IdMap.argument`.

    Import and open what you need first: under a root server, the new root is a stranger to the host's files.
    """
    uids, gids = ([[int(n) for n in r.split(":")] for r in half.split(",")] for half in id_map.split("/"))
    enter(uids, gids)
    become(0)


def enter(uids: Ranges, gids: Ranges) -> None:
    """Only a process that stays outside may write the maps, so a child does."""
    entered, announce = os.pipe()
    pid = os.getpid()
    if not (writer := os.fork()):
        try:
            os.close(announce)
            if os.read(entered, 1):
                _write_maps(pid, uids, gids)
            os._exit(0)
        except OSError as error:
            os.write(2, f"{error}\n".encode())
        finally:
            os._exit(1)
    try:
        enter_unmapped()
        os.write(announce, b"1")
    finally:
        os.close(entered)
        os.close(announce)
        failed = os.waitpid(writer, 0)[1]
    if failed:
        raise PermissionError(UNMAPPABLE)


def enter_unmapped() -> None:
    """The process has every capability there, but no ids until its maps are written."""
    libc.call("unshare", _CLONE_NEWUSER)


def made_by(
    entering: Callable[[], None], kinds: Sequence[str], maps: tuple[Ranges, Ranges] | None = None
) -> list[int]:
    """Descriptors of the namespaces that a child has once it has called `entering`.

    `maps` are the uids and gids of its user namespace. Writing them here spares the fork that `enter` takes.
    """
    if not (child := os.fork()):
        try:
            entering()
            os.kill(os.getpid(), signal.SIGSTOP)
        except OSError as error:
            os.write(2, f"{error}\n".encode())
            os._exit(error.errno or errno.EPERM)
        finally:
            os._exit(errno.EPERM)
    if not os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
        number = os.WEXITSTATUS(status) or errno.EAGAIN  # Without a code, it was killed.
        raise OSError(number, f"cannot make a sandbox's namespaces: {os.strerror(number)}")
    try:
        if maps:
            try:
                _write_maps(child, *maps)
            except OSError as error:
                raise PermissionError(f"{UNMAPPABLE}: {error.strerror or error}") from None
        return [os.open(f"/proc/{child}/ns/{kind}", os.O_RDONLY) for kind in kinds]
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _write_maps(pid: int, uids: Ranges, gids: Ranges) -> None:
    """Root may map any id, and anyone their own. A subordinate range takes the host's set-uid programs."""
    if os.geteuid() != 0 and len(uids) > 1:
        for program, ranges in (("newuidmap", uids), ("newgidmap", gids)):
            argv = [program, str(pid), *(str(number) for each in ranges for number in each)]
            if os.waitpid(os.posix_spawnp(program, argv, os.environ), 0)[1]:
                raise PermissionError(f"{program} refused the range")
        return
    if os.geteuid() != 0:
        libc.write_setting(f"/proc/{pid}/setgroups", "deny")
    for name, ranges in (("uid_map", uids), ("gid_map", gids)):
        libc.write_setting(f"/proc/{pid}/{name}", "\n".join(" ".join(map(str, each)) for each in ranges))


def become(number: int) -> None:
    """Take this uid and gid, and no other group."""
    try:
        os.setgroups([])
    except PermissionError:
        pass  # The kernel lets a user who has only their own id drop no group.
    os.setresgid(number, number, number)
    os.setresuid(number, number, number)
