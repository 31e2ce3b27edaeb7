"""The proxy through which a sandbox reaches the network.

The guest listens on the sandbox's loopback. The server keeps one request open to the guest, which answers it
with the next connection that a program makes. So an idle sandbox costs nothing, and a sandbox cannot open
connections faster than the server takes them.
"""

import asyncio
from contextlib import closing, suppress

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.gateway.egress.dialer import Dialer
from sandkeeper_server.gateway.egress.handshakes import Handshake, Refusal, Refused
from sandkeeper_server.gateway.egress.hosts import allows
from sandkeeper_server.gateway.settings import EgressSettings
from sandkeeper_server.gateway.splice import SocketEnd, splice
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.link.tunnels import MAX_TUNNELS, Tunnel, accept_connection
from sandkeeper_server.spec import Network
from sandkeeper_server.tasks import OwnedTasks

_STEP_SECONDS = 30
"""The limit for each step of a connection: reading its request, dialling, and sending a refusal."""
_LOOKUPS_PER_SANDBOX = 4


class EgressProxy:
    def __init__(self, settings: EgressSettings, dialer: Dialer) -> None:
        self._dialer = dialer
        self._server_slots = asyncio.Semaphore(settings.egress_max_connections)

    async def serve(self, guest: Guest, network: Network) -> None:
        """Serve one instance under one policy. Cancelling it closes the instance's connections."""
        lookups = asyncio.Semaphore(_LOOKUPS_PER_SANDBOX)
        connections, slots = OwnedTasks(), asyncio.Semaphore(MAX_TUNNELS)
        try:
            while True:
                # Past the limit, programs wait in the listener's backlog, inside the sandbox.
                await slots.acquire()
                tunnel = await accept_connection(guest.link)
                served = connections.spawn(
                    self._serve_connection(tunnel, guest, network, lookups), "egress connection"
                )
                served.add_done_callback(lambda _, tunnel=tunnel: tunnel.close())  # type: ignore[misc]
                served.add_done_callback(lambda _: slots.release())
        finally:
            await connections.close()

    async def _serve_connection(
        self, tunnel: Tunnel, guest: Guest, network: Network, lookups: asyncio.Semaphore
    ) -> None:
        with suppress(OSError, SandkeeperError):
            async with asyncio.timeout(_STEP_SECONDS):
                handshake = await Handshake.begin(tunnel)
            subject = "a connection"
            try:
                async with asyncio.timeout(_STEP_SECONDS):
                    host, port = await handshake.destination()
                subject = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
                # Checked before the lookup, because a DNS query for a made-up name can itself leak data.
                if not allows(network, host):
                    raise Refused(Refusal.FORBIDDEN, "the host is not in the sandbox's network.allowed_hosts")
                await self._carry(handshake, host, port, lookups)
            except Refused as refused:
                verb = "cannot reach" if refused.refusal is Refusal.UNREACHABLE else "refused"
                line = f"egress: {verb} {subject}: {refused}"
                async with asyncio.timeout(_STEP_SECONDS):
                    await guest.append_log(line, Deadline.after(_STEP_SECONDS))
                    await handshake.refuse(refused.refusal, line)
            await tunnel.finish(Deadline.after(_STEP_SECONDS))

    async def _carry(self, handshake: Handshake, host: str, port: int, lookups: asyncio.Semaphore) -> None:
        if self._server_slots.locked():
            raise Refused(Refusal.OVERLOADED, "the server has egress_max_connections open; try again later")
        async with self._server_slots:
            with closing(await self._dial(host, port, lookups)) as remote:
                await splice(handshake.client, await handshake.grant(remote))

    async def _dial(self, host: str, port: int, lookups: asyncio.Semaphore) -> SocketEnd:
        try:
            async with asyncio.timeout(_STEP_SECONDS):
                async with lookups:
                    addresses = await self._dialer.resolve(host, port)
                return await self._dialer.connect(addresses)
        except TimeoutError:
            raise Refused(Refusal.UNREACHABLE, f"no answer within {_STEP_SECONDS} s") from None
