"""When a trial may run, and how long its answer is believed."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from sandkeeper_server.providers.contract import ProviderContext, ProviderError
from sandkeeper_server.providers.kubernetes.isolation import Isolation
from sandkeeper_server.providers.kubernetes.settings import KubernetesSettings
from sandkeeper_server.providers.kubernetes.starts import Starts
from sandkeeper_server.providers.kubernetes.status import Container
from sandkeeper_server.providers.kubernetes.trials import Trials
from tests.unit.providers.kubernetes.test_status import read


class Cluster:
    """Every trial ends at once, with `exit_code`. With None, it runs on."""

    def __init__(self, directory):
        self.time, self.exit_code, self.trials = 0, 0, 0
        self._context = ProviderContext("tag", directory, SimpleNamespace(now=lambda: self.time))
        self._removed = asyncio.Event()
        self.deleted = []

    def server(self):
        trials = Trials(self, Mock(), AsyncMock(), self._context, "cluster")
        trials.load()
        return trials

    async def create(self, manifest):
        self.trials += 1
        if self.exit_code is None:
            return read("running")
        return read("running", state={"terminated": {"exitCode": self.exit_code, "message": "1000"}})

    async def changed(self, pod, seconds):
        self.time += seconds
        return pod

    async def delete(self, name):
        self.deleted.append(name)
        self._removed.set()

    async def after(self, seconds, *, exit_code, ask):
        """Returns what `ask` answered, once the trial that it began has ended."""
        self.time, self.exit_code = self.time + seconds, exit_code
        self._removed.clear()
        answer = await ask
        await self._removed.wait()
        return answer


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


async def test_an_images_answer_outlasts_a_restart_and_a_failed_renewal(cluster):
    first = await cluster.server().image("name")
    trials = cluster.server()

    old = await cluster.after(100_000, exit_code=1, ask=trials.image("name"))

    assert (old.image, old.user) == (first.image, "1000")
    assert (await trials.image("name")).image == first.image
    assert cluster.trials == 2


async def test_a_control_whose_renewal_fails_proves_nothing_even_after_a_restart(cluster):
    trials = cluster.server()
    await trials.control("")

    await cluster.after(400, exit_code=3, ask=trials.control(""))

    for server in (cluster.server(), trials):
        with pytest.raises(ProviderError, match="isolation cannot be shown"):
            await server.control("")


async def test_a_very_old_control_is_repeated_before_anything_starts(cluster):
    trials = cluster.server()
    await trials.control("")

    with pytest.raises(ProviderError, match="isolation cannot be shown"):
        await cluster.after(4000, exit_code=3, ask=trials.control(""))


async def test_a_callers_image_is_not_even_tried_without_the_control(cluster):
    settings, trials = KubernetesSettings(), cluster.server()
    isolation = Isolation(AsyncMock(), trials, settings)
    starts = Starts(settings, *[Mock()] * 5, trials, isolation, *[Mock()] * 3)
    cluster.exit_code = 3

    with pytest.raises(ProviderError, match="isolation cannot be shown"):
        await starts.learn("untrusted")

    assert cluster.trials == 1


async def test_an_image_cannot_keep_its_trial_running(cluster):
    cluster.exit_code = None

    with pytest.raises(ProviderError, match="no answer in 60 s"):
        await cluster.server().image("name")


@pytest.mark.parametrize(("state", "seconds"), [("terminated", 15), ("running", 75), ("waiting", 3600)])
async def test_a_killed_servers_trial_goes_once_no_replica_can_be_waiting_for_it(cluster, state, seconds):
    pod = replace(read("running"), instance=None, create_time=0, main=Container(state))
    trials = cluster.server()

    for cluster.time in (0, seconds):
        await trials.remove_leftovers([pod])
    assert cluster.deleted == []

    cluster.time += 1
    await trials.remove_leftovers([pod])
    assert cluster.deleted == [pod.name]
