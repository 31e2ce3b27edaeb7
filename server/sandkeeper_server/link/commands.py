"""Sessions and commands, as typed calls over a link."""

import hashlib
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from sandkeeper_guest import frames
from sandkeeper_guest.protocol import commands as ops
from sandkeeper_guest.protocol import limits
from sandkeeper_guest.protocol.commands import CommandRecord, CommandResult, Completion, SessionRecord
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError, printable
from sandkeeper_server.link.link import Link, Stream
from sandkeeper_server.link.replies import LinkLost, Message, parse_reply

N = TypeVar("N", bound=ops.NewCommand[Any])

_SMALL_WRITE_BYTES = 16 * limits.KIB


@dataclass(frozen=True, slots=True, kw_only=True)
class CommandRequest:
    command_id: str
    session_id: str = limits.DEFAULT_SESSION
    script: bytes = b""
    argv: tuple[str, ...] = ()
    stdin: bytes = b""
    env: Mapping[str, str] = field(default_factory=dict)
    secret_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str = ""
    user: str = ""
    timeout: float = 0
    max_output_bytes: int = limits.DEFAULT_OUTPUT_BYTES
    open_stdin: bool = False
    terminal: tuple[int, int] | None = None
    """Rows and columns."""
    daemon: bool = False
    own_shell: bool = False
    """Run the script in a bash that ends with it, as `bash -c` does, and not in the session's."""
    clean_env: bool = False
    service: bool = False

    def encode(self, kind: type[N]) -> tuple[N, bytes]:
        op = kind(
            id=self.command_id,
            session_id=self.session_id,
            script_bytes=len(self.script),
            argv=self.argv,
            env=dict(self.env),
            secret_env=dict(self.secret_env),
            cwd=self.cwd,
            user=self.user,
            timeout=self.timeout,
            max_output_bytes=self.max_output_bytes,
            open_stdin=self.open_stdin,
            terminal=self.terminal,
            daemon=self.daemon,
            own_shell=self.own_shell,
        )
        if self.clean_env:
            op.clean_env = True
        if self.service and isinstance(op, ops.StartCommand):
            op.service = True
        body = self.script + self.stdin
        op.fingerprint = _fingerprint(op, body)
        return op, body


@dataclass(frozen=True, slots=True)
class Chunk:
    is_stderr: bool
    data: bytes
    next_offset: int


class OutputStream:
    """A command's output as it comes. Use it in a `with`; leaving early gives the call up."""

    def __init__(self, stream: Stream[CommandResult], instance_id: str, offset: int) -> None:
        self.instance_id = instance_id
        self._stream = stream
        self._offset = offset

    @classmethod
    async def accepted(cls, stream: Stream[CommandResult], offset: int) -> Self:
        message = await stream.accepted()
        try:
            return cls(stream, message.parse(ops.Acceptance).instance_id, offset)
        except LinkLost:
            stream.close()
            raise

    @property
    def has_all_arrived(self) -> bool:
        """Whether the command has ended and its output is small, so that reading the rest will not wait."""
        return self._stream.succeeded and self._stream.unread_bytes <= frames.CHUNK_BYTES

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        with _Queueing() as queueing:
            while (message := await self._stream.receive()) is not None:
                if (progress := queueing.note(message)).queued is not None:
                    continue
                self._offset += len(message.body)
                if len(message.body) > frames.CHUNK_BYTES or self._offset >= 2**63:
                    raise LinkLost("the guest sent more output at once than it may")
                yield Chunk(bool(progress.stream), message.body, self._offset)

    async def result(self) -> CommandResult:
        return await self._stream.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()


class Sessions:
    def __init__(self, link: Link, deadline: Deadline) -> None:
        self._link = link
        self._deadline = deadline

    async def create(self, session_id: str, cwd: str, env: Mapping[str, str], user: str) -> SessionRecord:
        op = ops.CreateSession(id=session_id, cwd=cwd, env=dict(env), user=user)
        op.fingerprint = _fingerprint(op)
        return await self._link.call(op, self._deadline)

    async def get(self, session_id: str) -> SessionRecord:
        return await self._link.call(ops.GetSession(id=session_id), self._deadline)

    async def page(self, after: str, size: int) -> tuple[list[SessionRecord], bool]:
        """The sessions whose ids follow `after`, and whether there are more."""
        page = await self._link.call(ops.ListSessions(after=after, size=size), self._deadline)
        return page.sessions, page.more

    async def delete(self, session_id: str) -> float:
        """Returns the time at which the session's last process had ended."""
        return (await self._link.call(ops.DeleteSession(id=session_id), self._deadline)).time


