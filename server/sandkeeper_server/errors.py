"""Every way a call can fail. Reasons are public and kept for good; docs/errors.md lists them."""

from collections.abc import Mapping
from enum import Enum, auto


class Code(Enum):
    """The gRPC status codes in use, by name, so that layers below the API need not import gRPC."""

    INVALID_ARGUMENT = auto()
    DEADLINE_EXCEEDED = auto()
    NOT_FOUND = auto()
    ALREADY_EXISTS = auto()
    PERMISSION_DENIED = auto()
    RESOURCE_EXHAUSTED = auto()
    FAILED_PRECONDITION = auto()
    ABORTED = auto()
    OUT_OF_RANGE = auto()
    INTERNAL = auto()
    UNAVAILABLE = auto()
    UNAUTHENTICATED = auto()


class Reason(Enum):
    """The name is `ErrorInfo.reason`."""

    INVALID_ARGUMENT = Code.INVALID_ARGUMENT, "A field is missing or malformed; `field` names it."
    LIMIT_EXCEEDED = Code.INVALID_ARGUMENT, "A field is larger than GetServerInfo's limits allow."
    DEADLINE_EXCEEDED = Code.DEADLINE_EXCEEDED, "The call ran out of time; `phase` says where."
    UNAUTHENTICATED = Code.UNAUTHENTICATED, "The API key is missing, unknown or revoked."
    READ_ONLY_KEY = Code.PERMISSION_DENIED, "The API key may only read."
    CAPACITY = Code.RESOURCE_EXHAUSTED, "The server or the provider is full."
    QUOTA_EXCEEDED = Code.RESOURCE_EXHAUSTED, "The tenant has used up a quota."
    OVERLOADED = (
        Code.RESOURCE_EXHAUSTED,
        "Too much input waits in the sandbox or the server (`scope`). Nothing began; send it again.",
    )
    RATE_LIMITED = Code.RESOURCE_EXHAUSTED, "The API key calls too often. Nothing began; send it again later."
    DISK_FULL = Code.RESOURCE_EXHAUSTED, "The sandbox's or the server's disk is full."
    SHUTTING_DOWN = Code.UNAVAILABLE, "The server is stopping. Sandboxes and commands go on."
    STORE_UNAVAILABLE = Code.UNAVAILABLE, "The database cannot be reached."
    INTERNAL = Code.INTERNAL, "A fault in Sandkeeper; the server's log has the details."

    SANDBOX_NOT_FOUND = Code.NOT_FOUND, "No such sandbox; if it was destroyed, the message says when and why."
    SANDBOX_EXISTS = Code.ALREADY_EXISTS, "The sandbox id is taken by a different request."
    SANDBOX_NOT_RUNNING = Code.FAILED_PRECONDITION, "The call needs a running sandbox and does not wake one."
    SANDBOX_STOPPED = (
        Code.FAILED_PRECONDITION,
        "The call has `no_wake`, and the sandbox is stopped or failed.",
    )
    SANDBOX_ELSEWHERE = Code.FAILED_PRECONDITION, "Another host's server has the sandbox; `address` names it."
    UID_CHANGED = Code.FAILED_PRECONDITION, "`if_uid` does not match: the id now names another sandbox."
    INSTANCE_CHANGED = Code.FAILED_PRECONDITION, "`if_instance_id` does not match: the sandbox has restarted."
    START_FAILED = Code.FAILED_PRECONDITION, "The sandbox did not start; the message has the end of its log."
    INTERRUPTED = Code.ABORTED, "A stop or destroy overtook the call."
    CIRCUIT_OPEN = Code.UNAVAILABLE, "Starts keep failing, so they are refused for a while."
    FILES_LOST = Code.FAILED_PRECONDITION, "The latest files are gone; `allow_rollback` accepts older ones."
    SPEC_UNSUPPORTED = Code.FAILED_PRECONDITION, "The provider cannot enforce a part of the spec."
    IMAGE_NOT_FOUND = Code.NOT_FOUND, "The image does not exist, or the registry refuses it."
    PROVIDER_UNAVAILABLE = Code.UNAVAILABLE, "The provider cannot be reached at the moment."
    PROVIDER_FAILED = Code.FAILED_PRECONDITION, "The provider refused, and repeating will not help."
    LINK_LOST = Code.UNAVAILABLE, "The connection to the sandbox broke during the call."
    GUEST_OUTDATED = (
        Code.FAILED_PRECONDITION,
        "The sandbox has run since before an upgrade; stop and start it.",
    )
    SNAPSHOT_NOT_FOUND = Code.NOT_FOUND, "No such snapshot."
    FORK_EXISTS = Code.ALREADY_EXISTS, "The fork id is taken by a different request."
    RESTORE_EXISTS = Code.ALREADY_EXISTS, "The restore id is taken by a different request."
    SNAPSHOT_EXISTS = Code.ALREADY_EXISTS, "The snapshot id is taken by a different request."
    VOLUME_NOT_FOUND = Code.NOT_FOUND, "No such volume."
    VOLUME_EXISTS = Code.ALREADY_EXISTS, "The volume id is taken by a different request."
    VOLUME_IN_USE = Code.FAILED_PRECONDITION, "A sandbox names the volume; `sandbox_id` is one that does."
    VOLUME_FULL = (
        Code.FAILED_PRECONDITION,
        "The volume `volume_id` is over its limit, so no writer may start.",
    )
    HOST_PATH_REFUSED = Code.PERMISSION_DENIED, "The host's directory may not be mounted, or not as asked."
    BUILD_CONTEXT_NOT_FOUND = Code.NOT_FOUND, "This server does not have the context; upload it again."
    BUILD_FAILED = Code.FAILED_PRECONDITION, "The step at `line` failed; the message has its output's end."

    SESSION_NOT_FOUND = Code.NOT_FOUND, "No such session."
    SESSION_EXISTS = Code.ALREADY_EXISTS, "The session id is taken by a different request."
    DEFAULT_SESSION = Code.FAILED_PRECONDITION, "The default session ends only with its sandbox."
    TOO_MANY_SESSIONS = Code.RESOURCE_EXHAUSTED, "The sandbox has as many sessions as it may."
    TOO_MANY_COMMANDS = Code.RESOURCE_EXHAUSTED, "Too many commands are queued or running."
    SANDBOX_BUSY = Code.RESOURCE_EXHAUSTED, "The sandbox has too many open calls, or no resources for one."
    COMMAND_NOT_FOUND = Code.NOT_FOUND, "No such command, or its record has been dropped."
    COMMAND_EXISTS = Code.ALREADY_EXISTS, "The command id is taken by a different request."
    COMMAND_EXITED = Code.FAILED_PRECONDITION, "The command that should serve the port has ended."
    TOO_MANY_SERVICES = Code.RESOURCE_EXHAUSTED, "The sandbox has as many services as it may."
    STDIN_CLOSED = Code.FAILED_PRECONDITION, "The command's stdin is not open."
    NO_TERMINAL = Code.FAILED_PRECONDITION, "The command has no terminal."
    OFFSET_OUT_OF_RANGE = Code.OUT_OF_RANGE, "The offset is not available; `offset` is the nearest that is."
    USER_UNSUPPORTED = Code.FAILED_PRECONDITION, "The provider has only one user."
    USER_NOT_FOUND = Code.INVALID_ARGUMENT, "The sandbox has no such user."

    FILE_NOT_FOUND = Code.NOT_FOUND, "The path does not exist."
    FILE_EXISTS = Code.ALREADY_EXISTS, "The path already exists."
    FILE_PERMISSION_DENIED = Code.PERMISSION_DENIED, "The user may not do this, or the path is read-only."
    IS_DIRECTORY = Code.FAILED_PRECONDITION, "The path is a directory."
    NOT_DIRECTORY = Code.FAILED_PRECONDITION, "The path, or one of its parents, is not a directory."
    NOT_REGULAR_FILE = Code.FAILED_PRECONDITION, "The path is a FIFO, a socket or a device."
    DIRECTORY_NOT_EMPTY = Code.FAILED_PRECONDITION, "The directory has entries."
    INVALID_PATH = Code.INVALID_ARGUMENT, "The path is too long, loops through links, or cannot be used so."
    INVALID_ARCHIVE = Code.INVALID_ARGUMENT, "The archive is malformed, or an entry would leave its target."
    EDIT_NO_MATCH = Code.FAILED_PRECONDITION, "An edit's `old_text` is not in the file; `edit` is its index."
    EDIT_AMBIGUOUS = Code.FAILED_PRECONDITION, "An edit's `old_text` occurs more than once, at `lines`."
    EDIT_EXISTS = Code.ALREADY_EXISTS, "The edit id is taken by a different request."
    FILE_OPERATION_FAILED = Code.FAILED_PRECONDITION, "Another file system error; the message names it."

    PORT_NOT_LISTENING = Code.UNAVAILABLE, "Nothing in the sandbox listens on the port."
    CURSOR_EXPIRED = Code.OUT_OF_RANGE, "What follows the cursor is no longer kept."
    WEBHOOK_NOT_FOUND = Code.NOT_FOUND, "No such webhook."
    WEBHOOK_EXISTS = Code.ALREADY_EXISTS, "The webhook id is taken by a different request."

    def __init__(self, code: Code, meaning: str) -> None:
        self.code = code
        self.meaning = meaning


