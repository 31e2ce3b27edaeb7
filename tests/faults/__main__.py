"""The long fault run: `make soak`, or `python -m tests.faults --seed 7`."""

import argparse
import pickle
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.conftest import scratch_directory
from tests.faults import checkers
from tests.faults.checkers import deadlines
from tests.faults.deployment import DATABASES, PROVIDERS
from tests.faults.fault_run import Plan, run_with_faults
from tests.faults.history import KILL_SERVER

_SHOWN_VIOLATIONS = 10


def main():
    plan = _read_plan()
    began = time.monotonic()

    def report_progress(history):
        if (kills := len(history.faults_of(KILL_SERVER))) % 10 == 0:
            elapsed = time.monotonic() - began
            print(f"{elapsed:4.0f} s: {kills} kills, {len(history.operations):,} operations", flush=True)

    print(plan, flush=True)
    try:
        with scratch_directory() as directory:
            history = run_with_faults(directory, plan, report_progress)
    except pytest.skip.Exception as lack:
        sys.exit(f"This host cannot make that run: {lack}")
    print(f"\nseed {plan.seed}, {time.monotonic() - began:.0f} s")
    print_summary(history)
    if print_violations(history):
        kept = Path(tempfile.mkdtemp(prefix="sandkeeper-soak-"))
        history.write_timeline(kept / "timeline.txt")
        (kept / "server.log").write_text(history.server_log)
        (kept / "history.pickle").write_bytes(pickle.dumps(history))
        sys.exit(f"The timeline, the servers' log and the history are in {kept}")


def _read_plan():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    parser.add_argument("--kills", type=int, default=200, help="of a server; default: %(default)s")
    parser.add_argument("--operations", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--providers", nargs="+", choices=PROVIDERS, default=Plan.providers)
    parser.add_argument(
        "--database", choices=DATABASES, default=Plan.database, help="postgres has two replicas"
    )
    options = parser.parse_args()
    if options.kills < 0 or options.operations < 1:
        parser.error("--kills must be at least 0, and --operations at least 1")
    return Plan(**vars(options) | {"providers": tuple(dict.fromkeys(options.providers))})


def print_summary(history):
    def outcome(call):
        return "OK" if call.failure is None else call.reason or f"unanswered {call.failure.code.name}"

    for title, items in {
        "operations": (operation.split()[1] for operation in history.operations),
        "operations by provider": (operation.split()[0] for operation in history.operations),
        "calls": map(outcome, history.calls),
        "calls by transport": (call.transport for call in history.calls),
        "faults": (f"{fault.provider} {fault.kind}".strip() for fault in history.faults),
        "events": (event.event_type for event in history.journal),
    }.items():
        counts = Counter(items)
        print(f"{counts.total():,} {title}")
        for name, count in counts.most_common():
            print(f"{count:10,}  {name}")
    in_time = len(deadlines.answered_as_overdue(history))
    excused = sum(deadlines.was_starved(history, call) for call in deadlines.unanswered(history))
    judged = len(deadlines.judged(history))
    print(f"{judged:,} calls had a budget of {deadlines.SHORTEST_JUDGED_BUDGET} s or more")
    print(f"{in_time:10,}  ran out, and the server said so in time")
    print(f"{excused:10,}  got no answer, while a server or the clients waited for a core")
    print(f"{len(history.readings):,} readings, and {len(history.searches):,} searches for the credential")
    print(f"{len(history.kept_in_doubt)} sandboxes outlived a create that ran out just before a kill")
    most = max(history.memory.values(), key=lambda use: use.peak - use.first)
    print(f"The server that grew most went from {most.first >> 20} MiB to {most.peak >> 20} MiB")
    longest = max((use.at_rest for use in history.memory.values()), key=len)
    print(f"The longest-lived one's least MiB in each whole minute: {[size >> 20 for size in longest]}\n")


def print_violations(history):
    found, untested = checkers.violations(history), checkers.without_evidence(history)
    for promise, violations in found.items():
        caveat = ", BUT THIS RUN DID NOT TEST IT" if promise in untested else ""
        print(f"{promise.replace('_', ' ')}: {len(violations)} violations{caveat}")
        for violation in violations[:_SHOWN_VIOLATIONS]:
            print(f"    {violation}")
    return any(found.values())


if __name__ == "__main__":
    main()
