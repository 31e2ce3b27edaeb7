"""The three ways in which a program asks a proxy for a connection: SOCKS5, CONNECT, and a plain HTTP request.

Each ends as a byte stream to one destination. A plain request is passed on with `Connection: close` in both
directions, so that a client never sends the next one, which may be for another host, down the same stream.
"""

import re
from abc import ABC, abstractmethod
from enum import Enum
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from sandkeeper_server.gateway.egress.hosts import canonical_host
from sandkeeper_server.gateway.splice import End

_MAX_HEAD_BYTES = 64 * 1024
_END_OF_HEAD = re.compile(rb"\r?\n\r?\n")
_REQUEST_LINE = re.compile(rb"([A-Za-z-]+) ([^\x00-\x20]+) (HTTP/1\.[01])")
_INTERIM_STATUS = re.compile(rb"HTTP/1\.[01] 1\d\d")
_HOP_HEADERS = {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"upgrade"}

_SOCKS_VERSION = 5
_SOCKS_CONNECT = 1
_SOCKS_NO_AUTHENTICATION = 0
_SOCKS_NAME = 3
_SOCKS_ADDRESS_BYTES = {1: 4, 4: 16}


class Refusal(Enum):
    """How it is said in HTTP, and in SOCKS5."""

    MALFORMED = HTTPStatus.BAD_REQUEST, 7
    FORBIDDEN = HTTPStatus.FORBIDDEN, 2
    UNREACHABLE = HTTPStatus.BAD_GATEWAY, 4
    OVERLOADED = HTTPStatus.SERVICE_UNAVAILABLE, 1

    def __init__(self, http_status: HTTPStatus, socks_reply: int) -> None:
        self.http_status = http_status
        self.socks_reply = socks_reply


class Refused(Exception):
    def __init__(self, refusal: Refusal, explanation: str) -> None:
        super().__init__(explanation)
        self.refusal = refusal


class Buffered:
    """An end whose beginning is parsed. What was read past that is still there for `read`."""

    def __init__(self, end: End) -> None:
        self._end = end
        self._buffer = b""

    async def read(self) -> bytes:
        data, self._buffer = self._buffer, b""
        return data or await self._end.read()

    async def write(self, data: bytes) -> None:
        await self._end.write(data)

    async def write_eof(self) -> None:
        await self._end.write_eof()

    def unread(self, data: bytes) -> None:
        self._buffer = data + self._buffer

    async def read_exactly(self, count: int) -> bytes:
        while len(self._buffer) < count:
            await self._fill()
        data, self._buffer = self._buffer[:count], self._buffer[count:]
        return data

    async def read_head(self) -> list[bytes]:
        """The lines of an HTTP message, up to its body."""
        searched = 0
        while not (end := _END_OF_HEAD.search(self._buffer, searched, _MAX_HEAD_BYTES)):
            if len(self._buffer) >= _MAX_HEAD_BYTES:
                raise Refused(Refusal.MALFORMED, f"the headers are longer than {_MAX_HEAD_BYTES} bytes")
            searched = max(0, len(self._buffer) - 3)
            await self._fill()
        head, self._buffer = self._buffer[: end.start()], self._buffer[end.end() :]
        return head.splitlines() or [b""]

    async def _fill(self) -> None:
        if not (data := await self._end.read()):
            raise ConnectionResetError("the connection ended within a handshake")
        self._buffer += data


class Handshake(ABC):
    def __init__(self, client: Buffered) -> None:
        self.client = client

    @staticmethod
    async def begin(end: End) -> "Handshake":
        client = Buffered(end)
        client.unread(first := await client.read_exactly(1))
        return _Socks(client) if first[0] == _SOCKS_VERSION else _Http(client)

    @abstractmethod
    async def destination(self) -> tuple[str, int]:
        """Read the request, for its canonical host and its port. Raises `Refused`."""

    @abstractmethod
    async def grant(self, remote: End) -> End:
        """Returns the end to splice `client` to."""

    @abstractmethod
    async def refuse(self, refusal: Refusal, explanation: str) -> None: ...