class SandkeeperError(Exception):
    """A failure that the caller is told about. The message says what to do, and holds no secret."""

    def __init__(
        self,
        reason: Reason,
        message: str,
        *,
        retry_after: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.retry_after = retry_after
        self.metadata = dict(metadata or {})


class InvalidArgument(SandkeeperError):
    def __init__(self, field: str, problem: str, reason: Reason = Reason.INVALID_ARGUMENT) -> None:
        super().__init__(reason, f"{field}: {problem}", metadata={"field": field})


class DeadlineExceeded(SandkeeperError):
    def __init__(self, phase: str) -> None:
        super().__init__(
            Reason.DEADLINE_EXCEEDED,
            f"the deadline passed in phase '{phase}'; allow more time or try again",
            metadata={"phase": phase},
        )
        self.phase = phase


class ShuttingDown(SandkeeperError):
    def __init__(self) -> None:
        message = "the server is stopping; sandboxes and commands go on, so try again shortly"
        super().__init__(Reason.SHUTTING_DOWN, message)


class StartupError(Exception):
    """The server cannot start. The message names the cause and the fix, and is shown without a traceback."""


def printable(text: str, limit: int | None = None) -> str:
    """Text that is safe in a terminal, a log and the store, whoever wrote it. At most `limit` bytes of it."""
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])
    return escaped.encode()[:limit].decode(errors="ignore")
