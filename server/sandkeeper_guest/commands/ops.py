"""The handlers of the ops of sessions and commands."""

from __future__ import annotations

import _signal as signal
from time import time

from sandkeeper_guest import frames
from sandkeeper_guest.allowance import request_bytes
from sandkeeper_guest.commands import ports
from sandkeeper_guest.commands.sessions import Sessions
from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.protocol import commands as ops
from sandkeeper_guest.protocol.limits import KIB, MAX_OUTPUT_RUNS, MIB, SMALL_REQUEST_BYTES
from sandkeeper_guest.runtime import loop
from sandkeeper_guest.runtime.descendants import Descendants
from sandkeeper_guest.shell.shell_state import ShellState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandkeeper_guest.commands.command import Command
    from sandkeeper_guest.guest import Guest
    from sandkeeper_guest.runtime.links import Call

_SESSION_PAGE_BYTES = MIB // 8
_HELD_BACK_BYTES = 12 * KIB


@ops.CreateSession.handler
async def create_session(guest: Guest, call: Call, op: ops.CreateSession) -> ops.SessionRecord:
    return (await guest.part(Sessions).create(op, call.trace_id)).describe()


@ops.GetSession.handler
async def get_session(guest: Guest, call: Call, op: ops.GetSession) -> ops.SessionRecord:
    return guest.part(Sessions).get(op.id).describe()


@ops.ListSessions.handler
async def list_sessions(guest: Guest, call: Call, op: ops.ListSessions) -> ops.SessionPage:
    sessions = guest.part(Sessions).after(op.after)
    page, size = [], 0
    for session in sessions[: op.size]:
        page.append(session.describe())
        size += sum(len(name) + len(value) + 8 for name, value in page[-1].env.items())
        if size > _SESSION_PAGE_BYTES:
            break
    return ops.SessionPage(sessions=page, more=len(page) < len(sessions))


@ops.DeleteSession.handler
async def delete_session(guest: Guest, call: Call, op: ops.DeleteSession) -> ops.Deletion:
    await guest.part(Sessions).delete(op.id, call.trace_id)
    return ops.Deletion(time=time())


@ops.Exec.handler
async def execute(guest: Guest, call: Call, op: ops.Exec) -> tuple[ops.Completion, bytes]:
    command = _accept(guest, call, op)
    with _Caller(command, call):
        await _report_queueing(call, command)
        result = await command.wait()
        await call.writable()  # So that large answers are made one at a time, as the link takes them.
        stdout, stderr = command.spool.streams
        tail = stdout.tail(op.max_output_bytes)
        runs = command.spool.last_runs(MAX_OUTPUT_RUNS) if stdout.total and stderr.total else []
        completion = ops.Completion(
            instance_id=command.record["instance_id"],
            result=result,
            stdout_total=stdout.total,
            stderr_total=stderr.total,
            stdout_bytes=len(tail),
            order=[ops.OutputRun(is_stderr=bool(stream), size_bytes=size) for stream, size in runs] or None,
        )
        return completion, tail + stderr.tail(op.max_output_bytes)


@ops.StreamExec.handler
async def stream_execute(guest: Guest, call: Call, op: ops.StreamExec) -> ops.CommandResult:
    return await _run_and_follow(guest, call, op)


@ops.RunCell.handler
async def run_cell(guest: Guest, call: Call, op: ops.RunCell) -> ops.CommandResult:
    return await _run_and_follow(guest, call, op)


async def _run_and_follow(guest: Guest, call: Call, op: ops.StreamExec | ops.RunCell) -> ops.CommandResult:
    if op.offset:
        _command(guest, op.id)  # If its record is gone, resuming must fail, and not run the command again.
    command = _accept(guest, call, op)
    with _Caller(command, call):
        try:
            return await _follow(guest, call, command, op)
        finally:
            command.let_go(call, may_return=call.detached)


@ops.StartCommand.handler
async def start(guest: Guest, call: Call, op: ops.StartCommand) -> ops.CommandRecord:
    await guest.outbox.room()
    command = await _accept_service(guest, call, op) if op.service else _accept(guest, call, op)
    await command.wait_until_started()
    return _describe(guest, command)


@ops.StreamCommand.handler
async def stream(guest: Guest, call: Call, op: ops.StreamCommand) -> ops.CommandResult:
    command = _command(guest, op.id)
    if command.record.get("cell"):
        message = f"command_id: {op.id!r} is a cell; for its outputs, repeat its RunCode or StreamCode"
        raise GuestError("INVALID_ARGUMENT", message, field="command_id")
    command.keep_output()
    try:
        return await _follow(guest, call, command, op)
    finally:
        command.discard_output()


@ops.GetCommand.handler
async def get(guest: Guest, call: Call, op: ops.GetCommand) -> ops.CommandRecord:
    return _describe(guest, _command(guest, op.id))


@ops.ListCommands.handler
async def list_commands(guest: Guest, call: Call, op: ops.ListCommands) -> ops.CommandPage:
    sessions = guest.part(Sessions)
    if op.session_id:
        sessions.get(op.session_id)
    page, after = sessions.commands.page(op.session_id, op.after, op.size)
    return ops.CommandPage(commands=[_describe(guest, command) for command in page], after=after)


@ops.WriteStdin.handler
async def write_stdin(guest: Guest, call: Call, op: ops.WriteStdin) -> ops.StdinTaken:
    command = _command(guest, op.id)
    # A small write to a command that is ready for it is never refused. Otherwise the input of queued
    # commands could fill the allowance, and the command that they wait for would never get its own.
    is_next = len(call.body) <= SMALL_REQUEST_BYTES and not (command.queued or command.stdin.has_writer)
    reserve = guest.allowance.take if is_next else guest.allowance.admit
    with reserve(request_bytes(call)), guest.activity.hold():
        await command.stdin.write(call.body, op.offset, op.close)
    return ops.StdinTaken(offset=command.stdin.taken)


