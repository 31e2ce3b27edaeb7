"""From a gRPC status to the client's exceptions."""

from typing import cast

import grpc
from google.rpc import error_details_pb2, status_pb2

from sandkeeper import errors
from sandkeeper._wire.endpoint import Endpoint

_BY_CODE: dict[grpc.StatusCode, type[errors.SandkeeperError]] = {
    grpc.StatusCode.ABORTED: errors.AbortedError,
    grpc.StatusCode.ALREADY_EXISTS: errors.AlreadyExistsError,
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.DeadlineExceededError,
    grpc.StatusCode.FAILED_PRECONDITION: errors.FailedPreconditionError,
    grpc.StatusCode.INTERNAL: errors.InternalError,
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidArgumentError,
    grpc.StatusCode.NOT_FOUND: errors.NotFoundError,
    grpc.StatusCode.OUT_OF_RANGE: errors.OutOfRangeError,
    grpc.StatusCode.PERMISSION_DENIED: errors.PermissionDeniedError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.ResourceExhaustedError,
    grpc.StatusCode.UNAUTHENTICATED: errors.UnauthenticatedError,
    grpc.StatusCode.UNAVAILABLE: errors.UnavailableError,
}
# A server that shuts down cancels the calls that it still has.
_CONNECTION_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


def translate(failure: grpc.RpcError, endpoint: Endpoint) -> errors.SandkeeperError:
    call = cast(grpc.Call, failure)
    code, message = call.code(), call.details() or call.code().name
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    for key, value in call.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(cast(bytes, value)).details:
                _ = detail.Unpack(info) or detail.Unpack(retry)
    if info.domain != "sandkeeper":
        if code in _CONNECTION_CODES:
            return errors.ConnectionFailedError(_unreachable(endpoint, message))
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return errors.ServerOutdatedError(
                f"the server at {endpoint.target} lacks this call; "
                f"it may be older than this client ({message})"
            )
        return _BY_CODE.get(code, errors.SandkeeperError)(message)
    kind = errors.SandkeeperError.by_reason.get(info.reason) or _BY_CODE.get(code, errors.SandkeeperError)
    retry_after = retry.retry_delay.ToTimedelta().total_seconds() if retry.HasField("retry_delay") else None
    error = kind(message, metadata=info.metadata, retry_after=retry_after)
    error.reason = info.reason
    return error


def _unreachable(endpoint: Endpoint, cause: str) -> str:
    mode = "with TLS" if endpoint.tls else "without TLS"
    cause = cause.rpartition("error: ")[2]  # gRPC wraps it in several layers of its own.
    return (
        f"no connection to {endpoint.target} {mode}; start sandkeeper-server, or check "
        f"SANDKEEPER_ADDRESS and SANDKEEPER_CA_FILE ({cause})"
    )
