"""The HTTP client for webhooks. It is slow to import, so a server does that when it first sends one."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime

import aiohttp
import standardwebhooks

from sandkeeper_server.clock import Clock
from sandkeeper_server.events.webhooks.retries import Attempt, refusal
from sandkeeper_server.net.addresses import AddressRefused, AddressRule
from sandkeeper_server.net.lookups import Lookups

# Below the idle timeouts of common servers, so that an attempt seldom meets a connection that is closing.
_IDLE_CONNECTION_SECONDS = 1.5


class Poster:
    def __init__(self, rule: AddressRule, resolver: Lookups, clock: Clock, timeout: float) -> None:
        self._clock = clock
        self._timeout = timeout
        connector = aiohttp.TCPConnector(
            resolver=resolver,
            socket_factory=rule.open_socket,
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

    async def post(self, url: str, event_id: str, body: str, secrets: Sequence[str]) -> Attempt:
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
        return refusal(error.host)
    return f"cannot connect to {error.host}: {error.os_error}"
