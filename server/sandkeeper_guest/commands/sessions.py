"""A sandbox's sessions by id, kept with its files."""

from __future__ import annotations

import os
from time import time

from sandkeeper_guest import jsontext
from sandkeeper_guest.commands.commands import Commands
from sandkeeper_guest.commands.services import Services
from sandkeeper_guest.commands.session import Session
from sandkeeper_guest.errors import GuestError, tilde_hint
from sandkeeper_guest.protocol.commands import CreateSession
from sandkeeper_guest.protocol.limits import DEFAULT_SESSION, MAX_SESSIONS, MIB
from sandkeeper_guest.runtime import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandkeeper_guest.guest import Guest

_FIELDS = {"id": str, "cwd": str, "env": dict, "user": str, "create_time": float, "fingerprint": str}
_MAX_RECORD_BYTES = 4 * MIB


class Sessions:
    def __init__(self, guest: Guest) -> None:
        self.services = Services(guest)
        self.commands = Commands(guest, self.services.session_ids)
        self._guest = guest
        self._sessions: dict[str, Session] = {}
        self._last_serial = 0
        self._load()
        if DEFAULT_SESSION not in self._sessions:
            default = self._new_record(
                CreateSession(id=DEFAULT_SESSION, cwd="", env={}, user="", fingerprint="")
            )
            self._write(default)
            self._admit(default)
        guest.before_shutdown.append(self._expect_shutdown)
        guest.after_shutdown.append(self._save)
        guest.after_resume.append(self.start_services)

    def get(self, session_id: str) -> Session:
        session = self._sessions.get(session_id)
        if session is None or session.deletion is not None:
            raise GuestError(
                "SESSION_NOT_FOUND", f"the sandbox has no session {session_id!r}; create it first"
            )
        return session

    def after(self, session_id: str) -> list[Session]:
        """In the order of their ids."""
        later = (self._sessions[key] for key in sorted(self._sessions) if key > session_id)
        return [session for session in later if session.deletion is None]

    async def create(self, op: CreateSession, trace_id: str) -> Session:
        await self._guest.outbox.room()
        while (session := self._sessions.get(op.id)) and session.deletion is not None:
            await session.deletion
            await self._guest.outbox.room()
        self._guest.activity.admit()
        if session is not None:
            is_plain_default = session.id == DEFAULT_SESSION and not (op.cwd or op.env or op.user)
            if session.record["fingerprint"] == op.fingerprint or is_plain_default:
                return session
            raise GuestError(
                "SESSION_EXISTS", f"session {session.id!r} exists with other settings; pick another id"
            )
        if len(self._sessions) >= MAX_SESSIONS:
            raise GuestError("TOO_MANY_SESSIONS", f"the sandbox has {MAX_SESSIONS} sessions; delete some")
        self._guest.config.find_user(op.user)
        _check_directory(self._guest.config.workdir, op.cwd)
        record = self._new_record(op)
        if not self._guest.outbox.change_file(
            _file_name(op.id), jsontext.dumps(record), "session_created", trace_id, session_id=op.id
        ):
            raise GuestError("DISK_FULL", "the session cannot be saved; free some of the sandbox's disk")
        return self._admit(record)

    async def delete(self, session_id: str, trace_id: str) -> None:
        """The deletion goes on if its caller leaves. A second caller waits for the same one."""
        if session_id == DEFAULT_SESSION:
            message = "the default session cannot be deleted; use DestroySandbox to end it with its sandbox"
            raise GuestError("DEFAULT_SESSION", message)
        await self._guest.outbox.room()
        session = self._sessions.get(session_id) or self.get(session_id)
        if session.deletion is None:
            hold = self._guest.activity.hold()
            session.deletion = loop.spawn(self._delete(session, trace_id))
            session.deletion.when_done(hold.release)
        await session.deletion

    def start_services(self) -> None:
        """One that is refused, as when its user is gone, is dropped: it may have no record to kill."""
        for command_id in [key for key in self.services.session_ids if key not in self.commands.active]:
            try:
                if (service := self.services.read(command_id)) is None:
                    raise ValueError("its saved request is gone")
                session, body = self.get(service.op.session_id), service.body
                command = self.commands.accept(session, service.op, body, "", len(body), service.state)
            except Exception as error:
                self._guest.log.note(f"service {command_id} was dropped: {error}")
                self.services.remove(command_id)
            else:
                loop.spawn(self.services.watch(command, is_first_start=False))

    async def save_shells(self) -> None:
        await self._await_reports()
        for session in self._sessions.values():
            if session.deletion is None:
                self._save_session(session)

    async def _delete(self, session: Session, trace_id: str) -> None:
        self.services.remove_session(session.id)
        commands = self.commands.of_session(session.id)
        await session.end(commands)
        await self.commands.wait_until_recorded(commands)
        self.commands.forget_session(session.id)
        session.shell.kept.discard()
        del self._sessions[session.id]
        session.memory.release()
        self._guest.outbox.change_file(
            _file_name(session.id), None, "session_deleted", trace_id, session_id=session.id
        )

    def _new_record(self, op: CreateSession) -> dict[str, Any]:
        cwd = os.path.normpath(os.path.join(self._guest.config.workdir, op.cwd))
        return vars(op) | {"cwd": cwd, "create_time": time()}

    def _admit(self, record: dict[str, Any]) -> Session:
        self._last_serial += 1
        session = self._sessions[record["id"]] = Session(self._guest, record, self._last_serial)
        return session

    def _write(self, record: dict[str, Any]) -> None:
        self._guest.state.write(_file_name(record["id"]), jsontext.dumps(record))

    def _load(self) -> None:
        try:
            names = sorted(os.listdir(f"{self._guest.state.path}/sessions"))
        except OSError:
            return
        for name in names[: 2 * MAX_SESSIONS]:
            try:
                record = jsontext.loads(self._guest.state.read(f"sessions/{name}", _MAX_RECORD_BYTES))
            except ValueError:
                continue
            is_whole = isinstance(record, dict) and all(
                isinstance(record.get(k), t) for k, t in _FIELDS.items()
            )
            if is_whole and _file_name(record["id"]) == f"sessions/{name}":
                self._admit(record)

    async def _expect_shutdown(self) -> None:
        for command in list(self.commands.active.values()):
            command.expect_end("CANCELLED")
        await self._await_reports()  # A signal would cut them short.

    async def _await_reports(self) -> None:
        """A shell reports its state after its command's result."""
        # Each is waited for in a task of its own, so that one that is stuck does not hold up the others.
        for reporting in [loop.spawn(session.shell.state()) for session in self._sessions.values()]:
            await reporting

    async def _save(self) -> None:
        try:
            await self.commands.wait_until_recorded(list(self.commands.active.values()))
            for session in list(self._sessions.values()):
                await (session.shell.end() if session.deletion is None else session.deletion)
        finally:
            self.commands.save()
            for session in self._sessions.values():
                self._save_session(session)

    def _save_session(self, session: Session) -> None:
        session.shell.kept.save_for_wake()
        if not self._guest.state.read(_file_name(session.id), 1):
            self._write(session.record)


def _file_name(session_id: str) -> str:
    return f"sessions/{session_id}.json"


def _check_directory(workdir: str, cwd: str) -> None:
    path = os.path.join(workdir, cwd)
    try:
        os.stat(os.path.join(path, ""))
    except PermissionError:
        pass  # The session's user may have rights that the guest lacks.
    except OSError as error:
        message = f"cwd: {path[:256]!r}: {error.strerror}{tilde_hint(cwd)}"
        raise GuestError("INVALID_ARGUMENT", message, field="cwd") from None
