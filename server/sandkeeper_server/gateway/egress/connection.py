"""One connection through the proxy: it is checked, dialled and journaled, and only then carried."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.gateway.egress.dialer import Dialer
from sandkeeper_server.gateway.egress.handshakes import Handshake, Refusal, Refused, Wish, refusal_page
from sandkeeper_server.gateway.egress.injection import Injection
from sandkeeper_server.gateway.egress.relay import Relay, hang_up
from sandkeeper_server.gateway.egress.tls import TlsEnd
from sandkeeper_server.gateway.egress.trust import UpstreamTrust
from sandkeeper_server.gateway.splice import Buffered, End, splice
from sandkeeper_server.lifecycle.instances.egress import SandboxEgress
from sandkeeper_server.lifecycle.rules.contacts import Contact
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.link.tunnels import Tunnel
from sandkeeper_server.net.authority import Authority
from sandkeeper_server.net.hosts import allows, https_host, with_port

_STEP_SECONDS = 30
"""The limit for each step of a connection, such as reading its request, dialling, or sending a refusal."""
_REFUSAL_JOURNAL_SECONDS = 5
_LOOKUPS_PER_SANDBOX = 4
_TLS_HANDSHAKE = b"\x16"


@dataclass(frozen=True)
class ServerShare:
    """What all of a server's connections share."""

    dialer: Dialer
    trust: UpstreamTrust
    slots: asyncio.Semaphore


@dataclass(frozen=True)
class InstanceShare:
    """What one instance's connections share."""

    guest: Guest
    sandbox: SandboxEgress
    lookups: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_LOOKUPS_PER_SANDBOX))
    _contexts: dict[str, ssl.SSLContext] = field(default_factory=dict)
    _issuing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def context(self, authority: Authority, host: str) -> ssl.SSLContext:
        async with self._issuing:
            if host not in self._contexts:
                self._contexts[host] = await asyncio.to_thread(authority.server_context, host)
        return self._contexts[host]


class Connection:
    def __init__(self, server: ServerShare, instance: InstanceShare, tunnel: Tunnel) -> None:
        self._server = server
        self._instance = instance
        self._sandbox = instance.sandbox
        self._tunnel = tunnel
        self._host, self._port = "", 0
        self._relayed: End | None = None
        """The client, once its requests are parsed. A refusal is then the answer to one of them."""

    async def serve(self) -> None:
        with suppress(OSError, SandkeeperError):
            async with asyncio.timeout(_STEP_SECONDS):
                handshake = await Handshake.begin(self._tunnel)
            try:
                await self._carry(handshake)
            except Refused as refused:
                await self._refuse(handshake, refused)
            if self._relayed is not None:
                async with asyncio.timeout(_STEP_SECONDS):
                    await hang_up(self._relayed)
            await self._tunnel.finish(Deadline.after(_STEP_SECONDS))

    async def _carry(self, handshake: Handshake) -> None:
        async with asyncio.timeout(_STEP_SECONDS):
            host, port = self._host, self._port = await handshake.destination()
        # Checked before the lookup, because a DNS query for a made-up name can itself leak data.
        if not allows(self._sandbox.network, host, port):
            raise Refused(Refusal.FORBIDDEN, "the host is not in the sandbox's network.allowed_hosts")
        if self._server.slots.locked():
            raise Refused(Refusal.OVERLOADED, "the server has egress_max_connections open; try again later")
        dialer = self._server.dialer
        async with self._server.slots, AsyncExitStack() as stack:
            async with _step(Refusal.UNREACHABLE, "no answer"):
                remote = await stack.enter_async_context(
                    dialer.dial(host, port, self._instance.lookups, tunnel=handshake.wish is not Wish.HTTP)
                )
            async with _step(Refusal.OVERLOADED, "the server could not journal the connection"):
                await self._sandbox.journal(Contact(host, port))
            await self._pass(handshake, remote)

    async def _pass(self, handshake: Handshake, remote: End) -> None:
        client, next_proxy = handshake.client, self._server.dialer.next_proxy
        if handshake.wish is Wish.HTTPS:
            return await self._relay_over_tls(client, remote)
        if handshake.wish is Wish.HTTP and next_proxy is not None:
            self._relayed = client
            return await Relay(client, remote, next_proxy.rewrite).run()
        remote = await handshake.grant(remote)
        authority = self._sandbox.authority_for(https_host(self._host, self._port))
        if handshake.wish is Wish.TUNNEL and authority is not None and await _begins_tls(client):
            return await self._relay_over_tls(await self._accept_tls(client, authority), remote)
        return await splice(client, remote)

    async def _accept_tls(self, client: End, authority: Authority) -> End:
        """The name that the client gives in its handshake is ignored. Only the dialled one counts."""
        async with asyncio.timeout(_STEP_SECONDS):
            context = await self._instance.context(authority, self._host)
            try:
                return await TlsEnd.accept(client, context)
            except ssl.SSLError as error:
                await self._log(
                    f"egress: a program gave up TLS with {with_port(self._host, self._port)} "
                    f"({error.reason}); it may not trust the sandbox's authority, which is in $SSL_CERT_FILE"
                )
                raise

    async def _relay_over_tls(self, client: End, remote: End) -> None:
        """The only way by which credentials leave: to the dialled host, once it has proved its name."""
        self._relayed = client
        async with _step(Refusal.UNREACHABLE, "no TLS handshake"):
            remote = await self._server.trust.connect(remote, self._host)
        await Relay(client, remote, Injection(self._sandbox, self._host, self._port).rewrite).run()

    async def _refuse(self, handshake: Handshake, refused: Refused) -> None:
        """The event comes first, unless the store is slow. It is then written after the answer."""
        verb = "cannot reach" if refused.refusal is Refusal.UNREACHABLE else "refused"
        subject = with_port(self._host, self._port) or "a connection"
        line = f"egress: {verb} {subject}: {refused}"
        contact = Contact(self._host, self._port, refused.reason, str(refused))
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFUSAL_JOURNAL_SECONDS):
                await self._sandbox.journal(contact)
        with suppress(OSError, SandkeeperError):
            async with asyncio.timeout(_STEP_SECONDS):
                await self._log(line)
                if self._relayed is None:
                    await handshake.refuse(refused.refusal, line)
                else:
                    await self._relayed.write(refusal_page(refused.refusal, line))

    async def _log(self, line: str) -> None:
        await self._instance.guest.append_log(line, Deadline.after(_STEP_SECONDS))


@asynccontextmanager
async def _step(refusal: Refusal, problem: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_STEP_SECONDS):
            yield
    except TimeoutError:
        raise Refused(refusal, f"{problem} within {_STEP_SECONDS} s") from None


async def _begins_tls(client: Buffered) -> bool:
    """Anything else is carried as it is, with no credentials."""
    async with asyncio.timeout(_STEP_SECONDS):
        client.unread(first := await client.read_exactly(1))
    return first == _TLS_HANDSHAKE
