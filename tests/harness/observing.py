"""What a caller can see of a sandbox on the real server, in forms that are easy to compare."""

import os
from contextlib import suppress
from pathlib import Path

from sandkeeper.v1.event_pb2 import ListLifecycleEventsRequest
from sandkeeper.v1.sandbox_pb2 import SandboxState
from tests.harness.waiting import PATIENCE, wait_for


def state_of(box):
    return SandboxState.Name(box.get().state).removeprefix("SANDBOX_STATE_")


def wait_for_state(box, state):
    wait_for(lambda: state_of(box) == state)
    return box.get()


def events_of(box):
    """Such as `stopped idle`."""
    request = ListLifecycleEventsRequest(sandbox_id=box.id, limit=1000)
    events = box.server.sandboxes.ListLifecycleEvents(request, timeout=PATIENCE).events
    return [f"{event.event_type.removeprefix('sandbox.')} {event.reason}".strip() for event in events]


def lines_of(box, **fields):
    return [entry.line for entry in box.call("GetLogs", **fields).entries]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def read_each(directory, read):
    """`read(path)` for each entry of a directory in /proc, but for those that vanish meanwhile."""
    found = []
    for path in Path(directory).iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            found.append(read(path))
    return found


def traces_of(server, uid):
    """What in the data directory is named after a sandbox."""
    return [
        name
        for _, directories, files in os.walk(server.data_dir)
        for name in directories + files
        if uid in name
    ]
