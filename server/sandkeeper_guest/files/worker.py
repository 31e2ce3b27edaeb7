"""The process that does file calls, one at a time and all as one user."""

from __future__ import annotations

import _signal as signal
import _socket
import os
import select
import sys

from sandkeeper_guest import jsontext
from sandkeeper_guest.errors import tilde_hint
from sandkeeper_guest.files import channel
from sandkeeper_guest.files.drafts import write_all
from sandkeeper_guest.files.editing import edit_file
from sandkeeper_guest.files.failures import FileFailure
from sandkeeper_guest.files.listing import Bookmark, describe, list_directory
from sandkeeper_guest.files.moving import move
from sandkeeper_guest.files.names import from_text, to_text
from sandkeeper_guest.files.reading import chunks, read_file
from sandkeeper_guest.files.trees import make_directories, remove
from sandkeeper_guest.files.watching import watch
from sandkeeper_guest.files.writing import write_file
from sandkeeper_guest.frames import CHUNK_BYTES
from sandkeeper_guest.protocol import files as ops
from sandkeeper_guest.runtime import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from sandkeeper_guest.runtime.users import User

CHANNEL = 3

_OPS = {kind.op_name: kind for kind in ops.FileOp.__subclasses__()}
_MAX_SHOWN_PATH = 300
_MAX_GROWTH_BYTES = 2 << 20
_VERBS = {ops.Stat: "describe", ops.MakeDirectory: "make the directory", ops.Unpack: "unpack into"}
"""For error messages, where the op's name is not the verb."""


def serve(user: User, workdir: str, sorted_names: int) -> None:
    signal.signal(signal.SIGTERM, _unwind)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    # Python keeps much of what a large listing took. A worker that has grown ends, and the guest replaces it.
    most = _private_bytes() + _MAX_GROWTH_BYTES
    while _take_order(user, workdir, sorted_names) and _private_bytes() <= most:
        pass


def _private_bytes() -> int:
    """This process's memory, without mapped files. Zero if the sandbox has no /proc."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as pages:
            _, resident, of_files, *_ = pages.read(256).split()
    except OSError:
        return 0
    return (int(resident) - int(of_files)) * os.sysconf("SC_PAGE_SIZE")


def _take_order(user: User, workdir: str, sorted_names: int) -> bool:
    """Whether to wait for another."""
    op, index = _next_order()
    answer = _Answer()
    try:
        _become(user, op)
        verdict, value = channel.SUCCEEDED, _perform(op, answer, workdir, index, sorted_names)
    except Exception as error:
        verdict, value = channel.FAILED, _explain(error, op, workdir)
    if index is not None:
        os.close(index)
    answer.finish(verdict, value)
    return channel.takes_another(op, verdict)


def _explain(error: Exception, op: ops.FileOp[Any], workdir: str) -> object:
    failure = error if isinstance(error, FileFailure) else FileFailure.of(error)
    verb = _VERBS.get(type(op), op.op_name.removeprefix("file."))
    path = _shortened(to_text(failure.path or _resolve(op.path, workdir)))
    hint = tilde_hint(op.path, op.destination if isinstance(op, ops.Move) else "")
    return [failure.reason, f"cannot {verb} '{path}': {to_text(failure.problem)}{hint}", failure.metadata]


def _perform(
    op: ops.FileOp[Any], answer: _Answer, workdir: str, index: int | None, sorted_names: int
) -> object:
    path = _resolve(op.path, workdir)
    match op:
        case ops.Read():
            answer.add(read_file(path, op.offset, op.length))
        case ops.Write():
            write_file(path, _received(), op.mode)
            return op.reply(describe(path, follow=True))
        case ops.Stat():
            return op.reply(describe(path, follow=op.follow))
        case ops.List():
            assert index is not None
            bookmark = Bookmark.parse(op.after)
            return op.reply(list_directory(path, bookmark, op.limit, op.depth, index, sorted_names))
        case ops.Edit():
            replacements = edit_file(path, op.edits)
            return op.reply((describe(path, follow=True), replacements))
        case ops.Search():
            from sandkeeper_guest.files.searching import search

            return op.reply(search(path, op, sorted_names))
        case ops.Watch():
            for records in watch(path, sorted_names, recursive=op.recursive):
                answer.add([records])
                answer.flush()
        case ops.MakeDirectory():
            make_directories(path, op.mode)
            return op.reply(describe(path, follow=True))
        case ops.Move():
            destination = _resolve(op.destination, workdir)
            move(path, destination, overwrite=op.overwrite)
            return op.reply(describe(destination))
        case ops.Remove():
            remove(path, recursive=op.recursive)
        case ops.Pack():
            from sandkeeper_guest.files.packing import pack

            answer.add(pack(path))
        case ops.Unpack():
            from sandkeeper_guest.files.unpacking import unpack

            return op.reply(unpack(path, _received()))
    return None


def _resolve(text: str, workdir: str) -> str:
    return os.path.join(workdir, from_text(text)) if text else workdir


def _become(user: User, op: ops.FileOp[Any]) -> None:
    """The user may be unable to read Python's library, so whatever the op may need is imported first.

    Once a worker has become the user, or if the guest is that user, this does nothing.
    """
    if user.is_guest:
        return
    if isinstance(op, ops.Move | ops.Pack | ops.Unpack):
        import sandkeeper_guest.files.unpacking
    if isinstance(op, ops.Search):
        import sandkeeper_guest.files.searching  # noqa: F401
    if isinstance(op, ops.Unpack):
        _import_decompressors()
    user.become()
    libc.prctl(libc.PR_SET_DUMPABLE, 0)


def _import_decompressors() -> None:
    """A Python may have been built without any one of them."""
    try:
        import gzip  # noqa: F401
    except ImportError:
        pass
    try:
        import bz2  # noqa: F401
    except ImportError:
        pass
    try:
        import lzma  # noqa: F401
    except ImportError:
        pass


def _unwind(*_: object) -> None:
    """Leave through the `finally` blocks, which remove what is half made."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit


