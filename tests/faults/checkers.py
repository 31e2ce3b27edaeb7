"""One checker for each promise. It reads a `History`, and yields a line for each violation."""

import re
from collections import Counter, defaultdict
from itertools import pairwise

from grpc import StatusCode

from sandkeeper.v1.sandbox_pb2 import SANDBOX_STATE_RUNNING, SANDBOX_STATE_STOPPED
from tests.faults.history import AUDIT, digest_of
from tests.faults.injector import KILL_LOCAL_GUEST, KILL_MODAL_INSTANCE, KILL_SERVER
from tests.harness.churn import fact_of

SHORTEST_JUDGED_BUDGET = 1
_LEAST_MARGIN = 0.1
"""How long before such a deadline the server means to answer."""
_RUN = "started (unhealthy |recovered |stop_failed )*"
_LIFE = re.compile(f"created (failed |stopped |{_RUN}stopped )*({_RUN})?destroyed ")
_EXPECTED_REASONS = {
    *("DEADLINE_EXCEEDED", "LINK_LOST", "PROVIDER_UNAVAILABLE", "INTERRUPTED", "INSTANCE_CHANGED"),
    *("SNAPSHOT_NOT_FOUND", "SANDBOX_NOT_FOUND", "FILES_LOST", "SANDBOX_NOT_RUNNING", "START_FAILED"),
}


def calls_end_by_their_deadline(history):
    """The client's timer ends any call, so what counts is that the server answered before it."""
    missed = unanswered(history)
    # On a busy machine nearly every late call is put down to load. That must not hide an always late server.
    is_habit = len(missed) > max(2, len(answered_as_overdue(history)))
    for call in missed:
        if is_habit or not was_starved(history, call):
            yield f"the server did not answer in time: {call}"
    for operation in history.given_up:
        yield f"never completed: {operation}"


def answered_as_overdue(history):
    return [
        call
        for call in history.calls
        if call.budget >= SHORTEST_JUDGED_BUDGET
        and call.failure
        and call.failure.reason == "DEADLINE_EXCEEDED"
    ]


def unanswered(history):
    """Calls that the server left to the client's timer, though it was up and had time to answer."""
    kills = [fault for fault in history.faults if fault.kind == KILL_SERVER]
    return [
        call
        for call in history.calls
        if call.budget >= SHORTEST_JUDGED_BUDGET
        and not call.answered
        and not any(kill.began <= call.ended and call.began <= kill.ended for kill in kills)
    ]


def was_starved(history, call):
    """Whether half the margin went on waiting for a core, as the call arrived or as its answer was due."""
    due = call.began + call.budget
    windows = ((call.began, call.began + _LEAST_MARGIN), (due - call.budget / 10, due))
    waited = sum(
        seconds
        for began, ended, seconds in history.starvation
        if any(began <= end and start <= ended for start, end in windows)
    )
    return waited > _LEAST_MARGIN / 2


def nothing_leaks(history):
    for leftover in history.leftovers:
        yield f"left behind: {leftover}"


def no_event_is_lost(history):
    facts = Counter(map(fact_of, history.journal))
    for fact, count in facts.items():
        if count > 1 and (fact[2] or fact[1] in ("sandbox.created", "sandbox.destroyed")):
            yield f"journalled {count} times: {fact}"
    for fact in _acknowledged_facts(history) - facts.keys():
        yield f"acknowledged but not journalled: {fact}"
    for event, following in pairwise([*history.journal, None]):
        if event.event_type == "sandbox.events_lost" and event.reason != "files_lost":
            is_last = following and (following.uid, following.event_type) == (event.uid, "sandbox.destroyed")
            if not (event.reason == "unreachable" and is_last):
                yield f"a loss that no fault explains: {event.sandbox_id}: {event.reason}"
    lives = defaultdict(str)
    for event in history.journal:
        # A destroy with a short deadline may have no time to collect, and says so. It is no change of state.
        if event.event_type.startswith("sandbox.") and event.event_type != "sandbox.events_lost":
            lives[event.sandbox_id, event.uid] += event.event_type.removeprefix("sandbox.") + " "
    for sandbox, life in lives.items():
        if not _LIFE.fullmatch(life):
            yield f"not a whole life: {sandbox}: {life}"
    if history.watched != history.journal:
        yield f"the watcher's {len(history.watched)} events are not the journal's {len(history.journal)}"
    if missing := {event.event_id for event in history.journal} - history.delivered:
        yield f"the webhook never got {len(missing)} events, such as {min(missing)}"


def _acknowledged_facts(history):
    uids = _uids(history)
    facts = {(uid, "sandbox.created", "") for uid in uids.values()}
    for call in history.acknowledged("CreateSandbox", "StartSandbox", "StopSandbox", "GetSandbox"):
        sandbox = call.response.sandbox
        if sandbox.state == SANDBOX_STATE_RUNNING:
            facts.add((sandbox.uid, "sandbox.started", sandbox.instance_id))
        elif sandbox.state == SANDBOX_STATE_STOPPED:
            facts.add((sandbox.uid, "sandbox.stopped", sandbox.instance_id))
    for call in history.acknowledged("CreateSnapshot"):
        facts.add((uids[call.sandbox_id], "snapshot.created", call.request["snapshot_id"]))
    for call in history.acknowledged("StartCommand"):
        if call.ended < history.settled.get(call.sandbox_id, 0):
            facts.add((uids[call.sandbox_id], "command.finished", call.request["command_id"]))
    for call in history.acknowledged("DestroySandbox"):
        if call.sandbox_id in uids:
            facts.add((uids[call.sandbox_id], "sandbox.destroyed", ""))
    return facts


