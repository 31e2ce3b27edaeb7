"""FileService, and the files that RunOnce writes first."""

import asyncio
import base64
import stat
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from sandkeeper.v1 import file_service_pb2 as pb
from sandkeeper.v1 import sandbox_service_pb2
from sandkeeper_guest.protocol import files as ops
from sandkeeper_guest.protocol.limits import MAX_EDITS, MAX_PATTERN_BYTES, MAX_WHOLE_FILE_BYTES
from sandkeeper_server.api import fields
from sandkeeper_server.api.rpc import Call
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import InvalidArgument
from sandkeeper_server.lifecycle.manager import LifecycleManager
from sandkeeper_server.link.files import MAX_PAGE_SIZE, Files, FileStatus, Query, Upload
from sandkeeper_server.link.guest import Guest

T = TypeVar("T")
_Part = TypeVar("_Part", pb.WriteFileRequest, pb.UploadArchiveRequest)

_ENTRIES_PER_TURN = 1000
_MAX_PAGE_TOKEN_BYTES = 64 << 10
_DEFAULT_MATCHES = 1000
_MAX_INPUT_FILES = 1000
_MAX_MODE = 0o7777
_TIMESTAMP_NANOSECONDS = (-62_135_596_800 * 10**9, 253_402_300_799 * 10**9)
_TYPES = {
    stat.S_IFREG: pb.FILE_TYPE_FILE,
    stat.S_IFDIR: pb.FILE_TYPE_DIRECTORY,
    stat.S_IFLNK: pb.FILE_TYPE_SYMLINK,
}
_CHANGE_KINDS = {
    ops.CREATED: pb.FILE_CHANGE_KIND_CREATED,
    ops.MODIFIED: pb.FILE_CHANGE_KIND_MODIFIED,
    ops.REMOVED: pb.FILE_CHANGE_KIND_REMOVED,
}
_ORDER = "send one header, any number of data, then one commit"


class _Addressed(Protocol):
    sandbox_id: str
    user: str


