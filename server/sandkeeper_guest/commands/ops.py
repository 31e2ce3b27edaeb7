"""The ops of sessions and commands. `sandkeeper_server.link.commands` is the other side."""

from __future__ import annotations

import _signal as signal
from time import time

from sandkeeper_guest import frames
from sandkeeper_guest.commands.sessions import Sessions
from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.protocol.limits import MAX_OUTPUT_BYTES, MIB, SPOOL_BYTES
from sandkeeper_guest.runtime import loop
from sandkeeper_guest.runtime.descendants import Descendants

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.commands.command import Command
    from sandkeeper_guest.guest import Guest, Op
    from sandkeeper_guest.runtime.links import Call, Result

_SESSION_PAGE_BYTES = MIB // 8


async def create_session(guest: Guest, call: Call) -> Result:
    return (await guest.part(Sessions).create(call)).record


async def get_session(guest: Guest, call: Call) -> Result:
    return guest.part(Sessions).get(call.args["id"]).record


async def list_sessions(guest: Guest, call: Call) -> Result:
    sessions = guest.part(Sessions).after(call.args["after"])
    page, size = [], 0
    for session in sessions[: call.args["size"]]:
        page.append(session.record)
        size += sum(len(name) + len(value) + 8 for name, value in session.record["env"].items())
        if size > _SESSION_PAGE_BYTES:
            break
    return {"sessions": page, "more": len(page) < len(sessions)}


async def delete_session(guest: Guest, call: Call) -> Result:
    await guest.part(Sessions).delete(call)
    return {"time": time()}


async def execute(guest: Guest, call: Call) -> Result:
    command = _accept(guest, call, background=False, spool_bytes=MAX_OUTPUT_BYTES)
    with _Caller(command, call):
        await _report_queueing(call, command)
        await command.wait()
        stdout, stderr = command.spool.streams
        tail = stdout.tail(call.args["max_output_bytes"])
        header = {
            "instance_id": command.record["instance_id"],
            "result": command.record["result"],
            "stdout_total": stdout.total,
            "stderr_total": stderr.total,
            "stdout_bytes": len(tail),
        }
        return header, tail + stderr.tail(call.args["max_output_bytes"])


async def stream_execute(guest: Guest, call: Call) -> Result:
    if call.args["offset"]:
        # A resumption must not run the command again, should its record be gone.
        guest.part(Sessions).commands.get(call.args["id"])
    command = _accept(guest, call, background=False, spool_bytes=SPOOL_BYTES)
    with _Caller(command, call):
        try:
            return await _follow(guest, call, command, lossless=True)
        finally:
            command.let_go(call, may_return=call.detached)


async def start(guest: Guest, call: Call) -> Result:
    command = _accept(guest, call, background=True, spool_bytes=SPOOL_BYTES)
    while not (command.started or command.finished):
        await command.changed.wait()
    return command.describe()


async def stream(guest: Guest, call: Call) -> Result:
    command = _command(guest, call)
    command.keep_output()
    try:
        return await _follow(guest, call, command, lossless=False)
    finally:
        command.discard_output()


async def get(guest: Guest, call: Call) -> Result:
    return _command(guest, call).describe()


async def list_commands(guest: Guest, call: Call) -> Result:
    sessions, args = guest.part(Sessions), call.args
    if args["session_id"]:
        sessions.get(args["session_id"])
    page, after = sessions.commands.page(args["session_id"], args["after"], args["size"])
    return {"commands": [command.describe() for command in page], "after": after}


async def write_stdin(guest: Guest, call: Call) -> Result:
    command = _command(guest, call)
    with guest.activity.hold():
        await command.stdin.write(call.body, call.args["offset"], call.args["close"])
    return {"offset": command.stdin.taken}


async def resize_terminal(guest: Guest, call: Call) -> None:
    from sandkeeper_guest.commands import terminal

    command = _command(guest, call)
    if not command.record["terminal"]:
        raise GuestError("NO_TERMINAL", f"command {command.id!r} was started without a terminal")
    while not (command.started or command.finished):
        await command.changed.wait()
    if command.terminal is not None:
        terminal.resize(command.terminal, *call.args["size"])


