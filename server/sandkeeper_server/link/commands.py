"""Sessions and commands, as typed calls over a link. `sandkeeper_guest.commands.ops` is the other side."""

import hashlib
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from pydantic import Field

from sandkeeper_guest import frames
from sandkeeper_guest.protocol import limits
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded
from sandkeeper_server.link.link import Link, Stream
from sandkeeper_server.link.replies import Count, Int32, LinkLost, Message, Reply, Time

_Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,63}$")]
_Line = Annotated[str, Field(max_length=2048)]
_Path = Annotated[str, Field(max_length=8192)]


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

    def encode(self) -> tuple[dict[str, object], bytes]:
        args: dict[str, object] = {
            "session_id": self.session_id,
            "script_bytes": len(self.script),
            "argv": self.argv,
            "env": self.env,
            "cwd": self.cwd,
            "user": self.user,
            "timeout": self.timeout,
            "max_output_bytes": self.max_output_bytes,
            "open_stdin": self.open_stdin,
            "terminal": self.terminal,
            "daemon": self.daemon,
        }
        body = self.script + self.stdin
        args.update(fingerprint=_fingerprint(args, body), id=self.command_id, secret_env=self.secret_env)
        return args, body


class SessionRecord(Reply):
    id: _Id
    cwd: _Path
    env: dict[str, str]
    user: _Line
    create_time: Time


class CommandResult(Reply):
    outcome: Literal[
        "EXITED", "SIGNALED", "TIMED_OUT", "CANCELLED", "OUT_OF_MEMORY", "LOST", "FAILED_TO_START"
    ]
    exit_code: Int32 | None
    signal: Int32 = 0
    start_error: _Line = ""
    start_failure: Literal["NOT_FOUND", "NOT_EXECUTABLE", "BAD_CWD", "OTHER"] | None = None
    duration: Annotated[float, Field(ge=0, le=1e11)]
    shell_restarted: bool = False


class CommandRecord(Reply):
    id: _Id
    session_id: _Id
    instance_id: _Id
    summary: Annotated[str, Field(max_length=256)]
    create_time: Time
    running: bool
    result: CommandResult | None
    output_bytes: Count


class Completion(Reply):
    instance_id: _Id
    result: CommandResult
    stdout_total: Count
    stderr_total: Count
    stdout_bytes: Count


class _SessionPage(Reply):
    sessions: Annotated[list[SessionRecord], Field(max_length=limits.MAX_SESSIONS)]
    more: bool


class _CommandPage(Reply):
    commands: Annotated[list[CommandRecord], Field(max_length=limits.KEPT_COMMANDS)]
    after: Count


class _Deletion(Reply):
    time: Time


class _Acceptance(Reply):
    instance_id: _Id


class _Progress(Reply):
    offset: Count


@dataclass(frozen=True, slots=True)
class Chunk:
    is_stderr: bool
    data: bytes
    next_offset: int


class OutputStream:
    """A command's output as it comes. Use it in a `with`; leaving early gives the call up."""

    def __init__(self, stream: Stream, instance_id: str, offset: int) -> None:
        self.instance_id = instance_id
        self._stream = stream
        self._offset = offset

    @classmethod
    async def accepted(cls, stream: Stream, offset: int) -> Self:
        message = await stream.accepted()
        try:
            return cls(stream, message.parse(_Acceptance).instance_id, offset)
        except LinkLost:
            stream.close()
            raise

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        with _Queueing() as queueing:
            while (message := await self._stream.receive()) is not None:
                if queueing.note(message):
                    continue
                self._offset += len(message.body)
                if len(message.body) > frames.CHUNK_BYTES or self._offset >= 2**63:
                    raise LinkLost("the guest sent more output at once than it may")
                yield Chunk(bool(message.header.get("stream")), message.body, self._offset)

    async def result(self) -> CommandResult:
        return (await self._stream.result()).parse(CommandResult)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()


