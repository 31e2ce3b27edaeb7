"""All that a run did and saw. The checkers read nothing else. Times are `time.monotonic()`."""

import hashlib
import random
from dataclasses import dataclass, field

from tests.harness.server import Failure

AUDIT = "cat runs 2>/dev/null; echo =; sha256sum files/* 2>/dev/null; true"
"""Prints the id of each command that has run in the sandbox, once for each time, then its files."""
FORK_LABEL = "fork"
"""On each copy, with the id of the fork that made it."""

KILL_SERVER = "kill server"
BREAK_LINK = "break link"
RESTART_API_SERVER = "restart API server"
KILL_LAUNCHER = "kill launcher"
STALL_LAUNCHER = "stall launcher"
LOCK_SQLITE = "lock SQLite"
CRASH_POSTGRES = "crash PostgreSQL"
CUT_OFF = "cut a replica off"
KILL_GUEST = "kill guest"
"""Where the provider keeps the files."""
END_INSTANCE = "end instance"
"""Where its files may go with it."""

_LONGEST_QUOTE = 200
_OWN_SANDBOXES = {"BuildSnapshot": "build-", "RunOnce": "run-"}
_COMMIT_SECONDS = 1
"""Enough for a commit on a busy server."""
_ATTACHING_SECONDS = 10
"""A call may attach to a build that an earlier attempt began."""


def content_of(path, size):
    return random.Random(path).randbytes(size)


def digest_of(path, size):
    return hashlib.sha256(content_of(path, size)).hexdigest()


@dataclass
class Call:
    """One attempt at an RPC. It has a response or a failure. A stream's messages are not kept."""

    method: str
    request: dict
    budget: float
    began: float
    ended: float
    response: object = None
    failure: Failure | None = None
    replica: int = 0
    transport: str = "gRPC"

    @property
    def sandbox_id(self):
        return self.request.get("sandbox_id", "")

    @property
    def reason(self):
        return self.failure.reason if self.failure else ""

    @property
    def answered(self):
        """The server itself ended it, rather than the client's timer or a broken connection."""
        return self.failure is None or bool(self.reason)

    @property
    def exited_zero(self):
        return self.failure is None and exited_zero(self.response.result)

    def __str__(self):
        outcome = f"{self.reason or self.failure.code}: {self.failure.message}" if self.failure else "OK"
        timing = f"at {self.began:.3f} took {self.ended - self.began:.3f} of {self.budget:.3f} s"
        return f"{self.method} {self.request} by {self.transport} to {self.replica} {timing}: {outcome}"


def exited_zero(result):
    return result.HasField("exit_code") and result.exit_code == 0


@dataclass
class Fault:
    kind: str
    began: float
    ended: float
    instance_id: str = ""
    replica: int | None = None
    provider: str = ""


@dataclass
class Reading:
    """Something that a client read and knew beforehand, such as a stream's output or a built file."""

    subject: str
    expected: str
    received: str

    @classmethod
    def of(cls, subject, expected, received):
        def summary(data):
            if len(data) <= _LONGEST_QUOTE:
                return repr(data)
            return f"{len(data)} bytes, SHA-256 {hashlib.sha256(data).hexdigest()}"

        return cls(subject, summary(expected), summary(received))


@dataclass
class Rollback:
    """A client's snapshot of a sandbox, its change to the files, and the restore that undoes the change."""

    sandbox_id: str
    snapshot_id: str
    saved: str
    changed: str
    """With `saved`, how the files look on each side of the change."""
    began: float
    ended: float = float("inf")
    looks: list[tuple[float, str]] = field(default_factory=list)
    """When the client began to look at the files after it had asked for the restore, and what it saw."""


@dataclass
class MemoryUse:
    """Of one life of a server, in bytes."""

    began: float
    first: int
    peak: int = 0
    least_by_minute: dict[int, int] = field(default_factory=dict)

    def note(self, time, size):
        minute = int(time - self.began) // 60
        self.peak = max(self.peak, size)
        self.least_by_minute[minute] = min(size, self.least_by_minute.get(minute, size))

    @property
    def at_rest(self):
        """Its least size in each whole minute, which a burst does not raise and a leak does."""
        return list(self.least_by_minute.values())[:-1]


