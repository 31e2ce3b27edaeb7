"""A Sandkeeper sandbox as the backend of one of LangChain's deep agents.

BaseSandbox does each file operation with a script that needs Python in the image. Here they are file calls.
"""

from sandkeeper.adapters.extras import require_extra

require_extra("deepagents", module="deepagents")

import posixpath
import re
from contextlib import suppress

import deepagents
from deepagents.backends import utils
from deepagents.backends.protocol import (
    BackendProtocol,
    EditResult,
    ExecuteResponse,
    FileDownloadResponse,
    FileInfo,
    FileUploadResponse,
    GlobResult,
    GrepMatch,
    GrepResult,
    LsResult,
    ReadResult,
    WriteResult,
)
from deepagents.backends.sandbox import BaseSandbox

from sandkeeper import AsyncClient, ExecResult, Sandbox, SearchResult, deadline, errors
from sandkeeper._wire.transport import AsyncioTransport
from sandkeeper.adapters.deepagents.pages import read_page

# What `read`, `write` and `glob` mean has changed, so in older versions they are left to BaseSandbox.
_IS_OLDER = [int(number) for number in re.findall(r"\d+", deepagents.__version__)] < [0, 7, 32]

# One pipe for both streams keeps their exact order. Models write bash, so they get it where there is one.
_SHELL = ["/bin/sh", "-c", 'exec "$(command -v bash || echo /bin/sh)" -c -- "$1" 2>&1', "sh"]
# A page of BaseSandbox's `read` comes this way: 500 KiB, which JSON's escapes can make six times longer.
_MAX_OUTPUT_BYTES = 4 * 1024 * 1024
_MAX_MATCHES = 1000
_READ_SECONDS = 60
# The `glob` tool gives up after 10 seconds, and a search returns what it has at three quarters of its time.
_GLOB_SECONDS = 8
_SPELLED_OUT = re.compile(r"([^*?\[{\\]+)/(.+)")
_MARKING_FILES = ["/bin/sh", "-c", 'for path; do [ -f "$path" ] && printf y || printf n; done', "sh"]

_REFUSALS: dict[type[Exception], str | None] = {
    errors.SandboxFileNotFoundError: "file_not_found",
    errors.FilePermissionDeniedError: "permission_denied",
    errors.IsDirectoryError: "is_directory",
    errors.NotDirectoryError: "invalid_path",
    errors.NotRegularFileError: "invalid_path",
    errors.InvalidPathError: "invalid_path",
    errors.InvalidArgumentError: None,
    errors.DiskFullError: None,
    errors.FileOperationFailedError: None,
    ValueError: None,
}
"""What the model can put right, and so is told, with deepagents' name for it. Other errors are raised."""
_REFUSED = tuple(_REFUSALS)


