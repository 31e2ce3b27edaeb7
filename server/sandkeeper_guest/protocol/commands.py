"""The ops of sessions and commands. `sandkeeper_guest.commands.ops` handles them."""

from __future__ import annotations

from sandkeeper_guest.protocol import limits
from sandkeeper_guest.protocol.op import Op, R, Struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Annotated

    from sandkeeper_guest.protocol.values import Bounds, Count, Id, Int32, Line, Outcome, StartFailure, Time


class SessionRecord(Struct):
    id: Id
    cwd: Annotated[str, Bounds(max_length=8192)]
    env: dict[str, str]
    user: Line
    create_time: Time


class SessionPage(Struct):
    sessions: Annotated[list[SessionRecord], Bounds(max_length=limits.MAX_SESSIONS)]
    more: bool


class Deletion(Struct):
    time: Time  # When the session's last process had ended.


class CommandResult(Struct):
    outcome: Outcome
    exit_code: Int32 | None
    signal: Int32 = 0
    start_error: Line = ""
    start_failure: StartFailure | None = None
    duration: Annotated[float, Bounds(ge=0, le=1e11)]
    shell_restarted: bool = False
    interpreter_restarted: bool = False


class CommandRecord(Struct):
    id: Id
    session_id: Id
    instance_id: Id
    summary: Annotated[str, Bounds(max_length=256)]
    create_time: Time
    running: bool
    result: CommandResult | None
    output_bytes: Count
    service: bool = False


class CommandPage(Struct):
    commands: Annotated[list[CommandRecord], Bounds(max_length=limits.KEPT_COMMANDS)]
    after: Count  # For the next page, or 0.


class OutputRun(Struct):
    is_stderr: bool
    size_bytes: Count


class Completion(Struct):
    """Its body is the end of stdout, `stdout_bytes` long, and then the end of stderr."""

    instance_id: Id
    result: CommandResult
    stdout_total: Count
    stderr_total: Count
    stdout_bytes: Count
    order: list[OutputRun] | None = None
    """The last runs, oldest first, if both streams have output."""


class Acceptance(Struct):
    """The first message of an op that streams output. Each later one is a `Progress`."""

    instance_id: Id


class Progress(Struct):
    """Either the command has begun or ceased to wait for its turn, or the body is output from `stream`."""

    queued: bool | None = None
    stream: int = 0  # 1 is stderr.


class StdinTaken(Struct):
    offset: Count


class PortProblem(Struct):
    """A message of `WaitForPort`: why the latest attempt failed."""

    problem: Line


class CreateSession(Op[SessionRecord], name="session.create"):
    id: str
    cwd: str
    env: dict[str, str]
    user: str
    fingerprint: str = ""  # Equal for a retry of the same request.


class GetSession(Op[SessionRecord], name="session.get"):
    id: str


class ListSessions(Op[SessionPage], name="session.list"):
    after: str
    size: int


class DeleteSession(Op[Deletion], name="session.delete"):
    id: str


class NewCommand(Op[R]):
    """The arguments of the ops that run a command. The body is the script, then the input."""

    id: str
    session_id: str
    script_bytes: int
    argv: tuple[str, ...]
    env: dict[str, str]
    secret_env: dict[str, str]
    cwd: str
    user: str
    timeout: float
    max_output_bytes: int
    open_stdin: bool
    terminal: tuple[int, int] | None  # Rows and columns.
    daemon: bool
    own_shell: bool = False  # The script gets a bash that ends with it, as a background script always does.
    clean_env: bool = False
    fingerprint: str = ""


class Exec(NewCommand[Completion], name="command.exec"): ...


class StreamExec(NewCommand[CommandResult], name="command.stream_exec"):
    offset: int = 0
    hold_back: bool = False
    """While there is little output, send nothing, so that it all goes together at the end."""


class RunCell(NewCommand[CommandResult], name="command.run_cell"):
    """The script is Python, and the output is the records of `protocol.cells`."""

    offset: int = 0


class StartCommand(NewCommand[CommandRecord], name="command.start"):
    service: bool = False


class StreamCommand(Op[CommandResult], name="command.stream"):
    id: str
    offset: int
    passive: bool = False
    """It does not count as a follower, and a terminal's output is not activity."""


class GetCommand(Op[CommandRecord], name="command.get"):
    id: str


class ListCommands(Op[CommandPage], name="command.list"):
    session_id: str
    after: int
    size: int


class WriteStdin(Op[StdinTaken], name="command.write_stdin"):
    id: str
    offset: int | None
    close: bool


class ResizeTerminal(Op[None], name="command.resize_terminal"):
    id: str
    size: tuple[int, int]


class KillCommand(Op[CommandRecord], name="command.kill"):
    id: str
    signal: int


class WaitForPort(Op[None], name="command.wait_for_port"):
    port: int
    http_path: str
    command_id: str