class _Socks(Handshake):
    async def destination(self) -> tuple[str, int]:
        _, method_count = await self.client.read_exactly(2)
        if _SOCKS_NO_AUTHENTICATION not in await self.client.read_exactly(method_count):
            await self.client.write(bytes([_SOCKS_VERSION, 0xFF]))
            raise ConnectionAbortedError("the client insists on authentication")
        await self.client.write(bytes([_SOCKS_VERSION, _SOCKS_NO_AUTHENTICATION]))
        _, command, _, kind = await self.client.read_exactly(4)
        if kind == _SOCKS_NAME:
            (length,) = await self.client.read_exactly(1)
            host = (await self.client.read_exactly(length)).decode(errors="replace")
        elif kind in _SOCKS_ADDRESS_BYTES:
            host = str(ip_address(await self.client.read_exactly(_SOCKS_ADDRESS_BYTES[kind])))
        else:
            raise Refused(Refusal.MALFORMED, "the SOCKS address is of an unknown type")
        port = int.from_bytes(await self.client.read_exactly(2))
        if command != _SOCKS_CONNECT:
            raise Refused(Refusal.MALFORMED, "the proxy carries outgoing TCP only")
        return _destination(host, port)

    async def grant(self, remote: End) -> End:
        await self._reply(0)
        return remote

    async def refuse(self, refusal: Refusal, explanation: str) -> None:
        await self._reply(refusal.socks_reply)

    async def _reply(self, code: int) -> None:
        # The server's own address is none of the sandbox's business, so this says 0.0.0.0:0.
        await self.client.write(bytes([_SOCKS_VERSION, code, 0, 1]) + bytes(6))


class _Http(Handshake):
    _is_connect = False

    async def destination(self) -> tuple[str, int]:
        first, *headers = await self.client.read_head()
        if not (request := _REQUEST_LINE.fullmatch(first)):
            raise Refused(Refusal.MALFORMED, "the proxy speaks HTTP/1 and SOCKS5")
        method, target, version = request.groups()
        self._is_connect = method == b"CONNECT"
        text = target.decode(errors="surrogateescape")
        try:
            url = urlsplit("//" + text if self._is_connect else text)
            port = url.port
        except ValueError:
            raise Refused(Refusal.MALFORMED, "the request's host or port is malformed") from None
        if self._is_connect:
            return _destination(url.hostname or "", port or 0)
        if url.scheme != "http":
            raise Refused(
                Refusal.MALFORMED, "the proxy takes an absolute http:// URL, or CONNECT for the rest"
            )
        host, _ = destination = _destination(url.hostname or "", 80 if port is None else port)
        authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
        path = target[len(b"http://" + url.netloc.encode(errors="surrogateescape")) :]
        line = b" ".join((method, path if path.startswith(b"/") else b"/" + path, version))
        headers = [b"Host: " + authority.encode(), *(h for h in headers if _name(h) != b"host")]
        self.client.unread(closing_head(line, headers))
        return destination

    async def grant(self, remote: End) -> End:
        if not self._is_connect:
            return _OneResponse(remote)
        await self.client.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        return remote

    async def refuse(self, refusal: Refusal, explanation: str) -> None:
        status, body = refusal.http_status, f"Sandkeeper {explanation}\n".encode()
        headers = [b"Content-Type: text/plain; charset=utf-8", b"Content-Length: %d" % len(body)]
        await self.client.write(closing_head(f"HTTP/1.1 {status} {status.phrase}".encode(), headers) + body)


class _OneResponse(Buffered):
    """A web server's end, whose response says that it is the last."""

    _in_body = False

    async def read(self) -> bytes:
        if self._in_body:
            return await super().read()
        try:
            status, *headers = await self.read_head()
        except Refused as refused:
            raise ConnectionAbortedError(str(refused)) from None
        if _INTERIM_STATUS.match(status):
            return b"\r\n".join((status, *headers, b"", b""))
        self._in_body = True
        return closing_head(status, headers)


def _destination(host: str, port: int) -> tuple[str, int]:
    if not port:
        raise Refused(Refusal.MALFORMED, "the request names no port")
    try:
        return canonical_host(host), port
    except ValueError:
        raise Refused(Refusal.MALFORMED, f"{host[:100]!a} is not a host name") from None


def _name(header: bytes) -> bytes:
    return header.partition(b":")[0].strip().lower()


def closing_head(first: bytes, headers: list[bytes]) -> bytes:
    kept = (header for header in headers if _name(header) not in _HOP_HEADERS)
    return b"\r\n".join((first, *kept, b"Connection: close", b"", b""))
