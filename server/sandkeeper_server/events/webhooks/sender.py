"""Makes one signed HTTP request to a receiver, at an address that the rule permits."""

import asyncio
import socket
from collections.abc import Sequence
from ipaddress import ip_address
from typing import TYPE_CHECKING

from yarl import URL

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import InvalidArgument, Reason
from sandkeeper_server.events.settings import EventSettings
from sandkeeper_server.events.webhooks.retries import Attempt, refusal
from sandkeeper_server.net.addresses import AddressRule
from sandkeeper_server.net.lookups import Lookups

if TYPE_CHECKING:
    from sandkeeper_server.events.webhooks.posting import Poster

MAX_URL_LENGTH = 4096
_EARLY_LOOKUP_SECONDS = 2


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
    def __init__(self, settings: EventSettings, clock: Clock, resolver: Lookups | None = None) -> None:
        self._clock = clock
        self._timeout = settings.webhook_timeout
        self._rule = AddressRule(settings.webhook_allowed_networks)
        self._resolver = resolver or Lookups()
        self._poster: Poster | None = None

    async def close(self) -> None:
        if self._poster is not None:
            await self._poster.close()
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
            raise InvalidArgument("url", refusal(url.host))

    async def send(self, url: str, event_id: str, body: str, secrets: Sequence[str]) -> Attempt:
        if self._poster is None:
            make = await asyncio.to_thread(_import_poster)
            # Another attempt may have made one meanwhile.
            self._poster = self._poster or make(self._rule, self._resolver, self._clock, self._timeout)
        return await self._poster.post(url, event_id, body, secrets)


def _import_poster() -> "type[Poster]":
    from sandkeeper_server.events.webhooks.posting import Poster

    return Poster
