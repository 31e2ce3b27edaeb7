"""An exception class for each error reason, under a base class for each gRPC status code.

A reason that is newer than this client is raised as the base class of its code. File errors and
timeouts are also instances of the matching built-in exception.
"""

from sandkeeper._base_error import SandkeeperError as SandkeeperError
from sandkeeper.cells import CodeFailedError as CodeFailedError
from sandkeeper.results import CommandFailedError as CommandFailedError


class LocalServerError(SandkeeperError):
    """A private server did not start."""


class NotFoundError(SandkeeperError):
    """What the call names does not exist."""


class AlreadyExistsError(SandkeeperError):
    """What the call would create exists."""


class PermissionDeniedError(SandkeeperError):
    """The caller may not do this."""


class ResourceExhaustedError(SandkeeperError):
    """Something is full; `retry_after` may say how long to wait."""


class FailedPreconditionError(SandkeeperError):
    """The call cannot succeed as things stand."""


class ServerOutdatedError(FailedPreconditionError):
    """The server is older than this client, and lacks the call or one of its options. Nothing was done."""


class AbortedError(SandkeeperError):
    """Another operation overtook the call."""


class OutOfRangeError(SandkeeperError):
    """A position in a stream is not available."""


class UnavailableError(SandkeeperError):
    """The failure may pass."""


class ConnectionFailedError(UnavailableError, ConnectionError):
    """The server cannot be reached, or the connection broke and did not come back."""


class InvalidArgumentError(SandkeeperError, reason="INVALID_ARGUMENT"):
    """A field is missing or malformed; `field` names it."""


class LimitExceededError(InvalidArgumentError, reason="LIMIT_EXCEEDED"):
    """A field is larger than the server's limits allow."""


class DeadlineExceededError(SandkeeperError, TimeoutError, reason="DEADLINE_EXCEEDED"):
    """The call ran out of time; `phase` says where."""


class UnauthenticatedError(SandkeeperError, reason="UNAUTHENTICATED"):
    """The API key is missing, unknown or revoked."""


class ReadOnlyKeyError(PermissionDeniedError, reason="READ_ONLY_KEY"):
    """The API key may only read."""


class CapacityError(ResourceExhaustedError, reason="CAPACITY"):
    """The server or the provider is full."""


class QuotaExceededError(ResourceExhaustedError, reason="QUOTA_EXCEEDED"):
    """The tenant has used up a quota."""


class OverloadedError(ResourceExhaustedError, reason="OVERLOADED"):
    """Too much input waits in the sandbox or the server (`scope`). Nothing began; send it again."""


class RateLimitedError(ResourceExhaustedError, reason="RATE_LIMITED"):
    """The API key calls too often. Nothing began; send it again later."""


class DiskFullError(ResourceExhaustedError, reason="DISK_FULL"):
    """The sandbox's or the server's disk is full."""


class ShuttingDownError(UnavailableError, reason="SHUTTING_DOWN"):
    """The server is stopping. Sandboxes and commands go on."""


class StoreUnavailableError(UnavailableError, reason="STORE_UNAVAILABLE"):
    """The database cannot be reached."""


class InternalError(SandkeeperError, reason="INTERNAL"):
    """A fault in Sandkeeper; the server's log has the details."""


class SandboxNotFoundError(NotFoundError, reason="SANDBOX_NOT_FOUND"):
    """No such sandbox; if it was destroyed, the message says when and why."""


class SandboxExistsError(AlreadyExistsError, reason="SANDBOX_EXISTS"):
    """The sandbox id is taken by a different request."""


class SandboxNotRunningError(FailedPreconditionError, reason="SANDBOX_NOT_RUNNING"):
    """The call needs a running sandbox and does not wake one."""


class SandboxStoppedError(FailedPreconditionError, reason="SANDBOX_STOPPED"):
    """The call has `no_wake`, and the sandbox is stopped or failed."""


class SandboxElsewhereError(FailedPreconditionError, reason="SANDBOX_ELSEWHERE"):
    """Another host's server has the sandbox; `address` names it."""


