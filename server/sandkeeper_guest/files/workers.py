"""The guest's end of its file workers.

A fork costs several times what a small call does, so the last worker rests for a while, and takes the next
call if that is for the same user. Commands may kill or stop it meanwhile, and the next call must not notice.
In a sandbox with small limits none rests, because commands would miss its memory and its place.
"""

from __future__ import annotations

import _signal as signal
import _socket
import os
import sys

from sandkeeper_guest import frames, jsontext
from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.files import channel
from sandkeeper_guest.files.worker import CHANNEL, serve
from sandkeeper_guest.runtime import libc, loop, users
from sandkeeper_guest.runtime.process_limit import allows_processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandkeeper_guest.guest import Guest
    from sandkeeper_guest.protocol.files import FileOp
    from sandkeeper_guest.runtime.users import User

_REST_SECONDS = 10.0
_LEAST_PROCESSES_FOR_A_RESTING_WORKER = 128
_COMMIT = channel.message(channel.COMMIT, b"")


class Workers:
    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.own_user = users.current()
        self._has_room = guest.allowance.fits_resting_worker and allows_processes(
            _LEAST_PROCESSES_FOR_A_RESTING_WORKER
        )
        self._resting: Worker | None = None
        self._dismissal: loop.Timer | None = None

    def take(self, op: FileOp[Any], user: User) -> Worker:
        """A worker for the op. Use it in a `with` block, and begin with `Worker.order`."""
        if self._resting and channel.is_light(op) and self._resting.wake_for(op, user):
            worker, self._resting = self._resting, None
            return worker
        return Worker(self, op, user)

    def rest(self, worker: Worker) -> None:
        self._dismiss()
        if self._has_room:
            self._resting, self._dismissal = worker, loop.call_later(_REST_SECONDS, self._dismiss)
        else:
            worker.end()

    def _dismiss(self) -> None:
        if self._dismissal:
            self._dismissal.cancel()
        if self._resting:
            self._resting.end()
        self._resting = self._dismissal = None


class Worker:
    """Leaving its `with` block before the verdict cancels the op."""

    def __init__(self, workers: Workers, op: FileOp[Any], user: User) -> None:
        self._workers = workers
        self._op = op
        self._user = user
        self._verdict: tuple[int, bytes] | None = None
        self._sent_since_rest: int | None = None
        # The guest keeps both ends, so that what a dead worker left unread is still there for another.
        self._socket, self._far_end = _socket.socketpair()
        try:
            for end in (self._socket, self._far_end):
                end.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, frames.CHUNK_BYTES)
            self._socket.setblocking(False)
            self._fork()
        except BaseException:
            self._socket.close()
            self._far_end.close()
            raise

    def wake_for(self, op: FileOp[Any], user: User) -> bool:
        """False if it has ended, or is somebody else."""
        own = self._user
        if self._process.exited.done or (own.uid, own.gid, own.groups) != (user.uid, user.gid, user.groups):
            return False
        self._op, self._verdict, self._sent_since_rest = op, None, 0
        self._process.signal(signal.SIGCONT)
        return True

    async def order(self, index: int | None = None) -> None:
        """Have it begin. `index` is a listing's descriptor; see `scanning`."""
        await self._send(self._order(), index)

    async def order_with(self, content: bytes) -> None:
        """All of an upload at once."""
        await self._send(self._order() + channel.message(channel.CONTENT, content) + _COMMIT)

    async def feed(self, content: bytes) -> None:
        await self._send(channel.message(channel.CONTENT, content))

    async def commit(self) -> None:
        await self._send(_COMMIT)

    async def content(self) -> bytes | None:
        """The next piece of a download, or None once the verdict has come."""
        if self._verdict is None:
            kind, length = channel.kind_and_length(await self._receive(channel.PREFIX_BYTES))
            body = await self._receive(length)
            if kind == channel.CONTENT:
                return body
            self._verdict = kind, body
        return None

    async def verdict(self) -> bytes:
        """The op's reply, as JSON. Raises its failure."""
        await self.content()
        assert self._verdict is not None
        kind, body = self._verdict
        if kind == channel.FAILED:
            reason, message, metadata = jsontext.loads(body)
            raise GuestError(reason, message, **metadata)
        return body

    def end(self) -> None:
        self._sent_since_rest = None
        self._process.signal(signal.SIGTERM)
        self._process.signal(signal.SIGCONT)
        self._far_end.close()
        loop.close(self._socket.detach())

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self._sent_since_rest = None
        if self._verdict and channel.takes_another(self._op, self._verdict[0]):
            self._verdict = None
            del self._op  # An edit's can be large.
            self._workers.rest(self)
        else:
            self.end()

    def _order(self) -> bytes:
        return channel.message(channel.ORDER, jsontext.dumps([self._op.op_name, self._op]))

    def _fork(self) -> None:
        guest = self._workers.guest
        self._process = guest.processes.fork(
            lambda: serve(self._user, guest.config.workdir, guest.allowance.sorted_names),
            user=self._workers.own_user,  # It becomes the caller's by itself.
            fds={CHANNEL: self._far_end.fileno()},
        )
        self._process.exited.when_done(self._on_exit)

    def _on_exit(self) -> None:
        """One that died at rest, just as its order came, is replaced. Otherwise the socket now ends."""
        sent, self._sent_since_rest = self._sent_since_rest, None
        took_nothing = sent is not None and sent == libc.unread_bytes(self._far_end.fileno())
        if took_nothing and not self._workers.guest.activity.draining:
            try:
                self._fork()
                return
            except OSError:
                pass
        self._far_end.close()

    async def _send(self, messages: bytes, descriptor: int | None = None) -> None:
        """To a worker that has gone it sends nothing, and the verdict says why."""
        rest, extras = memoryview(messages), []
        if descriptor is not None:
            number = descriptor.to_bytes(channel.DESCRIPTOR_BYTES, sys.byteorder)
            extras.append((_socket.SOL_SOCKET, _socket.SCM_RIGHTS, number))
        while rest:
            try:
                sent = self._socket.sendmsg([rest], extras)
            except BlockingIOError:
                await loop.writable(self._socket.fileno())
                continue
            except ConnectionError:
                return
            rest, extras = rest[sent:], []
            if self._sent_since_rest is not None:
                self._sent_since_rest += sent

    async def _receive(self, size: int) -> bytes:
        pieces = []
        while size:
            try:
                piece = os.read(self._socket.fileno(), min(size, frames.CHUNK_BYTES))
            except BlockingIOError:
                await loop.readable(self._socket.fileno())
                continue
            except ConnectionError:
                piece = b""
            if not piece:
                raise self._killed()
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def _killed(self) -> GuestError:
        if self._workers.guest.activity.draining:
            return GuestError("INTERRUPTED", "the sandbox was stopped during the call")
        message = "the call's process in the sandbox was killed, by a command or for lack of memory"
        return GuestError("FILE_OPERATION_FAILED", message)
