"""A sandbox's files. Relative paths begin at its workdir."""

from __future__ import annotations

import builtins
import io
import os
import stat
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import asdict
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeAlias, TypeVar

from sandkeeper._wire.connection import Connection, Retries
from sandkeeper._wire.decoding import decode
from sandkeeper._wire.encoding import Data, check_data, chunks, count, new_id, remote_path, text, wrong_type
from sandkeeper._wire.transport import Download, Request, T
from sandkeeper.aio.streams import AsyncStream
from sandkeeper.archives import packing
from sandkeeper.archives.ignoring import Exclusions
from sandkeeper.archives.staging import StagedArchive, StagedFile, is_pipe
from sandkeeper.errors import InvalidArgumentError, NotDirectoryError, SandboxFileNotFoundError
from sandkeeper.records import Edit, EditResult, FileChange, FileInfo, SearchResult
from sandkeeper.v1 import file_service_pb2 as pb

RemotePath: TypeAlias = str | PurePosixPath
LocalPath: TypeAlias = str | os.PathLike[str]
OnProgress: TypeAlias = Callable[[int], object] | None
"""Called with the number of bytes that the transfer has moved so far."""

_DIRECTORY_PAGE_SIZE = 10_000
_MAX_WHOLE_FILE_BYTES = 16 * 1024
_Piece = TypeVar("_Piece", bound=pb.ReadFileResponse | pb.DownloadArchiveResponse)


