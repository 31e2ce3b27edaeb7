"""Makes one signed HTTP request to a receiver, at an address that the rule permits."""

import asyncio
import socket
from collections.abc import Sequence
from datetime import UTC, datetime
from ipaddress import ip_address

import aiohttp
import standardwebhooks
from aiohttp.abc import AbstractResolver
from yarl import URL

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import InvalidArgument, Reason
from sandkeeper_server.events.settings import EventSettings
from sandkeeper_server.events.webhooks.retries import Attempt
from sandkeeper_server.net.addresses import AddressRefused, AddressRule
from sandkeeper_server.net.lookups import Lookups

MAX_URL_LENGTH = 4096
_EARLY_LOOKUP_SECONDS = 2
# Below the idle timeouts of common servers, so that an attempt seldom meets a connection that is closing.
_IDLE_CONNECTION_SECONDS = 1.5
_HOW_TO_ALLOW = "the server's webhook_allowed_networks setting can allow it"


def parse_url(text: str) -> URL:
    if len(text) > MAX_URL_LENGTH:
        raise InvalidArgument("url", f"longer than {MAX_URL_LENGTH} characters", Reason.LIMIT_EXCEEDED)
    text = text.strip()
    try:
        url = URL(text)
        if text.isprintable() and url.scheme in ("http", "https") and url.host and url.port:
            _require_sendable(url, url.host)
            if " " not in url.host:
                return url
    except ValueError:
        pass
    raise InvalidArgument("url", "expected an http or https URL, such as https://example.com/hooks")


def _require_sendable(url: URL, host: str) -> None:
    """Raises ValueError for a URL that could never be sent to."""
    host.encode("idna")
    if host.replace(".", "").isdecimal():
        ip_address(host)
    if ":" in (url.user or ""):
        raise ValueError("basic authentication cannot carry this user")
    f"{url.user}{url.password}".encode("latin-1")


class Sender:
    def __init__(
        self, settings: EventSettings, clock: Clock, resolver: AbstractResolver | None = None
    ) -> None:
        self._clock = clock
        self._timeout = settings.webhook_timeout
        self._rule = AddressRule(settings.webhook_allowed_networks)
        self._resolver = resolver or Lookups()
        connector = aiohttp.TCPConnector(
            resolver=self._resolver,
            socket_factory=self._rule.open_socket,
            keepalive_timeout=_IDLE_CONNECTION_SECONDS,
            # Each courier limits its own requests. A shared limit would let slow receivers delay others.
            limit=0,
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(),
            headers={"user-agent": "Sandkeeper", "content-type": "application/json"},
        )

    async def close(self) -> None:
        await self._session.close()
        await self._resolver.close()

    async def refuse_unreachable(self, url: URL, deadline: Deadline) -> None:
        """Tell the caller now if the rule would refuse every attempt. The guard itself is in `send`."""
        host = url.raw_host or ""
        try:
            addresses = [ip_address(host)]
        except ValueError:
            try:
                async with asyncio.timeout(min(_EARLY_LOOKUP_SECONDS, deadline.remaining() / 2)):
                    results = await self._resolver.resolve(host, 0, socket.AF_UNSPEC)
            except OSError:
                return
            addresses = [ip_address(result["host"]) for result in results]
        if addresses and not any(map(self._rule.permits, addresses)):
            raise InvalidArgument("url", f"{url.host} is a loopback or private address; {_HOW_TO_ALLOW}")

    async def send(self, url: str, event_id: str, body: str, secrets: Sequence[str]) -> Attempt:
        """Only the reply's status and headers are read. Errors leave out the URL, which may hold a token."""
        now = datetime.fromtimestamp(int(self._clock.now()), UTC)
        signatures = (standardwebhooks.Webhook(secret).sign(event_id, now, body) for secret in secrets)
        headers = {
            "webhook-id": event_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signatures),
        }
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._session.post(url, data=body.encode(), headers=headers, allow_redirects=False) as reply,
            ):
                return Attempt(
                    reply.status, _status_error(reply.status), reply.headers.get("retry-after", "")
                )
        except TimeoutError:
            return Attempt(error=f"no answer within {self._timeout:g} s")
        except aiohttp.ClientConnectorError as error:
            return Attempt(error=_connection_error(error))
        except (aiohttp.ClientError, ValueError) as error:
            return Attempt(error=f"no valid HTTP answer ({type(error).__name__})")


def _status_error(status: int) -> str:
    if 200 <= status < 300:
        return ""
    return f"the receiver answered {status}" + ("; redirects are not followed" if 300 <= status < 400 else "")


def _connection_error(error: aiohttp.ClientConnectorError) -> str:
    if isinstance(error.os_error, AddressRefused):
        return f"{error.host} is a loopback or private address; {_HOW_TO_ALLOW}"
    return f"cannot connect to {error.host}: {error.os_error}"
