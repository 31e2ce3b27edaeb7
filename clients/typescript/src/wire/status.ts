// From what a transport throws to the SDK's errors.
import { Code, ConnectError } from "@connectrpc/connect";

import * as codes from "../errors/codes.js";
import { errorDetails } from "../errors/details.js";
import * as reasons from "../errors/reasons.js";

const BY_REASON = new Map(Object.values(reasons).map((kind) => [kind.reason, kind]));
const BY_CODE: Partial<Record<Code, typeof codes.SandkeeperError>> = {
  [Code.Aborted]: codes.AbortedError,
  [Code.AlreadyExists]: codes.AlreadyExistsError,
  [Code.DeadlineExceeded]: reasons.DeadlineExceededError,
  [Code.FailedPrecondition]: codes.FailedPreconditionError,
  [Code.Internal]: reasons.InternalError,
  [Code.InvalidArgument]: reasons.InvalidArgumentError,
  [Code.NotFound]: codes.NotFoundError,
  [Code.OutOfRange]: codes.OutOfRangeError,
  [Code.PermissionDenied]: codes.PermissionDeniedError,
  [Code.ResourceExhausted]: codes.ResourceExhaustedError,
  [Code.Unauthenticated]: reasons.UnauthenticatedError,
  [Code.Unavailable]: codes.UnavailableError,
};
// Connect reports a broken connection under several codes, depending on when it broke.
const BROKEN = [Code.Unavailable, Code.Aborted, Code.Canceled, Code.Internal, Code.Unknown, Code.DataLoss];

/** For a failure that has no reason. A break in the middle of a message is a "protocol error", with any code. */
export function isBrokenConnection(failure: ConnectError): boolean {
  return BROKEN.includes(failure.code) || failure.rawMessage.startsWith("protocol error");
}

export function translate(cause: unknown, address: string): Error {
  const failure = ConnectError.from(cause);
  const details = errorDetails(failure);
  if (!details.reason && failure.rawMessage.startsWith("serialize binary")) return new TypeError(failure.rawMessage);
  if (!details.reason && isBrokenConnection(failure)) {
    const advice = "start sandkeeper-server, or check the address and its TLS";
    return new codes.ConnectionFailedError(`no connection to ${address}; ${advice} (${failure.rawMessage})`, { cause });
  }
  if (!details.reason && failure.code === Code.Unimplemented) {
    const message = `the server at ${address} lacks this call; it may be older than this SDK (${failure.rawMessage})`;
    return new codes.ServerOutdatedError(message, { cause });
  }
  const kind = BY_REASON.get(details.reason) ?? BY_CODE[failure.code] ?? codes.SandkeeperError;
  return new kind(failure.rawMessage, details);
}
