"""The entry to the SDK."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self, Unpack

from sandkeeper import errors
from sandkeeper._wire.connection import GIVEN_UP, Connection, Undo
from sandkeeper._wire.decoding import decode
from sandkeeper._wire.encoding import (
    Seconds,
    Size,
    as_bytes,
    byte_count,
    enum_value,
    new_id,
    remote_path,
    strings,
    text_map,
)
from sandkeeper._wire.endpoint import Endpoint
from sandkeeper._wire.transport import AsyncioTransport, Transport
from sandkeeper.aio import builds, events, output
from sandkeeper.aio.events import AsyncEventStream
from sandkeeper.aio.sandbox import AsyncSandbox
from sandkeeper.aio.streams import AsyncStream
from sandkeeper.aio.volumes import AsyncVolumes
from sandkeeper.aio.webhooks import AsyncWebhooks
from sandkeeper.local_server import LocalServer
from sandkeeper.options import (
    BuildOptions,
    CommandLine,
    SandboxOptions,
    build_spec,
    command_spec,
    sandbox_spec,
)
from sandkeeper.records import Event, SandboxState, ServerInfo, Snapshot
from sandkeeper.results import ExecResult
from sandkeeper.v1 import build_pb2, event_pb2, sandbox_pb2
from sandkeeper.v1 import sandbox_service_pb2 as pb
from sandkeeper.v1.server_info_pb2 import GetServerInfoRequest

DEFAULT_RETRY_SECONDS = 60.0

# The create never began, or its connection broke, after which the server destroys the sandbox by itself.
# Any other error, even one about an argument, may come from the start, which leaves a failed sandbox.
_NOTHING_TO_DESTROY = (
    errors.ConnectionFailedError,
    errors.ReadOnlyKeyError,
    errors.SandboxExistsError,
    errors.ServerOutdatedError,
    errors.UnauthenticatedError,
    TypeError,
    ValueError,
)


def _undo_of_create(callers_id: str | None, sent_id: str) -> list[Undo]:
    """An id that the caller chose may name somebody else's sandbox, and no answer says whether it does."""
    return [] if callers_id else [pb.DestroySandboxRequest(sandbox_id=sent_id)]


