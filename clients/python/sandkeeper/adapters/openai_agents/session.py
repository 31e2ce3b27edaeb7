"""One session of the OpenAI Agents SDK, in one sandbox. The base class applies manifests and snapshots."""

import asyncio
import io
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Literal, cast
from urllib.parse import urlsplit

from agents.sandbox import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.errors import (
    ExecNonZeroError,
    ExecTimeoutError,
    ExecTransportError,
    ExposedPortUnavailableError,
    MountConfigError,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
    WorkspaceStartError,
    WorkspaceStopError,
)
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState
from agents.sandbox.session.pty_types import PtyExecUpdate

from sandkeeper import AsyncSandbox, errors
from sandkeeper._wire.deadlines import cleanup_deadline
from sandkeeper._wire.transport import finish_task
from sandkeeper.adapters.leases import Leases
from sandkeeper.adapters.openai_agents.processes import Processes
from sandkeeper.archives.unpacking import read_members

_SESSION_LABEL = "openai-agents-session"
# The base class runs these for a manifest's users and groups.
_NEEDING_ROOT = ("groupadd", "useradd", "usermod", "chgrp")
_EMPTY_ARCHIVE = bytes(tarfile.RECORDSIZE)


class SandkeeperSessionState(SandboxSessionState):
    type: Literal["sandkeeper"] = "sandkeeper"
    sandbox_id: str = ""
    """Empty until the session first starts."""


class SandkeeperSandboxSession(BaseSandboxSession):
    state: SandkeeperSessionState

    def __init__(self, state: SandkeeperSessionState, leases: Leases, *, keep: bool) -> None:
        if state.manifest.mount_targets() or any(g.host_path for g in state.manifest.extra_path_grants):
            raise MountConfigError(
                message="Sandkeeper does not take a manifest's mounts or host paths; "
                "give `mounts` to SandkeeperSandboxClient"
            )
        self.state = state
        self._leases = leases
        self._keep = keep
        self._sandbox: AsyncSandbox | None = None
        self._environment: dict[str, str] = {}
        self._processes = Processes()

    @property
    def sandbox(self) -> AsyncSandbox:
        if self._sandbox is None:
            raise RuntimeError("the session is not started; use `async with session`")
        return self._sandbox

    async def start(self) -> None:
        try:
            await super().start()
        except BaseException:
            # `async with` does not close a session that failed to start.
            with suppress(WorkspaceStopError):
                await self._shutdown_backend()
            raise

    async def _ensure_backend_started(self) -> None:
        self._environment = await self.state.manifest.environment.resolve()
        self._sandbox = await self._find_own_sandbox()
        self._set_start_state_preserved(self._sandbox is not None)
        if self._sandbox is not None:
            await self._leases.renew(self._sandbox)
            return
        labels = {_SESSION_LABEL: str(self.state.session_id)}
        self._sandbox = await self._leases.create(labels, workdir=self.state.manifest.root)
        self.state.sandbox_id, self.state.workspace_root_ready = self._sandbox.id, False

    async def _find_own_sandbox(self) -> AsyncSandbox | None:
        """A state that names any other sandbox must not get to use it, or to destroy it."""
        if self.state.sandbox_id:
            with suppress(errors.SandboxNotFoundError):
                found = await self._leases.find(self.state.sandbox_id)
                if found.info.labels.get(_SESSION_LABEL) == str(self.state.session_id):
                    return found
        return None

    def _wrap_start_error(self, error: Exception) -> Exception:
        if not isinstance(error, errors.SandkeeperError):
            return error
        return WorkspaceStartError(
            path=self._workspace_root_path(), message=str(error), cause=error, retryable=_may_pass(error)
        )

    async def running(self) -> bool:
        """One that has stopped for idleness counts, since any use wakes it."""
        if self._sandbox is not None:
            with suppress(errors.SandboxNotFoundError):
                await self._sandbox.refresh()
                return True
        return False

    async def _shutdown_backend(self) -> None:
        try:
            with cleanup_deadline():
                await finish_task(self._release())
        except errors.SandkeeperError as error:
            raise WorkspaceStopError(
                path=self._workspace_root_path(), cause=error, retryable=_may_pass(error)
            ) from error

    async def _release(self) -> None:
        if self._sandbox is None:
            return
        # A start that failed must not cost the work of earlier runs, nor keep a sandbox that has none.
        failed_to_resume = self._workspace_incomplete and self._workspace_state_preserved_on_start()
        with suppress(errors.SandboxNotFoundError):
            if failed_to_resume or (self._keep and self.state.workspace_root_ready):
                await self._leases.renew(self._sandbox)
                await self._sandbox.stop()
            else:
                await self._sandbox.destroy()
        self._sandbox = None

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        """The base class would put `sudo` before the command, which only some sandboxes allow."""
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        return await self._exec_internal(*argv, timeout=timeout, user=_name(user))

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None, user: str | None = None
    ) -> ExecResult:
        argv = [str(part) for part in command]
        with _running(command):
            result = await self.sandbox.exec(argv, secret_env=self._environment, timeout=timeout, user=user)
        if result.outcome == "timed_out":
            raise ExecTimeoutError(command=command, timeout_s=timeout)
        if result.exit_code is None:
            raise ExecTransportError(command=command, message=f"the command {result.describe()}")
        stderr = result.stderr_bytes or result.start_error.encode()
        if result.truncated:
            stderr += b"\n[Earlier output was dropped.]\n"
        return ExecResult(stdout=result.stdout_bytes, stderr=stderr, exit_code=result.exit_code)

    async def _exec_checked_nonzero(self, *command: str | Path) -> ExecResult:
        if command[0] not in _NEEDING_ROOT:
            return await super()._exec_checked_nonzero(*command)
        with _running(command):
            # With `clean_env`, root runs no program that the agent could have put on the PATH.
            done = await self.sandbox.exec([str(part) for part in command], user="root", clean_env=True)
        stderr = done.stderr_bytes or done.start_error.encode()
        result = ExecResult(stdout=done.stdout_bytes, stderr=stderr, exit_code=0 if done.ok else 1)
        if not done.ok:
            raise ExecNonZeroError(result, command=command)
        return result

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        with _running(command):
            return await self._processes.start(
                self.sandbox,
                self._prepare_exec_command(*command, shell=shell, user=None),
                secret_env=self._environment,
                user=_name(user),
                timeout=timeout,
                tty=tty,
                wait=10 if yield_time_s is None else yield_time_s,
                max_tokens=max_output_tokens,
            )

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        with _running(("write_stdin",)):
            return await self._processes.write(
                session_id, chars, wait=yield_time_s or 0, max_tokens=max_output_tokens
            )

    async def pty_terminate_all(self) -> None:
        if self._sandbox is not None:
            await self._processes.kill_all(self._sandbox)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        try:
            url = urlsplit(await self.sandbox.expose_port(port))
        except errors.SandkeeperError as error:
            raise ExposedPortUnavailableError(
                port=port, exposed_ports=self.state.exposed_ports, reason="backend_unavailable", cause=error
            ) from error
        tls = url.scheme == "https"
        return ExposedPortEndpoint(host=url.hostname or "", port=url.port or (443 if tls else 80), tls=tls)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        """Links are followed in the sandbox, so that none leads a file tool out of the workspace."""
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        target = await self._validate_path_access(path)
        with _reading(path):
            return io.BytesIO(await self.sandbox.files.as_user(_name(user)).read_bytes(target.as_posix()))

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        target = await self._validate_path_access(path)
        with _reading(path):
            return await self.sandbox.files.read_bytes(target.as_posix(), length=max_bytes)

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        await self._write_new_file(path, data, user=user)

    async def _write_new_file(
        self, path: Path, data: io.IOBase, *, user: str | User | None = None, owner_only: bool = False
    ) -> None:
        target = await self._validate_path_access(path, for_write=True)
        files = self.sandbox.files.as_user(_name(user))
        with _writing(path):
            await files.write(target.as_posix(), data, mode=0o600 if owner_only else None)

    def _workspace_resume_mount_skip_relpaths(self) -> set[Path]:
        """A resume empties the workspace but for these, so a volume or a host's directory must be here."""
        root = self._workspace_root_path()
        mounted = [Path(mount.path) for mount in self.sandbox.info.spec.mounts]
        if any(root.is_relative_to(path) for path in mounted):
            return {Path()}
        return {path.relative_to(root) for path in mounted if path.is_relative_to(root)}

    async def _persist_snapshot(self) -> None:
        # A session may be closed twice, or without a start.
        if self._sandbox is not None:
            await super()._persist_snapshot()

    async def persist_workspace(self) -> io.IOBase:
        root = self._workspace_root_path()
        skipped = self._persist_workspace_skip_relpaths() | self._workspace_resume_mount_skip_relpaths()
        if Path() in skipped:
            return io.BytesIO(_EMPTY_ARCHIVE)
        with _reading(root), tempfile.TemporaryFile() as whole:
            async with self.sandbox.files.download_archive(root.as_posix()) as pieces:
                async for piece in pieces:
                    await asyncio.to_thread(whole.write, piece)
            whole.seek(0)
            return await asyncio.to_thread(_without, whole, skipped, from_sandbox=True)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root, mounted = self._workspace_root_path(), self._workspace_resume_mount_skip_relpaths()
        copying = asyncio.to_thread(_without, cast(IO[bytes], data), mounted, from_sandbox=False)
        with _writing(root), await copying as archive:
            await self.sandbox.files.upload_archive(archive, root.as_posix())


