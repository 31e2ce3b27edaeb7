import asyncio
import gzip
import io
import random
import socket
from contextlib import ExitStack, closing
from datetime import timedelta
from email.utils import parsedate_to_datetime
from pathlib import Path

import aiohttp
import pytest
from yarl import URL

from sandkeeper.v1 import sandbox_pb2
from tests.harness.waiting import PATIENCE, eventually

SITE = Path(__file__).with_name("sandboxed_site.py").read_text()
PORT = 8123
# The smallest test image has no Python.
PERL_SITE = rf"""
    my $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:{PORT}", Listen => 8);
    while (my $client = $listener->accept) {{
        1 while <$client> =~ /\S/;
        print $client "HTTP/1.0 200 OK\r\n\r\nhello";
    }}
"""


def serving(server, host="127.0.0.1", **spec):
    spec = {"health_check": {"tcp_port": PORT}} | spec
    return server.create(main_command=["python3", "-c", SITE, host, str(PORT)], port=PORT, **spec)


class Loopback(aiohttp.abc.AbstractResolver):
    """Browsers and curl send *.localhost to loopback by themselves; the C library may ask DNS."""

    async def resolve(self, host, port=0, family=socket.AF_INET):
        return [
            {
                "hostname": host,
                "host": "127.0.0.1",
                "port": port,
                "family": socket.AF_INET,
                "proto": 0,
                "flags": 0,
            }
        ]

    async def close(self):
        pass


@pytest.fixture
async def web():
    connector, timeout = aiohttp.TCPConnector(resolver=Loopback()), aiohttp.ClientTimeout(PATIENCE)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, auto_decompress=False) as session:
        yield session


@pytest.fixture(scope="module")
def url(server):
    box = serving(server)
    yield box.created.base_url
    box.destroy()


async def status_of(web, url):
    async with web.get(url) as response:
        await response.read()
        return response.status


async def test_a_port_is_served_on_every_provider(any_server, web):
    box = any_server.create(main_command=["perl", "-MIO::Socket::INET", "-e", PERL_SITE], port=PORT)
    async with web.get(box.created.base_url) as response:
        assert await response.text() == "hello"
    box.destroy()


async def test_a_request_arrives_as_it_was_sent(web, url):
    target = "//a%2Fb/../c%20?x=%26&x=+"
    headers = {"Authorization": "Bearer mine", "Connection": "X-Hop", "X-Hop": "1", "Cookie": "c" * 20_000}
    async with web.get(URL(url + target, encoded=True), headers=headers) as response:
        seen = await response.json(content_type=None)
    assert (seen["target"], seen["Host"]) == (target, url.removeprefix("http://"))
    assert (seen["Authorization"], seen["Cookie"]) == (headers["Authorization"], headers["Cookie"])
    assert (seen["X-Forwarded-For"], seen["X-Forwarded-Proto"]) == ("127.0.0.1", "http")
    assert "X-Hop" not in seen


async def test_an_answer_arrives_as_it_was_sent(web, url):
    async with web.get(f"{url}/redirect", allow_redirects=False) as response:
        assert (response.status, response.headers.getall("Set-Cookie")) == (302, ["a=1", "b=2"])
    async with web.get(f"{url}/zipped") as response:
        assert gzip.decompress(await response.read()) == b"text"
        assert response.headers["Content-Type"] == "application/octet-stream"


async def test_an_answer_keeps_its_date_or_gets_one(web, url):
    async def dates(address):
        async with web.get(address) as response:
            return [parsedate_to_datetime(date).year for date in response.headers.getall("Date")]

    undated = b"HTTP/1.1 204 No Content\r\n\r\n"
    dated = b"HTTP/1.1 204 No Content\r\nDate: Sat, 01 Jan 2000 00:00:00 GMT\r\n\r\n"
    assert await dates(f"{url}/raw/{dated.hex()}") == [2000]
    for address in (f"{url}/raw/{undated.hex()}", URL(url).with_host("unknown.localhost")):
        (year,) = await dates(address)
        assert year > 2000


@pytest.mark.parametrize("options", [{}, {"chunked": True}, {"expect100": True}])
async def test_a_large_body_goes_both_ways_untouched(web, url, options):
    body = random.Random(0).randbytes(10 << 20)
    async with web.post(
        url, data=io.BytesIO(body), headers={"Content-Encoding": "gzip"}, **options
    ) as response:
        assert await response.read() == body


async def test_an_answer_is_streamed(web, url):
    async with web.get(f"{url}/slow") as response:
        assert await response.content.readline() == b"first\n"
        assert await status_of(web, f"{url}/release") == 204
        assert await response.content.read() == b"last"


