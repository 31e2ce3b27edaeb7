"""The handlers of the ops by which a server supervises the sandbox."""

from __future__ import annotations

import gc
from time import monotonic

from sandkeeper_guest import history
from sandkeeper_guest.frames import CHUNK_BYTES
from sandkeeper_guest.outbox import NOTICES_OWED
from sandkeeper_guest.protocol import supervision as ops
from sandkeeper_guest.protocol.limits import DEFAULT_SESSION, MAX_HISTORY_RECORD_BYTES
from sandkeeper_guest.runtime import loop
from sandkeeper_guest.storage import SERVICE_SUFFIX
from sandkeeper_guest.sudo import service as sudo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.commands.sessions import Sessions
    from sandkeeper_guest.guest import Guest
    from sandkeeper_guest.runtime.links import Call


@ops.Configure.handler
async def configure(guest: Guest, call: Call, op: ops.Configure) -> ops.GuestStatus:
    is_first = not guest.configured
    if is_first and op.building:
        from sandkeeper_guest.building import run_files

        run_files.bring_back()
    guest.configure(op, call.body)
    guest.pass_proxy_to(call.link)
    if is_first and not op.building:
        sudo.start(guest)  # The main command starts only at the next turn of the loop, so it has sudo too.
    if is_first and guest.state.read(NOTICES_OWED, 1):
        _load_sessions(guest)  # That reports the background commands which the last instance lost.
    if is_first and not op.collecting and guest.state.names("shells", SERVICE_SUFFIX):
        _load_sessions(guest).start_services()
    return _status(guest)


@ops.GetStatus.handler
async def get_status(guest: Guest, call: Call, op: ops.GetStatus) -> ops.GuestStatus:
    return _status(guest)


@ops.WaitReady.handler
async def wait_ready(guest: Guest, call: Call, op: ops.WaitReady) -> ops.GuestStatus:
    await guest.workload.settled()
    if not (guest.activity.draining or guest.config.building):
        loop.call_soon(lambda: _expect_command(guest))
    return _status(guest)


@ops.CheckHealth.handler
async def check_health(guest: Guest, call: Call, op: ops.CheckHealth) -> ops.Health:
    return await guest.workload.check()


@ops.Drain.handler
async def drain(guest: Guest, call: Call, op: ops.Drain) -> ops.GuestStatus:
    guest.activity.drain(op.if_idle_for)
    return _status(guest)


@ops.Undrain.handler
async def undrain(guest: Guest, call: Call, op: ops.Undrain) -> None:
    await guest.resume(op.if_drains)


@ops.Shutdown.handler
async def shutdown(guest: Guest, call: Call, op: ops.Shutdown) -> ops.GuestStatus:
    await guest.shut_down(op.grace)
    return _status(guest)


@ops.SaveShells.handler
async def save_shells(guest: Guest, call: Call, op: ops.SaveShells) -> None:
    from sandkeeper_guest.commands.sessions import Sessions

    await guest.part(Sessions).save_shells()


@ops.PackHistory.handler
async def pack_history(guest: Guest, call: Call, op: ops.PackHistory) -> None:
    room = min(MAX_HISTORY_RECORD_BYTES, guest.allowance.finished_output_bytes)
    packed = history.pack(guest.state, _load_sessions(guest).commands.newest_records(room))
    for start in range(0, len(packed), CHUNK_BYTES):
        await call.send(None, packed[start : start + CHUNK_BYTES])


@ops.ReadLog.handler
async def read_log(guest: Guest, call: Call, op: ops.ReadLog) -> None:
    follower = guest.activity.follow() if op.follow else None
    try:
        await guest.log.send(call, op.after, op.tail, op.follow)
    finally:
        if follower is not None:
            follower.release()


@ops.AppendLog.handler
async def append_log(guest: Guest, call: Call, op: ops.AppendLog) -> None:
    for line in op.lines:
        guest.log.note(line)


@ops.ReadOutbox.handler
async def read_outbox(guest: Guest, call: Call, op: ops.ReadOutbox) -> None:
    await guest.outbox.send(call, op.after, op.follow)


@ops.Acknowledge.handler
async def acknowledge(guest: Guest, call: Call, op: ops.Acknowledge) -> None:
    guest.outbox.acknowledge(op.position)


def _status(guest: Guest) -> ops.GuestStatus:
    status = ops.GuestStatus(
        idle_seconds=guest.activity.idle_seconds,
        followers=guest.activity.followers,
        draining=guest.activity.draining,
        drains=guest.activity.drains,
        health=guest.workload.health,
        main_exit=guest.workload.exit,
        clock=monotonic(),
    )
    # A replica that runs the first release requires these two fields, though it never reads them.
    vars(status).update(busy=False, outbox_position=0)
    return status


def _expect_command(guest: Guest) -> None:
    """A first command usually follows a start. Get ready for it while the server is recording the start."""
    sessions = _load_sessions(guest)
    # A main command may be changing the files that bash starts with.
    if not (guest.activity.has_worked or guest.activity.before_first_work or guest.config.main_command):
        sessions.get(DEFAULT_SESSION).expect_script()


def _load_sessions(guest: Guest) -> Sessions:
    """Imports make no garbage, so the collector is paused, and then told to skip what they made."""
    gc.disable()
    try:
        from sandkeeper_guest.commands import ops, sessions  # noqa: F401

        return guest.part(sessions.Sessions)
    finally:
        gc.freeze()
        gc.enable()