class AsyncClient:
    """A connection to a server, for any number of tasks of one event loop.

    `address` is HOST:PORT (TLS unless on loopback), https://HOST:PORT, http://HOST:PORT or unix:PATH.
    `ca_file` holds the certificate of a private authority. The defaults are SANDKEEPER_ADDRESS,
    SANDKEEPER_API_KEY and SANDKEEPER_CA_FILE. Once the server has answered, calls that are safe to repeat
    are retried for `retry_for` seconds of its absence.

    With `no_wake`, reading files, sessions and commands neither wakes a sandbox nor keeps it awake, and
    raises `SandboxStoppedError` for one that is stopped. Other calls wake it as usual.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        retry_for: float = DEFAULT_RETRY_SECONDS,
        no_wake: bool = False,
    ) -> None:
        self._attach(AsyncioTransport(Endpoint.resolve(address, api_key, ca_file)), retry_for, no_wake)

    @classmethod
    def _over(cls, transport: Transport, retry_for: float, no_wake: bool = False) -> Self:
        client = cls.__new__(cls)
        client._attach(transport, retry_for, no_wake)
        return client

    def _attach(self, transport: Transport, retry_for: float, no_wake: bool) -> None:
        self._connection = Connection(transport, retry_for, no_wake)
        self.address = transport.endpoint.target
        self.volumes = AsyncVolumes(self._connection)
        self.webhooks = AsyncWebhooks(self._connection)

    @classmethod
    @asynccontextmanager
    async def local(cls, **settings: object) -> AsyncIterator[Self]:
        """A client of a private server, which ends with the block; see `LocalServer`."""
        async with LocalServer(**settings) as server, cls(server.address, api_key="", ca_file="") as client:
            yield client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Ends the calls that are under way. Sandboxes live on, except those of `sandbox` blocks."""
        await self._connection.close()

    async def create_sandbox(
        self,
        sandbox_id: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        wait: bool = True,
        **options: Unpack[SandboxOptions],
    ) -> AsyncSandbox:
        """Creates a sandbox that lasts until it is destroyed. The same id and options find it again.

        If the call is given up, the sandbox is destroyed, unless there is a `sandbox_id` to find it by.
        """
        request = pb.CreateSandboxRequest(
            sandbox_id=sandbox_id or new_id(),
            spec=sandbox_spec(options),
            labels=text_map("labels", labels),
            no_wait=not wait,
        )
        async with self._connection.undoing_if_given_up(_undo_of_create(sandbox_id, request.sandbox_id)):
            response = await self._connection.call(self._connection.sandboxes.CreateSandbox, request)
        return AsyncSandbox(self._connection, response.sandbox)

    @asynccontextmanager
    async def sandbox(
        self,
        sandbox_id: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[SandboxOptions],
    ) -> AsyncIterator[AsyncSandbox]:
        """A sandbox that is destroyed when the block ends, however it ends."""
        chosen_id = sandbox_id or new_id()
        sandbox: AsyncSandbox | None = None
        failure: BaseException | None = None

        async def destroy() -> None:
            if sandbox:
                await sandbox.destroy()
            elif isinstance(failure, _NOTHING_TO_DESTROY + GIVEN_UP):
                return
            elif not sandbox_id:
                await self.destroy_sandbox(chosen_id)
            elif isinstance(failure, errors.SandkeeperError):
                await self._destroy_if_failed_with(chosen_id, failure)

        async with self._connection.finishing_with(destroy):
            try:
                async with self._connection.undoing_if_given_up(_undo_of_create(sandbox_id, chosen_id)):
                    sandbox = await self.create_sandbox(chosen_id, labels=labels, **options)
            except BaseException as error:
                failure = error
                raise
            yield sandbox

    async def _destroy_if_failed_with(self, sandbox_id: str, failure: errors.SandkeeperError) -> None:
        """An id that the caller chose may name somebody else's sandbox."""
        with suppress(errors.SandboxNotFoundError, errors.InvalidArgumentError):
            found = await self.get_sandbox(sandbox_id)
            cause = found.info.state_message
            if found.info.state == "failed" and cause and cause in failure.message:
                await found.destroy()

    async def get_sandbox(self, sandbox_id: str) -> AsyncSandbox:
        request = pb.GetSandboxRequest(sandbox_id=sandbox_id)
        response = await self._connection.call(self._connection.sandboxes.GetSandbox, request)
        return AsyncSandbox(self._connection, response.sandbox)

    async def list_sandboxes(
        self, *, labels: Mapping[str, str] | None = None, states: Sequence[SandboxState] | None = None
    ) -> list[AsyncSandbox]:
        """The sandboxes that have all of `labels` and are in one of `states`."""
        numbers = [enum_value(sandbox_pb2.SandboxState, "state", state) for state in strings(states)]
        request = pb.ListSandboxesRequest(labels=text_map("labels", labels), states=numbers)
        pages = self._connection.pages(self._connection.sandboxes.ListSandboxes, request)
        return [AsyncSandbox(self._connection, sandbox) async for page in pages for sandbox in page.sandboxes]

    async def destroy_sandbox(self, sandbox_id: str) -> None:
        """Removes whichever sandbox has the id. If none has, that is no error."""
        request = pb.DestroySandboxRequest(sandbox_id=sandbox_id)
        await self._connection.call(self._connection.sandboxes.DestroySandbox, request)

    async def destroy_sandboxes(self, *, labels: Mapping[str, str]) -> list[str]:
        """Removes the sandboxes that have all of `labels`, and returns their ids.

        If one cannot be removed, the others still are, and then its error is raised.
        """
        if not labels:
            raise ValueError("labels is empty, and so would match every sandbox")
        destroyed, failures = [], []
        for sandbox in await self.list_sandboxes(labels=labels):
            try:
                await sandbox.destroy()
                destroyed.append(sandbox.id)
            except errors.ConnectionFailedError:
                raise
            except errors.SandkeeperError as error:
                failures.append(error)
        if failures:
            failures[0].add_note(f"Sandboxes destroyed: {len(destroyed)}; failed: {len(failures)}")
            raise failures[0]
        return destroyed

    async def run_once(
        self,
        command: CommandLine,
        *,
        files: Mapping[str, str | bytes] | None = None,
        stdin: str | bytes = b"",
        timeout: Seconds | None = None,
        max_output_bytes: Size | None = None,
        clean_env: bool = False,
        **options: Unpack[SandboxOptions],
    ) -> ExecResult:
        """Writes `files` and runs one command in a throw-away sandbox, in one call that is never retried.

        The input must fit one request, and by default the last 256 KiB of each output are returned.
        """
        request = pb.RunOnceRequest(
            spec=sandbox_spec(options),
            files=[
                pb.InputFile(path=remote_path(path), data=as_bytes(data))
                for path, data in (files or {}).items()
            ],
            command=command_spec(command, {"timeout": timeout, "clean_env": clean_env}, as_bytes(stdin)),
            max_output_bytes=byte_count("max_output_bytes", max_output_bytes),
        )
        return output.captured(await self._connection.call_once(self._connection.sandboxes.RunOnce, request))

    async def build(
        self,
        directory: str | os.PathLike[str],
        *,
        snapshot_id: str | None = None,
        dockerfile: str | os.PathLike[str] | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        no_cache: bool = False,
        labels: Mapping[str, str] | None = None,
        on_output: Callable[[str], object] | None = None,
        **options: Unpack[BuildOptions],
    ) -> Snapshot:
        """Builds a Dockerfile into a snapshot, for `sandbox(snapshot_id=...)`. Unchanged steps do not run.

        `dockerfile` is a path like any other, and is DIRECTORY/Dockerfile by default. The result replaces an
        earlier build's with the same `snapshot_id`. Without an id, the same build gives the same snapshot.
        `on_output` is given the build's log, piece by piece. A step that fails raises `BuildFailedError`.
        """
        request = build_pb2.BuildSnapshotRequest(
            snapshot_id=snapshot_id or "",
            build_args=text_map("build_args", build_args),
            target=target or "",
            no_cache=no_cache,
            labels=text_map("labels", labels),
            spec=build_spec(options),
        )
        return await builds.build(self._connection, Path(directory), dockerfile, request, on_output)

    async def list_snapshots(
        self, *, sandbox_id: str | None = None, labels: Mapping[str, str] | None = None
    ) -> list[Snapshot]:
        request = pb.ListSnapshotsRequest(sandbox_id=sandbox_id or "", labels=text_map("labels", labels))
        pages = self._connection.pages(self._connection.sandboxes.ListSnapshots, request)
        return [decode(Snapshot, snapshot) async for page in pages for snapshot in page.snapshots]

    async def delete_snapshot(self, snapshot_id: str) -> None:
        """Deletes a snapshot. Sandboxes that were made from it keep their files."""
        request = pb.DeleteSnapshotRequest(snapshot_id=snapshot_id)
        await self._connection.call_once(self._connection.sandboxes.DeleteSnapshot, request)

    def events(
        self,
        *,
        sandbox_id: str | None = None,
        event_types: Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        cursor: str | None = None,
        limit: int | None = None,
        newest_first: bool = False,
    ) -> AsyncStream[Event]:
        """The events so far, or those after `cursor`, fetched page by page."""
        request = event_pb2.ListLifecycleEventsRequest(
            sandbox_id=sandbox_id or "",
            event_types=strings(event_types),
            labels=text_map("labels", labels),
            cursor=cursor or "",
            newest_first=newest_first,
        )
        return AsyncStream(events.history(self._connection, request, limit))

    def watch_events(
        self,
        *,
        sandbox_id: str | None = None,
        event_types: Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        cursor: str | None = None,
        from_beginning: bool = False,
    ) -> AsyncEventStream:
        """Events as they happen, with no gap or repeat, however long the server is away.

        It begins after `cursor`; without one, at the oldest event kept if `from_beginning`, or else now.
        """
        request = event_pb2.WatchLifecycleEventsRequest(
            sandbox_id=sandbox_id or "",
            event_types=strings(event_types),
            labels=text_map("labels", labels),
            cursor=cursor or "",
            from_beginning=from_beginning and not cursor,
        )
        return AsyncEventStream(events.watch(self._connection, request))

    async def server_info(self) -> ServerInfo:
        """The server's version, its providers with what each can do, and its limits."""
        response = await self._connection.call(
            self._connection.sandboxes.GetServerInfo, GetServerInfoRequest()
        )
        return decode(ServerInfo, response)
