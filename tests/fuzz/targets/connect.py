"""The HTTP port, on a Unix socket: headers, queries, Connect's envelopes, and messages as JSON and protobuf.

Each RPC's handler only notes what reached it.
"""

import asyncio
import atexit
import json
import tempfile

import h11

from sandkeeper_server.api.access import Identity
from sandkeeper_server.api.http.transport import HttpTransport
from sandkeeper_server.api.listener import Listener, ListenerSettings
from sandkeeper_server.api.routes import METHODS
from sandkeeper_server.api.rpc import CallSettings, Route, RpcRunner
from tests.fuzz.pieces import cut

RPCS = list(METHODS.values())


def _call(name, codec="j"):
    return b"#%c%s" % (64 + [rpc.name for rpc in RPCS].index(name), codec.encode())


# A head, an empty line, and a body. `#` and two bytes stand for an RPC's path and its content type, which few
# mutations would leave whole. Each line of the body that begins with `>` is put in an envelope.
SEEDS = [
    _call("CreateSandbox")
    + b'\n\n{"sandboxId":"a","labels":{"k":"v"},"spec":{"idleTimeout":"1.5s","mainCommand":["x"],'
    b'"resources":{"cpus":0.5,"memoryBytes":"9"},"network":{"mode":"NETWORK_MODE_NONE"}}}',
    _call("UpdateSandbox")
    + b'\n\n{"updateMask":"labels,idleTimeout","expireTime":"2030-01-31T12:00:00.5+01:00"}',
    _call("WriteFile") + b'\n\n>{"header":{"path":"a","mode":420}}\n>{"data":"aGk="}\n>{"commit":{}}',
    _call("ReadFile", "p") + b"\nConnect-Timeout-Ms: 9000\nConnect-Protocol-Version: 1\n\n>\x12\x01a",
    b"POST /sandkeeper.v1.FileService/StatFile\nContent-Type: application/proto\n"
    b"Traceparent: 00-%s-%s-01\n\n\x12\x01a" % (b"1" * 32, b"2" * 16),
    b"PUT /v1/sandboxes/a/file?path=%2Fa&mode=644\nExpect: 100-continue\n\ncontent",
    b"GET /v1/sandboxes/a/file?path=a&offset=5\nOrigin: https://app.test\n\n",
    b"PUT /v1/build-contexts\n\ntar",
    b"OPTIONS /\nSec-Fetch-Site: none\n\n",
]
TOKENS = [
    *(b"\\ud800", b"1e999", b"NaN", b'"Infinity"', b"null", b"true", b"9" * 30, b"[]", b"{}", b"%ff", b"\n>"),
    *(b"\nContent-Encoding: ", b"\nConnect-Content-Encoding: ", b"\x00\xff\xff\xff\xff", b"; charset="),
    *(field.encode() for method in RPCS for field in method.input_type.fields_by_name),
]
_loop = asyncio.new_event_loop()
_received = []


def _route(method):
    async def unary(request, call):
        _received.extend([message async for message in request] if method.client_streaming else [request])
        return route.response_type()

    async def streaming(request, call):
        yield await unary(request, call)

    route = Route(method, streaming if method.server_streaming else unary)
    return route


async def _identify(authorization, deadline):
    return Identity("tenant")


def _serve():
    directory = tempfile.TemporaryDirectory()
    atexit.register(directory.cleanup)
    settings = ListenerSettings(http_allowed_origins=["https://app.test"])
    listener = Listener(f"unix:{directory.name}/socket", settings, None, has_keys=False)
    transport = HttpTransport(listener, settings, lambda: False)
    routes = [_route(method) for method in RPCS]
    _loop.run_until_complete(transport.start(routes, RpcRunner(CallSettings(), _identify)))
    atexit.register(lambda: _loop.run_until_complete(transport.stop(1)))
    return listener.socket_path


_SOCKET = _serve()


def check(data):
    head, _, rest = data.partition(b"\n\n")
    body = b"".join(
        b"\0" + (len(line) - 1).to_bytes(4) + line[1:] if line.startswith(b">") else line
        for line in rest.split(b"\n")
    )
    first, *lines = _spelled_out(head).split(b"\n")
    method, _, target = first.partition(b" ")
    headers = [(b"Host", b"localhost"), *(line.partition(b": ")[::2] for line in lines)]
    try:
        whole, chunked = (
            h11.Request(method=method, target=target, headers=[*headers, framing])
            for framing in (("Content-Length", str(len(body))), ("Transfer-Encoding", "chunked"))
        )
    except h11.LocalProtocolError:
        return False  # HTTP itself is aiohttp's to parse.
    if method == b"CONNECT" or {b"content-length", b"transfer-encoding", b"upgrade"} & {
        name.lower() for name, _ in headers
    }:
        return False
    outcome = _loop.run_until_complete(_ask(whole, [body]))
    in_pieces = _loop.run_until_complete(_ask(chunked, cut(body)))
    assert outcome == in_pieces or "deadline_exceeded" in (outcome[0], in_pieces[0])
    return outcome[0] == "ok"


def _spelled_out(head):
    if not head.startswith(b"#") or len(head) < 3:
        return head
    rpc = RPCS[(head[1] - 64) % len(RPCS)]
    kind = "connect+" * (rpc.client_streaming or rpc.server_streaming) + (
        "proto" if head[2] == ord("p") else "json"
    )
    start = f"POST /{rpc.containing_service.full_name}/{rpc.name}\nContent-Type: application/{kind}"
    return start.encode() + head[3:]


async def _ask(request, pieces):
    """The error's code or "ok", and what reached the handler."""
    _received.clear()
    client = h11.Connection(h11.CLIENT)
    reader, writer = await asyncio.open_unix_connection(_SOCKET)
    events = (request, *(h11.Data(data=piece) for piece in pieces), h11.EndOfMessage())
    writer.write(b"".join(map(client.send, events)))
    body = b""
    try:
        async with asyncio.timeout(10):
            while not isinstance(event := client.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    client.receive_data(await reader.read(1 << 16))
                elif isinstance(event, h11.Response):
                    response = event
                elif isinstance(event, h11.Data):
                    body += event.data
    finally:
        writer.close()
    code = _code(response, body)
    assert response.status_code != 500, body
    assert code != "internal", body
    # A PUT's messages are cut where its body was.
    is_put = request.method == b"PUT"
    return code, b"".join(m.data if is_put else m.SerializeToString(deterministic=True) for m in _received)


def _code(response, body):
    content_type = dict(response.headers).get(b"content-type", b"")
    if content_type.startswith(b"application/connect+"):
        while body[0] == 0:
            body = body[5 + int.from_bytes(body[1:5]) :]
        assert body[:5] == b"\2" + (len(body) - 5).to_bytes(4), "a stream ends with exactly one last envelope"
        return json.loads(body[5:]).get("error", {"code": "ok"})["code"]
    if response.status_code == 200:
        return "ok"
    return json.loads(body)["code"] if body and content_type == b"application/json" else response.status_code