@pytest.mark.parametrize(
    "rest", [b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n", b"Content-Length: 8\r\n\r\nhalf"]
)
async def test_an_answer_that_breaks_off_does_not_pass_for_whole(web, url, rest):
    answer = b"HTTP/1.1 200 OK\r\n" + rest
    with pytest.raises(aiohttp.ClientPayloadError):
        await status_of(web, f"{url}/raw/{answer.hex()}")


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"this is not HTTP\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nName: a\x01b\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 101 Unasked\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n",
    ],
)
async def test_an_invalid_answer_is_a_502(web, url, answer):
    assert await status_of(web, f"{url}/raw/{answer.hex()}") == 502


async def test_concurrent_requests_get_their_own_answers(web, url):
    async def echo(n):
        async with web.post(url, data=str(n)) as response:
            return int(await response.read())

    assert await asyncio.gather(*map(echo, range(100))) == list(range(100))


async def test_a_websocket_carries_messages_its_subprotocol_and_its_close(web, url):
    async with web.ws_connect(f"{url}/socket", protocols=["other", "echo"]) as websocket:
        await websocket.send_str("日本")
        await websocket.send_bytes(bytes(300_000))
        await websocket.send_str("close")
        assert websocket.protocol == "echo"
        assert [await websocket.receive_str(), await websocket.receive_bytes()] == ["日本", bytes(300_000)]
        assert tuple(await websocket.receive()) == (aiohttp.WSMsgType.CLOSE, 4001, "bye")


async def test_a_declined_upgrade_is_passed_on_and_not_followed(web, url):
    headers = {"Connection": "Upgrade", "Upgrade": "websocket"}
    async with web.get(f"{url}/redirect", headers=headers, allow_redirects=False) as response:
        assert (response.status, await response.read()) == (302, b"moved")


async def send_head(url, first, *headers):
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(url).port)
    writer.write("\r\n".join((first, f"Host: {URL(url).host}", *headers, "", "")).encode())
    return reader, writer


async def handshake(url, path):
    return await send_head(url, f"GET {path} HTTP/1.1", "Connection: Upgrade", "Upgrade: websocket")


async def test_an_answer_of_unknown_length_ends_for_an_http_1_0_client(url):
    answer = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nall\r\n0\r\n\r\n"
    reader, writer = await send_head(url, f"GET /raw/{answer.hex()} HTTP/1.0", "Connection: keep-alive")
    with closing(writer):
        assert (await asyncio.wait_for(reader.read(), PATIENCE)).endswith(b"\r\n\r\nall")


async def test_pipelined_requests_are_answered_in_order_on_one_connection(url):
    reader, writer = await send_head(url, "POST / HTTP/1.1", "Content-Length: 3")
    with closing(writer):
        writer.write(
            f"oneGET {url}/two HTTP/1.1\r\nHost: {URL(url).host}\r\nConnection: close\r\n\r\n".encode()
        )
        _, first, second = (await asyncio.wait_for(reader.read(), PATIENCE)).split(b"HTTP/1.1 200 OK")
    assert first.endswith(b"\r\n\r\none")
    assert b'"target": "/two"' in second


@pytest.mark.parametrize(
    "headers",
    [["Content-Length: 1", "Transfer-Encoding: chunked"], ["no colon"], ["Name: a\x01"], ["Host: b"]],
)
async def test_a_request_that_parsers_could_read_differently_is_a_400(url, headers):
    reader, writer = await send_head(url, "POST / HTTP/1.1", *headers)
    with closing(writer):
        assert (await reader.readline()).startswith(b"HTTP/1.1 400")


async def test_the_gateways_own_page_reaches_a_head_request_and_a_large_upload(web, url):
    unknown = URL(url).with_host("unknown.localhost")
    reader, writer = await send_head(str(unknown), "HEAD / HTTP/1.1")
    with closing(writer):
        assert (await reader.read()).endswith(b"Connection: close\r\n\r\n")
    async with web.post(unknown, data=io.BytesIO(bytes(10 << 20))) as response:
        assert response.status == 404


async def test_a_visitor_that_leaves_stops_keeping_the_sandbox_up(start_server):
    box = serving(start_server(heartbeat_interval=0.2))
    reader, writer = await send_head(box.created.base_url, "GET /slow HTTP/1.1")
    with closing(writer):
        await reader.readuntil(b"first")
        box.call("UpdateSandbox", idle_timeout=timedelta(seconds=1), update_mask={"paths": ["idle_timeout"]})
    await eventually(lambda: box.get().state == sandbox_pb2.SANDBOX_STATE_STOPPED)


