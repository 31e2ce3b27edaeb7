"""Takes sandboxes through their lives while servers die, and checks the journal against what was answered."""

import contextlib
import os
import random
import signal
import threading
import uuid
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.protobuf import symbol_database

from tests.harness.waiting import PATIENCE, wait_for

_SUBJECTS = {
    "sandbox.started": "instance_id",
    "sandbox.stopped": "instance_id",
    "sandbox.restored": "snapshot_id",
    "snapshot.created": "snapshot_id",
    "session.created": "session_id",
    "session.deleted": "session_id",
    "command.finished": "command_id",
}


def fact_of(event):
    """What an event reports, without the fields that would make a repeat look new."""
    subject = _SUBJECTS.get(event.event_type)
    return event.uid, event.event_type, getattr(event.data, subject) if subject else ""


class Churn:
    """Each call goes to any of the servers, and is repeated until one answers."""

    def __init__(self, servers, workers, check_running=lambda sandbox: None):
        self.acknowledged = []
        self._check_running = check_running
        self._servers = servers
        self._finishing = threading.Event()
        self._pool = ThreadPoolExecutor(workers)
        self._workers = [self._pool.submit(self._work, random.Random(seed)) for seed in range(workers)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Every life that has begun is lived to its end."""
        self._finishing.set()
        self._pool.shutdown()
        for worker in self._workers:
            worker.result()

    def wait_for_more(self, count):
        goal = len(self.acknowledged) + count
        wait_for(lambda: len(self.acknowledged) >= goal or any(w.done() for w in self._workers), 3 * PATIENCE)

    def check(self, journal):
        assert Counter(map(fact_of, journal)) == Counter(self.acknowledged)
        lives = defaultdict(str)
        for event in journal:
            if event.event_type.startswith("sandbox."):
                lives[event.uid] += event.event_type.removeprefix("sandbox.") + " "
        assert set(lives.values()) == {"created started stopped started destroyed "}

    def _work(self, rng):
        while not self._finishing.is_set():
            self._live(rng, uuid.uuid4().hex)

    def _live(self, rng, sandbox_id):
        def call(method, **fields):
            return wait_for(lambda: _try(rng.choice(self._servers), method, sandbox_id=sandbox_id, **fields))[
                0
            ]

        def run(command_id):
            call("StartCommand", command_id=command_id, command={"script": f"echo {command_id} >> runs"})
            wait_for(lambda: call("GetCommand", command_id=command_id).command.HasField("result"))
            self.acknowledged.append((uid, "command.finished", command_id))

        first = call("CreateSandbox", spec=self._servers[0].backend.spec).sandbox
        uid = first.uid
        self.acknowledged += [(uid, "sandbox.created", ""), (uid, "sandbox.started", first.instance_id)]
        self._check_running(first)
        run("before")
        call("StopSandbox")
        self.acknowledged.append((uid, "sandbox.stopped", first.instance_id))
        second = call("StartSandbox").sandbox
        self.acknowledged.append((uid, "sandbox.started", second.instance_id))
        self._check_running(second)
        run("after")
        runs = call("Exec", command_id="check", command={"argv": ["cat", "runs"]})
        assert runs.stdout.text == "before\nafter\n", runs
        call("DestroySandbox")
        self.acknowledged.append((uid, "sandbox.destroyed", ""))


def send(server, method, timeout, **fields):
    """Any unary RPC of SandboxService, SessionService or VolumeService, by its name."""
    [stub] = (each for each in (server.sandboxes, server.sessions, server.volumes) if hasattr(each, method))
    request_type = symbol_database.Default().GetSymbol(f"sandkeeper.v1.{method}Request")
    return getattr(stub, method)(request_type(**fields), timeout=timeout)


def _try(server, method, **fields):
    """A list that holds the response, or nothing if the server is away."""
    try:
        return [send(server, method, PATIENCE, **fields)]
    except grpc.RpcError as error:
        if error.code() is not grpc.StatusCode.UNAVAILABLE:
            raise
        return []


def flaky(seed):
    """A receiver's answers: it fails or hangs up on about a third of all requests."""
    rng = random.Random(seed)
    return lambda _: rng.choice([204, 204, 204, 200, 500, None])


@contextlib.contextmanager
def ending_afterwards(argv):
    """End a sandbox's command without a server's help. Its `argv` must be unique on this machine."""
    pid = wait_for(lambda: _pid_of(argv))
    yield
    os.kill(pid, signal.SIGTERM)
    wait_for(lambda: not Path(f"/proc/{pid}").exists())


def _pid_of(argv):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cmdline").read_bytes().split(b"\0")[:-1] == [part.encode() for part in argv]:
                return int(process.name)
    return None