class AsyncFiles:
    def __init__(self, connection: Connection, sandbox_id: str, user: str = "") -> None:
        self._connection = connection
        self._offload = connection.transport.offload
        self._sandbox_id = sandbox_id
        self._user = user

    def as_user(self, user: str | None) -> AsyncFiles:
        """The same files with another user's permissions. None is the sandbox's user."""
        return AsyncFiles(self._connection, self._sandbox_id, text("user", user))

    async def read_text(self, path: RemotePath, *, encoding: str = "utf-8", errors: str = "strict") -> str:
        """Line endings are left as they are."""
        return (await self.read_bytes(path)).decode(encoding, errors)

    async def read_bytes(self, path: RemotePath, *, offset: int = 0, length: int | None = None) -> bytes:
        async def attempt() -> bytes:
            # A list of pieces to join would need the memory twice, and new memory costs more than copying.
            content = io.BytesIO()
            async for piece in self.stream(path, offset=offset, length=length):
                content.write(piece)
            return content.getvalue()

        return await self._connection.retrying(attempt)

    def stream(self, path: RemotePath, *, offset: int = 0, length: int | None = None) -> AsyncStream[bytes]:
        """The file in pieces. A lost connection is an error: resuming could join two versions of it."""
        request = self._addressed(pb.ReadFileRequest, path, offset=offset, length=length or 0)
        return AsyncStream(self._read(self._connection.files.ReadFile, request, wanted=length != 0))

    async def write(
        self, path: RemotePath, data: Data, *, mode: int | None = None, on_progress: OnProgress = None
    ) -> FileInfo:
        """Creates or replaces a file atomically, and creates its parent directories."""
        check_data("data", data)
        header = self._addressed(pb.WriteFileHeader, path, mode=mode)
        if (content := _if_small(data)) is not None and (written := await self._write_whole(header, content)):
            if on_progress and content:
                on_progress(len(content))
            return written

        async def attempt() -> FileInfo:
            requests = self._requests(pb.WriteFileRequest, header, data, on_progress)
            return decode(
                FileInfo, (await self._connection.upload(self._connection.files.WriteFile, requests)).file
            )

        return await self._retrying_if_repeatable(attempt, data)

    async def stat(self, path: RemotePath, *, follow_symlinks: bool = True) -> FileInfo:
        request = self._addressed(pb.StatFileRequest, path, follow_symlinks=follow_symlinks)
        return decode(FileInfo, (await self._connection.call(self._connection.files.StatFile, request)).file)

    async def exists(self, path: RemotePath) -> bool:
        try:
            await self.stat(path)
        except (SandboxFileNotFoundError, NotDirectoryError):
            return False
        return True

    async def list(
        self, path: RemotePath = ".", *, depth: int = 1, max_results: int | None = None
    ) -> builtins.list[FileInfo]:
        """A directory's entries by name, to `depth` levels. Each directory comes just before its own."""
        most = count("max_results", max_results) or sys.maxsize
        if most < 0:
            raise ValueError(f"max_results must not be negative, and is {most}")
        page_size = min(most, _DIRECTORY_PAGE_SIZE)
        request = self._addressed(
            pb.ListDirectoryRequest, path, page_size=page_size, depth=count("depth", depth)
        )
        entries: builtins.list[FileInfo] = []
        async with aclosing(self._connection.pages(self._connection.files.ListDirectory, request)) as pages:
            async for page in pages:
                entries += (decode(FileInfo, entry) for entry in page.entries)
                if len(entries) >= most:
                    break
        return entries[:most]

    async def edit(
        self,
        path: RemotePath,
        old_text: str | Iterable[Edit],
        new_text: str | None = None,
        *,
        replace_all: bool = False,
    ) -> EditResult:
        """Replaces text that occurs exactly once. Given a list of `Edit`s instead, it makes all or none."""
        if isinstance(old_text, str) and new_text is not None:
            edits = [Edit(old_text, new_text, replace_all)]
        elif isinstance(old_text, str) or new_text is not None or replace_all:
            raise TypeError("give old_text and new_text as strings, or only a list of Edit")
        else:
            edits = [*old_text]
        for edit in edits:
            if not isinstance(edit, Edit):
                raise wrong_type("each edit", "an Edit", edit)
        request = self._addressed(pb.EditFileRequest, path, edit_id=new_id(), edits=map(asdict, edits))
        return decode(EditResult, await self._connection.call(self._connection.files.EditFile, request))

    async def search(
        self,
        pattern: str = "",
        path: RemotePath = ".",
        *,
        glob: str = "",
        exclude: str | Iterable[str] = (),
        literal: bool = False,
        ignore_case: bool = False,
        max_results: int = 1000,
    ) -> SearchResult:
        """The lines that match a regular expression or, with no pattern, the names that match `glob`."""
        request = self._addressed(
            pb.SearchFilesRequest,
            path,
            pattern=text("pattern", pattern),
            glob=text("glob", glob),
            exclude=[exclude] if isinstance(exclude, str) else exclude,
            literal=literal,
            ignore_case=ignore_case,
            max_results=count("max_results", max_results),
        )
        return decode(SearchResult, await self._connection.call(self._connection.files.SearchFiles, request))

    def watch(self, path: RemotePath = ".", *, recursive: bool = False) -> AsyncStream[FileChange]:
        """The changes in a directory, from when the `with` block is entered until the directory goes.

        Where some were missed, as after a lost connection, there is one of the kind `overflow`.
        """
        return AsyncStream(self._changes(self._addressed(pb.WatchFilesRequest, path, recursive=recursive)))

    async def mkdir(self, path: RemotePath, *, mode: int | None = None) -> FileInfo:
        """Creates a directory and its parents. One that exists is no error."""
        request = self._addressed(pb.MakeDirectoryRequest, path, mode=mode)
        return decode(
            FileInfo, (await self._connection.call(self._connection.files.MakeDirectory, request)).file
        )

    async def move(self, source: RemotePath, destination: RemotePath, *, overwrite: bool = False) -> FileInfo:
        request = pb.MoveFileRequest(
            sandbox_id=self._sandbox_id,
            source=remote_path(source),
            destination=remote_path(destination),
            user=self._user,
            overwrite=overwrite,
        )
        return decode(
            FileInfo, (await self._connection.call_once(self._connection.files.MoveFile, request)).file
        )

    async def remove(self, path: RemotePath, *, recursive: bool = False) -> None:
        request = self._addressed(pb.RemoveFileRequest, path, recursive=recursive)
        await self._connection.call_once(self._connection.files.RemoveFile, request)

    async def upload(
        self,
        source: LocalPath,
        path: RemotePath,
        *,
        exclude: Sequence[str] = (),
        on_progress: OnProgress = None,
    ) -> None:
        """Copies a local file to `path`, or a local directory's contents into the directory `path`.

        `exclude` has patterns as in .gitignore, such as `node_modules`, `*.pyc` or `/build/`.
        """
        exclusions = Exclusions.from_patterns(exclude)
        mode = (await self._offload(partial(os.stat, source))).st_mode
        if stat.S_ISDIR(mode):
            await self._connection.retrying(
                lambda: self.upload_archive(
                    packing.pack(Path(source), exclusions), path, on_progress=on_progress
                )
            )
        elif stat.S_ISREG(mode):
            await self._connection.retrying(
                lambda: self.write(
                    path, packing.read(Path(source)), mode=mode & 0o777, on_progress=on_progress
                )
            )
        else:
            await self.write(path, packing.read(Path(source)), on_progress=on_progress)

    async def download(self, path: RemotePath, target: LocalPath, *, on_progress: OnProgress = None) -> None:
        """Copies a file to the local `target`, or a directory's contents into the directory `target`.

        Nothing is written outside `target`, whatever the sandbox sends; a broken transfer changes no file.
        """
        info = await self.stat(path)
        into_pipe = await self._offload(partial(is_pipe, Path(target)))

        async def finish(step: Callable[[], object]) -> None:
            """A cancel cannot stop a thread, so it waits for it. But a pipe may never get a reader."""
            work = self._offload(step)
            await (work if into_pipe else self._connection.transport.uncancellable(work))

        async def attempt() -> None:
            staged: StagedArchive | StagedFile
            if info.type == "directory":
                pieces, staged = self.download_archive(path), StagedArchive(Path(target))
            else:
                pieces, staged = self.stream(path), StagedFile(Path(target), info.mode)
            try:
                await finish(staged.open)
                async with pieces:
                    moved = 0
                    async for piece in pieces:
                        moved += await self._offload(partial(staged.file.write, piece))
                        if on_progress:
                            on_progress(moved)
                await finish(staged.commit)
            finally:
                await finish(staged.close)

        # A second attempt would repeat the bytes that a pipe's reader already has.
        await (attempt() if into_pipe else self._connection.retrying(attempt))

    async def upload_archive(
        self, tar: Data | LocalPath, path: RemotePath = ".", *, on_progress: OnProgress = None
    ) -> int:
        """Unpacks a tar archive into a directory, and returns the number of entries.

        `tar` is a local file's path, or the archive itself as bytes, an open file or an iterable of bytes.
        """
        # Text is a path unless it has a NUL, which every archive has and no path does.
        if isinstance(tar, os.PathLike) or (isinstance(tar, str) and "\0" not in tar):
            source = Path(tar)

            def send() -> Awaitable[int]:
                return self.upload_archive(packing.read(source), path, on_progress=on_progress)

            # A pipe cannot be read a second time.
            return await (self._connection.retrying(send) if await self._offload(source.is_file) else send())
        check_data("tar", tar)
        header = self._addressed(pb.UploadArchiveHeader, path)

        async def attempt() -> int:
            requests = self._requests(pb.UploadArchiveRequest, header, tar, on_progress)
            return (await self._connection.upload(self._connection.files.UploadArchive, requests)).entry_count

        return await self._retrying_if_repeatable(attempt, tar)

    def download_archive(self, path: RemotePath = ".") -> AsyncStream[bytes]:
        """A directory's contents, or one file, as a tar archive. The sandbox made it: do not trust it."""
        request = self._addressed(pb.DownloadArchiveRequest, path)
        return AsyncStream(self._read(self._connection.files.DownloadArchive, request))

    def _addressed(self, kind: Callable[..., T], path: RemotePath, **fields: object) -> T:
        return kind(sandbox_id=self._sandbox_id, path=remote_path(path), user=self._user, **fields)

    async def _write_whole(self, header: pb.WriteFileHeader, content: bytes) -> FileInfo | None:
        """None if the server is older than this message, and so finds no header."""
        request = pb.WriteFileRequest(whole=pb.WholeFile(header=header, data=content))
        try:
            response = await self._connection.call(self._connection.write_whole_file, request)
        except InvalidArgumentError as error:
            if error.metadata.get("field") == "header":
                return None
            raise
        return decode(FileInfo, response.file)

    async def _retrying_if_repeatable(self, attempt: Callable[[], Awaitable[T]], data: Data) -> T:
        return await (self._connection.retrying(attempt) if isinstance(data, str | bytes) else attempt())

    async def _requests(
        self, kind: Callable[..., T], header: object, data: Data, on_progress: OnProgress
    ) -> AsyncIterator[T]:
        yield kind(header=header)
        moved = 0
        async for piece in chunks(self._connection.transport, data):
            yield kind(data=piece)
            moved += len(piece)
            if on_progress:
                on_progress(moved)
        yield kind(commit=pb.Commit())

    async def _changes(self, request: pb.WatchFilesRequest) -> AsyncGenerator[FileChange | None, None]:
        has_begun = False
        async with aclosing(self._connection.stream(self._connection.files.WatchFiles, request)) as responses:
            async for response in responses:
                match response.WhichOneof("message"):
                    case "change":
                        yield decode(FileChange, response.change)
                    case "ready" if not has_begun:
                        has_begun = True
                        yield None
                    case "ready" | "overflow":
                        yield FileChange(request.path, "overflow")

    async def _read(
        self,
        rpc: Download[Request, _Piece],
        request: Request,
        *,
        wanted: bool = True,
    ) -> AsyncGenerator[bytes | None, None]:
        responses = self._connection.stream(rpc, request, Retries(self._connection, patience=0))
        yield None
        if wanted:
            async with aclosing(responses):
                async for response in responses:
                    yield response.data or None


def _if_small(data: Data) -> bytes | None:
    if not isinstance(data, str | bytes) or len(data) > _MAX_WHOLE_FILE_BYTES:
        return None
    content = data.encode() if isinstance(data, str) else data
    return content if len(content) <= _MAX_WHOLE_FILE_BYTES else None
