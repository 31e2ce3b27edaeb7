"""The long fault run: `make soak`, or `python -m tests.faults --seed 7`."""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.conftest import scratch_directory
from tests.faults import checkers
from tests.faults.fault_run import run_with_faults
from tests.faults.injector import KILL_SERVER

_SHOWN_VIOLATIONS = 10


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    parser.add_argument("--kills", type=int, default=200, help="of the server; default: %(default)s")
    parser.add_argument("--operations", type=int, default=10_000, help="default: %(default)s")
    options = parser.parse_args()
    if min(options.kills, options.operations) < 1:
        parser.error("--kills and --operations must be at least 1")
    began = time.monotonic()

    def report_progress(history):
        kills = sum(fault.kind == KILL_SERVER for fault in history.faults)
        if kills % 10 == 0:
            elapsed = time.monotonic() - began
            print(f"{elapsed:4.0f} s: {kills} kills, {len(history.operations):,} operations", flush=True)

    print(f"seed {options.seed}", flush=True)
    with scratch_directory() as directory:
        history = run_with_faults(directory, options.seed, options.kills, options.operations, report_progress)
    print(f"\nseed {options.seed}, {time.monotonic() - began:.0f} s")
    print_summary(history)
    if print_violations(history):
        kept = Path(tempfile.mkdtemp(prefix="sandkeeper-soak-"))
        history.write_timeline(kept / "timeline.txt")
        (kept / "server.log").write_text(history.server_log)
        sys.exit(f"The timeline and the server's log are in {kept}")


def print_summary(history):
    def outcome(call):
        return "OK" if call.failure is None else call.failure.reason or f"unanswered {call.failure.code.name}"

    for title, items in {
        "operations": history.operations,
        "calls": map(outcome, history.calls),
        "faults": (fault.kind for fault in history.faults),
        "events": (event.event_type for event in history.journal),
    }.items():
        counts = Counter(items)
        print(f"{counts.total():,} {title}")
        for name, count in counts.most_common():
            print(f"{count:10,}  {name}")
    judged = [call for call in history.calls if call.budget >= checkers.SHORTEST_JUDGED_BUDGET]
    in_time = len(checkers.answered_as_overdue(history))
    excused = sum(checkers.was_starved(history, call) for call in checkers.unanswered(history))
    print(f"{len(judged):,} calls had a budget of {checkers.SHORTEST_JUDGED_BUDGET} s or more")
    print(f"{in_time:10,}  ran out, and the server said so in time")
    print(f"{excused:10,}  got no answer, while the server or the clients waited for a core\n")


def print_violations(history):
    found = checkers.violations(history)
    for promise, violations in found.items():
        print(f"{promise.replace('_', ' ')}: {len(violations)} violations")
        for violation in violations[:_SHOWN_VIOLATIONS]:
            print(f"    {violation}")
    return any(found.values())


if __name__ == "__main__":
    main()
