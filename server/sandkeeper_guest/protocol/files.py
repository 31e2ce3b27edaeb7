"""The ops on files. `sandkeeper_guest.files.ops` hands each to a worker.

An op that streams first sends an empty message, to say that it has begun. An upload counts only once the
server has finished sending. A reply is the JSON in the body of END, and not its header.
"""

from __future__ import annotations

from sandkeeper_guest.protocol.op import Op, R

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.protocol.values import Count, Edited, FilePage, FileRow, Found  # noqa: F401


class FileOp(Op[R]):
    user: str
    path: str
    passive: bool = False
    """It is not activity."""


class Read(FileOp[None], name="file.read"):
    offset: int
    length: int | None


class Write(FileOp["FileRow"], name="file.write"):
    mode: int | None
    whole: bool = False
    """The request's body is the content, and the op does not stream."""


class Stat(FileOp["FileRow"], name="file.stat"):
    follow: bool


class List(FileOp["FilePage"], name="file.list"):
    after: str
    limit: int
    depth: int = 1


class Edit(FileOp["Edited"], name="file.edit"):
    edit_id: str
    edits: list[tuple[str, str, bool]]
    """The old text, the new text, and whether to replace every occurrence."""


class Search(FileOp["Found"], name="file.search"):
    glob: str
    exclude: list[str]
    pattern: str
    literal: bool
    ignore_case: bool
    limit: int
    seconds: float


class Watch(FileOp[None], name="file.watch"):
    """Its messages' bodies together hold records: one of the letters below, a path and a NUL."""

    recursive: bool


READY, CREATED, MODIFIED, REMOVED, OVERFLOW = "RCMDO"


class MakeDirectory(FileOp["FileRow"], name="file.make_directory"):
    mode: int | None


class Move(FileOp["FileRow"], name="file.move"):
    destination: str
    overwrite: bool


class Remove(FileOp[None], name="file.remove"):
    recursive: bool


class Pack(FileOp[None], name="file.pack"): ...


class Unpack(FileOp["Count"], name="file.unpack"): ...
