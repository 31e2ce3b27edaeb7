"""Sandkeeper as the workspace of a Pydantic AI agent."""

from sandkeeper.adapters.extras import require_extra

require_extra("pydantic-ai", module="pydantic_ai")

import asyncio
import errno
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import PurePosixPath
from typing import Any, Unpack

import anyio
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceBackend,
    WorkspaceCommand,
    WorkspaceError,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.protocol import validate_timeout

from sandkeeper import AsyncClient, AsyncSandbox, FileInfo, SandboxOptions, errors
from sandkeeper._wire.encoding import new_id
from sandkeeper._wire.transport import finish_task
from sandkeeper.adapters.leases import Leases

_PROVIDER = "sandkeeper"
_MAX_OUTPUT_BYTES = 10 * 1024 * 1024
_MAX_LINKS = 40

_UNUSABLE = (
    errors.SandboxNotFoundError,
    errors.StartFailedError,
    errors.FilesLostError,
    errors.ImageNotFoundError,
    errors.SnapshotNotFoundError,
    errors.SpecUnsupportedError,
    errors.ProviderFailedError,
)
_ERRNO: dict[type[Exception], int] = {
    errors.NotRegularFileError: errno.EINVAL,
    errors.InvalidPathError: errno.EINVAL,
    errors.DirectoryNotEmptyError: errno.ENOTEMPTY,
    errors.DiskFullError: errno.ENOSPC,
    errors.FileOperationFailedError: errno.EIO,
}
"""The SDK's other file errors are built-in ones already."""


