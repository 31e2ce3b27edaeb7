"""SessionService's calls on sessions and commands, and WaitForPort, which watches a command."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from sandkeeper.v1 import session_service_pb2 as pb
from sandkeeper.v1.sandbox_service_pb2 import WaitForPortRequest, WaitForPortResponse
from sandkeeper_guest.protocol.commands import SessionRecord
from sandkeeper_guest.protocol.limits import DEFAULT_SESSION
from sandkeeper_server.api import fields
from sandkeeper_server.api.command_messages import (
    as_service,
    chunk_message,
    command_message,
    command_request,
    exec_response,
    result_message,
    terminal_size,
)
from sandkeeper_server.api.fields import NamesSandbox
from sandkeeper_server.api.rpc import Call
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import InvalidArgument
from sandkeeper_server.lifecycle.manager import LifecycleManager
from sandkeeper_server.link.commands import CommandRequest, Commands, Sessions
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.observability import metrics

T = TypeVar("T")

_MAX_SIGNAL = 64
_SESSION_TOKEN, _COMMAND_TOKEN = "s.", "c."
_BAD_TOKEN = "is not one that this list gave; leave it empty to begin again"


async def execute(guest: Guest, command: CommandRequest, deadline: Deadline) -> pb.ExecResponse:
    completion, stdout, stderr = await Commands(guest.link, deadline).execute(command)
    metrics.count_command(completion.result.outcome)
    return exec_response(command.command_id, completion, stdout, stderr)


class SessionServicer:
    def __init__(self, manager: LifecycleManager) -> None:
        self._manager = manager

    async def create_session(self, request: pb.CreateSessionRequest, call: Call) -> pb.CreateSessionResponse:
        session_id = fields.new_identifier("session_id", request.session_id)
        cwd, user = fields.path("cwd", request.cwd), fields.user("user", request.user)
        env = fields.environment("env", request.env)
        record = await self._sessions(
            request, call, lambda sessions: sessions.create(session_id, cwd, env, user)
        )
        return pb.CreateSessionResponse(session=_session_message(record))

    async def get_session(self, request: pb.GetSessionRequest, call: Call) -> pb.GetSessionResponse:
        session_id = fields.optional_identifier("session_id", request.session_id, DEFAULT_SESSION)
        record = await self._sessions(request, call, lambda sessions: sessions.get(session_id))
        return pb.GetSessionResponse(session=_session_message(record))

    async def list_sessions(self, request: pb.ListSessionsRequest, call: Call) -> pb.ListSessionsResponse:
        size = fields.page_size("page_size", request.page_size)
        after = _position(request.page_token, _SESSION_TOKEN)
        records, more = await self._sessions(request, call, lambda sessions: sessions.page(after, size))
        sessions = fields.fitting_a_response(map(_session_message, records))
        more = more or len(sessions) < len(records)
        token = _SESSION_TOKEN + sessions[-1].session_id if more and sessions else ""
        return pb.ListSessionsResponse(sessions=sessions, next_page_token=token)

    async def delete_session(self, request: pb.DeleteSessionRequest, call: Call) -> pb.DeleteSessionResponse:
        session_id = fields.optional_identifier("session_id", request.session_id, DEFAULT_SESSION)
        time = await self._sessions(request, call, lambda sessions: sessions.delete(session_id))
        return pb.DeleteSessionResponse(success=True, session_id=session_id, timestamp=fields.timestamp(time))

    async def exec(self, request: pb.ExecRequest, call: Call) -> pb.ExecResponse:
        command = command_request(
            request.command,
            command_id=request.command_id,
            session_id=request.session_id,
            max_output_bytes=request.max_output_bytes,
        )
        deadline = call.deadline_after(command.timeout)
        return await self._manager.access.with_guest(
            call.tenant,
            fields.sandbox_id(request),
            deadline,
            lambda guest: execute(guest, command, deadline),
            if_instance_id=request.if_instance_id,
        )

    async def stream_exec(
        self, request: pb.StreamExecRequest, call: Call
    ) -> AsyncGenerator[pb.StreamExecResponse, None]:
        command = _interactive_request(request, daemon=request.HasField("terminal"))
        offset = fields.not_negative("offset", request.offset)
        may_be_whole = request.accept_whole and not (command.open_stdin or command.terminal)
        with await self._commands(
            request,
            call,
            lambda commands: commands.stream_execute(command, offset, hold_back=may_be_whole),
            following=True,
            if_instance_id=request.if_instance_id,
        ) as output:
            started = pb.CommandStarted(command_id=command.command_id, instance_id=output.instance_id)
            whole = None
            if may_be_whole and output.has_all_arrived:
                whole = pb.WholeCommand(started=started, output=[chunk_message(c) async for c in output])
            else:
                yield pb.StreamExecResponse(started=started)
                async for chunk in output:
                    yield pb.StreamExecResponse(output=chunk_message(chunk))
            result = await output.result()
        metrics.count_command(result.outcome)
        if whole is None:
            yield pb.StreamExecResponse(result=result_message(vars(result)))
        else:
            whole.result.CopyFrom(result_message(vars(result)))
            yield pb.StreamExecResponse(whole=whole)

    async def start_command(self, request: pb.StartCommandRequest, call: Call) -> pb.StartCommandResponse:
        command = _interactive_request(request, daemon=request.daemon)
        if request.service:
            command = as_service(command)
        record = await self._commands(
            request, call, lambda commands: commands.start(command), if_instance_id=request.if_instance_id
        )
        metrics.count_command("STARTED")
        return pb.StartCommandResponse(command=command_message(record))

    async def stream_command(
        self, request: pb.StreamCommandRequest, call: Call
    ) -> AsyncGenerator[pb.StreamCommandResponse, None]:
        command_id = fields.identifier("command_id", request.command_id)
        offset = fields.not_negative("offset", request.offset)
        opening = self._commands(
            request,
            call,
            lambda commands: commands.stream(command_id, offset, passive=request.no_wake),
            following=True,
        )
        with await opening as output:
            async for chunk in output:
                yield pb.StreamCommandResponse(output=chunk_message(chunk))
            result = await output.result()
        yield pb.StreamCommandResponse(result=result_message(vars(result)))

    async def get_command(self, request: pb.GetCommandRequest, call: Call) -> pb.GetCommandResponse:
        command_id = fields.identifier("command_id", request.command_id)
        record = await self._commands(request, call, lambda commands: commands.get(command_id))
        return pb.GetCommandResponse(command=command_message(record))

    async def list_commands(self, request: pb.ListCommandsRequest, call: Call) -> pb.ListCommandsResponse:
        session_id = fields.optional_identifier("session_id", request.session_id)
        size = fields.page_size("page_size", request.page_size)
        position = _position(request.page_token, _COMMAND_TOKEN) or "0"
        if not position.isdigit():
            raise InvalidArgument("page_token", _BAD_TOKEN)
        records, after = await self._commands(
            request, call, lambda commands: commands.page(session_id, int(position), size)
        )
        token = f"{_COMMAND_TOKEN}{after}" if after else ""
        return pb.ListCommandsResponse(commands=map(command_message, records), next_page_token=token)

    async def write_stdin(self, request: pb.WriteStdinRequest, call: Call) -> pb.WriteStdinResponse:
        command_id = fields.identifier("command_id", request.command_id)
        offset = fields.not_negative("offset", request.offset) if request.HasField("offset") else None
        taken = await self._commands(
            request,
            call,
            lambda commands: commands.write_stdin(command_id, request.data, offset, request.close),
        )
        return pb.WriteStdinResponse(next_offset=taken)

    async def resize_terminal(
        self, request: pb.ResizeTerminalRequest, call: Call
    ) -> pb.ResizeTerminalResponse:
        command_id, size = fields.identifier("command_id", request.command_id), terminal_size("", request)
        await self._commands(request, call, lambda commands: commands.resize_terminal(command_id, size))
        return pb.ResizeTerminalResponse()

    async def kill_command(self, request: pb.KillCommandRequest, call: Call) -> pb.KillCommandResponse:
        command_id = fields.identifier("command_id", request.command_id)
        if not 0 <= request.signal <= _MAX_SIGNAL:
            raise InvalidArgument("signal", f"{request.signal} is not a Linux signal; use 1 to 64, or 0")
        record = await self._commands(
            request, call, lambda commands: commands.kill(command_id, request.signal)
        )
        return pb.KillCommandResponse(command=command_message(record))

    async def wait_for_port(self, request: WaitForPortRequest, call: Call) -> WaitForPortResponse:
        port, path = fields.port("port", request.port), fields.http_path("http_path", request.http_path)
        command_id = fields.optional_identifier("command_id", request.command_id)
        await self._commands(request, call, lambda commands: commands.wait_for_port(port, path, command_id))
        return WaitForPortResponse()

    async def _sessions(
        self, request: NamesSandbox, call: Call, work: Callable[[Sessions], Awaitable[T]]
    ) -> T:
        return await self._manager.access.with_guest(
            call.tenant,
            fields.sandbox_id(request),
            call.deadline,
            lambda guest: work(Sessions(guest.link, call.deadline)),
            no_wake=fields.no_wake(request),
        )

    async def _commands(
        self,
        request: NamesSandbox,
        call: Call,
        work: Callable[[Commands], Awaitable[T]],
        *,
        following: bool = False,
        if_instance_id: str = "",
    ) -> T:
        """A stream that is `following` output has no default deadline, once its sandbox is awake."""
        deadline = call.open_ended if following else call.deadline
        return await self._manager.access.with_guest(
            call.tenant,
            fields.sandbox_id(request),
            call.deadline,
            lambda guest: work(Commands(guest.link, deadline)),
            if_instance_id=if_instance_id,
            no_wake=fields.no_wake(request),
        )


def _interactive_request(
    request: pb.StreamExecRequest | pb.StartCommandRequest, *, daemon: bool
) -> CommandRequest:
    return command_request(
        request.command,
        command_id=request.command_id,
        session_id=request.session_id,
        open_stdin=request.open_stdin,
        terminal=terminal_size("terminal.", request.terminal) if request.HasField("terminal") else None,
        daemon=daemon,
    )


def _position(token: str, prefix: str) -> str:
    if token and not (token.startswith(prefix) and token.isascii() and len(token) < 80):
        raise InvalidArgument("page_token", _BAD_TOKEN)
    return token.removeprefix(prefix)


def _session_message(record: SessionRecord) -> pb.Session:
    return pb.Session(
        session_id=record.id,
        cwd=record.cwd,
        env=record.env,
        user=record.user,
        create_time=fields.timestamp(record.create_time),
    )
