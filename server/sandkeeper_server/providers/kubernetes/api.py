"""Calls to the API server, within one namespace. The caller bounds each with its deadline.

Objects are plain JSON. A client library's models would take longer to build than all else that a Pod costs.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp

from sandkeeper_server.errors import Reason, printable
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.kubernetes.credentials import Credentials, Login

T = TypeVar("T")
Json = dict[str, Any]

_GROUPS = {"networkpolicies": "apis/networking.k8s.io/v1"}
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_EXEC_PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")
_PAGE = 250
_PARALLEL_REQUESTS = 32
_PARALLEL_EXECS = 128
"""An exec waits for its node. Those to a lost one, which has up to 110 Pods, must not hold up others."""
_CONNECT_SECONDS = 10
_WATCH_SECONDS = 50
"""The API server ends a watch after this long, so a longer silence is a dead connection."""
_LONGEST_EVENT = 4 << 20
_MESSAGE_BYTES = 500
_PASSING = (HTTPStatus.CONFLICT, HTTPStatus.GONE, HTTPStatus.TOO_MANY_REQUESTS)


class Refused(ProviderError):
    """The API server's answer, which is a Status object."""

    def __init__(self, status: int, answer: Json) -> None:
        self.status = status
        self.exists = answer.get("reason") == "AlreadyExists"
        said = printable(answer.get("message") or f"status {status}", _MESSAGE_BYTES)
        if status == HTTPStatus.UNAUTHORIZED:
            said = "the server's credentials have expired or are revoked; renew them, and it reads them again"
            reason = Reason.PROVIDER_UNAVAILABLE
        elif status == HTTPStatus.FORBIDDEN and "exceeded quota" in said:  # Only the text tells it from RBAC.
            reason = Reason.CAPACITY
        elif status in _PASSING or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            reason = Reason.PROVIDER_UNAVAILABLE
        else:
            reason = Reason.PROVIDER_FAILED
        super().__init__(reason, f"Kubernetes refuses: {said}")


@contextmanager
def tolerating(*statuses: HTTPStatus) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.status not in statuses:
            raise


