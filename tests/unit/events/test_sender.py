import asyncio
import socket
import threading
from contextlib import AsyncExitStack

import pytest
from aiohttp.abc import AbstractResolver

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import InvalidArgument
from sandkeeper_server.events.settings import EventSettings
from sandkeeper_server.events.webhooks.sender import Sender, parse_url
from sandkeeper_server.net import addresses
from sandkeeper_server.net.lookups import Lookups
from tests.harness.receiver import Receiver

SECRET = "whsec_c2VjcmV0c2VjcmV0c2VjcmV0c2VjcmV0"


class LoopbackResolver(AbstractResolver):
    """Answers with the addresses in `names`, and asks nobody."""

    def __init__(self):
        self.names = {}

    async def resolve(self, host, port=0, family=socket.AF_INET):
        if host not in self.names:
            raise OSError(None, "no such name")
        answer = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [answer | {"host": address} for address in self.names[host]]

    async def close(self):
        pass


@pytest.fixture
def resolver():
    return LoopbackResolver()


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
async def sender_allowing(resolver):
    async with AsyncExitStack() as stack:

        def make(*networks, **settings):
            sender = Sender(EventSettings(webhook_allowed_networks=networks, **settings), Clock(), resolver)
            stack.push_async_callback(sender.close)
            return sender

        yield make


async def post(sender, url):
    return await sender.send(url, "id", '{"snow":"☃"}', [SECRET])


async def test_a_request_passes_the_stock_verifier_and_keeps_its_url(sender_allowing, resolver, receiver):
    resolver.names["hooks.test"] = ["127.0.0.1"]
    url = f"http://me:pw@hooks.test:{receiver.server_port}/a%20b?token=x"
    attempt = await post(sender_allowing("127.0.0.1"), url)
    (posted,) = receiver.posts
    assert (attempt.http_status, attempt.error) == (204, "")
    assert posted.verifies(SECRET)
    assert (posted.path, posted.headers["authorization"]) == ("/a%20b?token=x", "Basic bWU6cHc=")
    assert posted.headers["content-type"] == "application/json"


@pytest.mark.parametrize("host", ["127.0.0.1", "hooks.test", "[::ffff:127.0.0.1]"])
async def test_an_address_outside_the_allowed_networks_is_refused(sender_allowing, resolver, receiver, host):
    resolver.names["hooks.test"] = ["127.0.0.1"]
    url = f"http://{host}:{receiver.server_port}/"
    sender = sender_allowing("127.0.0.2")
    with pytest.raises(InvalidArgument, match="webhook_allowed_networks"):
        await sender.refuse_unreachable(parse_url(url), Deadline.after(60))
    assert "webhook_allowed_networks" in (await post(sender, url)).error
    assert receiver.posts == []


@pytest.mark.parametrize("at_first", [{"hooks.test": ["127.0.0.2"]}, {}])
async def test_a_name_that_later_leads_to_a_refused_address_is_not_connected_to(
    sender_allowing, resolver, receiver, at_first
):
    url = f"http://hooks.test:{receiver.server_port}/"
    sender = sender_allowing("127.0.0.2")
    resolver.names = dict(at_first)
    await sender.refuse_unreachable(parse_url(url), Deadline.after(60))
    resolver.names["hooks.test"] = ["127.0.0.1"]
    assert "webhook_allowed_networks" in (await post(sender, url)).error
    assert receiver.posts == []


async def test_a_redirect_is_a_failure_and_is_not_followed(sender_allowing, receiver):
    receiver.answer = lambda _: (307, {"location": "/elsewhere"})
    attempt = await post(sender_allowing("127.0.0.1"), receiver.url)
    assert (attempt.http_status, len(receiver.posts)) == (307, 1)
    assert "redirects are not followed" in attempt.error


async def test_a_reply_whose_body_never_ends_counts_by_its_status(sender_allowing, receiver):
    receiver.answer = lambda _: (200, {"content-length": str(1 << 40)})
    assert (await post(sender_allowing("127.0.0.1"), receiver.url)).error == ""


async def test_each_way_of_failing_is_named_without_the_url(sender_allowing, receiver):
    sender, url = sender_allowing("127.0.0.1"), f"{receiver.url}?token=hunter2"
    errors = []
    for answer in (None, (200, {"x": "y" * 100_000})):
        receiver.answer = lambda _, answer=answer: answer
        errors.append((await post(sender, url)).error)
    errors.append((await post(sender, url.replace("http:", "https:"))).error)
    errors.append((await post(sender, "http://unknown.test/hunter2")).error)
    receiver.answer = receiver.hang
    errors.append((await post(sender_allowing("127.0.0.1", webhook_timeout=0.05), url)).error)
    expected = [
        "no valid HTTP",
        "no valid HTTP",
        "cannot connect",
        "cannot connect",
        "no answer within 0.05 s",
    ]
    assert all(map(str.startswith, errors, expected)), errors
    assert "hunter2" not in str(errors)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "hooks.test/path",
        "ftp://hooks.test/",
        "http://",
        "http://[::1/",
        "http://hooks.test:0/",
        "http://hooks.test:99999/",
        "http://hooks..test/",
        "http://two words/",
        "http://127.1/",
        "http://us%3Aer:password@hooks.test/",
        "http://user:日本@hooks.test/",
        "http://hooks.test/\r\nx: y",
        "http://hooks.test/" + "x" * 5000,
    ],
    ids=lambda url: repr(url[:30]),
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(InvalidArgument, match=r"^url: "):
        parse_url(url)


def test_a_url_may_have_capitals_and_surrounding_space():
    assert parse_url(" HTTPS://Hooks.Test/Path\r\n") == parse_url("https://hooks.test/Path")


async def test_the_servers_own_address_is_refused_even_where_it_is_public(
    sender_allowing, receiver, monkeypatch
):
    monkeypatch.setattr(addresses, "_NOT_PUBLIC", ())
    assert "webhook_allowed_networks" in (await post(sender_allowing(), receiver.url)).error


async def test_names_that_are_slow_to_resolve_delay_no_other(receiver):
    release = threading.Event()

    def resolve(host, port):
        if host != "quick.test":
            release.wait()
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))]

    sender = Sender(EventSettings(webhook_allowed_networks=["127.0.0.1"]), Clock(), Lookups(resolve))
    hosts = [*(f"slow{n}.test" for n in range(8)), "quick.test"]
    *slow, quick = (
        asyncio.create_task(post(sender, receiver.url.replace("127.0.0.1", host))) for host in hosts
    )
    try:
        assert (await quick).error == ""
    finally:
        release.set()
        await asyncio.wait(slow)
        await sender.close()
