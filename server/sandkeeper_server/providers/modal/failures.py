"""What the SDK's exceptions mean to the lifecycle manager."""

from collections.abc import Iterator
from contextlib import contextmanager

from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from h2.exceptions import H2Error
from modal import exception
from modal_proto.api_pb2 import RPCRetryPolicy

from sandkeeper_server.errors import Reason
from sandkeeper_server.providers.contract import ProviderError

_TRANSIENT = (
    exception.ServiceError,
    exception.InternalError,
    exception.InternalFailure,
    exception.ConnectionError,
    exception.TimeoutError,
    exception.ClientClosed,
    # These come when the sandbox ends during the call. A retry finds out whether it has ended.
    exception.ConflictError,
    exception.SandboxTerminatedError,
    # The SDK lets its transport's failures through unwrapped.
    StreamTerminatedError,
    ProtocolError,
    H2Error,
    OSError,
)
SDK_ERRORS = (exception.Error, GRPCError, *_TRANSIENT)


@contextmanager
def classified(not_found: Reason = Reason.PROVIDER_FAILED) -> Iterator[None]:
    try:
        yield
    except SDK_ERRORS as error:
        raise _classify(error, not_found) from error


def _classify(error: BaseException, not_found: Reason) -> ProviderError:
    said = f"{type(error).__name__}: {str(error)[:1000]}"
    details = getattr(error, "_grpc_details", None) or ()
    wait = next((detail.retry_after_secs for detail in details if isinstance(detail, RPCRetryPolicy)), None)
    if wait is not None or isinstance(error, exception.ResourceExhaustedError):
        message = f"Modal is throttling or full; try again later ({said})"
        return ProviderError(Reason.CAPACITY, message, retry_after=wait or 1.0)
    if isinstance(error, _TRANSIENT):
        return ProviderError(Reason.PROVIDER_UNAVAILABLE, f"Modal did not answer; try again ({said})")
    if isinstance(error, exception.AuthError | exception.PermissionDeniedError):
        message = (
            f"Modal refuses the server's credentials; its operator must renew them ({type(error).__name__})"
        )
        return ProviderError(Reason.PROVIDER_FAILED, message)
    if isinstance(error, exception.ImageBuildError):
        # The build only pulls and copies, so it is the pull that failed.
        message = f"Modal could not pull the image; check its name, and that it is for linux/amd64 ({said})"
        return ProviderError(Reason.IMAGE_NOT_FOUND, message)
    reason = not_found if isinstance(error, exception.NotFoundError) else Reason.PROVIDER_FAILED
    return ProviderError(reason, f"Modal refused ({said})")
