"""The `file.*` ops. Each starts a worker, carries bytes between it and the caller, and returns its verdict.

An op that streams first sends an empty message, to say that it has begun. An upload counts only once the
server has finished sending; a cancelled one changes nothing. The result is JSON, in the body of END.
"""

from __future__ import annotations

import _signal as signal
import _socket

from sandkeeper_guest import frames, jsontext
from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.files.worker import COMMIT, CONTROL, DATA, SUCCEEDED, run
from sandkeeper_guest.runtime import loop, users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable

    from sandkeeper_guest.guest import Guest, Op
    from sandkeeper_guest.runtime.links import Call, Result
    from sandkeeper_guest.runtime.users import User

# For each op apart, so that stalled downloads hold up neither uploads nor listings. Further calls wait.
_MAX_WORKERS = 32


def _own_user(guest: Guest) -> User:
    """A worker begins as the guest's user, and becomes the caller's by itself."""
    return users.current()


class _Worker:
    def __init__(self, guest: Guest, call: Call, user: User) -> None:
        def work() -> None:
            run(call.op, call.args, guest.config.workdir, user)

        self._guest = guest
        ends: list[_socket.socket] = []
        try:
            for _ in (DATA, CONTROL):
                ends += _socket.socketpair()
            for end in ends:
                end.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, frames.CHUNK_BYTES)
            self.data, their_data, self.control, their_control = ends
            fds = {DATA: their_data.fileno(), CONTROL: their_control.fileno()}
            self._process = guest.processes.fork(work, user=guest.part(_own_user), fds=fds)
            ends = [their_data, their_control]
        finally:
            for end in ends:
                end.close()
        self.data.setblocking(False)
        self.control.setblocking(False)

    async def verdict(self) -> bytes:
        pieces = []
        try:
            while piece := await loop.read(self.control.fileno(), frames.CHUNK_BYTES):
                pieces.append(piece)
        except ConnectionError:
            pass  # A worker that fails leaves the commit unread.
        code, verdict = await self._process.exited, b"".join(pieces)
        if code == 0 and verdict.startswith(SUCCEEDED):
            return verdict[1:]
        if code == 0:
            raise GuestError(*jsontext.loads(verdict[1:]))
        if self._guest.activity.draining:
            raise GuestError("INTERRUPTED", "the sandbox was stopped during the call")
        message = "the call's process in the sandbox was killed, by a command or for lack of memory"
        raise GuestError("FILE_OPERATION_FAILED", message)

    def __enter__(self) -> _Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.signal(signal.SIGTERM)
        self._process.signal(signal.SIGCONT)
        loop.close(self.data.detach())
        loop.close(self.control.detach())


async def _nothing(call: Call, worker: _Worker) -> None:
    pass


async def _download(call: Call, worker: _Worker) -> None:
    while chunk := await loop.read(worker.data.fileno(), frames.CHUNK_BYTES):
        await call.send(None, chunk)


async def _upload(call: Call, worker: _Worker) -> None:
    async def feed() -> None:
        try:
            while message := await call.receive():
                await loop.write(worker.data.fileno(), message[1])
            worker.data.shutdown(_socket.SHUT_WR)
            worker.control.send(COMMIT)
        except OSError:
            pass  # The worker has given up, and its verdict says why.

    feeding = loop.spawn(feed())
    try:
        await loop.readable(worker.control.fileno())
    finally:
        feeding.cancel()


def _op(carry: Callable[[Call, _Worker], Awaitable[None]]) -> Op:
    workers, vacancy = 0, loop.Signal()

    async def op(guest: Guest, call: Call) -> Result:
        nonlocal workers
        with guest.activity.hold():
            user = guest.config.find_user(call.args["user"])
            while workers >= _MAX_WORKERS:
                await vacancy.wait()
            workers += 1
            try:
                if carry is not _nothing:
                    await call.send()
                with _Worker(guest, call, user) as worker:
                    await carry(call, worker)
                    return {}, await worker.verdict()
            finally:
                workers -= 1
                vacancy.notify()

    return op


OPS: dict[str, Op] = {
    "file.read": _op(_download),
    "file.write": _op(_upload),
    "file.stat": _op(_nothing),
    "file.list": _op(_nothing),
    "file.make_directory": _op(_nothing),
    "file.move": _op(_nothing),
    "file.remove": _op(_nothing),
    "file.pack": _op(_download),
    "file.unpack": _op(_upload),
}
