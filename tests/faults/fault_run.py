"""Puts real servers through the workload and the faults, lets them recover, and returns the history.

The seed fixes each thread's choices, but not how the threads interleave.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from sandkeeper.v1.webhook_service_pb2 import CreateWebhookRequest
from tests.faults import machine, workload
from tests.faults.caller import Caller
from tests.faults.databases import LEASE_SECONDS
from tests.faults.deployment import deployed
from tests.faults.history import History
from tests.faults.injector import FaultInjector
from tests.faults.searches import search_files
from tests.faults.workload.client import Client
from tests.faults.workload.population import Population
from tests.harness.churn import flaky, send
from tests.harness.events import ResumingWatcher, list_events
from tests.harness.receiver import Receiver
from tests.harness.waiting import PATIENCE, wait_for

_PAUSE_BETWEEN_DATABASE_FAULTS = 60


@dataclass(frozen=True)
class Plan:
    """A run goes on until there have been both that many kills and that many operations."""

    seed: int
    kills: int
    operations: int
    providers: tuple[str, ...] = ("local", "modal")
    database: str = "sqlite"

    def rng(self, name):
        return random.Random(f"{self.seed} {name}")


def run_with_faults(directory, plan, on_kill=lambda history: None):
    history, finishing = History(), threading.Event()
    with ExitStack() as stack:
        deployment = stack.enter_context(deployed(directory, plan.providers, plan.database))
        receiver = stack.enter_context(Receiver(flaky(plan.seed)))
        deployment.servers[0].webhooks.CreateWebhook(CreateWebhookRequest(url=receiver.url), timeout=PATIENCE)
        watcher = stack.enter_context(ResumingWatcher(*deployment.servers))
        deployment.warm_up()
        stack.enter_context(machine.sampling(deployment.replicas, history))

        clients = list(_clients(plan, deployment, history))
        jobs = [partial(workload.work_until, client) for client in clients]
        jobs += _injections(plan, deployment, history)
        with ThreadPoolExecutor(len(jobs)) as pool:
            work = [pool.submit(job, finishing) for job in jobs]
            try:
                _kill_servers(plan, deployment.replicas, history, work, on_kill)
            finally:
                finishing.set()
                for replica in deployment.replicas:
                    replica.serving.set()
            for future in work:
                future.result()
            list(pool.map(workload.clear_up, clients))
        _record_outcome(history, deployment, watcher, receiver)
    return history


def _clients(plan, deployment, history):
    for provider in deployment.providers:
        population = Population(provider)
        for number in range(provider.clients):
            rng = plan.rng(f"{provider.name} {number}")
            yield Client(Caller(deployment.replicas, history, rng), deployment, population, history, rng)


def _injections(plan, deployment, history):
    """The database and each provider have their faults at once, so that faults overlap."""
    targets = [(each.name, each.strikes, each.pause_between_faults) for each in deployment.providers]
    for name, strikes, pause in [
        *targets,
        (plan.database, deployment.database.strikes, _PAUSE_BETWEEN_DATABASE_FAULTS),
    ]:
        injector = FaultInjector(history, plan.rng(f"faults of {name}"), name)
        yield partial(injector.inject_until, strikes=strikes, longest_pause=pause)


def _kill_servers(plan, replicas, history, work, on_kill):
    """Some servers die at once, and some get to do much. Some replicas stay dead beyond their leases."""

    def await_operations(goal):
        while len(history.operations) < goal and not any(future.done() for future in work):
            time.sleep(0.005)
        return len(history.operations) >= goal

    rng = plan.rng("kills")
    injector = FaultInjector(history, rng)
    for goal in sorted(rng.randrange(plan.operations) for _ in range(plan.kills)):
        if not await_operations(goal):
            return
        lapses = len(replicas) > 1 and rng.random() < 0.15
        injector.restart(rng.choice(replicas), downtime=LEASE_SECONDS if lapses else 0)
        on_kill(history)
    await_operations(plan.operations)


def _record_outcome(history, deployment, watcher, receiver):
    """Cleanups and deliveries get time to finish. Whether they did is for the checkers to say."""
    server = deployment.servers[0]

    def is_clean():
        uids = {event.uid for event in list_events(server, event_types=["sandbox.created"], limit=1000)}
        history.leftovers = [
            *(f"sandbox {each.sandbox_id}" for each in send(server, "ListSandboxes", PATIENCE).sandboxes),
            *(f"snapshot {each.snapshot_id}" for each in send(server, "ListSnapshots", PATIENCE).snapshots),
            *(f"volume {each.volume_id}" for each in send(server, "ListVolumes", PATIENCE).volumes),
            *machine.leftovers(deployment, uids),
        ]
        return not history.leftovers

    def is_delivered():
        history.watched = list(watcher.events)
        history.delivered = {posted.event_id for posted in receiver.accepted()}
        return min(len(history.watched), len(history.delivered)) >= len(history.journal)

    with suppress(AssertionError):
        wait_for(is_clean, 3 * PATIENCE)
    history.journal = list_events(server, limit=1000)
    with suppress(AssertionError):
        wait_for(is_delivered)
    search_files(history, "the database", deployment.database.files())
    history.server_log = "".join(each.log() for each in deployment.servers)