async def test_a_request_whose_body_stands_still_is_a_504(start_server):
    box = serving(start_server(gateway_idle_timeout=0.2))
    reader, writer = await send_head(box.created.base_url, "POST / HTTP/1.1", "Content-Length: 100")
    with closing(writer):
        writer.write(b"only a part")
        assert (await asyncio.wait_for(reader.readline(), PATIENCE)).startswith(b"HTTP/1.1 504")


async def test_a_websocket_is_carried_as_bytes_and_never_gathered_into_messages(url):
    reader, writer = await handshake(url, "/mirror")
    with closing(writer):
        assert b"Set-Cookie: a=1" in await reader.readuntil(b"\r\n\r\nfirst")
        start_of_a_huge_message = b"\x82\x7f" + (1 << 40).to_bytes(8) + random.Random(0).randbytes(20 << 20)
        writer.write(start_of_a_huge_message)
        assert await reader.readexactly(len(start_of_a_huge_message)) == start_of_a_huge_message


async def test_a_declined_upgrade_is_the_last_answer_on_its_connection(url):
    answer = b"HTTP/1.1 403 No\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nno"
    reader, writer = await handshake(url, f"/raw/{answer.hex()}")
    with closing(writer):
        assert (await reader.readuntil(b"\r\n\r\nno")).endswith(b"2\r\nConnection: close\r\n\r\nno")


@pytest.mark.parametrize("answer", [b"this is not HTTP\r\n\r\n", b"HTTP/1.1 103 Early Hints\r\n\r\n"])
async def test_an_invalid_answer_to_an_upgrade_is_a_502(url, answer):
    reader, writer = await handshake(url, f"/raw/{answer.hex()}")
    with closing(writer):
        assert (await reader.readline()).startswith(b"HTTP/1.1 502")


async def test_a_port_without_a_listener_is_a_502_that_says_so(web, box):
    async with web.get(box.call("ExposePort", port=PORT).url) as response:
        assert response.status == 502
        assert f"listening on port {PORT}" in await response.text()


async def test_an_unknown_withdrawn_or_destroyed_host_is_a_404(web, server):
    box = server.create("reused-for-ports")
    withdrawn, destroyed = (box.call("ExposePort", port=port).url for port in (1001, 1002))
    box.call("UnexposePort", port=1001)
    assert await status_of(web, withdrawn) == 404
    box.destroy()
    box = server.create("reused-for-ports")
    box.call("ExposePort", port=1002)
    for host in (URL(destroyed).host, f"{'0' * 32}.localhost", "127.0.0.1"):
        assert await status_of(web, URL(destroyed).with_host(host)) == 404
    assert await status_of(web, URL(destroyed) / "healthz") == 404
    assert await status_of(web, URL(destroyed).with_host("127.0.0.1") / "healthz") == 200
    box.destroy()


async def test_a_request_wakes_the_sandbox_and_waits_for_its_server(web, server):
    box = serving(server, host="::1", health_check=None)
    box.call("StopSandbox")
    assert await status_of(web, box.created.base_url) == 200
    assert (box.get().state, box.get().base_url) == (sandbox_pb2.SANDBOX_STATE_RUNNING, box.created.base_url)
    box.destroy()


@pytest.mark.slow
async def test_connections_with_no_request_make_room_for_new_ones(web, start_server):
    box = serving(start_server(gateway_max_connections=2))
    url = URL(box.created.base_url)
    with ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(("127.0.0.1", url.port), PATIENCE))
            for _ in range(129)
        ]
        assert silent[0].recv(1) == b""
        assert await status_of(web, url) == 200


async def test_a_url_outlives_its_server(web, start_server):
    server = start_server()
    box = serving(server)
    async with web.ws_connect(f"{box.created.base_url}/socket"):
        assert server.stop() == 0
    server.start()
    assert await status_of(web, box.created.base_url) == 200


async def test_an_open_request_keeps_a_sandbox_up_and_a_silent_websocket_does_not(web, start_server):
    server = start_server(heartbeat_interval=0.2)
    busy = serving(server)
    async with web.get(f"{busy.created.base_url}/slow") as response:
        silent = serving(server)
        async with web.ws_connect(f"{silent.created.base_url}/socket") as websocket:
            for box in (busy, silent):
                box.call(
                    "UpdateSandbox",
                    idle_timeout=timedelta(seconds=1),
                    update_mask={"paths": ["idle_timeout"]},
                )
            assert (await websocket.receive()).type is aiohttp.WSMsgType.CLOSED
        await eventually(lambda: silent.get().state == sandbox_pb2.SANDBOX_STATE_STOPPED)
        await status_of(web, f"{busy.created.base_url}/release")
        assert await response.read() == b"first\nlast"
