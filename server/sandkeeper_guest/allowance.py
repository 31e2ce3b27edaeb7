"""How much memory the guest may hold for its callers. The kernel counts it against the sandbox's limit."""

from __future__ import annotations

from sandkeeper_guest import frames
from sandkeeper_guest.activity import Hold
from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.protocol.limits import KIB, MAX_TUNNELS, MIB, SMALL_REQUEST_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.runtime.links import Call

_CALL_BYTES = 8 * KIB  # About what the objects of an open call, or of a command that waits, take.
_PARSED_SIZE = 3  # Of JSON, as a multiple of its text.
_MEMORY_IF_UNLIMITED = 4096 * MIB
_MAX_FILE_WORKERS = 32
# A worker's process, its sockets' buffers, and the window of its stream.
_FILE_WORKER_BYTES = 2 * MIB
_LEAST_MEMORY_FOR_A_RESTING_WORKER = 128 * MIB
_SORTED_NAME_BYTES = 256
_LEAST_TUNNEL_WINDOW = 8 * KIB


def request_bytes(call: Call) -> int:
    return _CALL_BYTES + _PARSED_SIZE * call.header_bytes + len(call.body)


class _Pool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held = 0

    def take(self, size: int) -> Hold:
        def give_back() -> None:
            self.held -= size

        self.held += size
        return Hold(give_back)


class Allowance:
    """Every bound is a share of the memory limit.

    Small requests have a pool of their own, so input that nobody reads does not lock other callers out.
    """

    def __init__(self, memory_bytes: int) -> None:
        memory_bytes = memory_bytes or _MEMORY_IF_UNLIMITED
        share = memory_bytes // 8
        self._large, self._small = _Pool(share), _Pool(share // 2)
        self.file_workers = max(1, min(share // _FILE_WORKER_BYTES, _MAX_FILE_WORKERS))
        """For each kind of file op."""
        self.fits_resting_worker = memory_bytes >= _LEAST_MEMORY_FOR_A_RESTING_WORKER
        self.sorted_names = share // _SORTED_NAME_BYTES
        """How many of a directory's names a worker may sort at once."""
        self.tunnel_window = max(_LEAST_TUNNEL_WINDOW, min(share // (2 * MAX_TUNNELS), frames.WINDOW))
        self.finished_output_bytes = share // 4
        """In the spools of commands that have ended."""

    def admit(self, size: int) -> Hold:
        """As `take`, but raises OVERLOADED if there is no room. An empty pool takes a request of any size."""
        pool = self._pool(size)
        if pool.held and pool.held + size > pool.capacity:
            message = (
                "the sandbox holds as many waiting requests as its memory limit allows; "
                "nothing was started, so send the request again shortly"
            )
            raise GuestError("OVERLOADED", message, scope="sandbox")
        return pool.take(size)

    def take(self, size: int) -> Hold:
        """Count bytes that cannot be refused."""
        return self._pool(size).take(size)

    def _pool(self, size: int) -> _Pool:
        return self._small if size <= SMALL_REQUEST_BYTES + _CALL_BYTES else self._large
