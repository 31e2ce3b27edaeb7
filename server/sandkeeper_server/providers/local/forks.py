"""Starts guests as forks of a launcher, which `sandkeeper_guest.launcher` describes."""

from __future__ import annotations

import errno
import marshal
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from sandkeeper_guest.launcher import exchange, stage
from sandkeeper_guest.runtime import libc
from sandkeeper_server.providers import guest_bundle, guest_imports
from sandkeeper_server.providers.id_map import USER_ID, IdMap
from sandkeeper_server.providers.local import layout
from sandkeeper_server.providers.local.identity import HOSTNAME
from sandkeeper_server.providers.local.launch import Launch, Started
from sandkeeper_server.providers.local.processes import Process
from sandkeeper_server.providers.local.skeleton import skeleton
from sandkeeper_server.providers.local.view import BUNDLE, View

if TYPE_CHECKING:
    from sandkeeper_guest.launcher.plan import GuestPlan, IdRanges, Ids, MachinePlan, NamespacePlan, StagePlan

_PATIENCE = 60
# A launch waits in one of the provider's few threads, which stops and destroys need too. It is tried again.
_ANSWER_PATIENCE = 15.0
ROOT_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "NET_BIND_SERVICE": 10,
    "SYS_CHROOT": 18,
}


@dataclass(frozen=True)
class Fork:
    """A process that follows the plan for a machine, and then waits to become its guest. Methods block."""

    process: Process | None
    """None if it failed at once."""
    launch: Launch
    _launcher_pid: int
    _socket: socket.socket

    def confirm_step(self) -> bool:
        """Wait for its namespaces, and at the next call for its mounts. If False, its output says why."""
        try:
            outcome = self._socket.recv(1)
        except ConnectionError:
            return False
        except TimeoutError:
            raise OSError(errno.EAGAIN, "the launcher's fork did not answer") from None
        if outcome == exchange.NO_ROOM:
            raise OSError(errno.EAGAIN, "it has no room for more processes or namespaces")
        return outcome == exchange.DONE

    def is_waiting(self) -> bool:
        """Whether it lives, and so does the launcher that is to note its exit code."""
        return self.process is not None and self.process.is_running(parent=self._launcher_pid)

    def become_guest(self, launch: Launch) -> None:
        """`launch` may have another label, other arguments, and any limits with the same `max_tasks`."""
        size = launch.limits.tmpfs_bytes
        plan: GuestPlan = {
            "label": launch.label,
            "resized": dict.fromkeys(layout.IN_MEMORY, size)
            if size != self.launch.limits.tmpfs_bytes
            else {},
            "guest_id": _guest_id(launch),
            "capabilities": list(ROOT_CAPABILITIES.values()) if launch.ids.many else [],
            "max_file_bytes": launch.max_file_bytes,
            "seccomp": launch.seccomp,
            "arguments": list(launch.arguments),
        }
        exchange.send_plan(self._socket, plan)
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """If it is not a guest yet, it ends. So it does when the server dies."""
        self._socket.close()


