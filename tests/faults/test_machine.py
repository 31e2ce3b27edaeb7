"""What a run finds out for itself must be able to find something."""

import pytest

from tests.conftest import scratch_directory
from tests.faults import machine
from tests.faults.deployment import deployed
from tests.faults.history import History
from tests.faults.searches import search_sandbox
from tests.harness.internet import TOKEN
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deployment():
    with scratch_directory() as directory, deployed(directory, ["local", "modal"], "sqlite") as deployment:
        yield deployment


def test_the_search_for_leaks_sees_each_part_of_a_live_sandbox_and_none_of_a_destroyed_one(deployment):
    [server] = deployment.servers
    boxes = [server.create(provider=provider.name) for provider in deployment.providers]
    uids = {box.created.uid for box in boxes}
    kinds = {leftover.split()[0] for leftover in machine.leftovers(deployment, uids)}
    assert kinds == {"Modal", "process", "file", "cgroup"}
    for box in boxes:
        box.destroy()
    wait_for(lambda: not machine.leftovers(deployment, uids))


def test_the_search_for_the_credential_finds_a_value_that_was_given_to_the_sandbox(deployment):
    history, box = History(), deployment.servers[0].create(secret_env={"KEY": TOKEN})
    box.output('echo "$KEY" > key')
    search_sandbox(history, deployment.providers[0], [box.created])
    box.destroy()
    assert [place.split(" local ")[0] for place, was_found in history.searches if was_found] == [
        "the files of",
        "the guest's memory in",
    ]
