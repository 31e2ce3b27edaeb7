from collections import Counter

from tests.faults.history import FORK_LABEL


def forks_are_whole_or_absent(history):
    """A retry may make a new set, once the server has destroyed one whose caller had left."""
    counts = {
        call.request["fork_id"]: call.request["count"]
        for call in history.calls
        if call.method == "ForkSandbox"
    }
    created = (event for event in history.journal if event.event_type == "sandbox.created")
    for fork_id, made in Counter(event.labels.get(FORK_LABEL) for event in created).items():
        if fork_id and made % counts[fork_id]:
            yield f"{fork_id} made {made} copies, in sets of {counts[fork_id]}"
    for call in history.acknowledged("ForkSandbox"):
        if len(call.response.sandboxes) != call.request["count"]:
            yield f"the answer had {len(call.response.sandboxes)} copies: {call}"
    last_lists = {call.request["labels"][FORK_LABEL]: call for call in history.acknowledged("ListSandboxes")}
    for fork_id, call in last_lists.items():
        if len(call.response.sandboxes) not in (0, counts[fork_id]):
            yield f"{len(call.response.sandboxes)} of the {counts[fork_id]} copies of {fork_id} stayed"


def restores_are_whole_or_absent(history):
    """Before the answer the files are all old or all new, and after it they are the snapshot's."""
    answered = {}
    for call in history.acknowledged("RestoreSandbox"):
        answered.setdefault(call.request["snapshot_id"], call.ended)
    for rollback in history.rollbacks:
        for time, files in rollback.looks:
            may_be_undone = time < answered.get(rollback.snapshot_id, float("inf"))
            if files != rollback.saved and not (may_be_undone and files == rollback.changed):
                yield f"{rollback.sandbox_id} had {files!r} at {time:.3f}, for {rollback.snapshot_id}"
