import re
from collections import Counter, defaultdict
from itertools import pairwise

from sandkeeper.v1.sandbox_pb2 import SANDBOX_STATE_RUNNING, SANDBOX_STATE_STOPPED
from tests.faults.history import END_INSTANCE
from tests.harness.churn import fact_of

_RUN = "started (unhealthy |recovered |stop_failed )*"
_LIFE = re.compile(f"created (failed |stopped |restored |{_RUN}stopped )*({_RUN})?destroyed ")
_FROM_THE_GUEST = ("command.finished", "session.created", "session.deleted")
_AFTERMATH_SECONDS = 1
"""A hasty destroy collects for this long after its call, and a fault leaves links to be made again."""
_ONCE_IN_A_LIFE = (
    "sandbox.created",
    "sandbox.destroyed",
    "volume.created",
    "volume.deleted",
    "egress.connected",
)


def no_event_is_lost(history):
    yield from _missing(history)
    yield from _repeated(history)
    yield from _unexplained_losses(history)
    yield from _broken_lives(history)
    if history.watched != history.journal:
        yield f"the watcher's {len(history.watched)} events are not the journal's {len(history.journal)}"
    if missing := {event.event_id for event in history.journal} - history.delivered:
        yield f"the webhook never got {len(missing)} events, such as {min(missing)}"


def _missing(history):
    """A guest's own events are excused where the journal says that it lost some, and a fault explains it."""
    lossy = {
        event.uid: event.sandbox_id for event in history.journal if event.event_type == "sandbox.events_lost"
    }
    for fact in _acknowledged_facts(history) - set(map(fact_of, history.journal)):
        uid, event_type, _ = fact
        if not (uid in lossy and event_type in _FROM_THE_GUEST and _met_fault(history, lossy[uid])):
            yield f"acknowledged but not journalled: {fact}"


def _met_fault(history, sandbox_id):
    """Whether a fault struck one of its instances, or one that has no single target met its destroy."""
    instances = {event.data.instance_id for event in history.journal if event.sandbox_id == sandbox_id}
    destroys = [
        call for call in history.calls if (call.method, call.sandbox_id) == ("DestroySandbox", sandbox_id)
    ]
    return any(
        fault.instance_id in instances
        if fault.instance_id
        else any(
            fault.began <= call.ended + _AFTERMATH_SECONDS and call.began <= fault.ended + _AFTERMATH_SECONDS
            for call in destroys
        )
        for fault in history.faults
    )


def _repeated(history):
    """A retry rightly makes a session again if a restore has taken it away, and a build its snapshot."""
    restored = {event.uid for event in history.journal if event.event_type == "sandbox.restored"}
    for (uid, event_type, subject), count in Counter(map(fact_of, history.journal)).items():
        may_repeat = not uid or (uid in restored and event_type.startswith("session."))
        if count > 1 and (subject or event_type in _ONCE_IN_A_LIFE) and not may_repeat:
            yield f"journalled {count} times: {uid} {event_type} {subject}"


def _unexplained_losses(history):
    ended = history.struck_by(END_INSTANCE)
    for event, following in pairwise([*history.journal, None]):
        if event.event_type == "sandbox.events_lost" and event.sandbox_id not in ended:
            is_last = following and (following.uid, following.event_type) == (event.uid, "sandbox.destroyed")
            if not (event.reason == "unreachable" and is_last):
                yield f"a loss that no fault explains: {event.sandbox_id}: {event.reason}"


def _broken_lives(history):
    lives = defaultdict(str)
    for event in history.journal:
        # A destroy with a short deadline may have no time to collect, and says so. It is no change of state.
        if event.event_type.startswith("sandbox.") and event.event_type != "sandbox.events_lost":
            lives[event.sandbox_id, event.uid] += event.event_type.removeprefix("sandbox.") + " "
    for sandbox, life in lives.items():
        if not _LIFE.fullmatch(life):
            yield f"not a whole life: {sandbox}: {life}"


def _acknowledged_facts(history):
    uids = history.known_uids()
    facts = {(uid, "sandbox.created", "") for uid in uids.values()}
    # A stopped sandbox may name an instance that only read its files, and which has no events.
    started = {event.data.instance_id for event in history.journal if event.event_type == "sandbox.started"}
    for sandbox in _described(history):
        if sandbox.state == SANDBOX_STATE_RUNNING:
            facts.add((sandbox.uid, "sandbox.started", sandbox.instance_id))
        elif sandbox.state == SANDBOX_STATE_STOPPED and sandbox.instance_id in started:
            facts.add((sandbox.uid, "sandbox.stopped", sandbox.instance_id))
    for method, event_type, subject in (
        ("CreateSnapshot", "snapshot.created", "snapshot_id"),
        ("RestoreSandbox", "sandbox.restored", "snapshot_id"),
        ("CreateSession", "session.created", "session_id"),
        ("DeleteSession", "session.deleted", "session_id"),
        ("DestroySandbox", "sandbox.destroyed", None),
    ):
        calls = (call for call in history.acknowledged(method) if call.sandbox_id in uids)
        facts |= {(uids[call.sandbox_id], event_type, call.request.get(subject, "")) for call in calls}
    for call in history.acknowledged("StartCommand"):
        if call.ended < history.settled.get(call.sandbox_id, 0) and not call.request.get("open_stdin"):
            facts.add((uids[call.sandbox_id], "command.finished", call.request["command_id"]))
    for call in history.acknowledged("Exec"):
        if call.exited_zero and "curl " in call.request["command"].get("script", ""):
            facts.add((uids[call.sandbox_id], "egress.connected", ""))
    for call in history.acknowledged("CreateVolume"):
        facts |= {(call.response.volume.uid, f"volume.{change}", "") for change in ("created", "deleted")}
    return facts


def _described(history):
    for call in history.acknowledged(
        "CreateSandbox", "StartSandbox", "StopSandbox", "GetSandbox", "RestoreSandbox"
    ):
        yield call.response.sandbox
    for call in history.acknowledged("ForkSandbox"):
        yield from call.response.sandboxes
