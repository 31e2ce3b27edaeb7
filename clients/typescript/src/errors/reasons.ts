// A class for each reason in docs/errors.md. A test compares them with the server's list.
import {
  AbortedError,
  AlreadyExistsError,
  FailedPreconditionError,
  NotFoundError,
  OutOfRangeError,
  PermissionDeniedError,
  ResourceExhaustedError,
  SandkeeperError,
  UnavailableError,
} from "./codes.js";

/** A field is missing or malformed; `field` names it. */
export class InvalidArgumentError extends SandkeeperError {
  static override readonly reason: string = "INVALID_ARGUMENT";
}

/** A field is larger than the server's limits allow. */
export class LimitExceededError extends InvalidArgumentError {
  static override readonly reason: string = "LIMIT_EXCEEDED";
}

/** The call ran out of time; `phase` says where. */
export class DeadlineExceededError extends SandkeeperError {
  static override readonly reason: string = "DEADLINE_EXCEEDED";
}

/** The API key is missing, unknown or revoked. */
export class UnauthenticatedError extends SandkeeperError {
  static override readonly reason: string = "UNAUTHENTICATED";
}

/** The API key may only read. */
export class ReadOnlyKeyError extends PermissionDeniedError {
  static override readonly reason: string = "READ_ONLY_KEY";
}

/** The server or the provider is full. */
export class CapacityError extends ResourceExhaustedError {
  static override readonly reason: string = "CAPACITY";
}

/** The tenant has used up a quota. */
export class QuotaExceededError extends ResourceExhaustedError {
  static override readonly reason: string = "QUOTA_EXCEEDED";
}

/** Too much input waits in the sandbox or the server (`scope`). Nothing began; send it again. */
export class OverloadedError extends ResourceExhaustedError {
  static override readonly reason: string = "OVERLOADED";
}

/** The API key calls too often. Nothing began; send it again later. */
export class RateLimitedError extends ResourceExhaustedError {
  static override readonly reason: string = "RATE_LIMITED";
}

/** The sandbox's or the server's disk is full. */
export class DiskFullError extends ResourceExhaustedError {
  static override readonly reason: string = "DISK_FULL";
}

/** The server is stopping. Sandboxes and commands go on. */
export class ShuttingDownError extends UnavailableError {
  static override readonly reason: string = "SHUTTING_DOWN";
}

/** The database cannot be reached. */
export class StoreUnavailableError extends UnavailableError {
  static override readonly reason: string = "STORE_UNAVAILABLE";
}

/** A fault in Sandkeeper; the server's log has the details. */
export class InternalError extends SandkeeperError {
  static override readonly reason: string = "INTERNAL";
}

/** No such sandbox; if it was destroyed, the message says when and why. */
export class SandboxNotFoundError extends NotFoundError {
  static override readonly reason: string = "SANDBOX_NOT_FOUND";
}

/** The sandbox id is taken by a different request. */
export class SandboxExistsError extends AlreadyExistsError {
  static override readonly reason: string = "SANDBOX_EXISTS";
}

/** The call needs a running sandbox and does not wake one. */
export class SandboxNotRunningError extends FailedPreconditionError {
  static override readonly reason: string = "SANDBOX_NOT_RUNNING";
}

/** The client has `noWake`, and the sandbox is stopped or failed. */
export class SandboxStoppedError extends FailedPreconditionError {
  static override readonly reason: string = "SANDBOX_STOPPED";
}

/** Another host's server has the sandbox; `address` names it. */
export class SandboxElsewhereError extends FailedPreconditionError {
  static override readonly reason: string = "SANDBOX_ELSEWHERE";
}

/** `if_uid` does not match: the id now names another sandbox. */
export class UidChangedError extends FailedPreconditionError {
  static override readonly reason: string = "UID_CHANGED";
}

/** `if_instance_id` does not match: the sandbox has restarted. */
export class InstanceChangedError extends FailedPreconditionError {
  static override readonly reason: string = "INSTANCE_CHANGED";
}

/** The sandbox did not start; the message has the end of its log. */
export class StartFailedError extends FailedPreconditionError {
  static override readonly reason: string = "START_FAILED";
}

/** A stop or destroy overtook the call. */
export class InterruptedError extends AbortedError {
  static override readonly reason: string = "INTERRUPTED";
}