def _uids(history):
    """By id, the sandboxes whose creators were told of them."""
    return {call.sandbox_id: call.response.sandbox.uid for call in history.acknowledged("CreateSandbox")}


def no_file_is_lost(history):
    """Each audit finds whatever was acknowledged before it, there or before the snapshot it came from."""
    writes = {call.request["path"]: call.request for call in history.calls if call.method == "WriteFile"}
    digests = {path: digest_of(path, request["size"]) for path, request in writes.items()}
    owed = _Owed(history)
    for audit, runs, files in _audits(history):
        for lost in owed.by(audit.sandbox_id, audit.began) - {*runs, *files}:
            yield f"{audit.sandbox_id} had lost {lost} at {audit.began:.3f}"
        for path, digest in files.items():
            if digest != digests.get(path):
                yield f"{audit.sandbox_id} had the wrong content in {path} at {audit.began:.3f}"

    known = set(_uids(history).values())
    for event in history.journal:
        if event.event_type == "sandbox.destroyed" and event.uid in known and event.reason != "requested":
            yield f"{event.sandbox_id} was acknowledged, then destroyed as {event.reason}"
    killed = _instances(history, KILL_MODAL_INSTANCE)
    excused = {event.sandbox_id for event in history.journal if event.data.instance_id in killed}
    for call in history.calls:
        if call.failure and call.failure.reason == "FILES_LOST" and call.sandbox_id not in excused:
            yield f"no Modal instance of it was killed: {call}"


class _Owed:
    """The files, and the lines of `runs`, that a sandbox must have."""

    def __init__(self, history):
        self._written = defaultdict(list)
        for call in history.acknowledged("WriteFile"):
            self._written[call.sandbox_id].append((call.ended, call.request["path"]))
        for call in history.acknowledged("Exec"):
            if "command_id" in call.request and call.exited_zero:
                self._written[call.sandbox_id].append((call.ended, call.request["command_id"]))
        snapshots = {}
        for call in history.calls:
            if call.method == "CreateSnapshot":
                snapshots.setdefault(call.request["snapshot_id"], (call.sandbox_id, call.began))
        self._origins = {
            call.sandbox_id: snapshots[call.request["spec"]["snapshot_id"]]
            for call in history.acknowledged("CreateSandbox")
            if "snapshot_id" in call.request["spec"]
        }

    def by(self, sandbox_id, time):
        inherited = self.by(*self._origins[sandbox_id]) if sandbox_id in self._origins else set()
        return inherited | {name for written, name in self._written[sandbox_id] if written < time}


def _audits(history):
    for call in history.acknowledged("Exec"):
        if call.request["command"].get("script") == AUDIT and call.exited_zero:
            runs, _, sums = call.response.stdout.text.partition("=\n")
            yield call, runs.split(), {path: digest for digest, path in map(str.split, sums.splitlines())}


def no_command_runs_twice(history):
    repeated = {run for _, runs, _ in _audits(history) for run, count in Counter(runs).items() if count > 1}
    for command_id in repeated:
        yield f"{command_id} ran more than once"
    ran_on = {}
    for call in history.acknowledged("Exec"):
        instance_id = call.response.instance_id
        if ran_on.setdefault(call.response.command_id, instance_id) != instance_id:
            yield f"a repeat ran on another instance, {instance_id}: {call}"
        if call.request.get("if_instance_id", instance_id) != instance_id:
            yield f"it ran on {instance_id}: {call}"
    for call in history.acknowledged("RunOnce"):
        if call.exited_zero and call.response.stdout.text != "once\n":
            yield f"it printed {call.response.stdout.text!r}: {call}"


def nothing_else_goes_wrong(history):
    """Each error and each death must be one that the faults, or the clients' races, explain."""
    destroyed, killed = {}, _instances(history, KILL_LOCAL_GUEST, KILL_MODAL_INSTANCE)
    for call in history.calls:
        if call.method == "DestroySandbox":
            destroyed.setdefault(call.sandbox_id, call.began)
    for call in history.calls:
        reason = call.failure.reason if call.failure else ""
        is_early = reason == "SANDBOX_NOT_FOUND" and call.ended < destroyed.get(
            call.sandbox_id, call.ended + 1
        )
        is_bare = not call.answered and call.failure.code is StatusCode.UNKNOWN
        if is_early or is_bare or (reason and reason not in _EXPECTED_REASONS):
            yield f"unexpected error: {call}"
    for event in history.journal:
        died = event.event_type == "sandbox.failed" or event.reason == "crashed"
        if died and event.data.instance_id not in killed:
            yield f"{event.sandbox_id} {event.event_type}, though nobody killed it: {event.data.message}"
    for line in history.server_log.splitlines():
        if re.search('"level": "error"|"exception":|Traceback|RuntimeWarning', line):
            yield f"the server logged: {line}"


def _instances(history, *kinds):
    return {fault.instance_id for fault in history.faults if fault.kind in kinds}


CHECKERS = (
    calls_end_by_their_deadline,
    nothing_leaks,
    no_event_is_lost,
    no_file_is_lost,
    no_command_runs_twice,
    nothing_else_goes_wrong,
)


def violations(history):
    return {checker.__name__: list(checker(history)) for checker in CHECKERS}
