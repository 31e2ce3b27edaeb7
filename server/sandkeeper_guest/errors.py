"""How an op fails."""

from __future__ import annotations

import errno

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.protocol.values import StartFailure

_SHORTAGES = {
    errno.ENOSPC: "DISK_FULL",
    errno.EDQUOT: "DISK_FULL",
    errno.EAGAIN: "SANDBOX_BUSY",
    errno.ENOMEM: "SANDBOX_BUSY",
    errno.EMFILE: "SANDBOX_BUSY",
    errno.ENFILE: "SANDBOX_BUSY",
}


class GuestError(Exception):
    """`reason` is the name of one of the server's reasons. The message reaches the caller."""

    def __init__(self, reason: str, message: str, **metadata: object) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.metadata = {key: str(value) for key, value in metadata.items()}


class Draining(GuestError):
    """Raised only before any work has begun, because the server sends the request again."""

    def __init__(self) -> None:
        super().__init__("DRAINING", "the sandbox is stopping")


class CannotStart(Exception):
    """A command's program or shell could not be started. That is the command's result, and no op fails."""

    def __init__(self, message: str, kind: StartFailure = "OTHER") -> None:
        super().__init__(message)
        self.message = message
        self.kind = kind


def tilde_hint(*paths: str) -> str:
    """What to add to an error about these paths, if the caller may have meant the home directory."""
    if any(path.partition("/")[0] == "~" for path in paths):
        return "; '~' is not expanded here, so write the home directory's full path"
    return ""


def shortage(error: BaseException) -> GuestError | None:
    """The error for a sandbox that has run out of something, which can happen in any op."""
    if isinstance(error, MemoryError):
        return GuestError("SANDBOX_BUSY", "the sandbox is out of memory; end some of its processes")
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        message = f"the sandbox is out of resources ({error.strerror}); free some and try again"
        return GuestError(_SHORTAGES[error.errno], message)
    return None
