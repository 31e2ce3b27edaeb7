"""Snapshots, forks and restores."""

import time

from tests.faults.history import FORK_LABEL, Rollback

_LOOK = "grep -r . state | LC_ALL=C sort"
_STATE_FILES = range(10)


def snapshot(client):
    snapshot_id = client.new_id("snapshot")
    client.caller.insist("CreateSnapshot", sandbox_id=client.any_sandbox(), snapshot_id=snapshot_id)
    client.population.snapshots.append(snapshot_id)


def delete_snapshot(client):
    client.caller.insist("DeleteSnapshot", snapshot_id=client.take(client.population.snapshots))


def fork(client):
    """If the server's only answer is that time ran out, it has promised to leave nothing."""
    fork_id, count, population = client.new_id("fork"), client.rng.randint(1, 3), client.population
    request = {"fork_id": fork_id, "count": count, "labels": {FORK_LABEL: fork_id}}
    is_patient = client.rng.random() < 0.6
    call = (client.caller.insist if is_patient else client.caller.once)(
        "ForkSandbox", sandbox_id=client.any_sandbox(), **request
    )
    if call.failure is None:
        copies = [copy.sandbox_id for copy in call.response.sandboxes]
        if call.sandbox_id in population.with_credential:
            population.with_credential.update(copies)
        population.sandboxes.extend(copies)
    elif is_patient or call.reason != "DEADLINE_EXCEEDED":
        client.doubt(lambda client: _remove_copies(client, request["labels"], count))
    else:
        population.overdue.append((call, time.time(), {"labels": request["labels"]}))


def _remove_copies(client, labels, count):
    """The server may be in the middle of removing them. The checker reads the last of these lists."""
    copies = ()
    for _ in client.caller.budgets(f"waiting for all or none of {labels}"):
        if len(copies := client.require("ListSandboxes", labels=labels).sandboxes) in (0, count):
            break
    for copy in copies:
        client.caller.insist("DestroySandbox", sandbox_id=copy.sandbox_id)


def restore(client):
    """It looks at the files after one hasty attempt, and again after the answer."""
    sandbox_id, snapshot_id = client.any_sandbox(), client.new_id("snapshot")
    with client.population.reserving(sandbox_id):
        saved = _lay_down(client, sandbox_id, f"{snapshot_id}-saved")
        began = time.monotonic()
        try:
            client.require("CreateSnapshot", sandbox_id=sandbox_id, snapshot_id=snapshot_id)
            changed = _lay_down(client, sandbox_id, f"{snapshot_id}-changed")
            rollback = Rollback(sandbox_id, snapshot_id, saved, changed, began)
            client.history.rollbacks.append(rollback)
            _roll_back(client, rollback)
        finally:
            client.caller.insist("DeleteSnapshot", snapshot_id=snapshot_id)


def _roll_back(client, rollback):
    def look():
        rollback.looks.append((time.monotonic(), client.run_to_end(rollback.sandbox_id, _LOOK)))

    request = {"sandbox_id": rollback.sandbox_id, "snapshot_id": rollback.snapshot_id}
    client.caller.once("RestoreSandbox", restore_id=rollback.snapshot_id, **request)
    look()
    client.require("RestoreSandbox", restore_id=rollback.snapshot_id, **request)
    rollback.ended = time.monotonic()
    look()


def _lay_down(client, sandbox_id, mark):
    """Files that all hold `mark`, one of them named for it. Returns how they look."""
    names = [*map(str, _STATE_FILES), mark]
    script = (
        f"rm -rf state && mkdir state && for name in {' '.join(names)}; do echo {mark} > state/$name; done"
    )
    client.run_to_end(sandbox_id, script)
    return "".join(sorted(f"state/{name}:{mark}\n" for name in names))
