"""What the clients do. Those of one provider share their sandboxes, so their calls race each other."""

import itertools
import threading
import time
from contextlib import contextmanager, suppress
from datetime import timedelta

from tests.faults.caller import GaveUp
from tests.faults.history import AUDIT

_WEIGHTS = {
    "exec": 24,
    "exec_on_instance": 8,
    "overrun": 2,
    "start_command": 10,
    "write_file": 16,
    "audit": 6,
    "stop": 6,
    "wake": 4,
    "snapshot": 3,
    "delete_snapshot": 1,
    "create": 3,
    "fork": 3,
    "create_once": 3,
    "run_once": 4,
    "retire": 5,
    "destroy": 2,
}
_NEW_SANDBOX = ("create", "fork", "create_once")
_MOST_SNAPSHOTS = 4


class Population:
    """The sandboxes and snapshots that one provider's clients know of."""

    def __init__(self, provider, size):
        self.provider = provider
        self.size = size
        self.sandboxes = []
        self.snapshots = []
        self.doubtful = []
        """The ids of sandboxes that may exist, since the server's answer to their create never came."""
        self.commands = {}
        """By sandbox id, the background commands that were acknowledged."""
        self._serial = itertools.count()
        self._lock = threading.Lock()

    def new_id(self, kind):
        return f"{self.provider}-{kind}-{next(self._serial)}"

    def pick(self, rng, among, *, remove=False):
        with self._lock:
            if not among:
                raise _NothingToPick
            index = rng.randrange(len(among))
            return among.pop(index) if remove else among[index]

    def forget(self, sandbox_id):
        """False if another client was first."""
        with self._lock, suppress(ValueError):
            self.sandboxes.remove(sandbox_id)
            return True
        return False


class _NothingToPick(Exception):
    pass


