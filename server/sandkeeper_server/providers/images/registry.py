"""Pulls from one repository by the OCI distribution spec, and checks all content against its digest."""

import asyncio
import base64
import hashlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import IO, Self, TypeVar

import aiohttp
from pydantic import BaseModel, Field, ValidationError
from yarl import URL

from sandkeeper_server.net.lookups import Lookups
from sandkeeper_server.providers.images import logins, manifests
from sandkeeper_server.providers.images.failures import NotFound, Unavailable
from sandkeeper_server.providers.images.manifests import BadImage, Descriptor
from sandkeeper_server.providers.images.references import Reference
from sandkeeper_server.providers.images.settings import ImageSettings
from sandkeeper_server.providers.images.shared_pulls import Report
from sandkeeper_server.providers.images.transport import Transport, parse_url, same_origin, tls_context

T = TypeVar("T")

RETRY_PAUSES = (0.25, 1.0)
_LONGEST_PAUSE = 10
_NO_ACCESS = (401, 403, 404)
_PARTIAL = 206
_BATCH_BYTES = 2 << 20
_PARAMETER = re.compile(r'\b(\w{1,20})=(?:"([^"]*)"|([^\s,]*))')
_TOKEN = r"^[!-~]*$"


class _Grant(BaseModel):
    token: str = Field(default="", pattern=_TOKEN)
    access_token: str = Field(default="", pattern=_TOKEN)


