/** The base of everything that a handle throws for a failed call. The classes below stand for status codes. */
export class SandkeeperError extends Error {
  /** The reason that this class stands for, if it stands for one. */
  static readonly reason: string = "";

  /** A stable name such as `SANDBOX_NOT_FOUND`. */
  readonly reason: string;
  /** Facts about the error, such as `field` or `phase`. */
  readonly metadata: Record<string, string>;
  /** How long to wait before trying again, where waiting helps. */
  readonly retryDelayMs?: number;

  constructor(
    message: string,
    details: { reason?: string; metadata?: Record<string, string>; retryDelayMs?: number; cause?: unknown } = {},
  ) {
    super(message, "cause" in details ? { cause: details.cause } : undefined);
    this.name = new.target.name;
    this.reason = details.reason || new.target.reason;
    this.metadata = details.metadata ?? {};
    this.retryDelayMs = details.retryDelayMs;
  }
}

/** What the call names does not exist. */
export class NotFoundError extends SandkeeperError {}

/** What the call would create exists. */
export class AlreadyExistsError extends SandkeeperError {}

/** The caller may not do this. */
export class PermissionDeniedError extends SandkeeperError {}

/** Something is full; `retryDelayMs` may say how long to wait. */
export class ResourceExhaustedError extends SandkeeperError {}

/** The call cannot succeed as things stand. */
export class FailedPreconditionError extends SandkeeperError {}

/** The server is older than this SDK, and lacks the call or one of its options. Nothing was done. */
export class ServerOutdatedError extends FailedPreconditionError {}

/** Another operation overtook the call. */
export class AbortedError extends SandkeeperError {}

/** A position in a stream is not available. */
export class OutOfRangeError extends SandkeeperError {}

/** The failure may pass. */
export class UnavailableError extends SandkeeperError {}

/** The server cannot be reached, or the connection broke and did not come back. */
export class ConnectionFailedError extends UnavailableError {}

/** A private server did not start. */
export class LocalServerError extends SandkeeperError {}