@dataclass
class History:
    operations: list[str] = field(default_factory=list)
    """The provider and kind of each. One operation may take several calls."""
    calls: list[Call] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    rollbacks: list[Rollback] = field(default_factory=list)
    starvation: list[tuple[float, float, float]] = field(default_factory=list)
    """From when, until when, and for how many seconds a server or the clients were waiting for a core."""
    memory: dict[int, MemoryUse] = field(default_factory=dict)
    """By a server's pid, from when it began to serve."""
    kept_in_doubt: list[str] = field(default_factory=list)
    """Sandboxes that started just as their create ran out, at a server that was then killed."""
    given_up: list[str] = field(default_factory=list)
    """Operations that no amount of retrying completed."""
    settled: dict[str, float] = field(default_factory=dict)
    """By sandbox id, when a client began to wait for its commands' events, before destroying it."""
    searches: list[tuple[str, bool]] = field(default_factory=list)
    """Each place that was searched for the credential, and whether it was there."""
    journal: list = field(default_factory=list)
    watched: list = field(default_factory=list)
    delivered: set[str] = field(default_factory=set)
    """The ids of the events that the webhook accepted."""
    leftovers: list[str] = field(default_factory=list)
    server_log: str = ""

    def acknowledged(self, *methods):
        return [call for call in list(self.calls) if call.method in methods and call.failure is None]

    def faults_of(self, *kinds):
        return [fault for fault in list(self.faults) if fault.kind in kinds]

    def known_uids(self):
        """By id, the sandboxes whose creators were told of them."""
        created = [call.response.sandbox for call in self.acknowledged("CreateSandbox")]
        forked = [copy for call in self.acknowledged("ForkSandbox") for copy in call.response.sandboxes]
        return {sandbox.sandbox_id: sandbox.uid for sandbox in (*created, *forked)}

    def struck_by(self, *kinds):
        """The ids of the sandboxes that had an instance which met one of these faults."""
        instances = {fault.instance_id for fault in self.faults_of(*kinds)}
        return {event.sandbox_id for event in self.journal if event.data.instance_id in instances}

    def lost_own_sandbox(self, call):
        """For a build or a RunOnce: whether a fault met a sandbox made for such a call, while it ran."""
        prefix = _OWN_SANDBOXES.get(call.method)
        if prefix is None:
            return False
        instances = {event.data.instance_id for event in self.journal if event.sandbox_id.startswith(prefix)}
        return any(
            fault.instance_id in instances and call.began - _ATTACHING_SECONDS <= fault.began <= call.ended
            for fault in self.faults_of(KILL_GUEST, END_INSTANCE, BREAK_LINK)
        )

    def killed_before_next_commit(self, call):
        """Whether the server that answered was killed before it could have stored anything more."""
        stored = call.ended + _COMMIT_SECONDS
        outages = self.faults_of(LOCK_SQLITE, CRASH_POSTGRES, CUT_OFF)
        for outage in sorted(outages, key=lambda fault: fault.began):
            if outage.began <= stored and call.began <= outage.ended + _COMMIT_SECONDS:
                stored = max(stored, outage.ended + 2 * _COMMIT_SECONDS)
        return any(
            kill.replica == call.replica and call.began <= kill.began <= stored
            for kill in self.faults_of(KILL_SERVER)
        )

    def write_timeline(self, path):
        entries = sorted([*self.calls, *self.faults, *self.rollbacks], key=lambda entry: entry.began)
        events = (
            f"{event.timestamp.ToJsonString()} {event.sandbox_id} {event.uid} {event.event_type} "
            f"{event.reason} {' '.join(str(event.data).split())}"
            for event in self.journal
        )
        path.write_text("".join(f"{line}\n" for line in (*entries, *events)))