def _without(archive: IO[bytes], skipped: set[Path], *, from_sandbox: bool) -> io.IOBase:
    """A copy without those trees, and without FIFOs, which other clients would refuse to restore."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with tarfile.open(fileobj=copy, mode="w") as target:

        def take(source: tarfile.TarFile, entry: tarfile.TarInfo) -> None:
            path = Path(entry.name)
            if not entry.isdev() and skipped.isdisjoint((path, *path.parents)):
                target.addfile(entry, source.extractfile(entry) if entry.isfile() else None)

        if from_sandbox:
            read_members(archive, take)
        else:
            # Another client may have compressed its snapshot, and a store may give it only as a stream.
            with tarfile.open(fileobj=archive, mode="r|*") as source:
                for entry in source:
                    take(source, entry)
    copy.seek(0)
    return cast(io.IOBase, copy)


def _name(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user


def _may_pass(error: Exception) -> bool:
    passing = (errors.UnavailableError, errors.ResourceExhaustedError, errors.AbortedError, TimeoutError)
    return isinstance(error, passing)


@contextmanager
def _running(command: tuple[str | Path, ...]) -> Iterator[None]:
    try:
        yield
    except errors.SandkeeperError as error:
        raise ExecTransportError(
            command=command, message=str(error), cause=error, retryable=_may_pass(error)
        ) from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except errors.SandboxFileNotFoundError as error:
        raise WorkspaceReadNotFoundError(path=path, cause=error) from error
    except (errors.SandkeeperError, tarfile.TarError) as error:
        raise WorkspaceArchiveReadError(path=path, cause=error, retryable=_may_pass(error)) from error


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (errors.SandkeeperError, tarfile.TarError) as error:
        raise WorkspaceArchiveWriteError(
            path=path, message=str(error), cause=error, retryable=_may_pass(error)
        ) from error
