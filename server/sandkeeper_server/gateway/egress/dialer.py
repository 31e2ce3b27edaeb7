"""Connecting to where a host name leads, if the address rule permits it."""

import asyncio
import os
import socket
from collections.abc import Sequence
from ipaddress import ip_address

import aiohappyeyeballs
from aiohappyeyeballs import AddrInfoType

from sandkeeper_server.gateway.egress.handshakes import Refusal, Refused
from sandkeeper_server.gateway.splice import SocketEnd
from sandkeeper_server.net.addresses import AddressRule
from sandkeeper_server.net.lookups import Lookups

_NEXT_ADDRESS_SECONDS = 0.25


class Dialer:
    def __init__(self, rule: AddressRule, lookups: Lookups) -> None:
        self._rule = rule
        self._lookups = lookups

    async def resolve(self, host: str, port: int) -> Sequence[AddrInfoType]:
        """The permitted addresses. Only these are dialled, so the name is never looked up twice."""
        try:
            found = await self._lookups.find(host, port)
        except OSError:
            raise Refused(Refusal.UNREACHABLE, "the name does not resolve") from None
        permitted = [info for info in found if self._rule.permits_from_here(ip_address(info[4][0]))]
        if not permitted:
            # The address is left out: a sandbox is not to learn the operator's internal DNS.
            raise Refused(
                Refusal.FORBIDDEN,
                "it is a loopback, private or link-local address, and not in the server's "
                "egress_allowed_networks",
            )
        return permitted

    async def connect(self, addresses: Sequence[AddrInfoType]) -> SocketEnd:
        try:
            connection = await aiohappyeyeballs.start_connection(
                addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS
            )
        except OSError as error:
            cause = os.strerror(error.errno).lower() if error.errno else "no address answers"
            raise Refused(Refusal.UNREACHABLE, cause) from None
        try:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            return SocketEnd(*await asyncio.open_connection(sock=connection))
        except BaseException:
            connection.close()
            raise