async def kill(guest: Guest, call: Call) -> Result:
    command, number = _command(guest, call), call.args["signal"]
    guest.activity.admit()
    if command.finished:
        if command.record["instance_id"] == guest.config.instance_id:
            shell = guest.part(Sessions).get(command.record["session_id"]).shell
            await _signal(Descendants(command.tag.__eq__, spared=shell.pid), number)
    elif number and command.descendants is not None:
        await _signal(command.descendants, number)
    else:
        command.stop("CANCELLED")
        await command.wait()
    return command.describe()


async def _signal(descendants: Descendants, number: int) -> None:
    """What takes time goes on if the caller leaves."""
    if not number:
        await loop.spawn(descendants.end())
    elif number == signal.SIGKILL:
        await loop.spawn(descendants.kill())
    else:
        descendants.send(number)


def _command(guest: Guest, call: Call) -> Command:
    return guest.part(Sessions).commands.get(call.args["id"])


def _accept(guest: Guest, call: Call, *, background: bool, spool_bytes: int) -> Command:
    """The command that the request stands for, which is new unless this is a retry."""
    sessions = guest.part(Sessions)
    command = sessions.commands.find(call.args["id"])
    if command is None:
        session = sessions.get(call.args["session_id"])
        return sessions.commands.accept(session, call, background=background, spool_bytes=spool_bytes)
    if (command.record["fingerprint"], command.record["background"]) != (
        call.args["fingerprint"],
        background,
    ):
        raise GuestError("COMMAND_EXISTS", f"command {command.id!r} was a different request; pick another id")
    return command


class _Caller:
    """Attaches a call to a command that belongs to its callers. The last to give up kills it."""

    def __init__(self, command: Command, call: Call) -> None:
        self._command = command
        self._call = call

    def __enter__(self) -> None:
        self._command.callers += 1
        self._command.keep_output()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        command = self._command
        command.callers -= 1
        if isinstance(error, loop.Cancelled) and not (
            self._call.detached or command.callers or command.finished
        ):
            command.stop("CANCELLED")
        command.discard_output()


async def _report_queueing(call: Call, command: Command) -> None:
    """So that a deadline that passes meanwhile names its phase, and the caller knows that nothing ran."""
    if command.queued and not command.finished:
        await call.send({"queued": True})
        while command.queued and not command.finished:
            await command.changed.wait()
        await call.send({"queued": False})


async def _follow(guest: Guest, call: Call, command: Command, *, lossless: bool) -> Result:
    offset, spool = call.args["offset"], command.spool
    if offset > spool.total:
        message = f"offset: the command has written only {spool.total} bytes"
        raise GuestError("OFFSET_OUT_OF_RANGE", message, offset=spool.total)
    with guest.activity.follow():
        if lossless:
            command.hold_for(call, offset)
        await call.send({"instance_id": command.record["instance_id"]})
        await _report_queueing(call, command)
        while offset < spool.total or not command.finished:
            if offset == spool.total:
                await command.changed.wait()
                continue
            await call.writable()
            chunk = spool.read(offset, frames.CHUNK_BYTES)
            if chunk is None:
                first = spool.first_offset()
                message = f"the output before offset {first} is no longer kept; go on from there"
                raise GuestError("OFFSET_OUT_OF_RANGE", message, offset=first)
            await call.send({"stream": chunk[0]}, chunk[1])
            offset += len(chunk[1])
            if lossless:
                command.hold_for(call, offset)
            if command.record["terminal"]:
                guest.activity.touch()
    result: dict[str, object] = command.record["result"]
    return result


OPS: dict[str, Op] = {
    "session.create": create_session,
    "session.get": get_session,
    "session.list": list_sessions,
    "session.delete": delete_session,
    "command.exec": execute,
    "command.stream_exec": stream_execute,
    "command.start": start,
    "command.stream": stream,
    "command.get": get,
    "command.list": list_commands,
    "command.write_stdin": write_stdin,
    "command.resize_terminal": resize_terminal,
    "command.kill": kill,
}