class UidChangedError(FailedPreconditionError, reason="UID_CHANGED"):
    """`if_uid` does not match: the id now names another sandbox."""


class InstanceChangedError(FailedPreconditionError, reason="INSTANCE_CHANGED"):
    """`if_instance_id` does not match: the sandbox has restarted."""


class StartFailedError(FailedPreconditionError, reason="START_FAILED"):
    """The sandbox did not start; the message has the end of its log."""


class CallInterruptedError(AbortedError, reason="INTERRUPTED"):
    """A stop or destroy overtook the call."""


class CircuitOpenError(UnavailableError, reason="CIRCUIT_OPEN"):
    """Starts keep failing, so they are refused for a while."""


class FilesLostError(FailedPreconditionError, reason="FILES_LOST"):
    """The latest files are gone; `allow_rollback` accepts older ones."""


class SpecUnsupportedError(FailedPreconditionError, reason="SPEC_UNSUPPORTED"):
    """The provider cannot enforce a part of the spec."""


class ImageNotFoundError(NotFoundError, reason="IMAGE_NOT_FOUND"):
    """The image does not exist, or the registry refuses it."""


class ProviderUnavailableError(UnavailableError, reason="PROVIDER_UNAVAILABLE"):
    """The provider cannot be reached at the moment."""


class ProviderFailedError(FailedPreconditionError, reason="PROVIDER_FAILED"):
    """The provider refused, and repeating will not help."""


class LinkLostError(UnavailableError, reason="LINK_LOST"):
    """The connection to the sandbox broke during the call."""


class GuestOutdatedError(FailedPreconditionError, reason="GUEST_OUTDATED"):
    """The sandbox has run since before an upgrade; stop and start it."""


class SnapshotNotFoundError(NotFoundError, reason="SNAPSHOT_NOT_FOUND"):
    """No such snapshot."""


class ForkExistsError(AlreadyExistsError, reason="FORK_EXISTS"):
    """The fork id is taken by a different request."""


class RestoreExistsError(AlreadyExistsError, reason="RESTORE_EXISTS"):
    """The restore id is taken by a different request."""


class SnapshotExistsError(AlreadyExistsError, reason="SNAPSHOT_EXISTS"):
    """The snapshot id is taken by a different request."""


class BuildContextNotFoundError(NotFoundError, reason="BUILD_CONTEXT_NOT_FOUND"):
    """This server does not have the context; upload it again."""


class BuildFailedError(FailedPreconditionError, reason="BUILD_FAILED"):
    """The step at `line` failed; the message has its output's end."""

    @property
    def line(self) -> int:
        return int(self.metadata["line"])


class SessionNotFoundError(NotFoundError, reason="SESSION_NOT_FOUND"):
    """No such session."""


class SessionExistsError(AlreadyExistsError, reason="SESSION_EXISTS"):
    """The session id is taken by a different request."""


class DefaultSessionError(FailedPreconditionError, reason="DEFAULT_SESSION"):
    """The default session ends only with its sandbox."""


class TooManySessionsError(ResourceExhaustedError, reason="TOO_MANY_SESSIONS"):
    """The sandbox has as many sessions as it may."""


class TooManyCommandsError(ResourceExhaustedError, reason="TOO_MANY_COMMANDS"):
    """Too many commands are queued or running."""


class SandboxBusyError(ResourceExhaustedError, reason="SANDBOX_BUSY"):
    """The sandbox has too many open calls, or no resources for one."""


class CommandNotFoundError(NotFoundError, reason="COMMAND_NOT_FOUND"):
    """No such command, or its record has been dropped."""


class CommandExistsError(AlreadyExistsError, reason="COMMAND_EXISTS"):
    """The command id is taken by a different request."""


class CommandExitedError(FailedPreconditionError, reason="COMMAND_EXITED"):
    """The command that should serve the port has ended."""