class Client:
    def __init__(self, caller, population, history, rng):
        self._caller = caller
        self._population = population
        self._history = history
        self._rng = rng

    def work_until(self, finishing):
        while not finishing.is_set():
            self._perform(self._choose())

    def clear_up(self):
        """Remove all that a user would know to remove. The rest is the server's to find."""
        population = self._population
        while population.sandboxes:
            self._perform("retire")
        while population.snapshots:
            self._perform("delete_snapshot")
        with suppress(_NothingToPick):
            while True:
                with self._noting_give_ups():
                    self._caller.insist("DestroySandbox", sandbox_id=self._take(population.doubtful))

    def _choose(self):
        (kind,) = self._rng.choices(list(_WEIGHTS), _WEIGHTS.values())
        population = self._population
        if kind in _NEW_SANDBOX and len(population.sandboxes) >= 2 * population.size:
            return "retire"
        if kind in ("retire", "destroy") and len(population.sandboxes) < population.size:
            return "create"
        if kind == "snapshot" and len(population.snapshots) >= _MOST_SNAPSHOTS:
            return "delete_snapshot"
        return kind

    def _perform(self, kind):
        with suppress(_NothingToPick), self._noting_give_ups():
            getattr(self, f"_{kind}")()
            self._history.operations.append(kind)

    @contextmanager
    def _noting_give_ups(self):
        try:
            yield
        except GaveUp as error:
            self._history.given_up.append(str(error))

    def _any(self, among=None):
        return self._population.pick(self._rng, self._population.sandboxes if among is None else among)

    def _take(self, among):
        return self._population.pick(self._rng, among, remove=True)

    def _call(self, method, **request):
        """Most callers retry; some leave after one attempt."""
        call = (self._caller.insist if self._rng.random() < 0.8 else self._caller.once)(method, **request)
        if call.failure and call.failure.reason == "FILES_LOST" and self._population.forget(call.sandbox_id):
            self._caller.insist("DestroySandbox", sandbox_id=call.sandbox_id)
        return call

    def _spec(self):
        spec = {"provider": self._population.provider}
        match self._rng.randrange(4):
            case 0:
                spec["idle_timeout"] = timedelta(seconds=self._rng.uniform(0.1, 1))
            case 1:
                spec |= {"main_command": ["sleep", "infinity"], "restart_policy": "RESTART_POLICY_ON_FAILURE"}
        return spec

    def _create(self, **spec):
        request = {"spec": self._spec() | spec, "no_wait": self._rng.random() < 0.2}
        self._admit(
            self._caller.insist("CreateSandbox", sandbox_id=self._population.new_id("box"), **request)
        )

    def _fork(self):
        self._create(snapshot_id=self._any(self._population.snapshots))

    def _create_once(self):
        """If the server says that time ran out, it has promised to leave nothing."""
        call = self._caller.once(
            "CreateSandbox", sandbox_id=self._population.new_id("box"), spec=self._spec()
        )
        if call.failure is None or call.failure.reason != "DEADLINE_EXCEEDED":
            self._admit(call)

    def _admit(self, call):
        known = self._population.doubtful if call.failure else self._population.sandboxes
        known.append(call.sandbox_id)

    def _command(self):
        command_id = self._population.new_id("command")
        pause = self._rng.choice(["", "", "", "; sleep 0.05", "; sleep 0.3"])
        return {"command_id": command_id, "command": {"script": f"echo {command_id} >> runs{pause}"}}

    def _run_once(self):
        script = "echo once >> runs; cat runs"
        self._caller.once("RunOnce", spec={"provider": self._population.provider}, command={"script": script})

    def _exec(self):
        request = {"sandbox_id": self._any(), **self._command()}
        self._call("Exec", **request)
        if self._rng.random() < 0.2:
            # As if the answer had been lost on the way.
            self._call("Exec", **request)

    def _exec_on_instance(self):
        sandbox_id = self._any()
        if found := self._caller.insist("GetSandbox", sandbox_id=sandbox_id).response:
            request = {"if_instance_id": found.sandbox.instance_id, **self._command()}
            self._caller.insist("Exec", sandbox_id=sandbox_id, **request)

    def _overrun(self):
        budget = self._rng.uniform(1, 1.5)
        self._caller.once("Exec", budget, sandbox_id=self._any(), command={"argv": ["sleep", "infinity"]})

    def _start_command(self):
        call = self._call("StartCommand", sandbox_id=self._any(), **self._command())
        if call.failure is None:
            self._population.commands.setdefault(call.sandbox_id, []).append(call.request["command_id"])

    def _write_file(self):
        path, size = f"files/{self._population.new_id('file')}", int(300_000 ** self._rng.random())
        self._call("WriteFile", sandbox_id=self._any(), path=path, size=size)

    def _audit(self, sandbox_id=None):
        sandbox_id = sandbox_id or self._any()
        for _ in self._caller.attempts(f"auditing {sandbox_id}"):
            call = self._caller.insist("Exec", sandbox_id=sandbox_id, command={"script": AUDIT})
            if call.failure or call.exited_zero:
                return call
        raise AssertionError

    def _stop(self):
        self._call("StopSandbox", sandbox_id=self._any())

    def _wake(self):
        self._call("StartSandbox", sandbox_id=self._any(), no_wait=self._rng.random() < 0.3)

    def _snapshot(self):
        snapshot_id = self._population.new_id("snapshot")
        self._caller.insist("CreateSnapshot", sandbox_id=self._any(), snapshot_id=snapshot_id)
        self._population.snapshots.append(snapshot_id)

    def _delete_snapshot(self):
        self._caller.insist("DeleteSnapshot", snapshot_id=self._take(self._population.snapshots))

    def _destroy(self):
        self._caller.insist("DestroySandbox", sandbox_id=self._take(self._population.sandboxes))

    def _retire(self):
        """Wait for the events, which a destroy might take with it, and have a last look at the files."""
        sandbox_id = self._take(self._population.sandboxes)
        began = time.monotonic()
        with self._noting_give_ups():
            if self._await_events(sandbox_id):
                self._history.settled[sandbox_id] = began
            self._audit(sandbox_id)
        self._caller.insist("DestroySandbox", sandbox_id=sandbox_id)

    def _await_events(self, sandbox_id):
        """False if the sandbox can no longer be woken."""
        wanted = set(self._population.commands.pop(sandbox_id, ()))
        only = {"sandbox_id": sandbox_id, "event_types": ["command.finished"], "limit": 1000}
        with suppress(GaveUp):
            for _ in self._caller.attempts(f"awaiting the events of {sandbox_id}"):
                events = self._caller.insist("ListLifecycleEvents", **only).response.events
                if wanted <= {event.data.command_id for event in events}:
                    break
                if self._caller.insist("StartSandbox", sandbox_id=sandbox_id).failure:
                    return False
        return True
