"""Stand-ins on loopback for what sandboxes contact: an HTTPS service, a company's proxy, and their names."""

import asyncio
import hashlib
import json
import os
import ssl
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web
from multidict import CIMultiDictProxy

from sandkeeper_server.admin.certificate import make_certificate
from tests.harness.waiting import PATIENCE

ADDRESS = "127.0.0.2"
"""Not 127.0.0.1, which a sandbox's no_proxy keeps for the sandbox itself."""
NAMES = ("api.test", "other.test", ADDRESS)
"""Those in the service's certificate."""
TOKEN = "token-5c1f0e7ab2"
AUTHORIZATION = f"Bearer {TOKEN}"
"""Without it, all paths but /open, /redirect and /v1/messages answer 401."""

_SERVER_WITH_NAMES = f"""
import runpy, socket
real = socket.getaddrinfo
def look_up(host, *arguments, **options):
    if str(host).endswith(".invalid"):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")
    known = "127.0.0.9" if host == "private.test" else "{ADDRESS}" if str(host).endswith(".test") else host
    return real(known, *arguments, **options)
socket.getaddrinfo = look_up
runpy.run_module("sandkeeper_server", run_name="__main__")
"""
SERVER_WITH_NAMES = (sys.executable, "-c", _SERVER_WITH_NAMES)
"""The server's command, with a DNS in which `.test` leads to `ADDRESS` and `.invalid` nowhere."""

_MESSAGE_EVENTS = [
    {"type": "message_start", "message": {"id": "m", "role": "assistant", "content": [], "usage": {}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hel"}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "lo"}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_stop"},
]


@dataclass
class Seen:
    method: str
    target: str
    headers: CIMultiDictProxy
    client_port: int


class Internet:
    """`port` serves HTTPS and `plain_port` HTTP, with `root`'s files. `proxy_port` leads to them alone."""

    def __init__(self, root, authorization=AUTHORIZATION, port=0):
        self.root, self.port = root, port
        self._authorization = authorization
        self.seen, self.proxied = [], []
        self.stream_ended = threading.Event()
        make_certificate([*NAMES, "localhost"], root)
        self.ca_file = root / "sandkeeper.crt"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result(PATIENCE)
        self.host = f"api.test:{self.port}"
        self.url = f"https://{self.host}"
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result(PATIENCE)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.ca_file, self.root / "sandkeeper.key")
        self._released = asyncio.Event()
        service = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._listeners = [
            await self._loop.create_server(service, ADDRESS, self.port, ssl=tls),
            await self._loop.create_server(service, ADDRESS, 0),
            await asyncio.start_server(self._proxy, "127.0.0.1", 0),
            await asyncio.start_server(self._proxy, "127.0.0.1", 0, ssl=tls),
        ]
        self.port, self.plain_port, self.proxy_port, self.secure_proxy_port = (
            listener.sockets[0].getsockname()[1] for listener in self._listeners
        )

    async def _stop(self):
        for listener in self._listeners:
            listener.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _handle(self, request):
        port = request.transport.get_extra_info("peername")[1]
        self.seen.append(Seen(request.method, request.raw_path, request.headers, port))
        match request.path:
            case "/open":
                return web.Response(text="open\n")
            case "/redirect":
                return web.Response(status=302, headers={"Location": request.query["to"]})
            case "/v1/messages":
                lines = (f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in _MESSAGE_EVENTS)
                return web.Response(text="".join(lines), content_type="text/event-stream")
        if request.headers.getall("Authorization", []) != [self._authorization]:
            return web.Response(status=401, text="who?\n")
        if request.headers.get("Expect"):
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        match request.path:
            case "/hello":
                return web.Response(text="hello\n")
            case "/fresh":
                # As when a connection's idle time runs out just as a request arrives.
                if self.seen[-2].client_port == port:
                    request.transport.abort()
                return web.Response(text="fresh\n")
            case "/digest":
                digest = hashlib.sha256()
                async for piece in request.content.iter_any():
                    digest.update(piece)
                return web.Response(text=digest.hexdigest())
            case "/events":
                return await self._events(request)
            case "/release":
                self._released.set()
                return web.Response()
            case "/socket":
                return await self._echo_socket(request)
            case path if ".git/" in path:
                return await self._git(request)
        path = self.root / request.path.strip("/")
        if path.is_dir():
            links = "".join(f'<a href="{name}">{name}</a>' for name in os.listdir(path))
            return web.Response(text=links, content_type="text/html")
        return web.Response(body=path.read_bytes()) if path.exists() else web.Response(status=404)

    async def _events(self, request):
        """The second event waits for /release, so a client that has the first got it as a stream."""
        self._released.clear()
        self.stream_ended.clear()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(request)
            await response.write(b"data: first\n")
            await self._released.wait()
            await response.write(b"data: second\n")
        finally:
            self.stream_ended.set()
        return response

    async def _echo_socket(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            await socket.send_bytes(message.data)
        return socket

    async def _git(self, request):
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "agent",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path,
            "QUERY_STRING": request.query_string,
            "CONTENT_TYPE": request.content_type,
        }
        pipe = asyncio.subprocess.PIPE
        git = await asyncio.create_subprocess_exec(
            "git", "http-backend", env=variables, stdin=pipe, stdout=pipe
        )
        head, _, body = (await git.communicate(await request.content.read()))[0].partition(b"\r\n\r\n")
        return web.Response(body=body, headers=dict(line.split(": ") for line in head.decode().splitlines()))

    async def _proxy(self, reader, writer):
        """Like most, it allows CONNECT to the HTTPS port alone."""
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        self.proxied.append(head)
        method, target, rest = head.split(" ", 2)
        if method == "CONNECT" and not target.endswith(f":{self.port}"):
            writer.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            return writer.close()
        port = self.port if method == "CONNECT" else self.plain_port
        their_reader, their_writer = await asyncio.open_connection(ADDRESS, port)
        if method == "CONNECT":
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            their_writer.write(f"{method} /{target.split('/', 3)[3]} {rest}".encode())
        return await asyncio.gather(_copy(reader, their_writer), _copy(their_reader, writer))


async def _copy(reader, writer):
    try:
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
    finally:
        writer.close()
