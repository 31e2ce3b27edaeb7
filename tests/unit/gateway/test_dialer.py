import socket
from ipaddress import ip_network

import pytest

from sandkeeper_server.gateway.egress.dialer import Dialer
from sandkeeper_server.gateway.egress.handshakes import Refusal, Refused
from sandkeeper_server.net import addresses
from sandkeeper_server.net.addresses import AddressRule
from sandkeeper_server.net.lookups import Lookups


def answering(*found):
    return Lookups(lambda host, port: [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (a, port)) for a in found])


async def test_of_a_names_addresses_only_the_permitted_are_left_to_dial():
    rule = AddressRule([ip_network("127.0.0.2")])
    dialer = Dialer(rule, answering("127.0.0.1", "127.0.0.2", "::ffff:127.0.0.3"))
    assert [info[4] for info in await dialer.resolve("mixed.test", 80)] == [("127.0.0.2", 80)]


@pytest.mark.parametrize("spelling", ["127.1", "2130706433", "0x7f.0.0.1", "0177.0.0.1", "0", "localhost"])
async def test_no_spelling_of_loopback_gets_past(spelling):
    with pytest.raises(Refused) as refused:
        await Dialer(AddressRule(), Lookups()).resolve(spelling, 80)
    assert refused.value.refusal is Refusal.FORBIDDEN


async def test_a_name_that_does_not_resolve_is_unreachable():
    def unknown(host, port):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    with pytest.raises(Refused) as refused:
        await Dialer(AddressRule(), Lookups(unknown)).resolve("unknown.test", 80)
    assert refused.value.refusal is Refusal.UNREACHABLE


async def test_the_servers_own_address_is_refused_even_where_it_is_public(monkeypatch):
    monkeypatch.setattr(addresses, "_NOT_PUBLIC", ())
    dialer = Dialer(AddressRule(), answering("127.0.0.1", "::ffff:127.0.0.1", "127.0.0.2"))
    assert [info[4] for info in await dialer.resolve("own.test", 80)] == [("127.0.0.2", 80)]
