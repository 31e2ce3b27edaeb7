"""HTTP to addresses that a caller chose: a registry, and the token servers and redirects that it names."""

import os
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any

import aiohttp
from yarl import URL

from sandkeeper_server.net.addresses import AddressRefused, AddressRule
from sandkeeper_server.net.lookups import Lookups
from sandkeeper_server.providers.images.failures import Forbidden
from sandkeeper_server.providers.images.manifests import BadImage
from sandkeeper_server.providers.images.settings import ImageSettings

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_MALFORMED = "the address of the registry, its token server or a redirect is malformed"
_TIMEOUT = aiohttp.ClientTimeout(connect=30, sock_read=60)
_BUFFER_BYTES = 1 << 20


def tls_context(registry: str) -> ssl.SSLContext:
    """Trusts the system's authorities or SSL_CERT_FILE, and Docker's for `registry`. It blocks."""
    context = ssl.create_default_context()
    for parent in ("/etc/docker", os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker"):
        with suppress(PermissionError):
            for file in Path(parent, "certs.d", registry).glob("*.crt"):
                try:
                    context.load_verify_locations(file)
                except ssl.SSLError:
                    raise Forbidden(f"{file} is not a certificate in PEM form") from None
    return context


class Transport:
    def __init__(self, settings: ImageSettings, lookups: Lookups, tls: ssl.SSLContext) -> None:
        self._insecure = settings.insecure_registries
        self._tls = tls
        self._rule = AddressRule(settings.registry_allowed_networks)
        self._permitted = self._refused = 0
        """How many addresses the rule has judged each way."""
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=lookups, socket_factory=self._open_socket),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "sandkeeper", "Accept-Encoding": "identity"},
            auto_decompress=False,
            timeout=_TIMEOUT,
            read_bufsize=_BUFFER_BYTES,
        )

    def is_insecure(self, url: URL) -> bool:
        host = url.host_subcomponent or ""
        for entry in self._insecure:
            if entry in (host, f"{host}:{url.port}"):
                return True
            with suppress(ValueError):
                if ip_address(url.host or "") in ip_network(entry, strict=False):
                    return True
        return False

    async def request(
        self, url: URL, headers: Mapping[str, str], form: Mapping[str, str] | None = None
    ) -> aiohttp.ClientResponse:
        """GET, or POST `form`. A redirect to another origin gets neither the form nor `Authorization`."""
        for _ in range(_MAX_REDIRECTS):
            response = await self._send(url, headers, form)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return response
            response.release()
            target = url.join(parse_url(response.headers["Location"]))
            if not same_origin(url, target):
                headers = {name: value for name, value in headers.items() if name != "Authorization"}
                form = None
            url = target
        raise BadImage("the registry redirects without end")

    async def _send(
        self, url: URL, headers: Mapping[str, str], form: Mapping[str, str] | None
    ) -> aiohttp.ClientResponse:
        is_insecure = self.is_insecure(url)
        if url.scheme not in (("https", "http") if is_insecure else ("https",)) or not url.host:
            raise Forbidden(f"the registry points to {url.host} without HTTPS; see insecure_registries")
        permitted, refused = self._permitted, self._refused
        try:
            return await self._session.request(
                "POST" if form else "GET",
                url.with_user(None),
                headers=headers,
                data=form,
                allow_redirects=False,
                ssl=False if is_insecure else self._tls,
            )
        except aiohttp.ClientSSLError:
            raise  # It is a ValueError too.
        except ValueError:
            raise BadImage(_MALFORMED) from None
        except aiohttp.ClientConnectorError:
            # For a host with several addresses, aiohttp keeps only the text of their errors.
            if self._refused > refused and self._permitted == permitted:
                problem = f"{url.host} has no public address, and registry_allowed_networks does not list it"
                raise Forbidden(problem) from None
            raise

    def _open_socket(self, address_info: tuple[Any, ...]) -> socket.socket:
        try:
            opened = self._rule.open_socket(address_info)
        except AddressRefused:
            self._refused += 1
            raise
        self._permitted += 1
        return opened

    async def aclose(self) -> None:
        await self._session.close()


def parse_url(text: str) -> URL:
    """It is left as it was encoded, because the signature in a storage service's URL covers the encoding."""
    try:
        url = URL(text, encoded=True)
        _ = url.host, url.port
    except ValueError:
        raise BadImage(_MALFORMED) from None
    return url


def same_origin(one: URL, other: URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)
