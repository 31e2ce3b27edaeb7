from asyncio import sleep

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.lifecycle.requests.views import PortTarget, SandboxUpdate
from sandkeeper_server.spec import Network
from tests.harness.refusals import refused
from tests.harness.simulation import TENANT, simulated

PUBLIC = Network(mode="public")
LISTED = Network(mode="allowlist", allowed_hosts=("example.test",))


@simulated
async def test_secrets_are_sealed_and_an_update_reaches_the_guest_first(world):
    await world.create(secret_env={"KEY": "first-secret"})
    assert world.instance().config.secret_env == {"KEY": "first-secret"}
    view = await world.call("update", SandboxUpdate(secret_env={"KEY": "second-secret"}))
    assert world.instance().config.secret_env == {"KEY": "second-secret"}
    await world.call("stop")
    await world.call("start")
    assert world.instance().config.secret_env == {"KEY": "second-secret"}
    assert "-secret" not in repr([view, world.rows("sandboxes"), world.journal()])


@simulated
async def test_the_egress_proxy_runs_for_as_long_as_each_network_policy_holds(world):
    served = world.egress_policies

    async def update(**fields):
        await world.call("update", SandboxUpdate(**fields))
        await sleep(0)
        return served, world.instance().config.proxy

    await world.create(network=PUBLIC)
    assert served == [PUBLIC]
    assert await update(network=LISTED) == ([LISTED], True)
    assert await update(secret_env={"A": "b"}) == ([LISTED], True)
    assert await update(network=Network()) == ([], False)
    assert await update(network=PUBLIC) == ([PUBLIC], True)
    await world.call("stop")
    assert served == []


@simulated
async def test_a_network_that_the_provider_applies_changes_only_while_stopped(world):
    await world.create(provider="cloud")
    with refused("SPEC_UNSUPPORTED", "stop it"):
        await world.call("update", SandboxUpdate(network=PUBLIC, labels={"a": "b"}))
    await world.call("stop")
    view = await world.call("update", SandboxUpdate(network=PUBLIC))
    assert (view.spec.network, view.labels) == (PUBLIC, {})


@simulated
async def test_an_expiry_can_be_cleared_but_not_set_in_the_past(world):
    await world.create(ttl=10, labels={"a": "1"})
    with refused("INVALID_ARGUMENT", "expire_time"):
        await world.call("update", SandboxUpdate(expire_time=world.clock.now() - 1))
    await world.call("update", SandboxUpdate(expire_time=None, labels={"b": "2"}))
    await sleep(20)
    assert (await world.create(ttl=10, labels={"a": "1"})).labels == {"b": "2"}


@simulated
async def test_a_port_keeps_its_token_until_it_is_unexposed_or_the_sandbox_destroyed(world):
    def resolve(token):
        return world.manager.ports.resolve(token, Deadline.after(1))

    view = await world.create(port=80)
    token = await world.call("ports.expose", 81)
    before = world.database.transactions
    assert await resolve(view.ports[80]) == PortTarget(TENANT, "box", view.uid, 80)
    assert world.database.transactions == before
    await world.call("stop")
    assert await world.call("ports.expose", 81) == token
    assert (await resolve(token)).port == 81
    await world.call("start")
    await world.call("ports.unexpose", 81)
    assert await resolve(token) is await resolve("\x00") is None
    await world.call("destroy")
    await world.create(port=80)
    assert await resolve(view.ports[80]) is None
