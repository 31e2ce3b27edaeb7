"""What the servers must not leave, reveal, hold or do."""

import math
import re
from collections import defaultdict

from grpc import StatusCode

from tests.faults.history import END_INSTANCE, KILL_GUEST, KILL_LAUNCHER, RESTART_API_SERVER, STALL_LAUNCHER
from tests.harness.internet import TOKEN

MOST_GROWTH_BYTES = 384 << 20
"""A server that took all of one burst of input would hold at least this, which is twice the burst.

One that keeps the bounds of docs/load.md may hold 224 MiB of it: a window for each of 64 writers, and twice
the 16 requests that are being read and the 32 MiB in flight. Its other work comes on top.
"""
MOST_LASTING_GROWTH_BYTES = 128 << 20

_BINDING_SECONDS = 15
"""How often a cluster looks at claims that it has not yet bound."""
_NODE_RECOVERY_SECONDS = 120
_SHARED_START_SECONDS = 5
"""A call may wait for a start that an earlier one began."""
_EXPECTED_REASONS = {
    *("DEADLINE_EXCEEDED", "LINK_LOST", "PROVIDER_UNAVAILABLE", "INTERRUPTED", "INSTANCE_CHANGED"),
    *("SNAPSHOT_NOT_FOUND", "SANDBOX_NOT_FOUND", "FILES_LOST", "SANDBOX_NOT_RUNNING", "START_FAILED"),
    *("STORE_UNAVAILABLE", "SANDBOX_ELSEWHERE", "OVERLOADED"),
}
_ALSO_EXPECTED = {
    "BuildSnapshot": {"BUILD_CONTEXT_NOT_FOUND"},
    "DeleteSession": {"SESSION_NOT_FOUND"},
    "DeleteVolume": {"VOLUME_IN_USE", "VOLUME_NOT_FOUND"},
    # A stop or a crash keeps a command's record, and not its output.
    **{method: {"OFFSET_OUT_OF_RANGE"} for method in ("StreamCode", "StreamCommand", "StreamExec")},
    "WriteStdin": {"STDIN_CLOSED"},
}


def nothing_leaks(history):
    for leftover in history.leftovers:
        yield f"left behind: {leftover}"


def no_credential_is_revealed(history):
    for place, was_found in history.searches:
        if was_found:
            yield f"it is in {place}"
    if TOKEN in history.server_log:
        yield "it is in a server's log"
    for event in history.journal:
        if TOKEN.encode() in event.SerializeToString():
            yield f"it is in the event {event.event_type} of {event.sandbox_id}"
    for call in history.calls:
        answer = call.response.SerializeToString() if call.response else str(call.failure).encode()
        if TOKEN.encode() in answer:
            yield f"it is in the answer to {call}"


def memory_is_bounded(history):
    for pid, use in history.memory.items():
        growth = f"the server {pid} grew from {use.first >> 20} MiB"
        if use.peak - use.first > MOST_GROWTH_BYTES:
            yield f"{growth} to {use.peak >> 20} MiB"
        if (lasting := max(use.at_rest, default=0)) - use.first > MOST_LASTING_GROWTH_BYTES:
            yield f"{growth} to {lasting >> 20} MiB, and stayed there for a minute"


def nothing_else_goes_wrong(history):
    """Each error and each death must be one that the faults, or the clients' races, explain."""
    destroyed = defaultdict(lambda: math.inf)
    for call in history.calls:
        if call.method == "DestroySandbox":
            destroyed[call.sandbox_id] = min(call.began, destroyed[call.sandbox_id])
    for call in history.calls:
        is_early = call.reason == "SANDBOX_NOT_FOUND" and call.ended < destroyed[call.sandbox_id]
        if is_early or not _is_explained(history, call):
            yield f"unexpected error: {call}"
    killed = {fault.instance_id for fault in history.faults_of(KILL_GUEST, END_INSTANCE)}
    for event in history.journal:
        died = event.event_type == "sandbox.failed" or event.reason in ("crashed", "evicted", "out_of_memory")
        if died and event.data.instance_id not in killed and not _failed_closed(history, event.data.message):
            yield f"{event.sandbox_id} {event.event_type}, though nobody killed it: {event.data.message}"
    for line in history.server_log.splitlines():
        if re.search('"level": "error"|"exception":|Traceback|RuntimeWarning', line):
            yield f"the server logged: {line}"


def _is_explained(history, call):
    if not call.reason:
        return call.answered or call.failure.code is not StatusCode.UNKNOWN
    if call.reason == "BUILD_FAILED":
        return history.lost_own_sandbox(call)
    if call.reason == "COMMAND_NOT_FOUND":
        # A restore brings back a sandbox whose files were lost, without the records that were among them.
        seen = {event.event_type for event in history.journal if event.sandbox_id == call.sandbox_id}
        return "sandbox.restored" in seen and call.sandbox_id in history.struck_by(END_INSTANCE)
    if call.reason == "CAPACITY":
        return _waited_for_recovery(history, call)
    is_expected = call.reason in _EXPECTED_REASONS or call.reason in _ALSO_EXPECTED.get(call.method, ())
    return is_expected or _failed_closed(history, call.failure.message)


def _waited_for_recovery(history, call):
    """A start is tried again until its deadline. After the API server's restart, a node can seem dead."""
    if "unbound immediate PersistentVolumeClaims" in call.failure.message:
        return call.budget < _BINDING_SECONDS
    if "untolerated taint" in call.failure.message:
        faults, lasting = history.faults_of(RESTART_API_SERVER), _NODE_RECOVERY_SECONDS
    elif "launcher" in call.failure.message:
        faults, lasting = history.faults_of(KILL_LAUNCHER, STALL_LAUNCHER), _SHARED_START_SECONDS
    else:
        return False
    return any(fault.began < call.ended and call.began < fault.ended + lasting for fault in faults)


def _failed_closed(history, message):
    """A network plugin lags after the API server's restart, and nothing may run in a Pod that is open."""
    return "does not enforce a NetworkPolicy" in message and bool(history.faults_of(RESTART_API_SERVER))
