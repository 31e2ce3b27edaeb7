"""The handle on one sandbox."""

import hashlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Unpack

from sandkeeper._wire.connection import Connection
from sandkeeper._wire.deadlines import deadline
from sandkeeper._wire.decoding import decode
from sandkeeper._wire.encoding import Seconds, Text, count, duration, new_id, text, text_map
from sandkeeper.aio import logs
from sandkeeper.aio.code import AsyncCodeRunner
from sandkeeper.aio.commands import AsyncCommand, AsyncCommandRunner
from sandkeeper.aio.files import AsyncFiles
from sandkeeper.aio.sessions import AsyncSession, delete_session
from sandkeeper.aio.streams import AsyncStream
from sandkeeper.aio.target import Target
from sandkeeper.errors import UidChangedError
from sandkeeper.options import SandboxChanges, update_request
from sandkeeper.records import Health, LogEntry, SandboxInfo, Snapshot, Usage
from sandkeeper.v1 import sandbox_pb2
from sandkeeper.v1 import sandbox_service_pb2 as pb
from sandkeeper.v1 import session_service_pb2 as session_pb

_MAX_FORKS = 256


class AsyncSandbox(AsyncCommandRunner, AsyncCodeRunner):
    """An isolated Linux environment. Commands and file access wake it if it has stopped."""

    def __init__(self, connection: Connection, record: sandbox_pb2.Sandbox) -> None:
        super().__init__(Target(connection, record.sandbox_id), session_id="")
        self._target.observe(record)
        self._uid = record.uid
        self._rpc = connection.sandboxes
        self.id = record.sandbox_id
        self.info = decode(SandboxInfo, record)
        """As of the last call that returned it; see `refresh`."""
        self.files = AsyncFiles(connection, self.id)

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    async def refresh(self) -> SandboxInfo:
        """Reads the sandbox's state, without waking it."""
        request = pb.GetSandboxRequest(sandbox_id=self.id)
        return self._observe((await self._connection.call(self._rpc.GetSandbox, request)).sandbox)

    async def update(self, **changes: Unpack[SandboxChanges]) -> SandboxInfo:
        """Replaces the settings that are given, whether or not the sandbox runs. None clears one."""
        request = update_request(changes)
        request.sandbox_id, request.if_uid = self.id, self._uid
        return self._observe((await self._connection.call(self._rpc.UpdateSandbox, request)).sandbox)

    async def start(self, *, wait: bool = True, allow_rollback: bool = False) -> SandboxInfo:
        """Wakes the sandbox. If its latest files are lost, `allow_rollback` accepts older ones."""
        request = pb.StartSandboxRequest(sandbox_id=self.id, no_wait=not wait, allow_rollback=allow_rollback)
        return self._observe((await self._connection.call(self._rpc.StartSandbox, request)).sandbox)

    async def stop(self, *, grace_period: Seconds | None = None) -> SandboxInfo:
        """Ends the sandbox's processes, and keeps its files and the state of its shells."""
        request = pb.StopSandboxRequest(
            sandbox_id=self.id, grace_period=duration("grace_period", grace_period), if_uid=self._uid
        )
        return self._observe((await self._connection.call(self._rpc.StopSandbox, request)).sandbox)

    async def destroy(self) -> None:
        """Removes the sandbox and its files, but never a later one with the same id. It may be repeated."""
        request = pb.DestroySandboxRequest(sandbox_id=self.id, if_uid=self._uid)
        with suppress(UidChangedError):
            await self._connection.call(self._rpc.DestroySandbox, request)

    async def check_health(self) -> Health:
        request = pb.CheckSandboxHealthRequest(sandbox_id=self.id)
        return decode(Health, await self._connection.call(self._rpc.CheckSandboxHealth, request))

    async def usage(self) -> Usage:
        request = pb.GetSandboxUsageRequest(sandbox_id=self.id)
        return decode(Usage, await self._connection.call(self._rpc.GetSandboxUsage, request))

    async def create_snapshot(
        self, snapshot_id: str | None = None, *, labels: Mapping[str, str] | None = None
    ) -> Snapshot:
        """Saves the files without stopping the sandbox. `restore` and the option `snapshot_id` take it."""
        request = pb.CreateSnapshotRequest(
            sandbox_id=self.id, snapshot_id=snapshot_id or new_id(), labels=text_map("labels", labels)
        )
        return decode(Snapshot, (await self._connection.call(self._rpc.CreateSnapshot, request)).snapshot)

    async def fork(
        self, count: int = 1, *, labels: Mapping[str, str] | None = None, fork_id: str | None = None
    ) -> list["AsyncSandbox"]:
        """Running copies, with this sandbox's spec, secrets, files, shell state and services: all or none.

        They last until they are destroyed. The same `fork_id` finds them again. If the call is given up,
        they are destroyed, unless there is a `fork_id` to find them by.
        """
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ValueError(f"count must be a whole number from 1, not {count!r}")
        request = pb.ForkSandboxRequest(
            sandbox_id=self.id, count=count, labels=text_map("labels", labels), fork_id=fork_id or new_id()
        )
        # An id that the caller chose may name somebody else's copies.
        async with self._connection.undoing_if_given_up([] if fork_id else _destroys_of_copies(request)):
            response = await self._connection.call(self._rpc.ForkSandbox, request)
        return [AsyncSandbox(self._connection, record) for record in response.sandboxes]

    async def restore(self, snapshot_id: str | Snapshot) -> SandboxInfo:
        """Ends the processes, and puts back a snapshot's files and shell state. The id and URLs stay."""
        request = pb.RestoreSandboxRequest(
            sandbox_id=self.id,
            snapshot_id=snapshot_id.snapshot_id if isinstance(snapshot_id, Snapshot) else snapshot_id,
            restore_id=new_id(),
            if_uid=self._uid,
        )
        return self._observe((await self._connection.call(self._rpc.RestoreSandbox, request)).sandbox)

    async def expose_port(self, port: int) -> str:
        """Returns an unguessable URL for HTTP and WebSockets. Whoever knows it can use the port."""
        request = pb.ExposePortRequest(sandbox_id=self.id, port=count("port", port))
        return (await self._connection.call(self._rpc.ExposePort, request)).url

    async def unexpose_port(self, port: int) -> None:
        await self._connection.call(
            self._rpc.UnexposePort, pb.UnexposePortRequest(sandbox_id=self.id, port=count("port", port))
        )

    async def wait_for_port(
        self,
        port: int,
        *,
        http_path: str | None = None,
        command_id: str | None = None,
        timeout: Seconds | None = 60,
    ) -> None:
        """Returns once the port accepts a connection, or a GET of `http_path` has a status below 400.

        If the command `command_id` ends first, `CommandExitedError` has the end of its output. After
        `timeout`, `DeadlineExceededError` says how the last attempt failed.
        """
        request = pb.WaitForPortRequest(
            sandbox_id=self.id,
            port=count("port", port),
            http_path=text("http_path", http_path),
            command_id=text("command_id", command_id),
        )
        with nullcontext() if timeout is None else deadline(timeout):
            await self._connection.call(self._rpc.WaitForPort, request)

    async def logs(self, tail: int = 100) -> list[LogEntry]:
        """The last lines of the sandbox's log, oldest first."""
        return await logs.last(self._connection, self.id, tail)

    def stream_logs(
        self, *, tail: int | None = 100, cursor: str | None = None, follow: bool = True
    ) -> AsyncStream[LogEntry]:
        """The last `tail` lines (None is all), or those after `cursor`, then new ones until a destroy."""
        return AsyncStream(logs.stream(self._connection, self.id, tail, cursor, follow))

    async def create_session(
        self,
        session_id: str | None = None,
        *,
        cwd: Text | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> AsyncSession:
        request = session_pb.CreateSessionRequest(
            sandbox_id=self.id,
            session_id=session_id or new_id(),
            cwd=text("cwd", cwd),
            env=text_map("env", env),
            user=text("user", user),
        )
        response = await self._connection.call(self._connection.sessions.CreateSession, request)
        return AsyncSession(self._target, response.session)

    @asynccontextmanager
    async def session(
        self, *, cwd: Text | None = None, env: Mapping[str, str] | None = None, user: str | None = None
    ) -> AsyncIterator[AsyncSession]:
        """A new session, which is deleted with all its processes when the block ends."""
        session_id = new_id()
        # A create that is cancelled may already have made it.
        async with self._connection.finishing_with(lambda: delete_session(self._target, session_id)):
            yield await self.create_session(session_id, cwd=cwd, env=env, user=user)

    async def get_session(self, session_id: str) -> AsyncSession:
        request = session_pb.GetSessionRequest(sandbox_id=self.id, session_id=session_id)
        response = await self._connection.call(self._connection.sessions.GetSession, request)
        return AsyncSession(self._target, response.session)

    async def list_sessions(self) -> list[AsyncSession]:
        request = session_pb.ListSessionsRequest(sandbox_id=self.id)
        pages = self._connection.pages(self._connection.sessions.ListSessions, request)
        return [AsyncSession(self._target, session) async for page in pages for session in page.sessions]

    async def get_command(self, command_id: str) -> AsyncCommand:
        request = session_pb.GetCommandRequest(sandbox_id=self.id, command_id=command_id)
        response = await self._connection.call(self._connection.sessions.GetCommand, request)
        return AsyncCommand(self._target, response.command)

    async def list_commands(self, *, session_id: str | None = None) -> list[AsyncCommand]:
        """The commands that the sandbox remembers, oldest first."""
        request = session_pb.ListCommandsRequest(sandbox_id=self.id, session_id=session_id or "")
        pages = self._connection.pages(self._connection.sessions.ListCommands, request)
        return [AsyncCommand(self._target, command) async for page in pages for command in page.commands]

    def _observe(self, record: sandbox_pb2.Sandbox) -> SandboxInfo:
        self._target.observe(record)
        self.info = decode(SandboxInfo, record)
        return self.info


def _destroys_of_copies(fork: pb.ForkSandboxRequest) -> list[pb.DestroySandboxRequest]:
    """Works out the copies' ids from the fork's, as docs/forks.md says."""
    digest = hashlib.sha256(f'["{fork.fork_id}"]'.encode()).hexdigest()[:20]
    return [
        pb.DestroySandboxRequest(sandbox_id=f"fork-{digest}-{number}")
        for number in range(min(fork.count, _MAX_FORKS))
    ]
