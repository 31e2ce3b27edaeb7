"""Cuts a working server's power again and again, and checks that all it acknowledged is still there.

The server runs in a virtual machine, with its data directory on an ext4 disk image. The clients run outside,
so an acknowledgement has left the machine before anything is built on it. A cut is a SIGKILL of QEMU. That
loses all that the machine's kernel had not written. It does not lose what a real disk would still have in its
own cache, and it tears no sector.
"""

import argparse
import math
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

import grpc

from tests.harness.registry import running_registry
from tests.hosts import disks
from tests.hosts.power.checker import violations
from tests.hosts.power.hardware import SYNC_REMOVALS, assemble
from tests.hosts.power.history import Call, Event, Leftovers, Survey
from tests.hosts.power.machine import SLOW, booted, save_memory
from tests.hosts.power.survey import survey
from tests.hosts.power.workload import Client, watch

_WORK_SECONDS = (5, 15)
_LONGEST_AIM_SECONDS = 10
# Any client's sync saves the others' writes too, so a missing one shows only just after its call is answered.
_AIMS = ("snapshot", "create", "remove", "restore", "fork", None, None)
_CLEANUP_SECONDS = 150


def main():
    options = _options()
    disks.require_programs()
    print(f"Seed {options.seed}", flush=True)
    began, history = time.monotonic(), []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="sk-power-") as name:
        directory = Path(name)
        with running_registry(directory, tls=False, auth=None) as registry:
            edits = SYNC_REMOVALS.get(options.without_syncs, {})
            hardware = assemble(directory, options.uv, registry.address, edits)
            try:
                save_memory(hardware)
                problems = _run(hardware, registry, options, history)
            except Exception:
                print(hardware.console.read_text(errors="replace"), file=sys.stderr)
                raise
    print(*_summary(history), f"{len(problems)} violations in {time.monotonic() - began:.0f} s", sep="\n")
    sys.exit("\n".join(problems) or 0)


def _options():
    parser = argparse.ArgumentParser(prog="make test-power", description=__doc__)
    parser.add_argument("uv", help=argparse.SUPPRESS)
    parser.add_argument("--cuts", type=int, default=20)
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="begin no further cut after this long"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="fixes choices, not timing")
    parser.add_argument(
        "--without-syncs", choices=SYNC_REMOVALS, help="take these out of the server, to see a failure"
    )
    options = parser.parse_args()
    if options.cuts < 1:
        parser.error("--cuts must be at least 1")
    return options


def _run(hardware, registry, options, history):
    """Returns the violations. It ends at the first boot that shows any."""
    chance, end = random.Random(options.seed), time.monotonic() + 60 * options.minutes
    clients = [Client(name, options.seed, registry, history) for name in "abc"]
    for cuts in range(options.cuts + 1):
        with booted(hardware) as machine:
            listed = {}
            if cuts:
                history.append(found := survey(machine.server))
                if problems := violations(history):
                    return problems
                listed = found.files
                print(
                    f"Cut {cuts}: {len(listed)} things and {len(found.journal)} events are whole", flush=True
                )
                if cuts == options.cuts or time.monotonic() > end:
                    history.append(_remove_everything(machine, clients, listed))
                    break
            _work_until_cut(machine, clients, listed, chance, history)
    return violations(history)


def _work_until_cut(machine, clients, listed, chance, history):
    seconds, aim = chance.uniform(*_WORK_SECONDS), chance.choice(_AIMS)
    is_due, is_cut = threading.Event(), threading.Event()

    def cut():
        is_cut.set()
        machine.cut_power()

    def on_answer(call):
        if is_due.is_set() and call.verb == aim:
            cut()

    def until_cut(work, *arguments):
        try:
            work(*arguments)
        except grpc.RpcError:
            if not is_cut.is_set():
                raise

    for client in clients:
        client.resume(machine.server, listed, on_answer)
    with ThreadPoolExecutor() as pool:
        tasks = [pool.submit(until_cut, watch, machine.server, history)]
        tasks += [pool.submit(until_cut, client.work) for client in clients]
        try:
            wait(tasks, seconds, FIRST_COMPLETED)
            is_due.set()
            wait(tasks, _LONGEST_AIM_SECONDS if aim else 0, FIRST_COMPLETED)
        finally:
            cut()
        for task in tasks:
            task.result(SLOW)


def _remove_everything(machine, clients, listed):
    assert machine.leftovers() or not listed, "the search for leaks finds nothing even now"
    for client in clients:
        client.resume(machine.server, listed)
        client.remove_everything()
    end = time.monotonic() + _CLEANUP_SECONDS
    while (found := machine.leftovers()) and time.monotonic() < end:
        time.sleep(1)
    return Leftovers(found)


def _summary(history):
    calls = [entry for entry in history if isinstance(entry, Call)]
    surveys = [entry for entry in history if isinstance(entry, Survey)]
    for label, answered in (("Answered", True), ("Interrupted", False)):
        verbs = Counter(call.verb for call in calls if call.answered == answered)
        counts = ", ".join(f"{count} {verb}" for verb, count in verbs.most_common())
        yield f"{label}: {verbs.total()} calls ({counts})"
    pulls = [call for call in calls if call.verb == "create" and call.answered and call.files]
    yield f"Pulled: {len(pulls)} images"
    yield f"Events: {sum(isinstance(e, Event) for e in history)} watched, {len(surveys[-1].journal)} listed"
    things = [files for each in surveys for files in each.files.values()]
    yield f"Read back after {len(surveys)} cuts: {len(things)} things, with {sum(map(len, things))} files"


if __name__ == "__main__":
    main()