class Sessions:
    def __init__(self, link: Link, deadline: Deadline) -> None:
        self._link = link
        self._deadline = deadline

    async def create(self, session_id: str, cwd: str, env: Mapping[str, str], user: str) -> SessionRecord:
        args: dict[str, object] = {"cwd": cwd, "env": env, "user": user}
        args.update(fingerprint=_fingerprint(args), id=session_id)
        return (await self._link.call("session.create", args, self._deadline)).parse(SessionRecord)

    async def get(self, session_id: str) -> SessionRecord:
        return (await self._link.call("session.get", {"id": session_id}, self._deadline)).parse(SessionRecord)

    async def page(self, after: str, size: int) -> tuple[list[SessionRecord], bool]:
        """The sessions whose ids follow `after`, and whether there are more."""
        reply = await self._link.call("session.list", {"after": after, "size": size}, self._deadline)
        page = reply.parse(_SessionPage)
        return page.sessions, page.more

    async def delete(self, session_id: str) -> float:
        """Returns when the last process had ended."""
        reply = await self._link.call("session.delete", {"id": session_id}, self._deadline)
        return reply.parse(_Deletion).time


class Commands:
    """Cancelling `execute` or closing `stream_execute` kills the command. Losing the link does not."""

    def __init__(self, link: Link, deadline: Deadline) -> None:
        self._link = link
        self._deadline = deadline

    async def execute(self, request: CommandRequest) -> tuple[Completion, bytes, bytes]:
        """With the end of its stdout and of its stderr."""
        args, body = request.encode()
        with _Queueing() as queueing:
            reply = await self._link.call(
                "command.exec", args, self._deadline, body=body, phase="exec", on_message=queueing.note
            )
        completion = reply.parse(Completion)
        stdout, stderr = reply.body[: completion.stdout_bytes], reply.body[completion.stdout_bytes :]
        return completion, stdout[-request.max_output_bytes :], stderr[-request.max_output_bytes :]

    async def stream_execute(self, request: CommandRequest, offset: int) -> OutputStream:
        args, body = request.encode()
        args["offset"] = offset
        stream = self._link.open("command.stream_exec", args, self._deadline, body=body, phase="exec")
        return await OutputStream.accepted(stream, offset)

    async def start(self, request: CommandRequest) -> CommandRecord:
        args, body = request.encode()
        reply = await self._link.call("command.start", args, self._deadline, body=body, phase="exec")
        return reply.parse(CommandRecord)

    async def stream(self, command_id: str, offset: int) -> OutputStream:
        args = {"id": command_id, "offset": offset}
        stream = self._link.open("command.stream", args, self._deadline, phase="exec")
        return await OutputStream.accepted(stream, offset)

    async def get(self, command_id: str) -> CommandRecord:
        return (await self._link.call("command.get", {"id": command_id}, self._deadline)).parse(CommandRecord)

    async def page(self, session_id: str, after: int, size: int) -> tuple[list[CommandRecord], int]:
        """With the `after` of the next page, or 0."""
        args = {"session_id": session_id, "after": after, "size": size}
        page = (await self._link.call("command.list", args, self._deadline)).parse(_CommandPage)
        return page.commands, page.after

    async def write_stdin(self, command_id: str, data: bytes, offset: int | None, close: bool) -> int:
        """Returns how many bytes the command has taken in all."""
        args = {"id": command_id, "offset": offset, "close": close}
        reply = await self._link.call("command.write_stdin", args, self._deadline, body=data)
        return reply.parse(_Progress).offset

    async def resize_terminal(self, command_id: str, size: tuple[int, int]) -> None:
        await self._link.call("command.resize_terminal", {"id": command_id, "size": size}, self._deadline)

    async def kill(self, command_id: str, signal: int) -> CommandRecord:
        reply = await self._link.call("command.kill", {"id": command_id, "signal": signal}, self._deadline)
        return reply.parse(CommandRecord)


class _Queueing:
    """Follows what a guest says of a command's wait for its turn, to name the phase if time runs out."""

    _queued = False

    def note(self, message: Message) -> bool:
        """Whether the message was about that."""
        self._queued = message.header.get("queued") is True
        return "queued" in message.header

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._queued and isinstance(error, DeadlineExceeded):
            raise DeadlineExceeded("queueing") from None


_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def _fingerprint(args: Mapping[str, object], body: bytes = b"") -> str:
    """Guests keep these across upgrades of the server. Unset fields are left out, so new ones change none."""
    digest = hashlib.sha256(_canonical({key: value for key, value in args.items() if value}).encode())
    digest.update(body)
    return digest.hexdigest()[:32]
