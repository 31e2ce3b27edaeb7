"""What a run has on this machine, seen without the server's help."""

import os
import re
import sqlite3
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tests.harness.pool import pooled_guests

_SAMPLE_SECONDS = 0.02


def leftovers(server, modal, uids):
    """Everything of the server's sandboxes that is still there. `uids` are all that it ever had."""
    with closing(sqlite3.connect(server.data_dir / "sandkeeper.db")) as database:
        (tag,) = database.execute("SELECT value FROM properties WHERE name = 'deployment'").fetchone()
    marks = {tag, *uids}

    def is_ours(text):
        return str(server.directory) in text or not marks.isdisjoint(re.findall("[0-9a-f]{16,}", text))

    found = [f"Modal instance {container.tags}" for container in modal.running()]
    for process in Path("/proc").glob("[0-9]*"):
        command = _read(process / "cmdline").replace("\0", " ")
        if is_ours(command) or is_ours(_read(process / "cgroup")):
            found.append(f"process {process.name}: {command[:80]} ... {command[-200:]}")
    # A thread can have a mount namespace of its own.
    tables = [Path("/proc/self/mountinfo"), *Path(f"/proc/{server.process.pid}/task").glob("*/mountinfo")]
    mounts = {line for table in tables for line in _read(table).splitlines()}
    found += [f"mount {line}" for line in mounts if is_ours(line)]
    found += [f"cgroup {path}" for path, _, _ in os.walk("/sys/fs/cgroup") if tag in path]
    for name in ("sandboxes", "running", "snapshots", "layers", "pool", "trash"):
        found += [f"directory {path}" for path in (server.data_dir / "local" / name).iterdir()]
    # The running server's pool is no leak. An earlier server's has no processes, and so is not excused.
    waiting = pooled_guests(server.data_dir)
    return [each for each in found if not any(name in each for name in waiting)]


@contextmanager
def noting_starvation(server, history):
    """Uses the kernel's count of waits for a core, so a blocked event loop is not excused."""
    finished = threading.Event()

    def sample():
        before, then = {}, time.monotonic()
        while not finished.wait(_SAMPLE_SECONDS):
            delays, now = _run_queue_delays(server.process.pid), time.monotonic()
            of_server = max(
                (delay - before.get(thread, delay) for thread, delay in delays.items()), default=0
            )
            of_clients = now - then - _SAMPLE_SECONDS
            history.starvation.append((then - of_server, now, max(of_server, of_clients)))
            before, then = delays, now

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _run_queue_delays(pid):
    delays = {}
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            if fields := _read(f"/proc/{pid}/task/{thread}/schedstat").split():
                delays[thread] = int(fields[1]) / 1e9
    return delays


def _read(path):
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""
