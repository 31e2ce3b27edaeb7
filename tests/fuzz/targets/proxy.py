"""The egress proxy's handshakes: SOCKS5, CONNECT and plain requests, and the head of a plain response."""

import asyncio

import h11

from sandkeeper_server.gateway.egress.handshakes import Handshake, Refused, Wish
from sandkeeper_server.net.hosts import USUAL_PORTS, canonical_host, split_port
from tests.fuzz.pieces import Peer, cut

SOCKS = b"\x05\x02\x02\x00\x05\x01\x00"
# What follows it is the web server's answer.
ANSWER = b"<<<"
SEEDS = [
    b"CONNECT Example.test:443 HTTP/1.1\r\nHost: other\r\n\r\nearly",
    b"CONNECT [2001:db8::1]:22 HTTP/1.0\n\n",
    b"GET https://a.test./x?y#z HTTP/1.1\r\nProxy-Authorization: x\r\nConnection: keep-alive\r\n\r\n"
    b"<<<HTTP/1.0 204\r\n\r\n",
    b"POST http://u:p@a.test:81?q HTTP/1.1\r\nHost: b\r\nContent-Length: 1\r\n\r\nx"
    b"<<<HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nKeep-Alive: 5\r\n\r\nbody",
    SOCKS + b"\x03\x0cb\xc3\xbccher.test\x01\xbbearly",
    SOCKS + b"\x01\xcb\x00\x71\x07\x00\x50",
    SOCKS + b"\x04" + bytes(15) + b"\x01\x00\x50",
]
TOKENS = [
    b"\r\n",
    b" HTTP/1.1",
    b"Host: ",
    b"Transfer-Encoding: chunked\r\n",
    b"xn--",
    b"%25",
    b"[::1]",
    b"\r\n ",
]
_loop = asyncio.new_event_loop()


def check(data):
    request, _, answer = data.partition(ANSWER)
    whole = _loop.run_until_complete(_serve(Peer([request]), Peer([answer])))
    assert _loop.run_until_complete(_serve(Peer(cut(request)), Peer(cut(answer)))) == whole
    return whole is not None


async def _serve(client, remote):
    """All that the proxy decides and passes on, or None if it refuses or hangs up."""
    try:
        handshake = await Handshake.begin(client)
        try:
            host, port = await handshake.destination()
        except Refused as refused:
            assert str(refused).isprintable()
            await handshake.refuse(refused.refusal, str(refused))
            return None
        sent = await _rest(handshake.client)
        assert canonical_host(host) == host
        assert 0 < port < 65536
        if handshake.wish is not Wish.TUNNEL:
            _check_forwarded(sent, host, port, USUAL_PORTS[handshake.wish.value])
        return host, port, sent, await _rest(await handshake.grant(remote)), client.heard
    except ConnectionError:
        return None


def _check_forwarded(sent, host, port, usual_port):
    """The next parser must find one request, for the host that was checked, with nothing meant for us."""
    server = h11.Connection(h11.SERVER)
    server.receive_data(sent)
    request = server.next_event()
    headers = dict(request.headers)
    named, named_port = split_port(headers[b"host"].decode())
    assert (canonical_host(named), named_port or usual_port) == (host, port)
    assert request.target.startswith(b"/")
    assert headers[b"connection"] == b"close"
    assert b"proxy-authorization" not in headers


async def _rest(end):
    data = b""
    while piece := await end.read():
        data += piece
    return data