class Api:
    def __init__(self, login: Login) -> None:
        self.namespace = login.first.namespace
        self.url = login.first.url
        self.is_own_cluster = not login.first.context
        """The server is in one of its Pods, and signs in with that Pod's service account."""
        self._login = login
        self._turns = asyncio.Semaphore(_PARALLEL_REQUESTS)
        self._exec_turns = asyncio.Semaphore(_PARALLEL_EXECS)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # Each exec link holds a connection.
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        )

    async def create(self, kind: str, manifest: Json) -> Json | None:
        """None if it exists already."""
        try:
            return await self._json("POST", kind, json=manifest)
        except Refused as error:
            if not error.exists:
                raise
            return None

    async def get(self, kind: str, name: str) -> Json | None:
        with tolerating(HTTPStatus.NOT_FOUND):
            return await self._json("GET", f"{kind}/{name}")
        return None

    async def delete(self, kind: str, name: str, *, grace: int | None = None) -> Json | None:
        """The object as it was left, or None if there was none."""
        with tolerating(HTTPStatus.NOT_FOUND):
            return await self._json("DELETE", f"{kind}/{name}", json={"gracePeriodSeconds": grace})
        return None

    async def pages(self, kind: str, selector: str, accept: str = "application/json") -> AsyncIterator[Json]:
        query = {"labelSelector": selector, "limit": str(_PAGE)}
        while True:
            yield (page := await self._json("GET", kind, params=query, accept=accept))
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def list_metadata(self, kind: str, selector: str) -> list[Json]:
        pages = self.pages(kind, selector, _ONLY_METADATA)
        return [item["metadata"] async for page in pages for item in page["items"] or ()]

    async def watch(self, kind: str, selector: str, version: str, notify: Callable[[str, Json], None]) -> str:
        """Passes on each change after `version`, for a while. Returns the version to go on from."""
        query = {"labelSelector": selector, "resourceVersion": version, "timeoutSeconds": _WATCH_SECONDS}
        with self._reaching():
            async with await self._request(
                "GET",
                kind,
                params=query | {"watch": "true", "allowWatchBookmarks": "true"},
                timeout=aiohttp.ClientTimeout(total=_WATCH_SECONDS + 20, sock_connect=_CONNECT_SECONDS),
                read_bufsize=_LONGEST_EVENT // 2,
            ) as response:
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise Refused(event["object"]["code"], event["object"])
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        notify(event["type"], event["object"])
                    await asyncio.sleep(0)  # Reading what is already buffered never gives others a turn.
        return version

    async def log(self, pod: str, container: str, lines: int, most_bytes: int) -> bytes:
        query = {"container": container, "tailLines": lines, "limitBytes": most_bytes}
        with self._reaching():
            async with await self._request("GET", f"pods/{pod}/log", params=query) as response:
                return await response.read()

    async def exec(self, pod: str, container: str, argv: Sequence[str]) -> aiohttp.ClientWebSocketResponse:
        query = [("container", container), ("stdin", "true"), ("stdout", "true")]

        async def attempt(using: Credentials) -> aiohttp.ClientWebSocketResponse:
            try:
                return await self._session.ws_connect(
                    self._address(using, f"pods/{pod}/exec"),
                    params=[*query, *(("command", word) for word in argv)],
                    protocols=_EXEC_PROTOCOLS,
                    headers=using.headers,
                    ssl=using.tls,
                    server_hostname=using.server_name,
                    proxy=using.proxy,
                )
            except aiohttp.WSServerHandshakeError as error:
                if error.status == HTTPStatus.FORBIDDEN:
                    raise Refused(error.status, {"message": "the server may not use pods/exec"}) from None
                if error.status == HTTPStatus.UNAUTHORIZED:
                    raise Refused(error.status, {}) from None
                message = f"Kubernetes cannot run the relay in the Pod (status {error.status})"
                raise ProviderError(Reason.PROVIDER_UNAVAILABLE, message) from None

        with self._reaching():
            async with self._exec_turns:
                return await self._signed(attempt)

    async def may(self, verb: str, kind: str) -> bool:
        resource, _, part = kind.partition("/")
        asked = {"namespace": self.namespace, "verb": verb, "resource": resource, "subresource": part}
        review = await self._json("POST", _ACCESS_REVIEWS, json={"spec": {"resourceAttributes": asked}})
        return bool(review["status"]["allowed"])

    async def close(self) -> None:
        await self._login.close()
        await self._session.close()

    async def _json(self, method: str, path: str, **options: Any) -> Json:
        with self._reaching():
            async with self._turns, await self._request(method, path, **options) as response:
                answer: Json = await response.json()
                return answer

    async def _request(
        self, method: str, path: str, accept: str = "application/json, */*", **options: Any
    ) -> aiohttp.ClientResponse:
        async def attempt(using: Credentials) -> aiohttp.ClientResponse:
            response = await self._session.request(
                method,
                self._address(using, path),
                headers=using.headers | {"Accept": accept},
                ssl=using.tls,
                server_hostname=using.server_name,
                proxy=using.proxy,
                **options,
            )
            if response.ok:
                return response
            answer = None
            async with response:
                with suppress(aiohttp.ContentTypeError, ValueError):  # A proxy's own page.
                    answer = await response.json()
            raise Refused(response.status, answer if isinstance(answer, dict) else {})

        return await self._signed(attempt)

    async def _signed(self, attempt: Callable[[Credentials], Awaitable[T]]) -> T:
        used = await self._login.current()
        try:
            return await attempt(used)
        except Refused as error:
            if error.status != HTTPStatus.UNAUTHORIZED:
                raise
            if (renewed := await self._login.instead_of(used)) is used:
                raise
        return await attempt(renewed)

    def _address(self, using: Credentials, path: str) -> str:
        if path.startswith("/"):
            return using.url + path
        group = _GROUPS.get(path.partition("/")[0], "api/v1")
        return f"{using.url}/{group}/namespaces/{self.namespace}/{path}"

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, json.JSONDecodeError) as error:
            cause = printable(_cause(error), _MESSAGE_BYTES)
            message = f"the Kubernetes API server at {self.url} cannot be reached: {cause}"
            raise ProviderError(Reason.PROVIDER_UNAVAILABLE, message) from None


def _cause(error: Exception) -> str:
    """Callers see it, and the text of the first two errors can have the proxy's URL, with its password."""
    if isinstance(error, aiohttp.ClientResponseError):
        return f"status {error.status}, {error.message}"
    if isinstance(error, aiohttp.InvalidURL):
        return "its address, or that of the kubeconfig's proxy-url, is malformed"
    if isinstance(error, aiohttp.ClientConnectorError):  # Its own text has the repr of the TLS context.
        return f"no connection to {error.host}, port {error.port}: {_cause(error.os_error)}"
    return str(error) or type(error).__name__