def _shortened(path: str) -> str:
    half = _MAX_SHOWN_PATH // 2
    return path if len(path) <= _MAX_SHOWN_PATH else f"{path[:half]}...{path[-half:]}"


def _next_order() -> tuple[ops.FileOp[Any], int | None]:
    """An op, and the descriptor that came with it."""
    # A signal does not keep a read that is already waiting from taking its bytes. So the wait is a call of
    # its own, and a worker that is killed at rest leaves the order to its successor.
    select.select([CHANNEL], [], [])
    connection = _socket.socket(fileno=CHANNEL)
    try:
        start, extras, _, _ = connection.recvmsg(1, _socket.CMSG_SPACE(channel.DESCRIPTOR_BYTES))
    finally:
        connection.detach()
    _, length = channel.kind_and_length(start + _read(channel.PREFIX_BYTES - len(start)))
    name, arguments = jsontext.loads(_read(length))
    op = _OPS[name](**arguments)
    return op, int.from_bytes(extras[0][2], sys.byteorder) if extras else None


def _read(size: int) -> bytes:
    """If the guest has closed the channel, the call is cancelled."""
    data = b"".join(chunks(CHANNEL, size)) if size else b""
    if len(data) < size:
        _unwind()
    return data


def _received() -> Iterator[bytes]:
    while True:
        kind, length = channel.kind_and_length(_read(channel.PREFIX_BYTES))
        if kind == channel.COMMIT:
            return
        if length:
            yield _read(length)


class _Answer:
    """Small pieces, such as a tar's headers, go together, and the last go with the verdict."""

    def __init__(self) -> None:
        self._held = bytearray()

    def add(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            if len(self._held) + len(piece) > CHUNK_BYTES:
                self.flush()
            if len(piece) < CHUNK_BYTES // 2:
                self._held += piece
            else:
                self.flush()
                _write(channel.prefix(channel.CONTENT, len(piece)), piece)

    def flush(self, *more: bytes) -> None:
        content = (channel.prefix(channel.CONTENT, len(self._held)), self._held) if self._held else ()
        self._held = bytearray()
        _write(*content, *more)

    def finish(self, verdict: int, value: object) -> None:
        self.flush(channel.message(verdict, jsontext.dumps(value)))


def _write(*parts: bytes | bytearray) -> None:
    if parts and (written := os.writev(CHANNEL, parts)) < sum(map(len, parts)):
        write_all(CHANNEL, b"".join(parts)[written:])
