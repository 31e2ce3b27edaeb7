"""Any RPC by its name, over gRPC or over HTTP, with no retry and no help from an SDK.

Each transport yields the answer's messages, and raises `CallFailed`.
"""

import base64
import json
import math
import struct
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

import grpc
from google.protobuf.message_factory import GetMessageClass
from google.rpc.error_details_pb2 import ErrorInfo

from sandkeeper.v1 import file_service_pb2, sandbox_service_pb2, session_service_pb2, volume_service_pb2
from tests.harness.server import Failure, failure_of

METHODS = {
    method.name: method
    for module in (file_service_pb2, sandbox_service_pb2, session_service_pb2, volume_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2


class CallFailed(Exception):
    def __init__(self, failure):
        self.failure = failure


def over_grpc(server, method, requests, budget):
    path, parse = _path(method), GetMessageClass(method.output_type).FromString
    try:
        if method.client_streaming:
            yield server.channel.stream_unary(path, None, parse)(_encoded(method, requests), budget)
        elif method.server_streaming:
            yield from server.channel.unary_stream(path, None, parse)(*_encoded(method, requests), budget)
        else:
            yield server.channel.unary_unary(path, None, parse)(*_encoded(method, requests), budget)
    except grpc.RpcError as error:
        raise CallFailed(failure_of(error)) from None


def over_http(server, method, requests, budget):
    streams = method.client_streaming or method.server_streaming
    body = b"".join(
        _ENVELOPE.pack(0, len(each)) + each if streams else each for each in _encoded(method, requests)
    )
    headers = {
        "Content-Type": "application/connect+proto" if streams else "application/proto",
        "Connect-Timeout-Ms": str(math.ceil(budget * 1000)),
    }
    parse, end = GetMessageClass(method.output_type).FromString, time.monotonic() + budget
    try:
        with closing(HTTPConnection(server.settings["http_listen"], timeout=budget)) as connection:
            connection.connect()
            timed = connection.sock

            def in_time(read, *arguments):
                timed.settimeout(max(end - time.monotonic(), 1e-6))
                return read(*arguments)

            # A server that refuses a request need not read the rest of it.
            with suppress(ConnectionError):
                connection.request("POST", _path(method), body, headers)
            response = in_time(connection.getresponse)
            if response.status != 200:
                raise CallFailed(_connect_failure(json.loads(in_time(response.read))))
            if streams:
                yield from map(parse, _envelopes(lambda size: in_time(response.read, size)))
            else:
                yield parse(in_time(response.read))
    except TimeoutError:
        raise CallFailed(Failure(grpc.StatusCode.DEADLINE_EXCEEDED, message="the client's timer")) from None
    except (OSError, HTTPException, struct.error) as error:
        raise CallFailed(Failure(grpc.StatusCode.UNAVAILABLE, message=repr(error))) from None


TRANSPORTS = {"gRPC": over_grpc, "HTTP": over_http}


def _path(method):
    return f"/{method.containing_service.full_name}/{method.name}"


def _encoded(method, requests):
    return (GetMessageClass(method.input_type)(**fields).SerializeToString() for fields in requests)


def _envelopes(read):
    while True:
        flags, size = _ENVELOPE.unpack(read(_ENVELOPE.size))
        if flags != _END_OF_STREAM:
            yield read(size)
        elif error := json.loads(read(size)).get("error"):
            raise CallFailed(_connect_failure(error))
        else:
            return


def _connect_failure(error):
    code = grpc.StatusCode[error["code"].upper().replace("CANCELED", "CANCELLED")]
    failure = Failure(code, message=error["message"])
    for detail in error.get("details", ()):
        if detail["type"] == ErrorInfo.DESCRIPTOR.full_name:
            info = ErrorInfo.FromString(base64.b64decode(detail["value"] + "=="))
            failure.reason, failure.metadata = info.reason, dict(info.metadata)
    return failure
