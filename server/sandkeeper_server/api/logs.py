"""SandboxService's calls on a sandbox's log."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from sandkeeper.v1 import sandbox_pb2, stream_pb2
from sandkeeper.v1 import sandbox_service_pb2 as pb
from sandkeeper_server.api import fields
from sandkeeper_server.api.rpc import Call
from sandkeeper_server.errors import InvalidArgument
from sandkeeper_server.lifecycle.manager import LifecycleManager
from sandkeeper_server.lifecycle.requests.logs import LogLine
from sandkeeper_server.link.reports import LogSource

DEFAULT_TAIL = 100
_SOURCES = {
    LogSource.MAIN: sandbox_pb2.LOG_SOURCE_MAIN_COMMAND,
    LogSource.COMMAND: sandbox_pb2.LOG_SOURCE_COMMAND,
    LogSource.SERVICE: sandbox_pb2.LOG_SOURCE_SERVICE,
}
_STREAMS = {"stdout": stream_pb2.OUTPUT_STREAM_STDOUT, "stderr": stream_pb2.OUTPUT_STREAM_STDERR}


class LogServicer:
    def __init__(self, manager: LifecycleManager) -> None:
        self._logs = manager.logs

    async def get_logs(self, request: pb.GetLogsRequest, call: Call) -> pb.GetLogsResponse:
        lines = await self._logs.get(
            call.tenant, fields.sandbox_id(request), call.deadline, tail=_tail(request)
        )
        newest_first = fields.fitting_a_response(map(_message, reversed(lines)))
        return pb.GetLogsResponse(entries=reversed(newest_first))

    async def stream_logs(
        self, request: pb.StreamLogsRequest, call: Call
    ) -> AsyncGenerator[pb.StreamLogsResponse, None]:
        if request.cursor and request.HasField("tail"):
            raise InvalidArgument("tail", "cannot be combined with a cursor; give one of them")
        if request.no_follow:
            call.bound_sending()
        lines = self._logs.stream(
            call.tenant,
            fields.sandbox_id(request),
            call.deadline if request.no_follow else call.open_ended,
            cursor=request.cursor,
            tail=_tail(request),
            follow=not request.no_follow,
        )
        async with aclosing(lines):
            async for line in lines:
                yield pb.StreamLogsResponse(entry=_message(line))


def _tail(request: pb.GetLogsRequest | pb.StreamLogsRequest) -> int:
    return fields.not_negative("tail", request.tail) if request.HasField("tail") else DEFAULT_TAIL


def _message(line: LogLine) -> sandbox_pb2.LogEntry:
    entry = line.entry
    from_a_process = entry.source is not LogSource.SERVICE
    return sandbox_pb2.LogEntry(
        time=fields.timestamp(entry.time),
        source=_SOURCES[entry.source],
        command_id=entry.command_id,
        stream=_STREAMS[entry.stream] if from_a_process else stream_pb2.OUTPUT_STREAM_UNSPECIFIED,
        line=entry.line,
        cursor=line.cursor,
    )
