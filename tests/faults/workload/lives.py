"""Creating, stopping, waking and destroying sandboxes."""

import time
from contextlib import suppress
from datetime import timedelta

from tests.faults.caller import GaveUp
from tests.faults.history import AUDIT
from tests.faults.workload import credentials


def create(client, **origin):
    request = {"sandbox_id": client.new_id("box"), "no_wait": client.rng.random() < 0.2}
    _admit(client, client.caller.insist("CreateSandbox", spec=_spec(client, origin), **request))


def create_from_snapshot(client):
    create(client, snapshot_id=client.population.pick(client.rng, client.population.snapshots))


def create_once(client):
    """If the server says that time ran out, it has promised to leave nothing."""
    call = client.caller.once("CreateSandbox", sandbox_id=client.new_id("box"), spec=_spec(client, {}))
    if call.reason == "DEADLINE_EXCEEDED":
        client.population.overdue.append((call, time.time(), {"sandbox_id": call.sandbox_id}))
    else:
        _admit(client, call)


def settle_overdue(client):
    """The one exception to that promise: the sandbox had started, and its server died straight after."""
    call, answered, only = client.take(client.population.overdue)
    if not client.history.killed_before_next_commit(call):
        return
    events = client.require("ListLifecycleEvents", **only).events
    for sandbox_id, last in {event.sandbox_id: event for event in events}.items():
        had_started = any(
            (event.sandbox_id, event.event_type) == (sandbox_id, "sandbox.started")
            and event.timestamp.ToNanoseconds() / 1e9 < answered
            for event in events
        )
        if had_started and last.event_type != "sandbox.destroyed":
            client.history.kept_in_doubt.append(sandbox_id)
            client.caller.insist("DestroySandbox", sandbox_id=sandbox_id)


def _spec(client, origin):
    rng, provider = client.rng, client.provider
    spec = {"provider": provider.name} | origin
    if not origin and rng.random() < 0.3:
        spec["image"] = provider.image
    if provider.has_credentials and rng.random() < 0.4:
        spec |= credentials.spec_for(client.deployment.site)
    match rng.randrange(4):
        case 0:
            spec["idle_timeout"] = timedelta(seconds=rng.uniform(0.1, 1))
        case 1:
            spec |= {"main_command": ["sleep", "infinity"], "restart_policy": "RESTART_POLICY_ON_FAILURE"}
    return spec


def _admit(client, call):
    if call.failure:
        client.doubt(lambda client: client.caller.insist("DestroySandbox", sandbox_id=call.sandbox_id))
        return
    if "credentials" in call.request["spec"]:
        client.population.with_credential.add(call.sandbox_id)
    client.population.sandboxes.append(call.sandbox_id)


def run_once(client):
    script = "echo once >> runs; cat runs"
    call = client.caller.once("RunOnce", spec={"provider": client.provider.name}, command={"script": script})
    if call.exited_zero:
        client.note("RunOnce's output", b"once\n", call.response.stdout.text.encode())


def stop(client):
    client.call("StopSandbox", sandbox_id=client.any_sandbox())


def wake(client):
    client.call("StartSandbox", sandbox_id=client.any_sandbox(), no_wait=client.rng.random() < 0.3)


def audit(client, sandbox_id=None):
    sandbox_id = sandbox_id or client.any_sandbox()
    for _ in client.caller.budgets(f"auditing {sandbox_id}"):
        call = client.caller.insist("Exec", sandbox_id=sandbox_id, command={"script": AUDIT})
        if call.failure or call.exited_zero:
            return


def destroy(client):
    client.caller.insist("DestroySandbox", sandbox_id=client.take(client.population.sandboxes))


def retire(client):
    """Wait for the events of commands that may still run, and have a last look at the files."""
    sandbox_id = client.take(client.population.sandboxes)
    began = time.monotonic()
    try:
        if _await_events(client, sandbox_id):
            client.history.settled[sandbox_id] = began
        audit(client, sandbox_id)
    finally:
        client.caller.insist("DestroySandbox", sandbox_id=sandbox_id)


def _await_events(client, sandbox_id):
    """False if the sandbox can no longer be woken."""
    wanted = set(client.population.commands.pop(sandbox_id, ()))
    only = {
        "sandbox_id": sandbox_id,
        "event_types": ["command.finished", "sandbox.events_lost"],
        "limit": 1000,
    }
    with suppress(GaveUp):
        for _ in client.caller.budgets(f"awaiting the events of {sandbox_id}"):
            events = client.require("ListLifecycleEvents", **only).events
            if wanted <= {event.data.command_id for event in events}:
                break
            is_lost = any(event.event_type == "sandbox.events_lost" for event in events)
            if is_lost or client.caller.insist("StartSandbox", sandbox_id=sandbox_id).failure:
                return False
    return True
