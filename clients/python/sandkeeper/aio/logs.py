"""Reading a sandbox's log."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from sandkeeper._wire.connection import Connection, Retries
from sandkeeper._wire.decoding import decode
from sandkeeper.records import LogEntry
from sandkeeper.v1 import sandbox_service_pb2 as pb

_ALL = 2**31 - 1


async def last(connection: Connection, sandbox_id: str, tail: int) -> list[LogEntry]:
    request = pb.GetLogsRequest(sandbox_id=sandbox_id, tail=tail)
    response = await connection.call(connection.sandboxes.GetLogs, request)
    return [decode(LogEntry, entry) for entry in response.entries]


async def stream(
    connection: Connection, sandbox_id: str, tail: int | None, cursor: str | None, follow: bool
) -> AsyncGenerator[LogEntry | None, None]:
    request = pb.StreamLogsRequest(sandbox_id=sandbox_id, no_follow=not follow)
    # Find a cursor first. Without one, a reconnection before the first line could skip lines.
    if cursor:
        request.cursor = cursor
    elif tail is None or not (newest := await last(connection, sandbox_id, 1)):
        request.tail = _ALL
    elif tail == 0:
        request.cursor = newest[0].cursor
    else:
        request.tail = tail
    retries = Retries(connection)
    yield None
    async with aclosing(connection.stream(connection.sandboxes.StreamLogs, request, retries)) as responses:
        async for response in responses:
            if response.HasField("entry"):
                request.ClearField("tail")
                request.cursor = response.entry.cursor
                yield decode(LogEntry, response.entry)
