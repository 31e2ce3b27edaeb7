import argparse
from functools import partial
from pathlib import Path

from tests.benchmarks import (
    builds,
    capacity,
    code,
    costs,
    density,
    fan_out,
    forks,
    harbor,
    kubernetes,
    latency,
    peers,
    pulls,
    report,
    scale,
    starts,
    throughput,
)
from tests.benchmarks.measuring import machine

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        peers.peers,
        latency.commands,
        code.cells,
        starts.starts,
        costs.private_server,
        costs.command_line,
        costs.lives,
        starts.images,
        pulls.pulls,
        builds.builds,
        harbor.harbor,
        starts.forks,
        forks.branching,
        throughput.streams,
        density.idle,
        density.burst,
        capacity.capacity,
        fan_out.events,
        scale.history,
        kubernetes.pods,
        kubernetes.simulated_pods,
    )
}

parser = argparse.ArgumentParser(prog="make bench ARGS=")
parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
parser.add_argument("--chart", type=Path, help="write an SVG chart to this file")
parser.add_argument("--envd", type=Path, help="the binary of E2B's envd, for `peers`")
parser.add_argument("--execd", type=Path, help="the binary of OpenSandbox's execd, for `peers`")
arguments = parser.parse_args()
if unknown := set(arguments.names) - BENCHMARKS.keys():
    parser.error(f"no such benchmark: {', '.join(unknown)}")

BENCHMARKS["peers"] = partial(peers.peers, arguments.envd, arguments.execd)

print(f"{machine()}\n\n{report.TABLE_HEAD}")
rows = []
for name in arguments.names or BENCHMARKS:
    for row in BENCHMARKS[name]():
        rows.append(row)
        print(report.table_line(row), flush=True)
if arguments.chart:
    arguments.chart.write_text(report.chart(rows))