class FileServicer:
    def __init__(self, manager: LifecycleManager) -> None:
        self._manager = manager

    async def read_file(
        self, request: pb.ReadFileRequest, call: Call
    ) -> AsyncGenerator[pb.ReadFileResponse, None]:
        path = _required_path("path", request.path)
        offset = fields.not_negative("offset", request.offset)
        length = fields.not_negative("length", request.length) or None
        call.bound_sending()
        with await self._with_files(
            request, call, lambda files: files.read(path, offset, length)
        ) as download:
            async for data in download:
                yield pb.ReadFileResponse(data=data)

    async def write_file(
        self, requests: AsyncIterator[pb.WriteFileRequest], call: Call
    ) -> pb.WriteFileResponse:
        first = await _first(requests, call)
        header = first.whole.header if first.HasField("whole") else first.header
        path, mode = _required_path("header.path", header.path), _mode("header.mode", header)
        if first.HasField("whole"):
            data = first.whole.data
            fields.within_limit("whole.data", len(data), MAX_WHOLE_FILE_BYTES)
            status = await self._with_files(header, call, lambda files: files.write_whole(path, mode, data))
            return pb.WriteFileResponse(file=_file_info(status))
        with await self._with_files(header, call, lambda files: files.write(path, mode)) as upload:
            return pb.WriteFileResponse(file=_file_info(await _complete(upload, requests, call)))

    async def stat_file(self, request: pb.StatFileRequest, call: Call) -> pb.StatFileResponse:
        path = fields.path("path", request.path)
        status = await self._with_files(
            request, call, lambda files: files.stat(path, follow=request.follow_symlinks)
        )
        return pb.StatFileResponse(file=_file_info(status))

    async def list_directory(self, request: pb.ListDirectoryRequest, call: Call) -> pb.ListDirectoryResponse:
        path, after = fields.path("path", request.path), _bookmark_in(request.page_token)
        depth = fields.not_negative("depth", request.depth) or 1
        limit = min(fields.not_negative("page_size", request.page_size) or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
        page = await self._with_files(request, call, lambda files: files.list(path, after, limit, depth))
        response = pb.ListDirectoryResponse(
            next_page_token=base64.urlsafe_b64encode(page.bookmark.encode()).decode()
        )
        for start in range(0, len(page.entries), _ENTRIES_PER_TURN):
            if start:
                await asyncio.sleep(0)  # Let other calls run: a full page takes tens of milliseconds.
            response.entries.extend(map(_file_info, page.entries[start : start + _ENTRIES_PER_TURN]))
        return response

    async def edit_file(self, request: pb.EditFileRequest, call: Call) -> pb.EditFileResponse:
        path, edits = _required_path("path", request.path), _edits(request.edits)
        edit_id = fields.new_identifier("edit_id", request.edit_id)
        status, replacements = await self._with_files(
            request, call, lambda files: files.edit(path, edit_id, edits)
        )
        return pb.EditFileResponse(file=_file_info(status), replacements=replacements)

    async def search_files(self, request: pb.SearchFilesRequest, call: Call) -> pb.SearchFilesResponse:
        path, query = fields.path("path", request.path), _query(request)
        found = await self._with_files(request, call, lambda files: files.search(path, query))
        matches = (pb.SearchMatch(path=at, line_number=n, line=line) for at, n, line in found.matches)
        return pb.SearchFilesResponse(matches=matches, truncated=found.truncated, timed_out=found.timed_out)

    async def watch_files(
        self, request: pb.WatchFilesRequest, call: Call
    ) -> AsyncGenerator[pb.WatchFilesResponse, None]:
        path = fields.path("path", request.path)
        with await self._with_files(
            request, call, lambda files: files.watch(path, call.open_ended, recursive=request.recursive)
        ) as watch:
            async for letter, changed in watch:
                if letter in _CHANGE_KINDS:
                    yield pb.WatchFilesResponse(
                        change=pb.FileChange(path=changed, kind=_CHANGE_KINDS[letter])
                    )
                elif letter == ops.READY:
                    yield pb.WatchFilesResponse(ready=pb.WatchReady())
                else:
                    yield pb.WatchFilesResponse(overflow=pb.WatchOverflow())

    async def make_directory(self, request: pb.MakeDirectoryRequest, call: Call) -> pb.MakeDirectoryResponse:
        path, mode = _required_path("path", request.path), _mode("mode", request)
        status = await self._with_files(request, call, lambda files: files.make_directory(path, mode))
        return pb.MakeDirectoryResponse(file=_file_info(status))

    async def move_file(self, request: pb.MoveFileRequest, call: Call) -> pb.MoveFileResponse:
        source = _required_path("source", request.source)
        destination = _required_path("destination", request.destination)
        status = await self._with_files(
            request, call, lambda files: files.move(source, destination, overwrite=request.overwrite)
        )
        return pb.MoveFileResponse(file=_file_info(status))

    async def remove_file(self, request: pb.RemoveFileRequest, call: Call) -> pb.RemoveFileResponse:
        path = _required_path("path", request.path)
        await self._with_files(request, call, lambda files: files.remove(path, recursive=request.recursive))
        return pb.RemoveFileResponse()

    async def upload_archive(
        self, requests: AsyncIterator[pb.UploadArchiveRequest], call: Call
    ) -> pb.UploadArchiveResponse:
        header = (await _first(requests, call)).header
        path = fields.path("header.path", header.path)
        with await self._with_files(header, call, lambda files: files.unpack(path)) as upload:
            return pb.UploadArchiveResponse(entry_count=await _complete(upload, requests, call))

    async def download_archive(
        self, request: pb.DownloadArchiveRequest, call: Call
    ) -> AsyncGenerator[pb.DownloadArchiveResponse, None]:
        path = fields.path("path", request.path)
        call.bound_sending()
        with await self._with_files(request, call, lambda files: files.pack(path)) as download:
            async for data in download:
                yield pb.DownloadArchiveResponse(data=data)

    async def _with_files(self, request: _Addressed, call: Call, work: Callable[[Files], Awaitable[T]]) -> T:
        sandbox_id = fields.sandbox_id(request)
        user = fields.user("user", request.user)
        no_wake = fields.no_wake(request)
        return await self._manager.access.with_guest(
            call.tenant,
            sandbox_id,
            call.deadline,
            lambda guest: work(Files(guest.link, user, call.deadline, no_wake)),
            no_wake=no_wake,
        )


class InputFile(NamedTuple):
    path: str
    data: bytes
    mode: int | None


def input_files(files: Sequence[sandbox_service_pb2.InputFile]) -> list[InputFile]:
    fields.within_limit("files", len(files), _MAX_INPUT_FILES, "files")
    return [
        InputFile(_required_path(f"files[{n}].path", file.path), file.data, _mode(f"files[{n}].mode", file))
        for n, file in enumerate(files)
    ]


async def write_input_files(guest: Guest, files: Sequence[InputFile], deadline: Deadline) -> None:
    for file in files:
        await Files(guest.link, "", deadline).write_whole(file.path, file.mode, file.data)


async def _first(requests: AsyncIterator[_Part], call: Call) -> _Part:
    async with call.deadline.phase("upload", traced=False):
        first = await anext(requests, None)
    if first is None or first.WhichOneof("message") not in ("header", "whole"):
        raise InvalidArgument("header", f"must come first; {_ORDER}")
    return first


async def _complete(upload: Upload[T], requests: AsyncIterator[_Part], call: Call) -> T:
    """A failure in the sandbox ends the call at once, even while the caller has nothing to send."""

    async def feed() -> None:
        async for request in requests:
            match request.WhichOneof("message"):
                case "data":
                    await upload.send(request.data)
                case "commit":
                    return upload.commit()
                case "header":
                    raise InvalidArgument("header", f"came twice; {_ORDER}")
                case "whole":
                    raise InvalidArgument("whole", "must be the only message")
        raise InvalidArgument("commit", f"is missing, so nothing was changed; {_ORDER}")

    async with call.deadline.phase("upload"):
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(feed())
                result = tasks.create_task(upload.result())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return result.result()


def _required_path(field: str, value: str) -> str:
    if not value:
        raise InvalidArgument(field, "is required")
    return fields.path(field, value)


def _edits(edits: Sequence[pb.Edit]) -> list[tuple[str, str, bool]]:
    if not edits:
        raise InvalidArgument("edits", "must have at least one edit")
    fields.within_limit("edits", len(edits), MAX_EDITS, "edits")
    for position, edit in enumerate(edits):
        if not edit.old_text:
            raise InvalidArgument(f"edits[{position}].old_text", "is required; WriteFile makes a new file")
    return [(edit.old_text, edit.new_text, edit.replace_all) for edit in edits]


def _query(request: pb.SearchFilesRequest) -> Query:
    fields.text("exclude", " ".join(request.exclude), MAX_PATTERN_BYTES)
    if "\n" in request.pattern:
        raise InvalidArgument("pattern", "has a line end, but each line is searched alone")
    return Query(
        glob=fields.text("glob", request.glob, MAX_PATTERN_BYTES),
        exclude=list(request.exclude),
        pattern=fields.text("pattern", request.pattern, MAX_PATTERN_BYTES),
        literal=request.literal,
        ignore_case=request.ignore_case,
        limit=min(fields.not_negative("max_results", request.max_results) or _DEFAULT_MATCHES, MAX_PAGE_SIZE),
    )


def _mode(
    field: str, message: pb.WriteFileHeader | pb.MakeDirectoryRequest | sandbox_service_pb2.InputFile
) -> int | None:
    if message.mode > _MAX_MODE:
        raise InvalidArgument(field, f"{message.mode} is more than permission bits; octal 644 is 420")
    return message.mode if message.HasField("mode") else None


def _bookmark_in(page_token: str) -> str:
    fields.within_limit("page_token", len(page_token), _MAX_PAGE_TOKEN_BYTES)
    try:
        return base64.b64decode(page_token, altchars=b"-_", validate=True).decode()
    except ValueError:
        raise InvalidArgument("page_token", "is not a next_page_token from ListDirectory") from None


def _file_info(status: FileStatus) -> pb.FileInfo:
    earliest, latest = _TIMESTAMP_NANOSECONDS
    seconds, nanos = divmod(min(max(status.modify_time_ns, earliest), latest), 10**9)
    return pb.FileInfo(
        name=status.path.rpartition("/")[2] or "/",
        path=status.path,
        type=_TYPES.get(stat.S_IFMT(status.mode & 0xFFFF), pb.FILE_TYPE_OTHER),
        size=status.size,
        mode=status.mode & _MAX_MODE,
        modify_time=Timestamp(seconds=seconds, nanos=nanos),
        uid=status.uid,
        gid=status.gid,
        symlink_target=status.symlink_target,
    )