class SandkeeperWorkspace(AbstractCapability[Any]):
    """A capability that gives each conversation a sandbox, and finds it again from the message history."""

    def __init__(
        self,
        client: AsyncClient,
        *,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        self._leases = Leases(client, "pydantic-ai", labels, options)

    @classmethod
    def get_serialization_name(cls) -> None:
        """It holds a connection, and perhaps secrets, so an agent's spec cannot name it."""

    def backend(self, ref: WorkspaceRef | None = None) -> "SandkeeperBackend":
        """The sandbox that `ref` names, or else one that is created at its first use."""
        if ref is not None:
            _require_ours(ref)
        return SandkeeperBackend(self._leases, ref)

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> WorkspaceBackend | None:
        return self.backend(ref) if ref is None or ref.provider == _PROVIDER else None

    async def destroy(self, ref: WorkspaceRef | None) -> None:
        """Takes `result.workspace.ref`, which is None if the run never used its workspace."""
        if ref is not None:
            _require_ours(ref)
            with suppress(errors.SandboxNotFoundError):
                await (await self._leases.find(ref.id)).destroy()


class SandkeeperBackend:
    """A `WorkspaceBackend` with commands and files. `SandkeeperWorkspace.backend` makes one."""

    def __init__(self, leases: Leases, ref: WorkspaceRef | None) -> None:
        self._leases = leases
        self._ref = ref
        self._sandbox: AsyncSandbox | None = None
        self._working_dir: str | None = None
        self._first_use = asyncio.Lock()

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def sandbox(self) -> AsyncSandbox:
        """The rest of the SDK: snapshots, ports, cells of Python."""
        async with self._using() as sandbox:
            return sandbox

    @asynccontextmanager
    async def _using(self) -> AsyncIterator[AsyncSandbox]:
        """The sandbox, for a block whose errors become those that Pydantic AI knows."""
        try:
            yield self._sandbox or await self._open()
        except _UNUSABLE as error:
            raise WorkspaceUnavailableError(str(error)) from error
        except (errors.CallInterruptedError, errors.InstanceChangedError):
            await self._require_alive()
            raise
        except errors.SandkeeperError as error:
            if type(error) in _ERRNO:
                raise OSError(_ERRNO[type(error)], str(error)) from error
            if isinstance(error, errors.InvalidArgumentError):
                raise ValueError(str(error)) from error
            raise

    async def _open(self) -> AsyncSandbox:
        async with self._first_use:
            if self._ref is None:
                # The ref must be kept even if the caller is cancelled, whether by anyio or by asyncio.
                with anyio.CancelScope(shield=True):
                    await finish_task(self._create())
            elif self._sandbox is None:
                found = await self._leases.find(self._ref.id)
                await self._leases.renew(found)
                self._sandbox = found
            assert self._sandbox is not None
            return self._sandbox

    async def _create(self) -> None:
        self._sandbox = await self._leases.create()
        self._ref = WorkspaceRef(provider=_PROVIDER, id=self._sandbox.id)

    async def _require_alive(self) -> None:
        """Tells a destroy from a stop, after either has cut a call short."""
        if self._ref is not None:
            try:
                await self._leases.find(self._ref.id)
            except errors.SandboxNotFoundError as error:
                raise WorkspaceUnavailableError(str(error)) from error

    async def working_dir(self) -> str:
        if self._working_dir is None:
            self._working_dir = await self.realpath(".")
        return self._working_dir

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd="", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """A timeout, a cancellation or too much output kills the command and its descendants."""
        validate_timeout(timeout)
        if isinstance(command, str) != shell:
            raise TypeError("give a string with shell=True, or a list of arguments without it")
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        output = {"stdout": bytearray(), "stderr": bytearray()}

        def so_far() -> dict[str, str]:
            return {name: data.decode(errors="replace") for name, data in output.items()}

        async with self._using() as sandbox, sandbox.stream(argv, cwd=cwd, env=env, timeout=timeout) as run:
            async for chunk in run:
                output[chunk.stream] += chunk.data
                if sum(map(len, output.values())) > _MAX_OUTPUT_BYTES:
                    message = "the command wrote more than 10 MiB and was killed; send its output to a file"
                    raise WorkspaceOutputLimitError(message, limit=_MAX_OUTPUT_BYTES, **so_far())
        result = run.result
        if result.outcome == "timed_out":
            raise WorkspaceTimeoutError(f"the command {result.describe()}", **so_far())
        if result.outcome in ("cancelled", "lost"):
            await self._require_alive()
        if result.exit_code is None:
            raise WorkspaceError(f"the command {result.describe()}")
        output["stderr"] += result.start_error.encode()
        return CommandResult(exit_code=result.exit_code, **so_far())

    async def read_bytes(self, path: str) -> bytes:
        async with self._using() as sandbox:
            return await sandbox.files.read_bytes(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._using() as sandbox:
            await sandbox.files.write(path, data)

    async def stat(self, path: str) -> FileEntry:
        async with self._using() as sandbox:
            return _entry(path, await sandbox.files.stat(path))

    async def exists(self, path: str) -> bool:
        async with self._using() as sandbox:
            with suppress(errors.InvalidPathError):
                return await sandbox.files.exists(path)
        return False

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        async with self._using() as sandbox:
            entries = []
            for info in await sandbox.files.list(path):
                child = posixpath.join(path, info.name)
                if info.type == "symlink":
                    # One that leads nowhere is listed as itself.
                    with suppress(
                        FileNotFoundError, NotADirectoryError, PermissionError, errors.InvalidPathError
                    ):
                        info = await sandbox.files.stat(child)
                entries.append(_entry(child, info))
            return entries

    async def make_dir(self, path: str) -> None:
        async with self._using() as sandbox:
            await sandbox.files.mkdir(path)

    async def remove(self, path: str) -> None:
        parent, name = posixpath.split(posixpath.normpath(path))
        target = posixpath.join(await self.realpath(parent), name)
        if PurePosixPath(await self.working_dir()).is_relative_to(target):
            raise ValueError(f"{path} is the working directory, or holds it, so it cannot be removed")
        async with self._using() as sandbox:
            await sandbox.files.remove(target, recursive=True)

    async def move(self, src: str, dst: str) -> None:
        async with self._using() as sandbox:
            await sandbox.files.move(src, dst, overwrite=True)

    async def copy(self, src: str, dst: str) -> None:
        """The bytes stay in the sandbox, and `dst` changes at once. Links in a tree are copied as links."""
        links = "-P" if (await self.stat(src)).is_dir else "-L"
        staged = posixpath.join(posixpath.dirname(dst), f".copy-{new_id()}")
        await self.make_dir(posixpath.dirname(dst))
        try:
            copied = await self.run(["cp", "-R", links, "--", src, staged])
            if copied.exit_code != 0:
                raise OSError(errno.EIO, copied.stderr.strip())
            await self.move(staged, dst)
        except BaseException:
            with anyio.CancelScope(shield=True), suppress(OSError, WorkspaceError, errors.SandkeeperError):
                await self.remove(staged)
            raise

    async def realpath(self, path: str) -> str:
        """As `os.path.realpath`, by file calls alone, since not every image has a program for it."""
        async with self._using() as sandbox:
            if not path.startswith("/"):
                path = posixpath.join((await sandbox.files.stat(".")).path, path)
            resolved, ahead, links = "/", path.split("/"), 0
            while ahead:
                step = posixpath.normpath(posixpath.join(resolved, ahead.pop(0)))
                target = ""
                if step != resolved:
                    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                        target = (await sandbox.files.stat(step, follow_symlinks=False)).symlink_target
                if not target:
                    resolved = step
                    continue
                if (links := links + 1) > _MAX_LINKS:
                    raise OSError(errno.ELOOP, "too many levels of symbolic links", path)
                ahead[:0] = target.split("/")
                if target.startswith("/"):
                    resolved = "/"
            return resolved


def _require_ours(ref: WorkspaceRef) -> None:
    if ref.provider != _PROVIDER:
        raise ValueError(f"the workspace is of the provider {ref.provider!r}, not {_PROVIDER!r}")


def _entry(path: str, info: FileInfo) -> FileEntry:
    size = info.size if info.type == "file" else None
    return FileEntry(name=posixpath.basename(path), path=path, is_dir=info.type == "directory", size=size)