class TooManyServicesError(ResourceExhaustedError, reason="TOO_MANY_SERVICES"):
    """The sandbox has as many services as it may."""


class StdinClosedError(FailedPreconditionError, reason="STDIN_CLOSED"):
    """The command's stdin is not open."""


class NoTerminalError(FailedPreconditionError, reason="NO_TERMINAL"):
    """The command has no terminal."""


class OffsetOutOfRangeError(OutOfRangeError, reason="OFFSET_OUT_OF_RANGE"):
    """The offset is not available; `offset` is the nearest that is."""


class UserUnsupportedError(FailedPreconditionError, reason="USER_UNSUPPORTED"):
    """The provider has only one user."""


class UserNotFoundError(InvalidArgumentError, reason="USER_NOT_FOUND"):
    """The sandbox has no such user."""


class SandboxFileNotFoundError(NotFoundError, FileNotFoundError, reason="FILE_NOT_FOUND"):
    """The path does not exist."""


class SandboxFileExistsError(AlreadyExistsError, FileExistsError, reason="FILE_EXISTS"):
    """The path already exists."""


class FilePermissionDeniedError(PermissionDeniedError, PermissionError, reason="FILE_PERMISSION_DENIED"):
    """The user may not do this, or the path is read-only."""


class IsDirectoryError(FailedPreconditionError, IsADirectoryError, reason="IS_DIRECTORY"):
    """The path is a directory."""


class NotDirectoryError(FailedPreconditionError, NotADirectoryError, reason="NOT_DIRECTORY"):
    """The path, or one of its parents, is not a directory."""


class NotRegularFileError(FailedPreconditionError, reason="NOT_REGULAR_FILE"):
    """The path is a FIFO, a socket or a device."""


class DirectoryNotEmptyError(FailedPreconditionError, reason="DIRECTORY_NOT_EMPTY"):
    """The directory has entries."""


class InvalidPathError(InvalidArgumentError, reason="INVALID_PATH"):
    """The path is too long, loops through links, or cannot be used so."""


class InvalidArchiveError(InvalidArgumentError, reason="INVALID_ARCHIVE"):
    """The archive is malformed, or an entry would leave its target."""


class EditNoMatchError(FailedPreconditionError, reason="EDIT_NO_MATCH"):
    """An edit's `old_text` is not in the file; `edit` is its index."""


class EditAmbiguousError(FailedPreconditionError, reason="EDIT_AMBIGUOUS"):
    """An edit's `old_text` occurs more than once, at `lines`."""


class EditExistsError(AlreadyExistsError, reason="EDIT_EXISTS"):
    """The edit id is taken by a different request."""


class FileOperationFailedError(FailedPreconditionError, reason="FILE_OPERATION_FAILED"):
    """Another file system error; the message names it."""


class PortNotListeningError(UnavailableError, reason="PORT_NOT_LISTENING"):
    """Nothing in the sandbox listens on the port."""


class CursorExpiredError(OutOfRangeError, reason="CURSOR_EXPIRED"):
    """What follows the cursor is no longer kept."""


class VolumeNotFoundError(NotFoundError, reason="VOLUME_NOT_FOUND"):
    """No such volume."""


class VolumeExistsError(AlreadyExistsError, reason="VOLUME_EXISTS"):
    """The volume id is taken by a different request."""


class VolumeInUseError(FailedPreconditionError, reason="VOLUME_IN_USE"):
    """A sandbox names the volume; `sandbox_id` is one that does."""


class VolumeFullError(FailedPreconditionError, reason="VOLUME_FULL"):
    """The volume `volume_id` is over its limit, so no writer may start."""


class HostPathRefusedError(PermissionDeniedError, reason="HOST_PATH_REFUSED"):
    """The host's directory may not be mounted, or not as asked."""


class WebhookNotFoundError(NotFoundError, reason="WEBHOOK_NOT_FOUND"):
    """No such webhook."""


class WebhookExistsError(AlreadyExistsError, reason="WEBHOOK_EXISTS"):
    """The webhook id is taken by a different request."""
