"""The handlers of the `file.*` ops. Each takes a worker, and carries bytes between it and the caller."""

from __future__ import annotations

from sandkeeper_guest import jsontext
from sandkeeper_guest.activity import Hold
from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.files.indexes import Indexes
from sandkeeper_guest.files.listing import Bookmark
from sandkeeper_guest.files.workers import Workers
from sandkeeper_guest.protocol import files as ops
from sandkeeper_guest.runtime import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Any

    from sandkeeper_guest.files.workers import Worker
    from sandkeeper_guest.guest import Guest
    from sandkeeper_guest.runtime.links import Call
    from sandkeeper_guest.runtime.users import User

_KEPT_EDITS = 1000
_EDIT_PATIENCE = 60.0


async def _ask(call: Call, op: object, worker: Worker) -> None:
    await worker.order()


async def _download(call: Call, op: object, worker: Worker) -> None:
    """It is accepted with its first piece, so that all of a small file reaches the server at once."""
    await worker.order()
    piece = await worker.content()
    await call.send()
    await _relay(call, worker, piece)


async def _relay(call: Call, worker: Worker, piece: bytes | None) -> None:
    while piece is not None:
        await call.send(None, piece)
        piece = await worker.content()


async def _upload(call: Call, op: object, worker: Worker) -> None:
    async def feed() -> None:
        while message := await call.receive():
            await worker.feed(message[1])
        await worker.commit()

    await call.send()
    await worker.order()
    feeding = loop.spawn(feed())
    try:
        await worker.content()
    finally:
        feeding.cancel()


async def _write(call: Call, op: ops.Write, worker: Worker) -> None:
    await (worker.order_with(call.body) if op.whole else _upload(call, op, worker))


class _Turns:
    """Counts the workers of one op, so that stalled downloads hold up neither uploads nor listings."""

    def __init__(self) -> None:
        self.taken = 0
        self._vacancy = loop.Signal()

    async def take(self, limit: int) -> Hold:
        while self.taken >= limit:
            await self._vacancy.wait()
        self.taken += 1
        return Hold(self._give_back)

    def _give_back(self) -> None:
        self.taken -= 1
        self._vacancy.notify()


def _handle(kind: type[ops.FileOp[Any]], carry: Callable[[Call, Any, Worker], Awaitable[None]]) -> None:
    turns = _Turns()

    @kind.handler
    async def in_worker(guest: Guest, call: Call, op: ops.FileOp[Any]) -> tuple[None, bytes]:
        with guest.activity.hold(passive=op.passive):
            user = guest.config.find_user(op.user)
            with await turns.take(guest.allowance.file_workers), guest.part(Workers).take(op, user) as worker:
                await carry(call, op, worker)
                return None, await worker.verdict()


_handle(ops.Read, _download)
_handle(ops.Pack, _download)
_handle(ops.Write, _write)
_handle(ops.Unpack, _upload)
for _kind in (ops.Stat, ops.Search, ops.MakeDirectory, ops.Move, ops.Remove):
    _handle(_kind, _ask)

_listings, _watches, _edits = _Turns(), _Turns(), _Turns()
_indexes = Indexes()
_edited: dict[str, tuple[int, bytes]] = {}
"""By an edit's id, a hash of its request and its reply. The oldest is first."""


@ops.List.handler
async def _list(guest: Guest, call: Call, op: ops.List) -> tuple[Any, bytes]:
    with guest.activity.hold(passive=op.passive):
        user = guest.config.find_user(op.user)
        with await _listings.take(guest.allowance.file_workers):
            bookmark = Bookmark.parse(op.after)
            with _indexes.borrow(bookmark.index_id, (op.user, op.path, op.depth)) as index:
                if index.id != bookmark.index_id:
                    op.after = str(Bookmark(bookmark.after, index.id, []))
                with guest.part(Workers).take(op, user) as worker:
                    await worker.order(index.descriptor)
                    page = await worker.verdict()
                index.is_needed = not page.endswith(b',""]')
                return None, page


@ops.Watch.handler
async def _watch(guest: Guest, call: Call, op: ops.Watch) -> tuple[None, bytes]:
    """Only its beginning is activity. It may last for ever, so one too many is refused and does not wait."""
    guest.activity.hold(passive=op.passive).release()
    user, limit = guest.config.find_user(op.user), guest.allowance.file_workers
    if _watches.taken >= limit:
        raise GuestError("SANDBOX_BUSY", f"the sandbox has {limit} watches, which is its limit; end one")
    with await _watches.take(limit), guest.part(Workers).take(op, user) as worker:
        await call.send()
        await worker.order()
        await _relay(call, worker, await worker.content())
        return None, await worker.verdict()


@ops.Edit.handler
async def _edit(guest: Guest, call: Call, op: ops.Edit) -> tuple[Any, bytes]:
    """Edits take turns, so none undoes another. One that has begun is finished even if its caller leaves."""
    with guest.activity.hold():
        user, request = guest.config.find_user(op.user), hash(jsontext.dumps(op))
        turn = await _edits.take(1)
        if op.edit_id in _edited:
            turn.release()
        else:
            editing = loop.spawn(_edit_and_remember(guest, op, user, request))
            editing.when_done(turn.release)
            await editing
        remembered, reply = _edited[op.edit_id]
        if remembered != request:
            raise GuestError(
                "EDIT_EXISTS", f"the id '{op.edit_id}' was used for a different edit; pick another"
            )
        return None, reply


async def _edit_and_remember(guest: Guest, op: ops.Edit, user: User, request: int) -> None:
    try:
        with (
            guest.activity.hold(),
            loop.timeout(_EDIT_PATIENCE),
            guest.part(Workers).take(op, user) as worker,
        ):
            await worker.order()
            _edited[op.edit_id] = request, await worker.verdict()
    except TimeoutError:
        raise GuestError("FILE_OPERATION_FAILED", f"the edit took more than {_EDIT_PATIENCE:g} s") from None
    if len(_edited) > _KEPT_EDITS:
        del _edited[next(iter(_edited))]
