"""The one table of transitions.

STARTING and STOPPING record that a transition is under way. Entering them writes no event, and leaving them
writes exactly one. A sandbox is created STARTING, and can be destroyed from any state.
"""

from enum import Enum, auto

from sandkeeper_server.store.event_model import EventType
from sandkeeper_server.store.records import State


class Trigger(Enum):
    START = auto()
    READY = auto()
    FAIL = auto()
    TURN_UNHEALTHY = auto()
    RECOVER = auto()
    STOP = auto()
    STOPPED = auto()
    SAVE_FAILED = auto()


TRANSITIONS: dict[tuple[State, Trigger], tuple[State, EventType | None]] = {
    (State.STOPPED, Trigger.START): (State.STARTING, None),
    (State.FAILED, Trigger.START): (State.STARTING, None),
    (State.STARTING, Trigger.READY): (State.RUNNING, EventType.SANDBOX_STARTED),
    (State.STARTING, Trigger.FAIL): (State.FAILED, EventType.SANDBOX_FAILED),
    (State.STARTING, Trigger.STOP): (State.STOPPING, None),
    (State.RUNNING, Trigger.TURN_UNHEALTHY): (State.UNHEALTHY, EventType.SANDBOX_UNHEALTHY),
    (State.RUNNING, Trigger.STOP): (State.STOPPING, None),
    (State.UNHEALTHY, Trigger.RECOVER): (State.RUNNING, EventType.SANDBOX_RECOVERED),
    (State.UNHEALTHY, Trigger.STOP): (State.STOPPING, None),
    (State.STOPPING, Trigger.STOPPED): (State.STOPPED, EventType.SANDBOX_STOPPED),
    (State.STOPPING, Trigger.SAVE_FAILED): (State.RUNNING, EventType.SANDBOX_STOP_FAILED),
}