class Forks:
    """It starts a launcher when it has none, and when the host's packages have changed under the last."""

    supervisors = 1

    def __init__(self, view: View, ids: IdMap, directory: Path, command_prefix: Sequence[str]) -> None:
        self._command_prefix = command_prefix
        self._view = view
        self._ids = ids
        self._directory = directory
        self._is_root = os.geteuid() == 0
        self._lock = threading.Lock()
        self._requests: socket.socket | None = None
        self._tools_stamp: list[int] = []
        self.tools_are_editable = False
        """Whether root in a sandbox can change the host's tools, as it sees them. Known after a start."""

    def start(self, launch: Launch, record: Callable[[Started], None]) -> None:
        with closing(self.fork(launch, record)) as fork:
            fork.become_guest(launch)
            fork.confirm_step()

    def fork(self, launch: Launch, record: Callable[[Started], None] = lambda _: None) -> Fork:
        """The first half of `start`. The caller closes the result."""
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                # Version 2 has no references, so equal plans are equal bytes.
                request = marshal.dumps(self._namespace_plan(launch), 2)  # type: ignore[arg-type]
                self._send(request, [theirs.fileno(), launch.listener, launch.output, launch.status])
            plan = self._machine_plan(launch)
            ours.settimeout(_ANSWER_PATIENCE)
            try:
                parent, child = ours.recv(64).split()
            except (ValueError, TimeoutError, ConnectionError):
                self.close()
                raise OSError(errno.EAGAIN, "the launcher did not answer") from None
            if parent == b"error":
                raise OSError(int(child), os.strerror(int(child)))
            process = Process.find(int(child), parent=int(parent))
            if process is None and Process.find(int(child)):
                # It has a new parent, so its pid proves nothing. It ends when its socket is closed.
                raise OSError(errno.EAGAIN, "the launcher ended as it answered")
            record(Started(process))
            exchange.send_plan(ours, plan)
        except BaseException:
            ours.close()
            raise
        return Fork(process, launch, int(parent), ours)

    def close(self) -> None:
        with self._lock:
            self._let_go()

    def _let_go(self) -> None:
        if self._requests is not None:
            self._requests.close()
            self._requests = None

    def _send(self, request: bytes, descriptors: list[int]) -> None:
        with self._lock:
            stamp = self._view.tools_stamp() if self._ids.many else []
            if self._requests is not None and stamp == self._tools_stamp:
                with suppress(ConnectionError, TimeoutError):
                    socket.send_fds(self._requests, [request], descriptors)
                    return
            self._let_go()
            self._requests, self._tools_stamp = self._start_launcher(), stamp
            socket.send_fds(self._requests, [request], descriptors)

    def _start_launcher(self) -> socket.socket:
        (self._directory / stage.DIRECTORY).mkdir(exist_ok=True)
        python, bundle = os.path.realpath(sys.executable), self._view.runtime[BUNDLE].name
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, _memory_file("plan") as plan, _memory_file("errors") as errors:
            os.pwrite(plan.fileno(), marshal.dumps(self._stage_plan()), 0)  # type: ignore[arg-type]
            inherited = (plan.fileno(), theirs.fileno())
            forker = [*guest_bundle.module_argv(python, bundle, "launcher.forker"), str(theirs.fileno())]
            try:
                subprocess.run(
                    [
                        *self._command_prefix,
                        *guest_bundle.module_argv(python, bundle, "launcher.stage"),
                        *map(str, inherited),
                        *forker,
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=errors,
                    stderr=errors,
                    pass_fds=inherited,
                    cwd=self._directory,
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                    start_new_session=True,
                    timeout=_PATIENCE,
                    check=False,
                )
                theirs.close()
                ours.settimeout(_PATIENCE)
                if not (greeting := ours.recv(64)):
                    said = os.pread(errors.fileno(), 4000, 0).decode(errors="replace").strip()
                    raise OSError(errno.EIO, f"the launcher did not start: {said}")
            except (subprocess.TimeoutExpired, TimeoutError):
                ours.close()
                raise OSError(errno.EAGAIN, f"the launcher did not start within {_PATIENCE} s") from None
            except BaseException:
                ours.close()
                raise
        self.tools_are_editable = greeting == stage.EDITABLE
        return ours

    def _stage_plan(self) -> StagePlan:
        ids = self._ids
        root, _ = self._owners(ids)
        return {
            "id_map": "" if self._is_root else ids.argument,
            "root": root,
            "uids": ids.uids,
            "gids": ids.gids,
            "tools": list(map(str, self._view.writable.values())) if ids.many else [],
            "skeleton": skeleton(self._view, root) if ids.many else {},
            "modules": guest_imports.all_modules(),
        }

    def _namespace_plan(self, launch: Launch) -> NamespacePlan:
        ids, (_, user), guest_id = launch.ids, self._owners(launch.ids), _guest_id(launch)
        uids: IdRanges = [(guest_id, user[0], 1)]
        gids: IdRanges = [(guest_id, user[1], 1)]
        if ids.many:
            uids, gids = (
                [(inside, outside if self._is_root else inside, count) for inside, outside, count in ranges]
                for ranges in (ids.uids, ids.gids)
            )
        return {"uids": uids, "gids": gids, "hostname": HOSTNAME, "max_tasks": launch.max_tasks}

    def _machine_plan(self, launch: Launch) -> MachinePlan:
        root, user = self._owners(launch.ids)
        return {
            "label": launch.label,
            "cgroups": list(map(str, launch.cgroup.entrances)),
            "root": layout.root_plan(launch, self._view, root, user, launcher=(0, 0)),
            "mounts": layout.mounts(launch, self._view),
            "shares": list(launch.sharing.shares),
            "user": launch.sharing.user,
            "privileged": self._is_root,
        }

    def _owners(self, ids: IdMap) -> tuple[Ids, Ids]:
        """A sandbox's root and its default user, as the launcher knows them. With one id, they are one."""
        if self._is_root:
            return (ids.uids[0][1], ids.gids[0][1]), (ids.uid, ids.gid)
        user = (USER_ID, USER_ID) if self._ids.many else (0, 0)
        return (0, 0) if ids.many else user, user


def _guest_id(launch: Launch) -> int:
    """With one id in an image, that id is root, since it owns all of the image's files."""
    return 0 if launch.ids.many or launch.image_layers is not None else USER_ID


def _memory_file(name: str) -> BinaryIO:
    return open(libc.memfd_create(name), "r+b", buffering=0)
