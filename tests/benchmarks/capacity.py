"""What one server carries for many callers, and what a second one on the host adds."""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

from tests.benchmarks import sdk_driver
from tests.benchmarks.measuring import Figure, Row, cpu_seconds, running_server
from tests.harness.server import clean_environment

CALLERS = 32
_ROUNDS, _ROUND_SECONDS = 5, 3


def capacity():
    """A thousand over a figure in milliseconds is a rate: of one core for CPU, and as reached for time."""
    with running_server() as first, running_server() as second:
        for work in ("command", "life"):
            with (
                _crowd(work, 1, first) as alone,
                _crowd(work, CALLERS, first) as crowded,
                _crowd(work, CALLERS, first, second) as divided,
            ):
                rounds = [(*alone(), *crowded(), *divided()) for _ in range(_ROUNDS + 1)][1:]
            cpu_alone, _, cpu, elapsed, _, elapsed_divided = (
                Figure(1000 * statistics.median(column)) for column in zip(*rounds, strict=True)
            )
            yield Row(f"The server's CPU for a {work}, {CALLERS} callers", cpu, "one caller", cpu_alone, 1)
            yield Row(f"Time for each {work}, two servers", elapsed_divided, "one server", elapsed, 1)


@contextmanager
def _crowd(work, callers, *servers):
    """Yields a function that runs a round, and returns the CPU and the time for each piece of work."""
    pids = [server.process.pid for server in servers]
    command = (sys.executable, "-P", sdk_driver.__file__, "crowd", work, str(callers // len(servers)))
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": clean_environment()}
    with ExitStack() as stack:
        drivers = [stack.enter_context(subprocess.Popen((*command, s.address), **options)) for s in servers]

        def run():
            used, start = cpu_seconds(pids), time.perf_counter()
            for driver in drivers:
                print(_ROUND_SECONDS, file=driver.stdin, flush=True)
            done = sum(int(driver.stdout.readline()) for driver in drivers)
            return (cpu_seconds(pids) - used) / done, (time.perf_counter() - start) / done

        yield run
