"""Running commands, and the handle on one that runs in the background."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Unpack

from sandkeeper._wire.connection import GIVEN_UP, Retries
from sandkeeper._wire.deadlines import deadline
from sandkeeper._wire.decoding import decode
from sandkeeper._wire.encoding import (
    Data,
    Seconds,
    Size,
    as_seconds,
    byte_count,
    check_data,
    count,
    new_id,
    wrong_type,
)
from sandkeeper.aio import output, stdin
from sandkeeper.aio.output import DEFAULT_MAX_OUTPUT_BYTES, Capture, Progress
from sandkeeper.aio.streams import AsyncCommandStream
from sandkeeper.aio.target import Target
from sandkeeper.errors import DeadlineExceededError, OffsetOutOfRangeError, StdinClosedError
from sandkeeper.options import CommandLine, CommandOptions, command_spec
from sandkeeper.records import CommandInfo
from sandkeeper.results import ExecResult
from sandkeeper.v1 import command_pb2
from sandkeeper.v1 import session_service_pb2 as pb

_LAST_LOOK_SECONDS = 2
_UNARY_OUTPUT_BYTES = 256 * 1024


class AsyncCommand:
    """A command in a sandbox. It goes on without this handle, and `get_command` gives another."""

    def __init__(self, target: Target, record: command_pb2.Command) -> None:
        self._target = target
        self._connection = target.connection
        self.id = record.command_id
        self.info = decode(CommandInfo, record)
        """As of the last call that returned it; see `refresh`."""

    def __repr__(self) -> str:
        return f"<Command {self.id}>"

    async def refresh(self) -> CommandInfo:
        request = pb.GetCommandRequest(sandbox_id=self._target.sandbox_id, command_id=self.id)
        response = await self._connection.call(self._connection.sessions.GetCommand, request)
        self.info = decode(CommandInfo, response.command)
        return self.info

    async def wait(
        self, *, timeout: Seconds | None = None, max_output_bytes: Size = DEFAULT_MAX_OUTPUT_BYTES
    ) -> ExecResult:
        """Waits for the end, and returns the output that the sandbox still has. Giving up kills nothing.

        If the command still runs after `timeout`, it raises `DeadlineExceededError`, a `TimeoutError`.
        """
        limit = byte_count("max_output_bytes", max_output_bytes)
        if timeout is not None:
            seconds = as_seconds("timeout", timeout)
            with suppress(DeadlineExceededError), deadline(seconds):
                return await self._collect(limit)
            # A short timeout can pass before the result of a command that has ended arrives.
            with deadline(_LAST_LOOK_SECONDS):
                if (await self.refresh()).result is None:
                    raise DeadlineExceededError(f"the command {self.id} is still running after {seconds:g} s")
        return await self._collect(limit)

    async def _collect(self, limit: int) -> ExecResult:
        capture, offset = Capture(limit), 0
        while True:
            try:
                return await capture.read(self.id, self._follow(offset))
            except OffsetOutOfRangeError as error:
                capture, offset = Capture(limit), int(error.metadata["offset"])
                capture.truncated = True

    def stream(self, *, offset: int = 0) -> AsyncCommandStream:
        """Replays the output from `offset`, then follows it.

        It never slows the command: a reader that falls behind what the sandbox keeps gets
        `OffsetOutOfRangeError`, whose `metadata["offset"]` is where to go on.
        """
        return AsyncCommandStream(self.id, output.pieces(self._follow(offset)))

    async def write_stdin(self, data: Data = b"", *, close: bool = False) -> None:
        """Waits while the command is not reading. It needs `open_stdin` or a terminal, and one writer."""
        check_data("data", data)
        await stdin.write(self._target, self.id, data, close=close, offset=None)

    async def resize(self, rows: int, columns: int) -> None:
        request = pb.ResizeTerminalRequest(
            sandbox_id=self._target.sandbox_id, command_id=self.id, rows=rows, columns=columns
        )
        await self._connection.call(self._connection.sessions.ResizeTerminal, request)

    async def kill(self, signal: int | None = None) -> CommandInfo:
        """Ends the command and its descendants, or only sends them the Linux signal of that number."""
        request = pb.KillCommandRequest(
            sandbox_id=self._target.sandbox_id, command_id=self.id, signal=count("signal", signal)
        )
        call = self._connection.call_once if signal else self._connection.call
        self.info = decode(CommandInfo, (await call(self._connection.sessions.KillCommand, request)).command)
        return self.info

    async def _follow(self, offset: int) -> AsyncGenerator[Progress, None]:
        request = pb.StreamCommandRequest(
            sandbox_id=self._target.sandbox_id, command_id=self.id, offset=offset
        )
        responses = self._connection.stream(
            self._connection.sessions.StreamCommand, request, Retries(self._connection)
        )
        yield None
        async with aclosing(responses):
            async for response in responses:
                if response.HasField("output"):
                    request.offset = response.output.next_offset
                    yield response.output
                elif response.HasField("result"):
                    yield response.result
                    return


class AsyncCommandRunner:
    """Runs commands in one session. A sandbox runs them in its default session."""

    def __init__(self, target: Target, session_id: str) -> None:
        self._target = target
        self._connection = target.connection
        self._session_id = session_id

    async def exec(
        self,
        command: CommandLine,
        *,
        max_output_bytes: Size = DEFAULT_MAX_OUTPUT_BYTES,
        **options: Unpack[CommandOptions],
    ) -> ExecResult:
        """Runs a command to its end. One that fails is a result, not an exception; see `ExecResult.check`.

        A script leaves its directory, variables and functions for the next. Past `max_output_bytes`, the end
        of each output is kept. If the call is cancelled or passes its deadline, the command is killed.
        """
        limit = byte_count("max_output_bytes", max_output_bytes)
        capture = Capture(limit)
        request, streamed_input = self._stream_request(command, None, options)
        if streamed_input is not None or limit > _UNARY_OUTPUT_BYTES:
            request.accept_whole = True
            return await capture.read(request.command_id, self._run(request, streamed_input))
        whole = pb.ExecRequest(
            sandbox_id=request.sandbox_id,
            session_id=request.session_id,
            command_id=request.command_id,
            command=request.command,
            max_output_bytes=limit,
        )
        return output.captured(await self._target.call(self._connection.sessions.Exec, whole))

    def stream(
        self,
        command: CommandLine,
        *,
        terminal: tuple[int, int] | None = None,
        **options: Unpack[CommandOptions],
    ) -> AsyncCommandStream:
        """As `exec`, but yields the output as it comes. A slow reader slows the command and loses nothing.

        Closing the stream early kills the command. `terminal` is (rows, columns).
        """
        request, streamed_input = self._stream_request(command, terminal, options)
        return AsyncCommandStream(request.command_id, output.pieces(self._run(request, streamed_input)))

    async def spawn(
        self,
        command: CommandLine,
        *,
        open_stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        daemon: bool = False,
        service: bool = False,
        **options: Unpack[CommandOptions],
    ) -> AsyncCommand:
        """Starts a command in the background, and returns once it has taken any `stdin`.

        A script starts from a copy of the session's state. The command keeps the sandbox awake unless it is
        a `daemon`. `open_stdin` keeps the input open for `write_stdin`. `terminal` is (rows, columns).
        A `service` is a daemon that is started again after each wake and in forks, until it is killed.
        If the call is given up, the command is killed: with a `command_id`, only while its input is sent.
        """
        inline_input, streamed_input = stdin.split(options.get("stdin"))
        if service and streamed_input is not None:
            raise ValueError("a service's stdin is stored with it, so it must be short text or bytes")
        request = pb.StartCommandRequest(
            sandbox_id=self._target.sandbox_id,
            session_id=self._session_id,
            command_id=options.get("command_id") or new_id(),
            command=command_spec(command, options, inline_input),
            open_stdin=open_stdin or streamed_input is not None,
            terminal=_terminal(terminal),
            daemon=daemon,
            service=service,
        )
        kill = pb.KillCommandRequest(sandbox_id=request.sandbox_id, command_id=request.command_id)
        # An id that the caller chose may name a command that another call started.
        async with self._connection.undoing_if_given_up([] if options.get("command_id") else [kill]):
            response = await self._target.call(self._connection.sessions.StartCommand, request)
        started = AsyncCommand(self._target, response.command)
        if streamed_input is not None:
            # Whoever started it, it would wait for ever for the rest of its input.
            async with self._connection.undoing_if_given_up([kill]):
                try:
                    with suppress(StdinClosedError):
                        close = not (open_stdin or terminal)
                        await stdin.write(self._target, started.id, streamed_input, close=close, offset=0)
                except BaseException as error:
                    if not isinstance(error, GIVEN_UP):
                        await self._connection.clean_up(started.kill(), error)
                    raise
        return started

    def _stream_request(
        self, command: CommandLine, terminal: tuple[int, int] | None, options: CommandOptions
    ) -> tuple[pb.StreamExecRequest, Data | None]:
        inline_input, streamed_input = stdin.split(options.get("stdin"))
        request = pb.StreamExecRequest(
            sandbox_id=self._target.sandbox_id,
            session_id=self._session_id,
            command_id=options.get("command_id") or new_id(),
            command=command_spec(command, options, inline_input),
            open_stdin=streamed_input is not None,
            terminal=_terminal(terminal),
        )
        return request, streamed_input

    async def _run(
        self, request: pb.StreamExecRequest, streamed_input: Data | None
    ) -> AsyncGenerator[Progress, None]:
        feeder = None
        responses = self._target.stream(self._connection.sessions.StreamExec, request)
        try:
            async for response in responses:
                match response.WhichOneof("message"):
                    case "started":
                        if streamed_input is not None and feeder is None:
                            feeder = stdin.Feeder(self._target, request.command_id, streamed_input)
                        yield None
                    case "output":
                        request.offset = response.output.next_offset
                        yield response.output
                    case "result":
                        if feeder and feeder.failure:
                            raise feeder.failure
                        yield response.result
                    case "whole":
                        for chunk in response.whole.output:
                            request.offset = chunk.next_offset
                            yield chunk
                        yield response.whole.result
        finally:
            if feeder:
                feeder.abandon()
            await responses.aclose()


def _terminal(size: tuple[int, int] | None) -> pb.Terminal | None:
    if not isinstance(size, tuple | list | None):
        raise wrong_type("terminal", "(rows, columns)", size)
    return None if size is None else pb.Terminal(rows=size[0], columns=size[1])