class Repository:
    def __init__(
        self, reference: Reference, login: Mapping[str, str] | None, transport: Transport, report: Report
    ) -> None:
        self._name = reference.repository
        self._origin = parse_url(f"https://{reference.host}")
        self._login = login or {}
        self._transport = transport
        self._report = report
        self._authorization: dict[str, str] = {}

    @classmethod
    @asynccontextmanager
    async def open(
        cls, reference: Reference, settings: ImageSettings, lookups: Lookups, report: Report
    ) -> AsyncIterator[Self]:
        login = await logins.credentials(str(reference))
        tls = await asyncio.to_thread(tls_context, reference.registry)
        async with aclosing(Transport(settings, lookups, tls)) as transport:
            yield cls(reference, login, transport, report)

    async def manifest(self, tag_or_digest: str) -> bytes:
        return await self._retrying(lambda: self._document("manifests", tag_or_digest))

    async def config(self, descriptor: Descriptor) -> bytes:
        return await self._retrying(lambda: self._document("blobs", descriptor.digest))

    async def download(self, blob: Descriptor, file: IO[bytes], progress: Callable[[int], None]) -> None:
        """A broken download goes on from where it stopped, if the registry can do that."""
        target = _Download(blob, file)

        async def attempt() -> None:
            resume = {"Range": f"bytes={target.size}-"} if 0 < target.size < blob.size else {}
            async with await self._get(f"blobs/{blob.digest}", resume) as response:
                if response.status != _PARTIAL:
                    target.restart()
                batch = bytearray()
                try:
                    async for chunk in response.content.iter_any():
                        batch += chunk
                        if target.size + len(batch) > blob.size:
                            raise BadImage(f"{blob.digest} is larger than its manifest says")
                        if len(batch) >= _BATCH_BYTES:
                            await asyncio.to_thread(target.add, batch)
                            batch = bytearray()
                            progress(target.size)
                except aiohttp.ClientError:
                    await asyncio.to_thread(target.add, batch)
                    raise
                await asyncio.to_thread(target.add, batch)
            if not target.is_right():
                target.restart()
                raise Unavailable(f"what the registry sent for {blob.digest} has another digest")

        await self._retrying(attempt)

    async def _document(self, kind: str, name: str) -> bytes:
        accept = {"Accept": ", ".join(manifests.MEDIA_TYPES)} if kind == "manifests" else {}
        async with await self._get(f"{kind}/{name}", accept) as response:
            content = await _read(response)
            digest = name if ":" in name else response.headers.get("Docker-Content-Digest", "")
        if digest.startswith(("sha256:", "sha512:")) and manifests.digest_of(content, digest) != digest:
            raise Unavailable(f"what the registry sent for {name} has another digest")
        return content

    async def _retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        pauses = list(RETRY_PAUSES)
        while True:
            try:
                return await attempt()
            except aiohttp.ClientSSLError as error:
                advice = "for a private registry, see SSL_CERT_FILE and insecure_registries"
                raise Unavailable(f"TLS with {error.host} failed ({error.os_error}); {advice}") from None
            except aiohttp.ClientConnectorError as error:
                failure = Unavailable(f"cannot connect to {error.host}:{error.port}")
            except (aiohttp.ClientError, TimeoutError) as error:
                # Their text can quote a URL, and a redirect's URL is a credential.
                failure = Unavailable(f"the connection to the registry broke ({type(error).__name__})")
            except Unavailable as error:
                failure = error
            if not pauses:
                raise failure
            self._report(f"{failure}; trying again")
            await asyncio.sleep(max(pauses.pop(0), min(failure.retry_after, _LONGEST_PAUSE)))

    async def _get(self, path: str, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        """Any request can be challenged, since a token may expire in the middle of a pull."""
        response = await self._request(path, headers)
        # A challenge from the target of a redirect must not get the login.
        if response.status == 401 and same_origin(response.url, self._origin):
            response.release()
            self._authorization = await self._answer(response.headers.getall("WWW-Authenticate", []))
            response = await self._request(path, headers)
        return _successful(response)

    async def _request(self, path: str, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        url = self._origin.with_path(f"/v2/{self._name}/{path}")
        try:
            return await self._transport.request(url, {**headers, **self._authorization})
        except aiohttp.ClientConnectionError:
            plain = self._origin.with_scheme("http")
            if url.scheme == "http" or not self._transport.is_insecure(plain):
                raise
        # An insecure registry is tried with HTTPS first, as Docker does.
        response = await self._transport.request(url.with_scheme("http"), {**headers, **self._authorization})
        self._origin = plain
        return response

    async def _answer(self, challenges: list[str]) -> dict[str, str]:
        for challenge in challenges:
            if challenge.lower().startswith("bearer "):
                found = {name.lower(): quoted or bare for name, quoted, bare in _PARAMETER.findall(challenge)}
                token = await self._token(parse_url(found.get("realm", "")), found.get("service", ""))
                return {"Authorization": f"Bearer {token}"}
        return self._basic()

    async def _token(self, realm: URL, service: str) -> str:
        """The scope is ours and not the challenge's, so the token can do nothing but pull this repository."""
        asked = {"service": service, "scope": f"repository:{self._name}:pull"}
        if refresh_token := self._login.get("identitytoken"):
            form = {"grant_type": "refresh_token", "refresh_token": refresh_token, "client_id": "sandkeeper"}
            response = await self._transport.request(realm, {}, asked | form)
        else:
            response = await self._transport.request(realm.update_query(asked), self._basic())
        async with _successful(response):
            with suppress(ValidationError):
                grant = _Grant.model_validate_json(await _read(response))
                if token := grant.token or grant.access_token:
                    return token
        raise Unavailable("the registry's token server sent no token")

    def _basic(self) -> dict[str, str]:
        if "username" not in self._login:
            return {}
        pair = f"{self._login['username']}:{self._login['password']}"
        return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


class _Download:
    def __init__(self, blob: Descriptor, file: IO[bytes]) -> None:
        self._algorithm, _, self._expected = blob.digest.partition(":")
        self._file = file
        self.restart()

    def restart(self) -> None:
        self.size, self._hash = 0, hashlib.new(self._algorithm)

    def add(self, data: bytearray) -> None:
        if not self.size:
            self._file.seek(0)
            self._file.truncate()
        self._file.write(data)
        self._file.flush()
        self._hash.update(data)
        self.size += len(data)

    def is_right(self) -> bool:
        return self._hash.hexdigest() == self._expected


def _successful(response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if response.status in (200, _PARTIAL):
        return response
    response.release()
    said = f"{response.url.host} answered {response.status}"
    if response.status in _NO_ACCESS:
        raise NotFound(said)
    wait = response.headers.get("Retry-After", "")
    raise Unavailable(said, float(wait) if wait.isdecimal() else 0)


async def _read(response: aiohttp.ClientResponse) -> bytes:
    content = bytearray()
    async for chunk in response.content.iter_any():
        content += chunk
        if len(content) > manifests.MAX_DOCUMENT_BYTES:
            raise BadImage(f"its manifest or config is over {manifests.MAX_DOCUMENT_BYTES >> 20} MiB")
    return bytes(content)
