"""Files, archives and build contexts as the plain body of a GET or a PUT.

Each is one of the streaming RPCs, whose other fields come from the path and the query.
"""

import re
from collections.abc import AsyncGenerator, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

from aiohttp import web
from google.protobuf.message import Message

from sandkeeper_server.api.http.codecs import Codec
from sandkeeper_server.api.http.errors import HttpError, wrong_method
from sandkeeper_server.api.http.exchange import Exchange
from sandkeeper_server.api.rpc import Route
from sandkeeper_server.errors import InvalidArgument

_SANDBOX = "/v1/sandboxes/(?P<sandbox_id>[^/]+)"
_RPCS = {
    f"{_SANDBOX}/file": {"GET": "FileService/ReadFile", "PUT": "FileService/WriteFile"},
    f"{_SANDBOX}/archive": {"GET": "FileService/DownloadArchive", "PUT": "FileService/UploadArchive"},
    "/v1/build-contexts": {"PUT": "SandboxService/UploadBuildContext"},
}
_BYTES = "application/octet-stream"


class Transfer:
    def __init__(self, exchange: Exchange, routes: Mapping[str, Route], json: Codec) -> None:
        self._exchange, self._json = exchange, json
        name, self._from_path = _find(exchange.request.method, exchange.request.path)
        self._route = routes[f"sandkeeper.v1.{name}"]

    async def answer(self) -> None:
        if (response := await self._exchange.run(self._route, self._receive, self._send)) is None:
            await self._exchange.finish(_BYTES)
        else:
            await self._exchange.finish("application/json", await self._json.write(response))

    async def _send(self, response: Any) -> None:
        if response.data:
            await self._exchange.write(_BYTES, response.data)

    async def _receive(self, tenant: str) -> tuple[Any, int]:
        first = self._route.request_type()
        if not self._route.method.client_streaming:
            self._fill(first)
            return first, 0
        _require_plain_upload(self._exchange.request)
        if self._from_path:
            self._fill(first.header)
        elif self._exchange.request.query_string:
            raise InvalidArgument("query", "must be empty at this path")
        return self._upload(first), 0

    async def _upload(self, first: Any) -> AsyncGenerator[Message]:
        if first.WhichOneof("message"):
            yield first
        async for piece in self._exchange.pieces():
            yield self._route.request_type(data=piece)
        yield self._route.request_type(commit={})

    def _fill(self, message: Message) -> None:
        known = message.DESCRIPTOR.fields_by_name.keys() - self._from_path.keys()
        try:
            raw = self._exchange.request.rel_url.raw_query_string
            query = parse_qsl(raw, keep_blank_values=True, errors="strict")
        except UnicodeError:
            raise InvalidArgument("query", "is not percent-encoded UTF-8") from None
        names = {name for name, _ in query}
        if len(names) < len(query) or not names <= known:
            raise InvalidArgument("query", f"may have only {', '.join(sorted(known))}, each once")
        for name, text in (*query, *self._from_path.items()):
            _set(message, name, text)


def _find(method: str, path: str) -> tuple[str, dict[str, str]]:
    for pattern, by_method in _RPCS.items():
        if match := re.fullmatch(pattern, path):
            if method not in by_method:
                raise wrong_method(*by_method)
            return by_method[method], match.groupdict()
    message = "no such path; an RPC's is like /sandkeeper.v1.SandboxService/CreateSandbox"
    raise HttpError(HTTPStatus.NOT_FOUND, "unimplemented", message)


def _require_plain_upload(request: web.BaseRequest) -> None:
    """If these were ignored, a file would be replaced by a part of it, by a form, or against a condition."""
    for header in ("Content-Range", "If-Match", "If-None-Match", "If-Unmodified-Since"):
        if header in request.headers:
            raise InvalidArgument(header, "is not supported; a PUT always writes the whole of its body")
    if request.content_type == "multipart/form-data":
        raise InvalidArgument("request", "must be the file itself and not a form; with curl, use -T FILE")


def _set(message: Message, name: str, text: str) -> None:
    if isinstance(getattr(message, name), bool):
        if text.lower() not in ("true", "false"):
            raise InvalidArgument(name, "must be true or false")
        setattr(message, name, text.lower() == "true")
        return
    is_text = isinstance(getattr(message, name), str)
    try:
        setattr(message, name, text if is_text else int(text, 8 if name == "mode" else 10))
    except ValueError:
        wanted = "UTF-8" if is_text else "octal, such as 755" if name == "mode" else "a whole number"
        raise InvalidArgument(name, f"must be {wanted}") from None
