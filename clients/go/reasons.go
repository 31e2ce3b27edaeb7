package sandkeeper

// The server's reasons. A test keeps this list equal to the server's.
const (
	// A field is missing or malformed; "field" names it.
	ErrInvalidArgument Reason = "INVALID_ARGUMENT"
	// A field is larger than GetServerInfo's limits allow.
	ErrLimitExceeded Reason = "LIMIT_EXCEEDED"
	// The call ran out of time; "phase" says where.
	ErrDeadlineExceeded Reason = "DEADLINE_EXCEEDED"
	// The API key is missing, unknown or revoked.
	ErrUnauthenticated Reason = "UNAUTHENTICATED"
	// The API key may only read.
	ErrReadOnlyKey Reason = "READ_ONLY_KEY"
	// The server or the provider is full.
	ErrCapacity Reason = "CAPACITY"
	// The tenant has used up a quota.
	ErrQuotaExceeded Reason = "QUOTA_EXCEEDED"
	// Too much input waits in the sandbox or the server ("scope"). Nothing began; send it again.
	ErrOverloaded Reason = "OVERLOADED"
	// The API key calls too often. Nothing began; send it again later.
	ErrRateLimited Reason = "RATE_LIMITED"
	// The sandbox's or the server's disk is full.
	ErrDiskFull Reason = "DISK_FULL"
	// The server is stopping. Sandboxes and commands go on.
	ErrShuttingDown Reason = "SHUTTING_DOWN"
	// The database cannot be reached.
	ErrStoreUnavailable Reason = "STORE_UNAVAILABLE"
	// A fault in Sandkeeper; the server's log has the details.
	ErrInternal Reason = "INTERNAL"
	// No such sandbox; if it was destroyed, the message says when and why.
	ErrSandboxNotFound Reason = "SANDBOX_NOT_FOUND"
	// The sandbox id is taken by a different request.
	ErrSandboxExists Reason = "SANDBOX_EXISTS"
	// The call needs a running sandbox and does not wake one.
	ErrSandboxNotRunning Reason = "SANDBOX_NOT_RUNNING"
	// The client has NoWake, and the sandbox is stopped or failed.
	ErrSandboxStopped Reason = "SANDBOX_STOPPED"
	// Another host's server has the sandbox; "address" names it.
	ErrSandboxElsewhere Reason = "SANDBOX_ELSEWHERE"
	// "if_uid" does not match: the id now names another sandbox.
	ErrUIDChanged Reason = "UID_CHANGED"
	// "if_instance_id" does not match: the sandbox has restarted.
	ErrInstanceChanged Reason = "INSTANCE_CHANGED"
	// The sandbox did not start; the message has the end of its log.
	ErrStartFailed Reason = "START_FAILED"
	// A stop or destroy overtook the call.
	ErrInterrupted Reason = "INTERRUPTED"
	// Starts keep failing, so they are refused for a while.
	ErrCircuitOpen Reason = "CIRCUIT_OPEN"
	// The latest files are gone; "allow_rollback" accepts older ones.
	ErrFilesLost Reason = "FILES_LOST"
	// The provider cannot enforce a part of the spec.
	ErrSpecUnsupported Reason = "SPEC_UNSUPPORTED"
	// The image does not exist, or the registry refuses it.
	ErrImageNotFound Reason = "IMAGE_NOT_FOUND"
	// The provider cannot be reached at the moment.
	ErrProviderUnavailable Reason = "PROVIDER_UNAVAILABLE"
	// The provider refused, and repeating will not help.
	ErrProviderFailed Reason = "PROVIDER_FAILED"
	// The connection to the sandbox broke during the call.
	ErrLinkLost Reason = "LINK_LOST"
	// The sandbox has run since before an upgrade; stop and start it.
	ErrGuestOutdated Reason = "GUEST_OUTDATED"
	// No such snapshot.
	ErrSnapshotNotFound Reason = "SNAPSHOT_NOT_FOUND"
	// The fork id is taken by a different request.
	ErrForkExists Reason = "FORK_EXISTS"
	// The restore id is taken by a different request.
	ErrRestoreExists Reason = "RESTORE_EXISTS"
	// The snapshot id is taken by a different request.
	ErrSnapshotExists Reason = "SNAPSHOT_EXISTS"
	// No such volume.
	ErrVolumeNotFound Reason = "VOLUME_NOT_FOUND"
	// The volume id is taken by a different request.
	ErrVolumeExists Reason = "VOLUME_EXISTS"
	// A sandbox names the volume; "sandbox_id" is one that does.
	ErrVolumeInUse Reason = "VOLUME_IN_USE"
	// The volume "volume_id" is over its limit, so no writer may start.
	ErrVolumeFull Reason = "VOLUME_FULL"
	// The host's directory may not be mounted, or not as asked.
	ErrHostPathRefused Reason = "HOST_PATH_REFUSED"
	// This server does not have the context; upload it again.
	ErrBuildContextNotFound Reason = "BUILD_CONTEXT_NOT_FOUND"
	// The step at "line" failed; the message has its output's end.
	ErrBuildFailed Reason = "BUILD_FAILED"
	// No such session.
	ErrSessionNotFound Reason = "SESSION_NOT_FOUND"
	// The session id is taken by a different request.
	ErrSessionExists Reason = "SESSION_EXISTS"
	// The default session ends only with its sandbox.
	ErrDefaultSession Reason = "DEFAULT_SESSION"
	// The sandbox has as many sessions as it may.
	ErrTooManySessions Reason = "TOO_MANY_SESSIONS"
	// Too many commands are queued or running.
	ErrTooManyCommands Reason = "TOO_MANY_COMMANDS"
	// The sandbox has too many open calls, or no resources for one.
	ErrSandboxBusy Reason = "SANDBOX_BUSY"
	// No such command, or its record has been dropped.
	ErrCommandNotFound Reason = "COMMAND_NOT_FOUND"
	// The command id is taken by a different request.
	ErrCommandExists Reason = "COMMAND_EXISTS"
	// The command that should serve the port has ended.
	ErrCommandExited Reason = "COMMAND_EXITED"
	// The sandbox has as many services as it may.
	ErrTooManyServices Reason = "TOO_MANY_SERVICES"
	// The command's stdin is not open.
	ErrStdinClosed Reason = "STDIN_CLOSED"
	// The command has no terminal.
	ErrNoTerminal Reason = "NO_TERMINAL"
	// The offset is not available; "offset" is the nearest that is.
	ErrOffsetOutOfRange Reason = "OFFSET_OUT_OF_RANGE"
	// The provider has only one user.
	ErrUserUnsupported Reason = "USER_UNSUPPORTED"
	// The sandbox has no such user.
	ErrUserNotFound Reason = "USER_NOT_FOUND"
	// The path does not exist.
	ErrFileNotFound Reason = "FILE_NOT_FOUND"
	// The path already exists.
	ErrFileExists Reason = "FILE_EXISTS"
	// The user may not do this, or the path is read-only.
	ErrFilePermissionDenied Reason = "FILE_PERMISSION_DENIED"
	// The path is a directory.
	ErrIsDirectory Reason = "IS_DIRECTORY"
	// The path, or one of its parents, is not a directory.
	ErrNotDirectory Reason = "NOT_DIRECTORY"
	// The path is a FIFO, a socket or a device.
	ErrNotRegularFile Reason = "NOT_REGULAR_FILE"
	// The directory has entries.
	ErrDirectoryNotEmpty Reason = "DIRECTORY_NOT_EMPTY"
	// The path is too long, loops through links, or cannot be used so.
	ErrInvalidPath Reason = "INVALID_PATH"
	// The archive is malformed, or an entry would leave its target.
	ErrInvalidArchive Reason = "INVALID_ARCHIVE"
	// An edit's "old_text" is not in the file; "edit" is its index.
	ErrEditNoMatch Reason = "EDIT_NO_MATCH"
	// An edit's "old_text" occurs more than once, at "lines".
	ErrEditAmbiguous Reason = "EDIT_AMBIGUOUS"
	// The edit id is taken by a different request.
	ErrEditExists Reason = "EDIT_EXISTS"
	// Another file system error; the message names it.
	ErrFileOperationFailed Reason = "FILE_OPERATION_FAILED"
	// Nothing in the sandbox listens on the port.
	ErrPortNotListening Reason = "PORT_NOT_LISTENING"
	// What follows the cursor is no longer kept.
	ErrCursorExpired Reason = "CURSOR_EXPIRED"
	// No such webhook.
	ErrWebhookNotFound Reason = "WEBHOOK_NOT_FOUND"
	// The webhook id is taken by a different request.
	ErrWebhookExists Reason = "WEBHOOK_EXISTS"
)
