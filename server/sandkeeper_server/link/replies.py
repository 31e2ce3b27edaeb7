"""What a guest says, checked before anything relies on it: sandboxed code may have taken the guest over."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sandkeeper_guest import frames
from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError, printable

Count = Annotated[int, Field(ge=0, lt=2**63)]
"""A size, an offset or a position that fits the API's and the store's integers."""
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Time = Annotated[float, Field(ge=0, le=253402300799)]
"""Seconds since the epoch, or a length of time, within what a Timestamp or a Duration can hold."""

# A guest may speak only of what is inside its sandbox. It must not, say, make a client drop its key.
_GUEST_REASONS = frozenset(
    {
        Reason.INVALID_ARGUMENT,
        Reason.LIMIT_EXCEEDED,
        Reason.DISK_FULL,
        Reason.INTERNAL,
        Reason.INTERRUPTED,
        Reason.INSTANCE_CHANGED,
        Reason.SESSION_NOT_FOUND,
        Reason.SESSION_EXISTS,
        Reason.DEFAULT_SESSION,
        Reason.TOO_MANY_SESSIONS,
        Reason.TOO_MANY_COMMANDS,
        Reason.SANDBOX_BUSY,
        Reason.COMMAND_NOT_FOUND,
        Reason.COMMAND_EXISTS,
        Reason.STDIN_CLOSED,
        Reason.NO_TERMINAL,
        Reason.OFFSET_OUT_OF_RANGE,
        Reason.USER_UNSUPPORTED,
        Reason.USER_NOT_FOUND,
        Reason.FILE_NOT_FOUND,
        Reason.FILE_EXISTS,
        Reason.FILE_PERMISSION_DENIED,
        Reason.IS_DIRECTORY,
        Reason.NOT_DIRECTORY,
        Reason.NOT_REGULAR_FILE,
        Reason.DIRECTORY_NOT_EMPTY,
        Reason.INVALID_PATH,
        Reason.INVALID_ARCHIVE,
        Reason.FILE_OPERATION_FAILED,
        Reason.PORT_NOT_LISTENING,
        Reason.CURSOR_EXPIRED,
    }
)
# An error travels in gRPC's trailers, twice, and clients refuse those past 8 KiB.
_MAX_MESSAGE_BYTES = 1000
_MAX_METADATA_BYTES = 200
_MAX_METADATA_ENTRIES = 4
_RETRY_AFTER = 1.0


class GuestDraining(SandkeeperError):
    """The guest refused the request because it is about to stop. Nothing was started, so send it again."""

    def __init__(self) -> None:
        super().__init__(Reason.LINK_LOST, "the sandbox is stopping; try again", retry_after=_RETRY_AFTER)


class LinkLost(SandkeeperError):
    """The link broke, or the guest broke the protocol. The request may or may not have taken effect."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            Reason.LINK_LOST,
            f"the link to the sandbox was lost ({cause}); send the same request again",
            retry_after=_RETRY_AFTER,
        )


class GuestOutdated(SandkeeperError):
    """The guest lacks an op, or an argument of one. Nothing was started."""

    def __init__(self) -> None:
        super().__init__(
            Reason.GUEST_OUTDATED,
            "the sandbox was started by an older version of Sandkeeper, which lacks what this call needs; "
            "stop the sandbox and start it again, which keeps its files",
        )


class Reply(BaseModel):
    """The base of a header's model. Numbers are finite, and text has no lone surrogates."""

    # Setting a length is what makes pydantic refuse text that cannot be encoded.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, str_max_length=frames.MAX_FRAME_FROM_GUEST)


R = TypeVar("R", bound=BaseModel)


@dataclass(frozen=True, slots=True)
class Message:
    header: dict[str, Any]
    """Unchecked. Read it through `parse`."""
    body: bytes

    def parse(self, model: type[R]) -> R:
        return parse(model, self.header)


def parse(model: type[R], value: object) -> R:
    try:
        return model.model_validate(value)
    except ValidationError:
        raise LinkLost(f"the guest sent a malformed {model.__name__}") from None


def refusal(header: Mapping[str, Any], phase: str) -> SandkeeperError:
    """The error that an ERROR frame stands for."""
    name = header.get("reason")
    if name == "DRAINING":
        return GuestDraining()
    if name == "DEADLINE_EXCEEDED":
        return DeadlineExceeded(phase)
    if name == "UNKNOWN_OP":
        return GuestOutdated()
    reason = Reason.__members__.get(name) if isinstance(name, str) else None
    if reason is None or reason not in _GUEST_REASONS:
        return SandkeeperError(
            Reason.INTERNAL, "the sandbox's guest failed with a reason that it may not give"
        )
    metadata = header.get("metadata")
    entries = list(metadata.items())[:_MAX_METADATA_ENTRIES] if isinstance(metadata, dict) else []
    return SandkeeperError(
        reason,
        _printable(header.get("message"), _MAX_MESSAGE_BYTES) or reason.meaning,
        retry_after=_RETRY_AFTER if reason in (Reason.SANDBOX_BUSY, Reason.TOO_MANY_COMMANDS) else None,
        metadata={_printable(key, 32): _printable(value, _MAX_METADATA_BYTES) for key, value in entries},
    )


def _printable(text: object, limit: int) -> str:
    return printable(text, limit) if isinstance(text, str) else ""
