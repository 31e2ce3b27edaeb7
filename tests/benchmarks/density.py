"""Many sandboxes on one server."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.latency import echo
from tests.benchmarks.measuring import Figure, Row, interleaved, percent_of_a_core, running_server

COUNT = 5000
# With less memory than that count takes, the benchmark stops short, and its rows say at how many.
SPARE_MEBIBYTES = 4096
_STEP = 100
BURST = 100
# Two heartbeats of every sandbox, and a round of the reconciler.
IDLE_SECONDS = 60


def idle():
    with (
        running_server(idle_timeout=0, max_running_sandboxes=COUNT) as crowded,
        running_server() as quiet,
        ThreadPoolExecutor(4) as pool,
    ):

        def used_sandbox(_):
            box = crowded.create()
            echo(box)()
            return box

        boxes, available = [], _available_mebibytes()
        while len(boxes) < COUNT and _available_mebibytes() > SPARE_MEBIBYTES + 10 * _STEP:
            boxes += pool.map(used_sandbox, range(_STEP))
        pids = _family(crowded.process.pid, *(_parent(box.created.pid) for box in boxes))
        (cpu,) = percent_of_a_core(IDLE_SECONDS, pids)
        memory = sum(map(pss_mebibytes, pids)) / len(boxes)
        with_kernel = (available - _available_mebibytes()) / len(boxes)
        among_many, alone = interleaved(50, echo(boxes[0]), echo(quiet.create()), batch=20)
        list(pool.map(lambda box: box.destroy(), boxes))
    count = f"{len(boxes):,}"
    print(f"Each of {count} idle sandboxes took {with_kernel:.2f} MiB of the host's available memory.")
    yield Row(
        f"PSS of each of {count} idle sandboxes",
        Figure(memory, unit="MiB"),
        "the target",
        Figure(3, unit="MiB"),
        1,
    )
    yield Row(
        f"CPU of {count} idle sandboxes",
        Figure(cpu, unit="% of a core"),
        "5 % for each 1,000",
        Figure(len(boxes) / 200, unit="%"),
        1,
    )
    yield Row(f"Exec among {count} sandboxes", among_many, "Exec with one", alone, 1.5)


def burst():
    with running_server() as server, ThreadPoolExecutor(BURST) as pool:
        bystander = echo(server.create())
        bystander()
        creates = [pool.submit(server.create) for _ in range(BURST)]
        waits = []
        while not all(create.done() for create in creates):
            waits.append(bystander())
        assert all(create.result().created.healthy for create in creates)
    whole = Figure(1000 * sum(waits))
    # A server that stalled until the burst was over would have one Exec take all of it.
    yield Row("Exec during 100 creates at once", Figure.of(waits), "the whole burst", whole, 0.1, at_p99=True)


def _parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def _family(*roots):
    found, waiting = set(), list(roots)
    while waiting:
        if (pid := waiting.pop()) not in found:
            found.add(pid)
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                waiting += map(int, children.read_text().split())
    return found


def _available_mebibytes():
    return int(re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[1]) / 1024


def pss_mebibytes(pid):
    return int(re.search(r"^Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)[1]) / 1024