/** Starts keep failing, so they are refused for a while. */
export class CircuitOpenError extends UnavailableError {
  static override readonly reason: string = "CIRCUIT_OPEN";
}

/** The latest files are gone; `allowRollback` accepts older ones. */
export class FilesLostError extends FailedPreconditionError {
  static override readonly reason: string = "FILES_LOST";
}

/** The provider cannot enforce a part of the spec. */
export class SpecUnsupportedError extends FailedPreconditionError {
  static override readonly reason: string = "SPEC_UNSUPPORTED";
}

/** The image does not exist, or the registry refuses it. */
export class ImageNotFoundError extends NotFoundError {
  static override readonly reason: string = "IMAGE_NOT_FOUND";
}

/** The provider cannot be reached at the moment. */
export class ProviderUnavailableError extends UnavailableError {
  static override readonly reason: string = "PROVIDER_UNAVAILABLE";
}

/** The provider refused, and repeating will not help. */
export class ProviderFailedError extends FailedPreconditionError {
  static override readonly reason: string = "PROVIDER_FAILED";
}

/** The connection to the sandbox broke during the call. */
export class LinkLostError extends UnavailableError {
  static override readonly reason: string = "LINK_LOST";
}

/** The sandbox has run since before an upgrade; stop and start it. */
export class GuestOutdatedError extends FailedPreconditionError {
  static override readonly reason: string = "GUEST_OUTDATED";
}

/** No such snapshot. */
export class SnapshotNotFoundError extends NotFoundError {
  static override readonly reason: string = "SNAPSHOT_NOT_FOUND";
}

/** The fork id is taken by a different request. */
export class ForkExistsError extends AlreadyExistsError {
  static override readonly reason: string = "FORK_EXISTS";
}

/** The restore id is taken by a different request. */
export class RestoreExistsError extends AlreadyExistsError {
  static override readonly reason: string = "RESTORE_EXISTS";
}

/** The snapshot id is taken by a different request. */
export class SnapshotExistsError extends AlreadyExistsError {
  static override readonly reason: string = "SNAPSHOT_EXISTS";
}

/** No such volume. */
export class VolumeNotFoundError extends NotFoundError {
  static override readonly reason: string = "VOLUME_NOT_FOUND";
}

/** The volume id is taken by a different request. */
export class VolumeExistsError extends AlreadyExistsError {
  static override readonly reason: string = "VOLUME_EXISTS";
}

/** A sandbox names the volume; `sandbox_id` is one that does. */
export class VolumeInUseError extends FailedPreconditionError {
  static override readonly reason: string = "VOLUME_IN_USE";
}

/** The volume `volume_id` is over its limit, so no writer may start. */
export class VolumeFullError extends FailedPreconditionError {
  static override readonly reason: string = "VOLUME_FULL";
}

/** The host's directory may not be mounted, or not as asked. */
export class HostPathRefusedError extends PermissionDeniedError {
  static override readonly reason: string = "HOST_PATH_REFUSED";
}

/** This server does not have the context; upload it again. */
export class BuildContextNotFoundError extends NotFoundError {
  static override readonly reason: string = "BUILD_CONTEXT_NOT_FOUND";
}

/** The step at `line` failed; the message has its output's end. */
export class BuildFailedError extends FailedPreconditionError {
  static override readonly reason: string = "BUILD_FAILED";
}

/** No such session. */
export class SessionNotFoundError extends NotFoundError {
  static override readonly reason: string = "SESSION_NOT_FOUND";
}

/** The session id is taken by a different request. */
export class SessionExistsError extends AlreadyExistsError {
  static override readonly reason: string = "SESSION_EXISTS";
}

/** The default session ends only with its sandbox. */
export class DefaultSessionError extends FailedPreconditionError {
  static override readonly reason: string = "DEFAULT_SESSION";
}

/** The sandbox has as many sessions as it may. */
export class TooManySessionsError extends ResourceExhaustedError {
  static override readonly reason: string = "TOO_MANY_SESSIONS";
}

/** Too many commands are queued or running. */
export class TooManyCommandsError extends ResourceExhaustedError {
  static override readonly reason: string = "TOO_MANY_COMMANDS";
}

/** The sandbox has too many open calls, or no resources for one. */
export class SandboxBusyError extends ResourceExhaustedError {
  static override readonly reason: string = "SANDBOX_BUSY";
}

