"""The faults. Each affects only this run's own server, its sandboxes and its Modal stand-in."""

import ctypes
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from sandkeeper_guest.runtime import libc
from tests.faults.history import Fault

KILL_SERVER = "kill server"
KILL_LOCAL_GUEST = "kill local guest"
KILL_MODAL_INSTANCE = "kill Modal instance"

_MODAL_RPCS = (
    *("SandboxCreateV2", "SandboxTerminateV2", "SandboxWaitV2", "SandboxListPage", "ImageGetOrCreate"),
    *("TaskExecStart", "TaskExecStdinWrite", "TaskSnapshotFilesystem"),
)
_RECENT_CALLS = 200
_MOST_DESCRIPTORS = 128
_SYS_PIDFD_GETFD = 438
_syscall = ctypes.CDLL(None).syscall


def gated_bubblewrap(directory):
    """A `bwrap` that waits for as long as someone holds a lock on it."""
    path = directory / "bwrap"
    path.write_text(
        f'#!/bin/sh\n{shutil.which("flock")} -s "$0" /bin/true\nexec {shutil.which("bwrap")} "$@"\n'
    )
    path.chmod(0o755)
    return path


class _NoTarget(Exception):
    pass


class FaultInjector:
    """Use it from one thread only, since it has one random generator."""

    def __init__(self, server, serving, modal, history, rng):
        self._server = server
        self._serving = serving
        self._modal = modal
        self._history = history
        self._rng = rng

    def restart_server(self):
        with self._recording(KILL_SERVER):
            self._serving.clear()
            self._server.kill()
            if self._rng.random() < 0.1:
                self._kill_starting_server()
            self._server.start()
        self._serving.set()

    def _kill_starting_server(self):
        """Kills it late in its start-up, while it probes the host and adopts instances."""
        server = self._server
        took = [
            fault.ended - fault.began for fault in list(self._history.faults) if fault.kind == KILL_SERVER
        ]
        with self._recording("kill starting server"), server.log_path.open("ab") as log:
            process = subprocess.Popen(server.command, env=server.environment(), stdout=log, stderr=log)
            time.sleep(min(took, default=1) * self._rng.uniform(0.7, 1.1))
            process.kill()
            process.wait()

    def inject_until(self, finishing):
        """Every kind of fault is injected once before any is repeated."""
        strikes = [
            *(self._kill_local_guest, self._kill_modal_instance, self._break_local_link),
            *(self._break_modal_link, self._stall_local_guest, self._stall_local_launches),
            *(self._stall_modal, self._fail_modal),
        ]
        while True:
            for strike in self._rng.sample(strikes, len(strikes)):
                self._serving.wait()
                if finishing.wait(self._rng.random()):
                    return
                with suppress(_NoTarget):
                    strike()

    @contextmanager
    def _recording(self, kind, instance_id=""):
        began = time.monotonic()
        yield
        self._history.faults.append(Fault(kind, began, time.monotonic(), instance_id))

    def _stall(self):
        time.sleep(0.2 * 15 ** self._rng.random())

    @contextmanager
    def _local_guest(self):
        """A pid that the server reported, and a pidfd for it, if it is still that instance's guest."""
        responses = [call.response for call in self._history.calls[-_RECENT_CALLS:]]
        sandboxes = [response.sandbox for response in responses if hasattr(response, "sandbox")]
        for sandbox in self._rng.sample(sandboxes, len(sandboxes)):
            if sandbox.pid and sandbox.spec.provider == "local":
                label = f"-Xsandkeeper={sandbox.uid}/{sandbox.instance_id}".encode()
                with (
                    suppress(ProcessLookupError, FileNotFoundError),
                    open(libc.pidfd_open(sandbox.pid)) as handle,
                ):
                    # Read after the opening, so a signal reaches the process that was checked, or none.
                    if label in Path(f"/proc/{sandbox.pid}/cmdline").read_bytes().split(b"\0"):
                        yield sandbox, handle.fileno()
                        return
        raise _NoTarget

    def _kill_local_guest(self):
        with self._local_guest() as (sandbox, handle), self._recording(KILL_LOCAL_GUEST, sandbox.instance_id):
            _signal(handle, signal.SIGKILL)

    def _stall_local_guest(self):
        with (
            self._local_guest() as (sandbox, handle),
            self._recording("stall local guest", sandbox.instance_id),
        ):
            _signal(handle, signal.SIGSTOP)
            self._stall()
            _signal(handle, signal.SIGCONT)

    def _break_local_link(self):
        with (
            self._local_guest() as (sandbox, handle),
            self._recording("break local link", sandbox.instance_id),
        ):
            if not _shut_down_links(handle):
                raise _NoTarget

    def _stall_local_launches(self):
        with self._recording("stall local launches"), open(self._server.settings["local_bubblewrap"]) as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            self._stall()
            fcntl.flock(gate, fcntl.LOCK_UN)

    def _modal_instance(self):
        if not (running := [container for container in self._modal.running() if container.execs]):
            raise _NoTarget
        container = self._rng.choice(running)
        return container, container.tags["sandkeeper-instance"]

    def _kill_modal_instance(self):
        container, instance_id = self._modal_instance()
        with self._recording(KILL_MODAL_INSTANCE, instance_id):
            self._modal.run(container.terminate())

    def _break_modal_link(self):
        container, instance_id = self._modal_instance()

        async def end_relays():
            for execution in container.execs.values():
                execution.process.stdin.close()

        with self._recording("break Modal link", instance_id):
            self._modal.run(end_relays())

    def _stall_modal(self):
        """A held call may take effect late, after its caller has given up or died."""
        how = {"after_effect": self._rng.random() < 0.5, "despite_cancellation": self._rng.random() < 0.5}
        with self._recording("stall Modal"), self._modal.hold(self._rng.choice(_MODAL_RPCS), **how):
            self._stall()

    def _fail_modal(self):
        with self._recording("fail Modal call"):
            self._modal.fail(
                self._rng.choice(_MODAL_RPCS), "UNAVAILABLE", after_effect=self._rng.random() < 0.5
            )


def _signal(handle, number):
    with suppress(ProcessLookupError):
        libc.pidfd_send_signal(handle, number)


def _shut_down_links(handle):
    """Borrows the guest's ends of its connections, which have the name of the socket that it listens on."""
    broken = 0
    # Only root can list the guest's descriptors.
    for number in range(_MOST_DESCRIPTORS):
        if (borrowed := _syscall(_SYS_PIDFD_GETFD, handle, number, 0)) < 0:
            continue
        try:
            connection = socket.socket(fileno=borrowed)
        except OSError:
            os.close(borrowed)
            continue
        with connection:
            listens = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if not listens and str(connection.getsockname()).endswith("/socket"):
                connection.shutdown(socket.SHUT_RDWR)
                broken += 1
    return broken
