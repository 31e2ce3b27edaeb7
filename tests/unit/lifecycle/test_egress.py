import asyncio
from asyncio import sleep
from contextlib import suppress
from dataclasses import replace
from unittest import mock

import pytest

from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.lifecycle.requests.views import SandboxUpdate
from sandkeeper_server.lifecycle.rules.contacts import MAX_CONTACTS, Contact
from sandkeeper_server.spec import Network, NetworkMode
from sandkeeper_server.store.event_model import EventReason
from sandkeeper_server.store.sandbox_secrets import Credential
from tests.harness.fake_provider import FakeGuest
from tests.harness.refusals import refused
from tests.harness.simulation import simulated

PUBLIC = Network(mode=NetworkMode.PUBLIC)


def giving(value, host="api.test"):
    return SandboxUpdate(credentials=[Credential(host, "Authorization", value)])


def current_guests(are_current=True):
    return mock.patch.object(FakeGuest, "takes_authorities", are_current, create=True)


@simulated
async def test_a_new_value_keeps_connections_open_and_a_new_host_closes_them(world):
    await world.create(network=PUBLIC)
    with current_guests():
        for update, proxies in [(giving("one"), 2), (giving("two"), 2), (giving("x", "other.test"), 3)]:
            await world.call("update", update)
            await sleep(0)
            assert len(world.egresses) == proxies
            assert await world.egresses[-1].credentials(update.credentials[0].host) == update.credentials
    assert world.instance().config.secret_env == {}


@simulated(shared=True)
async def test_a_replica_that_missed_an_update_never_sets_the_old_value(world):
    world.cloud.capabilities = replace(world.cloud.capabilities, proxied_egress=True)
    await world.start_server("b")
    await world.create(provider="cloud", network=PUBLIC)
    with current_guests():
        await world.call("update", giving("old"), at="a")
        await sleep(1)
        at_first_owner = world.egresses[-1]
        with mock.patch.object(world.database.notifications, "deliver"):
            await world.call("update", giving("new"), at="b")
            assert await at_first_owner.credentials("api.test") == giving("new").credentials
    await sleep(1)
    assert world.egress_policies == [PUBLIC]


@simulated
async def test_an_older_guest_refuses_credentials_until_it_is_stopped(world):
    await world.create(network=PUBLIC)
    with current_guests(False):
        with refused("GUEST_OUTDATED"):
            await world.call("update", giving("one"))
        assert world.record().spec.credentials == ()
        await world.call("stop")
        await world.call("update", giving("one"))
    await world.call("start")
    assert "BEGIN CERTIFICATE" in world.instance().config.authorities


@simulated
async def test_a_contact_waits_out_a_failure_of_the_store_and_is_journaled_once(world):
    await world.create(network=PUBLIC)
    contacts = [Contact("api.test", 443), Contact("api.test", 443, EventReason.WRONG_HOST)] * 50
    world.database.failure = SandkeeperError(Reason.STORE_UNAVAILABLE, "down")
    journaling = asyncio.gather(*map(world.egresses[-1].journal, contacts))
    await sleep(5)
    assert not journaling.done()
    world.database.failure = None
    await journaling
    await world.restart_server()
    await sleep(5)
    writes = world.database.writes
    await asyncio.gather(*map(world.egresses[-1].journal, contacts))
    assert world.database.writes == writes
    assert sorted(world.events()[2:]) == ["egress.connected", "egress.refused wrong_host"]


@pytest.mark.parametrize("ending", ["stop", "destroy", "link"])
@simulated
async def test_a_refusal_that_waits_for_the_store_outlasts_its_connection(world, ending):
    await world.create(network=PUBLIC)
    world.routes["a"].cut = True
    refusal = Contact("api.test", 443, EventReason.NOT_ALLOWED)
    with suppress(TimeoutError):
        await asyncio.wait_for(world.egresses[-1].journal(refusal), 60)
    if ending == "link":
        world.instance().cut_links()
        await sleep(1)
    world.routes["a"].cut = False
    await (sleep(10) if ending == "link" else world.call(ending))
    assert world.events()[2:3] == ["egress.refused not_allowed"]


@simulated
async def test_refusals_that_wait_for_the_store_are_bounded(world):
    await world.create(network=PUBLIC)
    world.routes["a"].cut = True
    refusals = [Contact("api.test", port, EventReason.NOT_ALLOWED) for port in range(2 * MAX_CONTACTS)]
    journaling = [asyncio.create_task(world.egresses[-1].journal(each)) for each in refusals]
    await sleep(1)
    assert sum(not task.done() for task in journaling) == MAX_CONTACTS + 1
    world.routes["a"].cut = False
    await asyncio.gather(*journaling)
    assert world.events()[2:] == ["egress.refused not_allowed"] * MAX_CONTACTS + [
        "egress.refused limit_reached"
    ]


@simulated
async def test_an_owner_whose_proxy_another_link_has_displaced_takes_it_back(world):
    world.cloud.capabilities = replace(world.cloud.capabilities, proxied_egress=True)
    await world.create(provider="cloud", network=PUBLIC)
    world.egress_endings.put_nowait(SandkeeperError(Reason.INTERRUPTED, "another server has configured it"))
    world.instance().config = replace(world.instance().config, proxy=False)
    await sleep(world.settings.heartbeat_interval + 2)
    assert (world.instance().config.proxy, world.egress_policies) == (True, [PUBLIC])
