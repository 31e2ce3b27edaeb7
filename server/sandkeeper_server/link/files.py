"""A sandbox's files, through its guest. Paths are spelled as in the API, and the guest resolves them."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypedDict, TypeVar

from sandkeeper_guest.frames import CHUNK_BYTES
from sandkeeper_guest.protocol import files as ops
from sandkeeper_guest.protocol.limits import MAX_SEARCH_SECONDS, MAX_WHOLE_FILE_BYTES
from sandkeeper_guest.protocol.values import MAX_PAGE_SIZE as MAX_PAGE_SIZE
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.link.link import Link, Stream
from sandkeeper_server.link.replies import LinkLost

R = TypeVar("R")
T = TypeVar("T")


class FileStatus(NamedTuple):
    """The protocol's `FileRow`, with names."""

    path: str
    mode: int
    size: int
    modify_time_ns: int
    uid: int
    gid: int
    symlink_target: str


class Page(NamedTuple):
    entries: list[FileStatus]
    bookmark: str
    """Where the next page begins, or empty if there is none."""


class Query(TypedDict):
    glob: str
    exclude: list[str]
    pattern: str
    literal: bool
    ignore_case: bool
    limit: int


class Found(NamedTuple):
    matches: list[tuple[str, int, str]]
    truncated: bool
    timed_out: bool


class _Transfer:
    """Leaving its `with` block early cancels it."""

    def __init__(self, stream: Stream[Any]) -> None:
        self._stream = stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()


class Download(_Transfer):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for message in self._stream:
            for chunk in _chunks(message.body):
                yield chunk


class Watch(_Transfer):
    async def __aiter__(self) -> AsyncIterator[tuple[str, str]]:
        """The letter and the path of each of the op's records."""
        rest = b""
        async for message in self._stream:
            *records, rest = (rest + message.body).split(b"\0")
            if len(rest) > CHUNK_BYTES:
                raise LinkLost("the guest sent a malformed change")
            for record in records:
                text = record.decode(errors="replace")
                yield text[:1], text[1:]


class Upload(_Transfer, Generic[T]):
    def __init__(self, stream: Stream[R], read_result: Callable[[R], T]) -> None:
        super().__init__(stream)
        self._read_result: Callable[[Any], T] = read_result

    async def send(self, data: bytes) -> None:
        for chunk in _chunks(data):
            await self._stream.send(body=chunk)

    def commit(self) -> None:
        self._stream.finish_sending()

    async def result(self) -> T:
        """It may be awaited while another task sends, to learn of a failure at once."""
        return self._read_result(await self._stream.result())


def _chunks(data: bytes) -> list[bytes]:
    return [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]


@dataclass(frozen=True)
class Files:
    """As `user` sees them; empty is the sandbox's own."""

    link: Link
    user: str
    deadline: Deadline
    passive: bool = False
    """Its calls are not activity."""

    async def read(self, path: str, offset: int, length: int | None) -> Download:
        op = ops.Read(user=self.user, path=path, offset=offset, length=length)
        return Download(await self._open(op, "download"))

    async def write(self, path: str, mode: int | None) -> Upload[FileStatus]:
        stream = await self._open(ops.Write(user=self.user, path=path, mode=mode), "upload")
        return Upload(stream, lambda row: FileStatus(*row))

    async def write_whole(self, path: str, mode: int | None, data: bytes) -> FileStatus:
        """A small file takes one exchange with the guest, unless that is an older one."""
        op = ops.Write(user=self.user, path=path, mode=mode, whole=True)
        if len(data) <= MAX_WHOLE_FILE_BYTES and self.link.supports(op):
            return FileStatus(*await self.link.call(op, self.deadline, body=data, phase="upload"))
        with await self.write(path, mode) as upload:
            await upload.send(data)
            upload.commit()
            return await upload.result()

    async def pack(self, path: str) -> Download:
        return Download(await self._open(ops.Pack(user=self.user, path=path), "download"))

    async def unpack(self, path: str) -> Upload[int]:
        return Upload(await self._open(ops.Unpack(user=self.user, path=path), "upload"), int)

    async def stat(self, path: str, *, follow: bool) -> FileStatus:
        return FileStatus(*await self._call(ops.Stat(user=self.user, path=path, follow=follow)))

    async def list(self, path: str, after: str, limit: int, depth: int = 1) -> Page:
        op = ops.List(user=self.user, path=path, after=after, limit=limit, depth=depth)
        rows, bookmark = await self._call(op)
        return Page([FileStatus(*row) for row in rows], bookmark)

    async def edit(
        self, path: str, edit_id: str, edits: Sequence[tuple[str, str, bool]]
    ) -> tuple[FileStatus, int]:
        row, replacements = await self._call(
            ops.Edit(user=self.user, path=path, edit_id=edit_id, edits=[*edits])
        )
        return FileStatus(*row), replacements

    async def search(self, path: str, query: Query) -> Found:
        # The search ends early enough for what it has found to reach the caller.
        seconds = min(MAX_SEARCH_SECONDS, self.deadline.remaining() * 0.75)
        matches, ending = await self._call(ops.Search(user=self.user, path=path, seconds=seconds, **query))
        return Found(matches, truncated=ending != "all", timed_out=ending == "late")

    async def watch(self, path: str, until: Deadline, *, recursive: bool) -> Watch:
        async with self.deadline.phase("guest"):
            stream = self.link.open(
                self._marked(ops.Watch(user=self.user, path=path, recursive=recursive)), until
            )
            await stream.accepted()
        return Watch(stream)

    async def make_directory(self, path: str, mode: int | None) -> FileStatus:
        return FileStatus(*await self._call(ops.MakeDirectory(user=self.user, path=path, mode=mode)))

    async def move(self, path: str, destination: str, *, overwrite: bool) -> FileStatus:
        op = ops.Move(user=self.user, path=path, destination=destination, overwrite=overwrite)
        return FileStatus(*await self._call(op))

    async def remove(self, path: str, *, recursive: bool) -> None:
        await self._call(ops.Remove(user=self.user, path=path, recursive=recursive))

    def _marked(self, op: ops.FileOp[R]) -> ops.FileOp[R]:
        if self.passive:
            op.passive = True
        return op

    async def _call(self, op: ops.FileOp[R]) -> R:
        return await self.link.call(self._marked(op), self.deadline)

    async def _open(self, op: ops.FileOp[R], phase: str) -> Stream[R]:
        async with self.deadline.phase(phase):
            stream = self.link.open(self._marked(op), self.deadline, phase=phase)
            await stream.accepted()
        return stream
