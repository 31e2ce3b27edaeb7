"""Standard input that does not fit a command's first request."""

from contextlib import aclosing, suppress

from sandkeeper._wire.connection import Connection, Retries
from sandkeeper._wire.encoding import Data, as_bytes, check_data, chunks
from sandkeeper.aio.target import Target
from sandkeeper.errors import OverloadedError, SandkeeperError, StdinClosedError
from sandkeeper.v1 import session_service_pb2 as pb

_INLINE_BYTES = 256 * 1024
_SMALL_WRITE_BYTES = 16 * 1024


def split(stdin: Data | None) -> tuple[bytes, Data | None]:
    """What goes in the first request, or else what has to be streamed."""
    if stdin is None:
        return b"", None
    check_data("stdin", stdin)
    if isinstance(stdin, str | bytes) and len(stdin) <= _INLINE_BYTES:
        return as_bytes(stdin), None
    return b"", stdin


async def write(target: Target, command_id: str, data: Data, *, close: bool, offset: int | None) -> None:
    """Each write names its offset, so that repeating it is safe. None asks the sandbox where to begin."""
    connection = target.connection
    request = pb.WriteStdinRequest(sandbox_id=target.sandbox_id, command_id=command_id)
    if offset is None:
        offset = (await connection.call(connection.sessions.WriteStdin, request)).next_offset
    request.offset = offset
    async with aclosing(chunks(connection.transport, data)) as pieces:
        async for piece in pieces:
            await _write_piece(connection, request, piece)
    if close:
        request.data, request.close = b"", True
        await connection.call(connection.sessions.WriteStdin, request)


async def _write_piece(connection: Connection, request: pb.WriteStdinRequest, piece: bytes) -> None:
    """If it is refused, it goes in small writes. What fills the sandbox may be waiting for this command."""
    rpc, start = connection.sessions.WriteStdin, request.offset
    request.data = piece
    try:
        await connection.call(rpc, request, Retries(connection, wait_for_room=False))
    except OverloadedError:
        for done in range(0, len(piece), _SMALL_WRITE_BYTES):
            request.offset, request.data = start + done, piece[done : done + _SMALL_WRITE_BYTES]
            await connection.call(rpc, request)
    request.offset = start + len(piece)


class Feeder:
    """Writes the input while the caller reads the output; one after the other would deadlock."""

    def __init__(self, target: Target, command_id: str, data: Data) -> None:
        self.failure: Exception | None = None
        self.abandon = target.connection.transport.start(self._feed(target, command_id, data))

    async def _feed(self, target: Target, command_id: str, data: Data) -> None:
        try:
            await write(target, command_id, data, close=True, offset=0)
        except StdinClosedError:
            pass  # A command need not read all of its input.
        except Exception as error:
            self.failure = error
            # Kill it: if we only closed its input, it would treat the part that it got as complete.
            kill = pb.KillCommandRequest(sandbox_id=target.sandbox_id, command_id=command_id)
            with suppress(SandkeeperError):
                await target.connection.call(target.connection.sessions.KillCommand, kill)
