"""Puts one real server through the workload and the faults, lets it recover, and returns the history.

The seed fixes each thread's choices, but not how the threads interleave.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

from sandkeeper.v1.webhook_service_pb2 import CreateWebhookRequest
from tests.faults import machine
from tests.faults.caller import Caller
from tests.faults.history import History
from tests.faults.injector import FaultInjector, gated_bubblewrap
from tests.faults.workload import Client, Population
from tests.harness import modal_backend
from tests.harness.churn import flaky, send
from tests.harness.events import ResumingWatcher, list_events
from tests.harness.receiver import Receiver
from tests.harness.server import Server
from tests.harness.waiting import PATIENCE, wait_for

_CLIENTS = {"local": 6, "modal": 2}
_SETTINGS = {
    "claim_grace_period": "1s",
    "stop_grace_period": "1s",
    "heartbeat_interval": "2s",
    "reconcile_interval": "2s",
    "restart_backoff": "50ms",
    "max_restart_backoff": "200ms",
    "breaker_threshold": 1000,
    "webhook_allowed_networks": "127.0.0.1",
    "webhook_retry_delay": "10ms",
    "log_level": "warning",
}


def run_with_faults(directory, seed, kills, operations, on_kill=lambda history: None):
    """It goes on until there have been both that many kills and that many operations."""
    history, serving, finishing = History(), threading.Event(), threading.Event()

    def rng(name):
        return random.Random(f"{seed} {name}")

    with ExitStack() as stack:
        modal = stack.enter_context(modal_backend.stand_in(directory / "modal"))
        receiver = stack.enter_context(Receiver(flaky(seed)))
        settings = _SETTINGS | {"local_bubblewrap": gated_bubblewrap(directory)}
        server = Server(directory / "server", modal_backend.backend_for(modal), **settings)
        stack.enter_context(closing(server)).start()
        server.webhooks.CreateWebhook(CreateWebhookRequest(url=receiver.url), timeout=PATIENCE)
        watcher = stack.enter_context(ResumingWatcher(server))
        stack.enter_context(machine.noting_starvation(server, history))
        serving.set()

        clients = []
        for provider, count in _CLIENTS.items():
            population = Population(provider, size=count)
            for number in range(count):
                own = rng(f"{provider} {number}")
                clients.append(Client(Caller(server, serving, history, own), population, history, own))
        killer, injector = (
            FaultInjector(server, serving, modal, history, rng(name)) for name in ("kill", "strike")
        )

        with ThreadPoolExecutor(len(clients) + 1) as pool:
            work = [pool.submit(client.work_until, finishing) for client in clients]
            work.append(pool.submit(injector.inject_until, finishing))
            try:
                for goal in _goals(rng("goals"), kills, operations):
                    _await_operations(history, goal, work)
                    killer.restart_server()
                    on_kill(history)
            finally:
                finishing.set()
                serving.set()
            for future in work:
                future.result()
            list(pool.map(Client.clear_up, clients))
        _record_outcome(history, server, modal, watcher, receiver)
    return history


def _goals(rng, kills, operations):
    """The count of operations at each kill. Some servers die at once, and some get to do much."""
    return [*sorted(rng.randrange(operations) for _ in range(kills - 1)), operations]


def _await_operations(history, goal, work):
    while len(history.operations) < goal and not any(future.done() for future in work):
        time.sleep(0.005)


def _record_outcome(history, server, modal, watcher, receiver):
    """Cleanups and deliveries get time to finish. Whether they did is for the checkers to say."""

    def is_clean():
        uids = {event.uid for event in list_events(server, event_types=["sandbox.created"])}
        sandboxes = send(server, "ListSandboxes", PATIENCE).sandboxes
        snapshots = send(server, "ListSnapshots", PATIENCE).snapshots
        history.leftovers = [
            *(f"sandbox {sandbox.sandbox_id}" for sandbox in sandboxes),
            *(f"snapshot {snapshot.snapshot_id}" for snapshot in snapshots),
            *machine.leftovers(server, modal, uids),
        ]
        return not history.leftovers

    def is_delivered():
        history.watched = list(watcher.events)
        history.delivered = {posted.event_id for posted in receiver.accepted()}
        return min(len(history.watched), len(history.delivered)) >= len(history.journal)

    with suppress(AssertionError):
        wait_for(is_clean, 2 * PATIENCE)
    history.journal = list_events(server)
    with suppress(AssertionError):
        wait_for(is_delivered)
    history.server_log = server.log()
