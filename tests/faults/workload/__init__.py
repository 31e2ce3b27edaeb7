"""What the clients do. An operation is a function that takes a `Client`."""

import time
from contextlib import suppress

from tests.faults.caller import GaveUp
from tests.faults.workload import branching, bursts, commands, credentials, images, lives, streams, volumes
from tests.faults.workload.client import SandboxGone
from tests.faults.workload.population import NothingToPick

_MOST_SNAPSHOTS = 4
_AGE_OF_DOUBT = 15
"""By then the server should have removed what it promised to."""


def settle_doubt(client):
    client.population.oldest_doubt(before=time.monotonic() - _AGE_OF_DOUBT)(client)


WEIGHTS = {
    commands.execute: 20,
    commands.execute_on_instance: 6,
    commands.overrun: 1,
    commands.start_command: 8,
    commands.run_code: 3,
    commands.write_file: 12,
    streams.stream_command: 5,
    streams.stream_code: 2,
    streams.stream_input: 4,
    bursts.burst_of_sessions: 0.5,
    bursts.burst_of_commands: 0.5,
    bursts.burst_of_input: 0.2,
    lives.audit: 6,
    lives.stop: 5,
    lives.wake: 3,
    lives.create: 3,
    lives.create_from_snapshot: 2,
    lives.create_once: 3,
    lives.run_once: 3,
    lives.retire: 5,
    lives.destroy: 2,
    branching.snapshot: 2,
    branching.delete_snapshot: 1,
    branching.fork: 3,
    branching.restore: 2,
    images.pull: 1,
    images.build: 1,
    volumes.use_volume: 1,
    credentials.use_credential: 4,
    settle_doubt: 6,
}
_NEW_SANDBOX = (lives.create, lives.create_from_snapshot, lives.create_once, branching.fork)


def operations_on(provider):
    needs = {
        images.pull: provider.registry,
        volumes.use_volume: provider.has_volumes,
        credentials.use_credential: provider.has_credentials,
    }
    return [operation for operation in WEIGHTS if needs.get(operation, True)]


def work_until(client, finishing):
    operations = operations_on(client.provider)
    weights = [WEIGHTS[operation] for operation in operations]
    while not finishing.is_set():
        _perform(client, _within_bounds(client.population, *client.rng.choices(operations, weights)))


def clear_up(client):
    """Remove all that a user would know to remove. The rest is the server's to find."""
    population = client.population
    while population.sandboxes:
        _perform(client, lives.retire)
    while population.snapshots:
        _perform(client, branching.delete_snapshot)
    while population.doubts:
        _perform(client, settle_doubt)
        time.sleep(0.05)
    while population.overdue:
        with suppress(NothingToPick):
            lives.settle_overdue(client)


def _within_bounds(population, operation):
    size = population.provider.clients
    if operation in _NEW_SANDBOX and len(population.sandboxes) >= 2 * size:
        return lives.retire
    if operation in (lives.retire, lives.destroy) and len(population.sandboxes) < size:
        return lives.create
    if operation is branching.snapshot and len(population.snapshots) >= _MOST_SNAPSHOTS:
        return branching.delete_snapshot
    return operation


def _perform(client, operation):
    try:
        with suppress(NothingToPick, SandboxGone):
            operation(client)
            client.history.operations.append(f"{client.provider.name} {operation.__name__}")
    except GaveUp as error:
        client.history.given_up.append(str(error))
