"""The ops by which a server supervises the sandbox."""

from __future__ import annotations

import gc
from time import monotonic

from sandkeeper_guest.runtime import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.guest import Guest, Op
    from sandkeeper_guest.runtime.links import Call, Result


async def configure(guest: Guest, call: Call) -> Result:
    guest.configure(call.args)
    return await status(guest, call)


async def status(guest: Guest, call: Call) -> Result:
    activity, workload = guest.activity, guest.workload
    return {
        "idle_seconds": activity.idle_seconds,
        "busy": activity.holds > 0,
        "followers": activity.followers,
        "draining": activity.draining,
        "health": workload.health,
        "main_exit": workload.exit,
        "outbox_position": guest.outbox.position,
        "clock": monotonic(),
    }


async def wait_ready(guest: Guest, call: Call) -> Result:
    await guest.workload.settled()
    loop.call_soon(lambda: _expect_commands(guest))
    return await status(guest, call)


def _expect_commands(guest: Guest) -> None:
    """While the server records the start and its caller sends a first command, load what will run that."""
    if guest.activity.draining:
        return
    gc.disable()
    try:
        from sandkeeper_guest.commands import ops, sessions  # noqa: F401

        guest.part(sessions.Sessions)
    finally:
        gc.freeze()
        gc.enable()


async def check_health(guest: Guest, call: Call) -> Result:
    return await guest.workload.check()


async def drain(guest: Guest, call: Call) -> Result:
    guest.activity.drain(call.args["if_idle_for"])
    return await status(guest, call)


async def undrain(guest: Guest, call: Call) -> None:
    await guest.resume()


async def shutdown(guest: Guest, call: Call) -> Result:
    await guest.shut_down(call.args["grace"])
    return await status(guest, call)


async def read_log(guest: Guest, call: Call) -> None:
    after, tail, follow = call.args["after"], call.args["tail"], call.args["follow"]
    follower = guest.activity.follow() if follow else None
    try:
        await guest.log.send(call, after, tail, follow)
    finally:
        if follower is not None:
            follower.release()


async def append_log(guest: Guest, call: Call) -> None:
    for line in call.args["lines"]:
        guest.log.note(line)


async def read_outbox(guest: Guest, call: Call) -> None:
    await guest.outbox.send(call, call.args["after"], call.args["follow"])


async def acknowledge(guest: Guest, call: Call) -> None:
    guest.outbox.acknowledge(call.args["position"])


OPS: dict[str, Op] = {
    "guest.configure": configure,
    "guest.status": status,
    "guest.wait_ready": wait_ready,
    "guest.check_health": check_health,
    "guest.drain": drain,
    "guest.undrain": undrain,
    "guest.shutdown": shutdown,
    "log.read": read_log,
    "log.append": append_log,
    "outbox.read": read_outbox,
    "outbox.acknowledge": acknowledge,
}
