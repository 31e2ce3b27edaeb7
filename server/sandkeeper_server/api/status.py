"""The one mapping from errors to a `google.rpc.Status` with ErrorInfo and RetryInfo."""

import errno
import logging
from datetime import timedelta

from google.rpc import code_pb2, error_details_pb2, status_pb2

from sandkeeper_server.errors import Code, Reason, SandkeeperError
from sandkeeper_server.observability.tracing import current_trace_id

DOMAIN = "sandkeeper"
# A status travels in trailers, twice and escaped, and clients drop trailers past 8 KiB.
MAX_MESSAGE_BYTES = 1400
MAX_METADATA_BYTES = 200
DEFAULT_RETRY_SECONDS = 1.0

logger = logging.getLogger(__name__)


def as_public_error(error: Exception) -> SandkeeperError:
    """An unexpected error's text stays in the server's log."""
    if isinstance(error, SandkeeperError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return SandkeeperError(Reason.DISK_FULL, "the server's disk is full; free some space and try again")
    logger.error("a call failed unexpectedly", exc_info=error)
    return SandkeeperError(
        Reason.INTERNAL, f"internal error; the server's log has the details under trace {current_trace_id()}"
    )


def status_of(error: SandkeeperError) -> status_pb2.Status:
    code = code_pb2.Code.Value(error.reason.code.name)
    status = status_pb2.Status(code=code, message=_shortened(error.message, MAX_MESSAGE_BYTES))
    metadata = {key: _shortened(value, MAX_METADATA_BYTES) for key, value in error.metadata.items()}
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.reason.name, domain=DOMAIN, metadata=metadata)
    )
    if error.retry_after is not None or error.reason.code is Code.UNAVAILABLE:
        delay = DEFAULT_RETRY_SECONDS if error.retry_after is None else error.retry_after
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=timedelta(seconds=delay)))
    return status


def _shortened(text: str, limit: int) -> str:
    """Keep both ends: the cause comes first, and a log's last lines last."""
    data = text.encode(errors="backslashreplace")
    if len(data) > limit:
        data = data[: limit // 3] + b" ... " + data[-(limit - limit // 3) :]
    return data.decode(errors="ignore")