@ops.ResizeTerminal.handler
async def resize_terminal(guest: Guest, call: Call, op: ops.ResizeTerminal) -> None:
    from sandkeeper_guest.commands import terminal

    command = _command(guest, op.id)
    if not command.record["terminal"]:
        raise GuestError("NO_TERMINAL", f"command {command.id!r} was started without a terminal")
    await command.wait_until_started()
    if command.terminal is not None:
        terminal.resize(command.terminal, *op.size)


@ops.KillCommand.handler
async def kill(guest: Guest, call: Call, op: ops.KillCommand) -> ops.CommandRecord:
    command = _command(guest, op.id)
    guest.activity.admit()
    if op.signal in (0, signal.SIGTERM, signal.SIGKILL):
        guest.part(Sessions).services.remove(op.id)
    if command.finished:
        if command.record["instance_id"] == guest.config.instance_id:
            shell = guest.part(Sessions).get(command.record["session_id"]).shell
            await _signal(Descendants(command.tag.__eq__, spared=shell.pid), op.signal)
    elif op.signal and command.descendants is not None:
        await _signal(command.descendants, op.signal)
    else:
        command.stop("CANCELLED")
        await command.wait()
    return _describe(guest, command)


@ops.WaitForPort.handler
async def wait_for_port(guest: Guest, call: Call, op: ops.WaitForPort) -> None:
    with guest.activity.hold():
        await ports.wait(guest, call, op, _command(guest, op.command_id) if op.command_id else None)


async def _signal(descendants: Descendants, number: int) -> None:
    """Ending processes takes time, so it runs as a task that goes on if the caller leaves."""
    if not number:
        await loop.spawn(descendants.end())
    elif number == signal.SIGKILL:
        await loop.spawn(descendants.kill())
    else:
        descendants.send(number)


def _command(guest: Guest, command_id: str) -> Command:
    return guest.part(Sessions).commands.get(command_id)


def _describe(guest: Guest, command: Command) -> ops.CommandRecord:
    record = command.describe()
    if command.id in guest.part(Sessions).services.session_ids:
        record.service = True
    return record


async def _accept_service(guest: Guest, call: Call, op: ops.StartCommand) -> Command:
    """Every start of a script has the state that the shell has now, so a later `cd` does not move it."""
    sessions = guest.part(Sessions)
    if sessions.commands.find(op.id) is None:
        await sessions.get(op.session_id).shell.state()
    if sessions.commands.find(op.id) is not None:
        return _accept(guest, call, op)
    guest.activity.admit()
    state = ShellState() if op.argv or op.clean_env else sessions.get(op.session_id).shell.kept.storable()
    sessions.services.add(op, call.body, state)
    try:
        command = _accept(guest, call, op, state)
    except BaseException:
        sessions.services.remove(op.id)
        raise
    loop.spawn(sessions.services.watch(command, is_first_start=True))
    return command


def _accept(guest: Guest, call: Call, op: ops.NewCommand[Any], state: ShellState | None = None) -> Command:
    """The command that the request stands for, which is new unless this is a retry."""
    sessions = guest.part(Sessions)
    command = sessions.commands.find(op.id)
    if command is None:
        session = sessions.get(op.session_id)
        command = sessions.commands.accept(session, op, call.body, call.trace_id, request_bytes(call), state)
        # The command can outlive its call, so it has taken the request over.
        call.body = b""
        if call.memory is not None:
            call.memory.release()
        return command
    record, wanted = (
        command.record,
        (op.fingerprint, isinstance(op, ops.StartCommand), isinstance(op, ops.RunCell)),
    )
    if (record["fingerprint"], record["background"], record.get("cell", False)) != wanted:
        raise GuestError("COMMAND_EXISTS", f"command {command.id!r} was a different request; pick another id")
    return command


class _Caller:
    """Counts a call as waiting for a command. When the last such call is cancelled, the command is killed."""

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
    """If the deadline passes while the command waits for its turn, the server can say that nothing ran."""
    if command.queued and not command.finished:
        await call.send(ops.Progress(queued=True))
        while command.queued and not command.finished:
            await command.changed.wait()
        await call.send(ops.Progress(queued=False))


async def _follow(
    guest: Guest, call: Call, command: Command, op: ops.StreamExec | ops.RunCell | ops.StreamCommand
) -> ops.CommandResult:
    """The caller that runs a command slows it, and so loses nothing. One that only follows it does not."""
    spool, offset = command.spool, op.offset
    lossless = not isinstance(op, ops.StreamCommand)
    hold_back = isinstance(op, ops.StreamExec) and op.hold_back
    passive = isinstance(op, ops.StreamCommand) and op.passive
    if offset > spool.total:
        message = f"offset: the command has written only {spool.total} bytes"
        raise GuestError("OFFSET_OUT_OF_RANGE", message, offset=spool.total)
    with guest.activity.follow(passive=passive):
        if lossless:
            command.hold_for(call, offset)
        while hold_back and spool.total <= _HELD_BACK_BYTES and not (command.finished or command.queued):
            await command.changed.wait()
        await call.send(ops.Acceptance(instance_id=command.record["instance_id"]))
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
            await call.send(ops.Progress(stream=chunk[0]), chunk[1])
            offset += len(chunk[1])
            if lossless:
                command.hold_for(call, offset)
            if command.record["terminal"] and not passive:
                guest.activity.touch()
    return await command.wait()