/** No such command, or its record has been dropped. */
export class CommandNotFoundError extends NotFoundError {
  static override readonly reason: string = "COMMAND_NOT_FOUND";
}

/** The command id is taken by a different request. */
export class CommandExistsError extends AlreadyExistsError {
  static override readonly reason: string = "COMMAND_EXISTS";
}

/** The command that should serve the port has ended. */
export class CommandExitedError extends FailedPreconditionError {
  static override readonly reason: string = "COMMAND_EXITED";
}

/** The sandbox has as many services as it may. */
export class TooManyServicesError extends ResourceExhaustedError {
  static override readonly reason: string = "TOO_MANY_SERVICES";
}

/** The command's stdin is not open. */
export class StdinClosedError extends FailedPreconditionError {
  static override readonly reason: string = "STDIN_CLOSED";
}

/** The command has no terminal. */
export class NoTerminalError extends FailedPreconditionError {
  static override readonly reason: string = "NO_TERMINAL";
}

/** The offset is not available; `offset` is the nearest that is. */
export class OffsetOutOfRangeError extends OutOfRangeError {
  static override readonly reason: string = "OFFSET_OUT_OF_RANGE";
}

/** The provider has only one user. */
export class UserUnsupportedError extends FailedPreconditionError {
  static override readonly reason: string = "USER_UNSUPPORTED";
}

/** The sandbox has no such user. */
export class UserNotFoundError extends InvalidArgumentError {
  static override readonly reason: string = "USER_NOT_FOUND";
}

/** The path does not exist. */
export class FileNotFoundError extends NotFoundError {
  static override readonly reason: string = "FILE_NOT_FOUND";
}

/** The path already exists. */
export class FileExistsError extends AlreadyExistsError {
  static override readonly reason: string = "FILE_EXISTS";
}

/** The user may not do this, or the path is read-only. */
export class FilePermissionDeniedError extends PermissionDeniedError {
  static override readonly reason: string = "FILE_PERMISSION_DENIED";
}

/** The path is a directory. */
export class IsDirectoryError extends FailedPreconditionError {
  static override readonly reason: string = "IS_DIRECTORY";
}

/** The path, or one of its parents, is not a directory. */
export class NotDirectoryError extends FailedPreconditionError {
  static override readonly reason: string = "NOT_DIRECTORY";
}

/** The path is a FIFO, a socket or a device. */
export class NotRegularFileError extends FailedPreconditionError {
  static override readonly reason: string = "NOT_REGULAR_FILE";
}

/** The directory has entries. */
export class DirectoryNotEmptyError extends FailedPreconditionError {
  static override readonly reason: string = "DIRECTORY_NOT_EMPTY";
}

/** The path is too long, loops through links, or cannot be used so. */
export class InvalidPathError extends InvalidArgumentError {
  static override readonly reason: string = "INVALID_PATH";
}

/** The archive is malformed, or an entry would leave its target. */
export class InvalidArchiveError extends InvalidArgumentError {
  static override readonly reason: string = "INVALID_ARCHIVE";
}

/** An edit's `oldText` is not in the file; `edit` is its index. */
export class EditNoMatchError extends FailedPreconditionError {
  static override readonly reason: string = "EDIT_NO_MATCH";
}

/** An edit's `oldText` occurs more than once, at `lines`. */
export class EditAmbiguousError extends FailedPreconditionError {
  static override readonly reason: string = "EDIT_AMBIGUOUS";
}

/** The edit id is taken by a different request. */
export class EditExistsError extends AlreadyExistsError {
  static override readonly reason: string = "EDIT_EXISTS";
}

/** Another file system error; the message names it. */
export class FileOperationFailedError extends FailedPreconditionError {
  static override readonly reason: string = "FILE_OPERATION_FAILED";
}

/** Nothing in the sandbox listens on the port. */
export class PortNotListeningError extends UnavailableError {
  static override readonly reason: string = "PORT_NOT_LISTENING";
}

/** What follows the cursor is no longer kept. */
export class CursorExpiredError extends OutOfRangeError {
  static override readonly reason: string = "CURSOR_EXPIRED";
}

/** No such webhook. */
export class WebhookNotFoundError extends NotFoundError {
  static override readonly reason: string = "WEBHOOK_NOT_FOUND";
}

/** The webhook id is taken by a different request. */
export class WebhookExistsError extends AlreadyExistsError {
  static override readonly reason: string = "WEBHOOK_EXISTS";
}