class SandkeeperSandbox(BaseSandbox):
    """Works in `sandbox`, which stays yours to destroy. `timeout` is for commands that name none."""

    def __init__(self, sandbox: Sandbox, *, timeout: int = 600) -> None:
        if not isinstance(sandbox, Sandbox):
            raise TypeError(
                f"sandbox must be a sandkeeper.Sandbox, for `ainvoke` too, not {type(sandbox).__name__}"
            )
        self.sandbox = sandbox
        self._timeout = timeout

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Each command gets a new shell, so several can run at once."""
        try:
            result = self.sandbox.exec(
                [*_SHELL, command], timeout=timeout or self._timeout, max_output_bytes=_MAX_OUTPUT_BYTES
            )
        except (errors.InvalidArgumentError, ValueError) as error:
            return ExecuteResponse(f"Error: {error}", exit_code=1)
        return _response(result)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Cancelling it kills the command, which the inherited one leaves running in a thread."""
        # An asyncio connection belongs to one loop, and nothing tells a backend when that ends.
        blocking = self.sandbox._core._connection
        async with AsyncClient._over(
            AsyncioTransport(blocking.transport.endpoint), blocking.retry_for
        ) as client:
            client._connection.answered = blocking.answered
            sandbox = await client.get_sandbox(self.id)
            try:
                result = await sandbox.exec(
                    [*_SHELL, command], timeout=timeout or self._timeout, max_output_bytes=_MAX_OUTPUT_BYTES
                )
            except (errors.InvalidArgumentError, ValueError) as error:
                return ExecuteResponse(f"Error: {error}", exit_code=1)
        return _response(result)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, error="invalid_path")
        try:
            self.sandbox.files.write(path, content)
        except _REFUSED as error:
            return FileUploadResponse(path, error=_reason(error))
        return FileUploadResponse(path)

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, content=self.sandbox.files.read_bytes(path))
        except _REFUSED as error:
            return FileDownloadResponse(path, error=_reason(error))

    def ls(self, path: str) -> LsResult:
        try:
            listed = self.sandbox.files.list(path)
        except _REFUSED as error:
            return LsResult(error=f"Path '{path}': {_reason(error)}")
        return LsResult(
            entries=[
                FileInfo(
                    path=posixpath.join(path, entry.name),
                    is_dir=entry.type == "directory",
                    size=entry.size,
                    modified_at=entry.modify_time.isoformat(),
                )
                for entry in listed
            ]
        )

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        if _IS_OLDER:
            return super().read(file_path, offset, limit)
        try:
            with deadline(_READ_SECONDS):
                return read_page(self.sandbox, file_path, offset, limit)
        except errors.DeadlineExceededError:
            return ReadResult(error=f"File '{file_path}': not read as far as that in {_READ_SECONDS} seconds")
        except _REFUSED as error:
            return ReadResult(error=f"File '{file_path}': {_reason(error)}")

    def write(self, file_path: str, content: str) -> WriteResult:
        if _IS_OLDER:
            return super().write(file_path, content)
        try:
            self.sandbox.files.write(file_path, content.encode())
        except _REFUSED as error:
            return WriteResult(error=f"Failed to write file '{file_path}': {_reason(error)}")
        return WriteResult(path=file_path)

    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> EditResult:
        try:
            edited = self.sandbox.files.edit(file_path, old_string, new_string, replace_all=replace_all)
        except errors.EditNoMatchError as error:
            return EditResult(error=f"Error: String not found: {error}")
        except errors.EditAmbiguousError as error:
            return EditResult(error=f"Error: String appears multiple times: {error}")
        except _REFUSED as error:
            return EditResult(error=f"Error editing file '{file_path}': {_reason(error)}")
        return EditResult(path=file_path, occurrences=edited.replacements)

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> GrepResult:
        most = _MAX_MATCHES if max_count is None else max(min(max_count, _MAX_MATCHES), 0)
        try:
            found = self.sandbox.files.search(
                # With no pattern Sandkeeper would search names. To grep, it is every line.
                pattern or "^",
                path or ".",
                literal=bool(pattern),
                glob=glob or "",
                exclude=getattr(self, "grep_exclude_dirs", ()),
                max_results=most + 1,
            )
        except _REFUSED as error:
            return GrepResult(error=f"Path '{path or '.'}': {_reason(error)}")
        matches = [GrepMatch(path=m.path, line=m.line_number, text=m.line) for m in found.matches[:most]]
        result = GrepResult(matches=matches)
        # deepagents 0.6 does not take this as an argument.
        result.truncated = found.truncated or len(found.matches) > most
        return result

    def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        if _IS_OLDER:
            return super().glob(pattern, path)
        root = posixpath.join("/", path or "")
        try:
            is_wanted = utils.compile_grep_include_glob(pattern)
            with deadline(_GLOB_SECONDS):
                found = self._search_names(root, pattern.lstrip("/"))
            # A search also finds hidden names and directories, which deepagents leaves out.
            paths = [m.path for m in found.matches if is_wanted(posixpath.relpath(m.path, root))]
            marks = self.sandbox.exec([*_MARKING_FILES, *paths[:_MAX_MATCHES]], timeout=_GLOB_SECONDS).check()
        except errors.CommandFailedError as error:
            return GlobResult(error=f"Path '{root}': cannot tell files from directories: {error}")
        except _REFUSED as error:
            return GlobResult(error=f"Path '{root}': {_reason(error)}")
        files = [
            FileInfo(path=p, is_dir=False)
            for p, mark in zip(paths, marks.stdout, strict=False)
            if mark == "y"
        ]
        truncated = found.truncated or len(paths) > _MAX_MATCHES
        return GlobResult(
            matches=files, truncated=truncated, truncation_reason="budget" if truncated else None
        )

    def _search_names(self, root: str, glob: str) -> SearchResult:
        """It begins in the directory that `glob` spells out, which from `/` it might not reach in time."""
        files, most = self.sandbox.files, 10 * _MAX_MATCHES
        if not (spelled := _SPELLED_OUT.fullmatch(glob)):
            return files.search(path=root, glob=glob, max_results=most)
        directory, rest = spelled.groups()
        with suppress(FileNotFoundError, NotADirectoryError):
            return files.search(path=posixpath.join(root, directory), glob=f"./{rest}", max_results=most)
        # Nothing matches, unless it is the root that is missing, which is an error.
        files.stat(root)
        return SearchResult(matches=(), truncated=False, timed_out=False)

    # BaseSandbox's own would go through a shell. These call the methods above, in a thread.
    als = BackendProtocol.als
    aread = BackendProtocol.aread
    awrite = BackendProtocol.awrite
    aglob = BackendProtocol.aglob
    aedit = BackendProtocol.aedit
    agrep = BackendProtocol.agrep


def _response(result: ExecResult) -> ExecuteResponse:
    output = result.output
    if result.outcome != "exited":
        output += f"\n[The command {result.describe()}.]"
    return ExecuteResponse(output, exit_code=result.exit_code, truncated=result.truncated)


def _reason(error: Exception) -> str:
    return _REFUSALS.get(type(error)) or str(error)
