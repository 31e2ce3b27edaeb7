"""What a run has on this machine, seen without the servers' help."""

import os
import re
import threading
import time
from contextlib import contextmanager, suppress

from tests.faults.history import MemoryUse
from tests.faults.processes import all_pids, read_proc
from tests.faults.providers.base import entries
from tests.harness.pool import pooled_guests

_SAMPLE_SECONDS = 0.02


def leftovers(deployment, uids):
    """Everything of the run's sandboxes that is still there. `uids` are all that it ever had."""
    servers, tag = deployment.servers, deployment.database.deployment_tag()
    marks = {tag, *uids}

    def is_ours(text):
        in_directory = any(str(server.directory) in text for server in servers)
        return in_directory or not marks.isdisjoint(re.findall("[0-9a-f]{16,}", text))

    found = []
    for pid in all_pids():
        command = read_proc(pid, "cmdline").replace("\0", " ")
        if is_ours(command) or is_ours(read_proc(pid, "cgroup")):
            found.append(f"process {pid}: {command[:80]} ... {command[-200:]}")
    # A thread can have a mount namespace of its own.
    threads = [thread for server in servers for thread in _threads(server.process.pid)]
    mounts = {line for each in ("self", *threads) for line in read_proc(each, "mountinfo").splitlines()}
    found += [f"mount {line}" for line in mounts if is_ours(line)]
    found += [f"cgroup {path}" for path, _, _ in os.walk("/sys/fs/cgroup") if tag in path]
    for server in servers:
        found += entries(server.data_dir / "build-contexts")
        found += [each for provider in deployment.providers for each in provider.leftovers(server.data_dir)]
    # A running server's pool is no leak. An earlier server's has no processes, and so is not excused.
    waiting = [name for server in servers for name in pooled_guests(server.data_dir)]
    return [each for each in dict.fromkeys(found) if not any(name in each for name in waiting)]


@contextmanager
def sampling(replicas, history):
    """Notes the servers' memory, and the kernel's count of waits for a core.

    A blocked event loop does not wait for a core, and so is not excused.
    """
    finished = threading.Event()

    def sample():
        before, then = {}, time.monotonic()
        while not finished.wait(_SAMPLE_SECONDS):
            pids = [replica.server.process.pid for replica in replicas if replica.serving.is_set()]
            delays, now = _run_queue_delays(pids), time.monotonic()
            of_server = max((delay - before.get(each, delay) for each, delay in delays.items()), default=0)
            of_clients = now - then - _SAMPLE_SECONDS
            history.starvation.append((then - of_server, now, max(of_server, of_clients)))
            before, then = delays, now
            for pid in pids:
                if pages := read_proc(pid, "statm").split():
                    size = int(pages[1]) * os.sysconf("SC_PAGE_SIZE")
                    history.memory.setdefault(pid, MemoryUse(now, size)).note(now, size)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _run_queue_delays(pids):
    counts = {thread: read_proc(thread, "schedstat").split() for pid in pids for thread in _threads(pid)}
    return {thread: int(fields[1]) / 1e9 for thread, fields in counts.items() if fields}


def _threads(pid):
    with suppress(OSError):
        return [f"{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")]
    return []
