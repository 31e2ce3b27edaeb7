"""The files, commands and output of the users' own work."""

import math
from collections import Counter, defaultdict

from tests.faults.history import AUDIT, END_INSTANCE, digest_of


def no_file_is_lost(history):
    """Each audit finds whatever was acknowledged before it, there or in what the sandbox was copied from."""
    writes = {call.request["path"]: call.request for call in history.calls if call.method == "WriteFile"}
    digests = {path: digest_of(path, request["size"]) for path, request in writes.items()}
    owed = _Owed(history)
    for audit, runs, files in audits(history):
        for lost in owed.by(audit.sandbox_id, audit.began) - {*runs, *files}:
            yield f"{audit.sandbox_id} had lost {lost} at {audit.began:.3f}"
        for path, digest in files.items():
            if digest != digests.get(path):
                yield f"{audit.sandbox_id} had the wrong content in {path} at {audit.began:.3f}"

    known = set(history.known_uids().values())
    for event in history.journal:
        if event.event_type == "sandbox.destroyed" and event.uid in known and event.reason != "requested":
            yield f"{event.sandbox_id} was acknowledged, then destroyed as {event.reason}"
    excused = history.struck_by(END_INSTANCE)
    for call in history.calls:
        if (
            call.reason == "FILES_LOST"
            and call.sandbox_id not in excused
            and not history.lost_own_sandbox(call)
        ):
            yield f"nobody ended an instance of it: {call}"


def no_snapshot_is_lost(history):
    """One that was acknowledged is found by every later call, until somebody begins to delete it."""
    made, deleted = {}, {}
    for call in sorted(history.calls, key=lambda call: call.began):
        if call.method in ("CreateSnapshot", "BuildSnapshot") and call.failure is None:
            made.setdefault(call.request["snapshot_id"], call.ended)
        elif call.method == "DeleteSnapshot":
            deleted.setdefault(call.request["snapshot_id"], call)
    for call in history.calls:
        snapshot_id = call.request.get("spec", call.request).get("snapshot_id")
        if call.reason == "SNAPSHOT_NOT_FOUND" and made.get(snapshot_id, math.inf) < call.began:
            deletion = deleted.get(snapshot_id)
            if deletion is None or call.ended < deletion.began:
                yield f"nobody had deleted it: {call}"


class _Owed:
    """The files, and the lines of `runs`, that a sandbox must have."""

    def __init__(self, history):
        first_tried, rollbacks = {}, defaultdict(list)
        for call in sorted(history.calls, key=lambda call: call.began):
            first_tried.setdefault(_key_of(call), call)
        for rollback in history.rollbacks:
            rollbacks[rollback.sandbox_id].append(rollback)

        self._written = defaultdict(list)
        for call in history.acknowledged("WriteFile", "Exec", "RunCode"):
            name = _key_of(call)
            if name and (call.method == "WriteFile" or call.exited_zero):
                began = first_tried[name].began
                if not any(r.began <= call.ended and began <= r.ended for r in rollbacks[call.sandbox_id]):
                    self._written[call.sandbox_id].append((call.ended, name))

        self._origins = {}
        for call in history.acknowledged("CreateSandbox"):
            if snapshot_id := call.request["spec"].get("snapshot_id"):
                self._origins[call.sandbox_id] = first_tried[snapshot_id]
        for call in history.acknowledged("ForkSandbox"):
            self._origins |= {copy.sandbox_id: first_tried[_key_of(call)] for copy in call.response.sandboxes}

    def by(self, sandbox_id, time):
        owed = set()
        while True:
            owed |= {name for written, name in self._written[sandbox_id] if written < time}
            if not (copying := self._origins.get(sandbox_id)):
                return owed
            sandbox_id, time = copying.sandbox_id, copying.began


def _key_of(call):
    """What its attempts have in common."""
    keys = ("path", "command_id", "snapshot_id", "fork_id")
    return next((call.request[key] for key in keys if key in call.request), None)


def audits(history):
    for call in history.acknowledged("Exec"):
        if call.request["command"].get("script") == AUDIT and call.exited_zero:
            runs, _, sums = call.response.stdout.text.partition("=\n")
            yield call, runs.split(), {path: digest for digest, path in map(str.split, sums.splitlines())}


def no_command_runs_twice(history):
    repeated = {run for _, runs, _ in audits(history) for run, count in Counter(runs).items() if count > 1}
    for command_id in repeated:
        yield f"{command_id} ran more than once"
    ran_on = {}
    for call in history.acknowledged("Exec", "RunCode"):
        instance_id = call.response.instance_id
        if ran_on.setdefault(call.response.command_id, instance_id) != instance_id:
            yield f"a repeat ran on another instance, {instance_id}: {call}"
        if call.request.get("if_instance_id", instance_id) != instance_id:
            yield f"it ran on {instance_id}: {call}"


def what_is_read_is_right(history):
    """Streams have no gap or repeat, and images, builds and volumes hold what was put in them."""
    for reading in history.readings:
        if reading.received != reading.expected:
            yield f"{reading.subject} was {reading.received}, not {reading.expected}"
