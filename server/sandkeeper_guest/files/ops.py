"""The handlers of the `file.*` ops. Each starts a worker, and carries bytes between it and the caller."""

from __future__ import annotations

import _signal as signal
import _socket

from sandkeeper_guest import frames, jsontext
from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.files.worker import COMMIT, CONTROL, DATA, SUCCEEDED, run
from sandkeeper_guest.protocol import files as ops
from sandkeeper_guest.runtime import loop, users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Any

    from sandkeeper_guest.guest import Guest
    from sandkeeper_guest.runtime.links import Call
    from sandkeeper_guest.runtime.users import User


def _own_user(guest: Guest) -> User:
    """A worker begins as the guest's user, and becomes the caller's by itself."""
    return users.current()


class _Worker:
    def __init__(self, guest: Guest, op: ops.FileOp[Any], user: User) -> None:
        def work() -> None:
            run(op, guest.config.workdir, user)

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
            pass  # A worker that fails exits without reading COMMIT, which resets the connection.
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


def _handle(kind: type[ops.FileOp[Any]], carry: Callable[[Call, _Worker], Awaitable[None]] | None) -> None:
    workers, vacancy = 0, loop.Signal()

    @kind.handler
    async def in_worker(guest: Guest, call: Call, op: ops.FileOp[Any]) -> tuple[None, bytes]:
        nonlocal workers
        with guest.activity.hold():
            user = guest.config.find_user(op.user)
            # Counted for each op, so that stalled downloads hold up neither uploads nor listings.
            while workers >= guest.allowance.file_workers:
                await vacancy.wait()
            workers += 1
            try:
                if carry is not None:
                    await call.send()
                with _Worker(guest, op, user) as worker:
                    if carry is not None:
                        await carry(call, worker)
                    return None, await worker.verdict()
            finally:
                workers -= 1
                vacancy.notify()


_handle(ops.Read, _download)
_handle(ops.Pack, _download)
_handle(ops.Write, _upload)
_handle(ops.Unpack, _upload)
for _kind in (ops.Stat, ops.List, ops.MakeDirectory, ops.Move, ops.Remove):
    _handle(_kind, None)
