"""Many callers on one sandbox at once."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.faults.workload.client import SandboxGone

_CALLERS = 32
_INPUT = bytes(3 << 20)
_WRITERS = 64


def burst_of_sessions(client):
    """Each call makes an event in the sandbox, which the journal must keep up with."""
    sandbox_id = client.any_sandbox()

    def come_and_go(_):
        session = {"sandbox_id": sandbox_id, "session_id": client.new_id("session")}
        with suppress(SandboxGone):
            client.require("CreateSession", **session)
            client.require("DeleteSession", **session)

    _at_once(_CALLERS, come_and_go, int(_CALLERS * 12 ** client.rng.random()))


def burst_of_commands(client):
    sandbox_id = client.any_sandbox()
    _at_once(_CALLERS, lambda _: client.call("Exec", sandbox_id=sandbox_id, **client.traced()), _CALLERS)


def burst_of_input(client):
    """Far more than the server may hold, for a command that reads none of it."""
    command = {"sandbox_id": client.any_sandbox(), "command_id": client.new_id("sink")}
    client.require("StartCommand", command={"argv": ["sleep", "30"]}, open_stdin=True, **command)
    _at_once(_WRITERS, lambda _: client.caller.once("WriteStdin", 3, data=_INPUT, **command), _WRITERS)
    client.require("KillCommand", **command)


def _at_once(callers, action, times):
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(action, range(times)))