class Commands:
    """Cancelling `execute` or closing `stream_execute` kills the command. Losing the link does not."""

    def __init__(self, link: Link, deadline: Deadline) -> None:
        self._link = link
        self._deadline = deadline

    async def execute(self, request: CommandRequest) -> tuple[Completion, bytes, bytes]:
        """Also returns the end of its stdout and of its stderr."""
        op, body = request.encode(ops.Exec)
        with _Queueing() as queueing:
            async with self._deadline.phase("exec"):
                with self._link.open(op, self._deadline, body=body, phase="exec") as stream:
                    reply = await stream.end(queueing.note)
        completion = parse_reply(ops.Exec, reply)
        stdout, stderr = reply.body[: completion.stdout_bytes], reply.body[completion.stdout_bytes :]
        return completion, stdout[-request.max_output_bytes :], stderr[-request.max_output_bytes :]

    async def stream_execute(
        self, request: CommandRequest, offset: int, *, hold_back: bool = False
    ) -> OutputStream:
        """With `hold_back`, it may wait until the command has ended or has written more than a little."""
        op, body = request.encode(ops.StreamExec)
        op.offset = offset
        if hold_back and self._link.has_feature("command.stream_exec:hold_back"):
            op.hold_back = True
        stream = self._link.open(op, self._deadline, body=body, phase="exec")
        return await OutputStream.accepted(stream, offset)

    async def run_cell(self, request: CommandRequest, offset: int) -> OutputStream:
        """As `stream_execute`, for Python. `link.cells` reads its output."""
        op, body = request.encode(ops.RunCell)
        op.offset = offset
        stream = self._link.open(op, self._deadline, body=body, phase="exec")
        return await OutputStream.accepted(stream, offset)

    async def start(self, request: CommandRequest) -> CommandRecord:
        op, body = request.encode(ops.StartCommand)
        return await self._link.call(op, self._deadline, body=body, phase="exec")

    async def stream(self, command_id: str, offset: int, *, passive: bool = False) -> OutputStream:
        op = ops.StreamCommand(id=command_id, offset=offset)
        if passive:
            op.passive = True
        return await OutputStream.accepted(self._link.open(op, self._deadline, phase="exec"), offset)

    async def get(self, command_id: str) -> CommandRecord:
        return await self._link.call(ops.GetCommand(id=command_id), self._deadline)

    async def page(self, session_id: str, after: int, size: int) -> tuple[list[CommandRecord], int]:
        """Also returns the `after` of the next page, or 0."""
        op = ops.ListCommands(session_id=session_id, after=after, size=size)
        page = await self._link.call(op, self._deadline)
        return page.commands, page.after

    async def write_stdin(self, command_id: str, data: bytes, offset: int | None, close: bool) -> int:
        """Returns how many bytes the command has taken in all."""
        try:
            return await self._write_stdin(command_id, data, offset, close)
        except SandkeeperError as error:
            # Without an offset, another caller's bytes could come between the parts.
            if error.reason is not Reason.OVERLOADED or offset is None or len(data) <= _SMALL_WRITE_BYTES:
                raise
        # What fills the guest may be waiting for this very command, and small writes to it get through.
        for start in range(0, len(data), _SMALL_WRITE_BYTES):
            end = start + _SMALL_WRITE_BYTES
            taken = await self._write_stdin(
                command_id, data[start:end], offset + start, close and end >= len(data)
            )
        return taken

    async def _write_stdin(self, command_id: str, data: bytes, offset: int | None, close: bool) -> int:
        op = ops.WriteStdin(id=command_id, offset=offset, close=close)
        return (await self._link.call(op, self._deadline, body=data)).offset

    async def resize_terminal(self, command_id: str, size: tuple[int, int]) -> None:
        await self._link.call(ops.ResizeTerminal(id=command_id, size=size), self._deadline)

    async def kill(self, command_id: str, signal: int) -> CommandRecord:
        return await self._link.call(ops.KillCommand(id=command_id, signal=signal), self._deadline)

    async def wait_for_port(self, port: int, http_path: str, command_id: str) -> None:
        op = ops.WaitForPort(port=port, http_path=http_path, command_id=command_id)
        problem = "no answer"
        try:
            with self._link.open(op, self._deadline, phase="port") as stream:
                async for message in stream:
                    problem = message.parse(ops.PortProblem).problem
        except DeadlineExceeded as error:
            error.message = f"port {port} was not ready by the deadline: {printable(problem, 200)}"
            raise


class _Queueing:
    """If the deadline passes while the command waits for its turn, the error's phase is "queueing"."""

    _queued = False

    def note(self, message: Message) -> ops.Progress:
        progress = message.parse(ops.Progress)
        self._queued = progress.queued is True
        return progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._queued and isinstance(error, DeadlineExceeded):
            raise DeadlineExceeded("queueing") from None


_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def _fingerprint(op: ops.CreateSession | ops.NewCommand[Any], body: bytes = b"") -> str:
    """Guests store these, so they must never change. Unset arguments are left out, so more can be added."""
    args = {name: value for name, value in vars(op).items() if value and name not in ("id", "secret_env")}
    digest = hashlib.sha256(_canonical(args).encode())
    digest.update(body)
    return digest.hexdigest()[:32]
