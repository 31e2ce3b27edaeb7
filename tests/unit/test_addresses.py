import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from sandkeeper_server.net.addresses import AddressRange, AddressRefused, AddressRule

NOT_PUBLIC = """
    0.0.0.0 127.0.0.1 127.255.255.254 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 169.254.169.254
    100.100.100.200 168.63.129.16 192.0.0.192 224.0.0.1 255.255.255.255
    :: ::1 fe80::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff02::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:0:7f00:1
    64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1
"""
PUBLIC = "1.1.1.1 172.15.255.255 172.32.0.0 100.128.0.0 2606:4700::1111 ::ffff:1.1.1.1 64:ff9b::101:101"


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_loopback_private_and_link_local_addresses_are_refused(address):
    assert not AddressRule().permits(ip_address(address))


@pytest.mark.parametrize("address", PUBLIC.split())
def test_public_addresses_are_permitted(address):
    assert AddressRule().permits(ip_address(address))


def test_a_listed_range_opens_only_itself():
    rule = AddressRule([ip_network("10.1.0.0/16"), ip_network("::1")])
    verdicts = {a: rule.permits(ip_address(a)) for a in ("10.1.2.3", "::1", "10.2.0.0", "127.0.0.1")}
    assert verdicts == {"10.1.2.3": True, "::1": True, "10.2.0.0": False, "127.0.0.1": False}


@settings(derandomize=True, deadline=None)
@given(st.ip_addresses(v=4))
def test_every_ipv6_spelling_of_an_ipv4_address_gets_its_verdict(address: IPv4Address):
    rule = AddressRule([ip_network("10.0.0.0/9")])
    mapped, nat64 = IPv6Address(f"::ffff:{address}"), IPv6Address(f"64:ff9b::{address}")
    six_to_four = IPv6Address(0x2002 << 112 | int(address) << 80)
    assert {rule.permits(spelling) for spelling in (mapped, nat64, six_to_four)} == {rule.permits(address)}


def test_no_socket_is_opened_for_a_refused_address():
    with pytest.raises(AddressRefused, match=r"127\.0\.0\.1 is not a public address"):
        AddressRule().open_socket((socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 80)))


def test_ranges_are_read_as_people_write_them():
    ranges = TypeAdapter(list[AddressRange])
    parsed = ranges.validate_python([" 10.1.2.3/8", "127.0.0.1", "FD00::/8"])
    assert [str(network) for network in parsed] == ["10.0.0.0/8", "127.0.0.1/32", "fd00::/8"]
    with pytest.raises(ValidationError, match="intranet"):
        ranges.validate_python(["intranet"])
