"""The process that does one file call.

Content travels as plain bytes over `DATA`. Over `CONTROL` the guest says that an upload is whole, which the
end of `DATA` cannot, and the worker gives its verdict: a byte for success or failure, then JSON.
"""

from __future__ import annotations

import _signal as signal
import os

from sandkeeper_guest import jsontext
from sandkeeper_guest.files.drafts import write_all
from sandkeeper_guest.files.failures import FileFailure
from sandkeeper_guest.files.listing import describe, list_directory
from sandkeeper_guest.files.moving import move
from sandkeeper_guest.files.names import from_text, to_text
from sandkeeper_guest.files.reading import chunks, read_file
from sandkeeper_guest.files.trees import make_directories, remove
from sandkeeper_guest.files.writing import write_file
from sandkeeper_guest.frames import CHUNK_BYTES
from sandkeeper_guest.runtime import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    from sandkeeper_guest.runtime.users import User

DATA, CONTROL = 3, 4
COMMIT = SUCCEEDED = b"+"
_FAILED = b"-"

_MAX_SHOWN_PATH = 300
_LATE_IMPORTS = {
    "file.move": [f"{__package__}.unpacking"],
    "file.pack": [f"{__package__}.packing"],
    "file.unpack": [f"{__package__}.unpacking", "gzip", "bz2", "lzma"],
}


class _Request:
    def __init__(self, args: dict[str, Any], workdir: str) -> None:
        self.args = args
        self._workdir = workdir
        self.path = self.resolve(args["path"])

    def resolve(self, text: str) -> str:
        return os.path.join(self._workdir, from_text(text)) if text else self._workdir


def run(op: str, args: dict[str, Any], workdir: str, user: User) -> None:
    signal.signal(signal.SIGTERM, _unwind)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    request = _Request(args, workdir)
    verb, operation = _OPERATIONS[op]
    try:
        _become(user, op)
        verdict = SUCCEEDED + jsontext.dumps(operation(request))
    except Exception as error:
        failure = error if isinstance(error, FileFailure) else FileFailure.of(error)
        path = _shortened(to_text(failure.path or request.path))
        message = f"cannot {verb} '{path}': {to_text(failure.problem)}"
        verdict = _FAILED + jsontext.dumps([failure.reason, message])
    os.close(DATA)
    write_all(CONTROL, verdict)


def _become(user: User, op: str) -> None:
    """The interpreter may lie where the user cannot read, so whatever the op may need is imported first."""
    if user.is_guest:
        return
    for module in _LATE_IMPORTS.get(op, ()):
        try:
            __import__(module)
        except ImportError:
            pass  # A Python may be built without a decompressor.
    user.become()
    libc.prctl(libc.PR_SET_DUMPABLE, 0)


def _unwind(*_: object) -> None:
    """Leave through the `finally` blocks, which remove what is half made."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit


def _shortened(path: str) -> str:
    half = _MAX_SHOWN_PATH // 2
    return path if len(path) <= _MAX_SHOWN_PATH else f"{path[:half]}...{path[-half:]}"


def _received() -> Iterator[bytes]:
    yield from chunks(DATA, None)
    if os.read(CONTROL, 1) != COMMIT:
        _unwind()


def _send(pieces: Iterable[bytes]) -> None:
    """Small pieces, such as a tar's headers, go together; each write costs a message to the caller."""
    with open(DATA, "wb", buffering=CHUNK_BYTES // 2, closefd=False) as data:
        data.writelines(pieces)


def _read(request: _Request) -> None:
    _send(read_file(request.path, request.args["offset"], request.args["length"]))


def _write(request: _Request) -> object:
    write_file(request.path, _received(), request.args["mode"])
    return describe(request.path, follow=True)


def _stat(request: _Request) -> object:
    return describe(request.path, follow=request.args["follow"])


def _list(request: _Request) -> object:
    return list_directory(request.path, from_text(request.args["after"]), request.args["limit"])


def _make_directory(request: _Request) -> object:
    make_directories(request.path, request.args["mode"])
    return describe(request.path, follow=True)


def _move(request: _Request) -> object:
    destination = request.resolve(request.args["destination"])
    move(request.path, destination, overwrite=request.args["overwrite"])
    return describe(destination)


def _remove(request: _Request) -> None:
    remove(request.path, recursive=request.args["recursive"])


def _pack(request: _Request) -> None:
    from sandkeeper_guest.files.packing import pack

    _send(pack(request.path))


def _unpack(request: _Request) -> object:
    from sandkeeper_guest.files.unpacking import unpack

    return unpack(request.path, _received())


_OPERATIONS: dict[str, tuple[str, Callable[[_Request], object]]] = {
    "file.read": ("read", _read),
    "file.write": ("write", _write),
    "file.stat": ("describe", _stat),
    "file.list": ("list", _list),
    "file.make_directory": ("make the directory", _make_directory),
    "file.move": ("move", _move),
    "file.remove": ("remove", _remove),
    "file.pack": ("pack", _pack),
    "file.unpack": ("unpack into", _unpack),
}
