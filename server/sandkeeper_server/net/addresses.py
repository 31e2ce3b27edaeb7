"""Which addresses the server may connect to on someone else's behalf: for a sandbox, or for a webhook.

A name says nothing about where it leads, so the rule judges the address that is about to be dialled.
"""

import errno
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Annotated, Any

from pydantic import BeforeValidator

Address = IPv4Address | IPv6Address
AddressRange = Annotated[
    IPv4Network | IPv6Network, BeforeValidator(lambda text: ip_network(str(text).strip(), strict=False))
]
"""The type of a setting that takes a CIDR range or a single address."""

# `is_global` would do, but its tables differ between patch releases of Python.
_NOT_PUBLIC = tuple(
    ip_network(network)
    for network in (
        "0.0.0.0/8",  # Linux takes 0.0.0.0 to mean this host
        "10.0.0.0/8",
        "100.64.0.0/10",  # carrier NAT, overlay networks
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's host agent
        "169.254.0.0/16",  # link-local, with the clouds' metadata services
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.0.2.0/24",
        "192.88.99.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "198.51.100.0/24",
        "203.0.113.0/24",
        "224.0.0.0/3",  # multicast, reserved, broadcast
        "::/3",  # with the next two: all that is not global unicast
        "4000::/2",
        "8000::/1",
        "2001::/23",  # Teredo and other protocol assignments
        "2001:db8::/32",
        "3fff::/20",
    )
)
_NAT64 = IPv6Network("64:ff9b::/96")
_ANY_PORT = 9


class AddressRefused(OSError):
    def __init__(self, address: Address) -> None:
        self.address = address
        super().__init__(f"{address} is not a public address")


def _destination(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it stands for any."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _is_own(address: Address) -> bool:
    """Connecting a UDP socket sends nothing. It only makes the kernel pick the source address."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(address), _ANY_PORT))
            return ip_address(probe.getsockname()[0]) == address
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
            raise
        return False  # There is no route to it.


@dataclass(frozen=True)
class AddressRule:
    """Permits public addresses, and those in the ranges that the operator has listed."""

    allowed_networks: Sequence[IPv4Network | IPv6Network] = ()

    @property
    def lists_loopback(self) -> bool:
        return any(network.overlaps(IPv4Network("127.0.0.0/8")) for network in self.allowed_networks)

    def lists(self, address: Address) -> bool:
        destination = _destination(address)
        return any(destination in network for network in self.allowed_networks)

    def permits(self, address: Address) -> bool:
        destination = _destination(address)
        return self.lists(address) or not any(destination in network for network in _NOT_PUBLIC)

    def permits_from_here(self, address: Address) -> bool:
        """This host's own public address leads to services that a firewall hides from everyone else."""
        return self.lists(address) or (self.permits(address) and not _is_own(_destination(address)))

    def open_socket(self, address_info: tuple[Any, ...]) -> socket.socket:
        """An unconnected socket for one result of `getaddrinfo`, or `AddressRefused`.

        As aiohttp's `socket_factory` it sees literal addresses too, which a resolver does not.
        """
        family, kind, protocol, _, socket_address = address_info
        address = ip_address(socket_address[0])
        if not self.permits_from_here(address):
            raise AddressRefused(address)
        return socket.socket(family, kind, protocol)
