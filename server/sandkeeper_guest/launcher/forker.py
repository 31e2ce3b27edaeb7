"""Forks a sandbox for each request, and writes down how each one ended.

A request is a `NamespacePlan` with four descriptors: a socket for the rest of the exchange, the guest's
listening socket, and the files for its output and its exit code. The answer is the launcher's pid and the
fork's. While no request waits, one spare fork is kept ready for the last plan.
"""

from __future__ import annotations

import _socket
import errno
import gc
import marshal
import os
import resource
import select
import sys

from sandkeeper_guest.launcher import sandbox, stage
from sandkeeper_guest.runtime import libc

FORKS_EACH = 256
"""Forks share their parent's address layout, so after this many a new process takes the requests."""

# A spare is made only after the start before it, which needs the processors more.
_QUIET_MILLISECONDS = 25
# A guest copies each page on which it uses an object. Imported first, these lie together on fewer pages.
_USED_BY_ALL = ("sandkeeper_guest.ops", "sandkeeper_guest.commands.ops", "sandkeeper_guest.commands.sessions")
_SIGCHLD = 17
_CLONE = {"x86_64": 56, "aarch64": 220}


def main() -> None:
    """The only argument is the socket for requests."""
    _import_everything()
    libc.prctl(libc.PR_SET_NAME, b"sandkeeper-fork")
    _Forker(_socket.socket(fileno=int(sys.argv[1]))).run()


def _import_everything() -> None:
    """A guest cannot import later: where it would look, the sandbox's own files lie."""
    with open(stage.MODULES) as modules:
        for name in (*_USED_BY_ALL, *modules.read().split()):
            try:
                __import__(name)
            except ImportError:
                if name.startswith("sandkeeper_guest"):
                    raise  # The others may be missing, as `lzma` is from some Pythons.
    sys.meta_path.clear()
    # Otherwise each guest's collector would write to every object, and so copy the pages that all share.
    gc.freeze()


class _Fork:
    """A child, from before it is given a sandbox until it is reaped."""

    def __init__(self, plan: bytes, open_files: tuple[int, int]) -> None:
        self.plan = plan
        self.status: int | None = None
        """The file for its exit code."""
        self.channel, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        # `os.fork` cannot put its child in a new PID namespace without putting all later ones there too.
        flags = libc.CLONE_NEWPID | libc.CLONE_NEWNS | _SIGCHLD
        self.pid = libc.call("syscall", _CLONE[os.uname().machine], flags, None, None, None, None)
        if not self.pid:
            resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
            sandbox.become_guest(theirs, marshal.loads(plan))
        theirs.close()
        self.handle = libc.pidfd_open(self.pid)

    def give(self, descriptors: list[int], status: int) -> None:
        rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in descriptors)
        try:
            self.channel.sendmsg([b"1"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
        finally:
            self.channel.close()
        self.status = status

    def reap(self) -> None:
        """The exit code is written first, so that it can be read once the process is gone."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        if ended is not None and self.status is not None:
            code = ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status
            _try_to_write(self.status, b'\n{"exit-code": %d}\n' % code)
            os.close(self.status)
        os.waitpid(self.pid, 0)
        self.channel.close()
        os.close(self.handle)


class _Forker:
    def __init__(self, requests: _socket.socket) -> None:
        self._requests = requests
        self._forks = 0
        self._children: dict[int, _Fork] = {}
        """By pidfd."""
        self._spare: _Fork | None = None
        self._plan_for_spare = b""
        self._poll = select.poll()
        self._poll.register(requests, select.POLLIN)
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._open_files[1], self._open_files[1]))

    def run(self) -> None:
        """Until no more requests can come and the last of its sandboxes has ended."""
        while self._requests.fileno() != -1 or self._children:
            ready = self._poll.poll(_QUIET_MILLISECONDS if self._plan_for_spare else None)
            if not ready:
                self._make_spare()
            for handle, _ in ready:
                if handle in self._children:
                    self._poll.unregister(handle)
                    self._children.pop(handle).reap()
                else:
                    self._take_request()

    def _take_request(self) -> None:
        plan, descriptors = sandbox.receive_descriptors(self._requests)
        if not plan:
            self._take_no_more()
            return
        *given, status = descriptors
        try:
            fork = self._take_spare(plan) or self._fork(plan)
            fork.give(given, status)
            answer = f"{os.getpid()} {fork.pid}"
        except OSError as error:
            os.close(status)
            # A broken channel means that the fork was killed, and another try can succeed.
            answer = f"error {errno.EAGAIN if isinstance(error, ConnectionError) else error.errno}"
        _try_to_write(given[0], answer.encode())
        for descriptor in given:
            os.close(descriptor)
        self._plan_for_spare = plan
        if self._forks >= FORKS_EACH:
            self._hand_over()

    def _take_spare(self, plan: bytes | None) -> _Fork | None:
        """One that was made for another plan, or that has ended, is let go."""
        spare, self._spare = self._spare, None
        if spare and spare.plan == plan and spare.channel.fileno() != -1:
            return spare
        if spare:
            spare.channel.close()
        return None

    def _make_spare(self) -> None:
        plan, self._plan_for_spare = self._plan_for_spare, b""
        try:
            self._spare = self._fork(plan)
        except OSError:
            pass  # The next request tries again, and reports it.

    def _fork(self, plan: bytes) -> _Fork:
        fork = _Fork(plan, self._open_files)
        self._forks += 1
        self._children[fork.handle] = fork
        self._poll.register(fork.handle, select.POLLIN)
        return fork

    def _hand_over(self) -> None:
        try:
            successor = os.fork()
        except OSError:
            return  # It is tried again after the next request.
        if not successor:
            try:
                for fork in self._children.values():
                    if fork.status is not None:
                        os.close(fork.status)
                resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)
                if not os.fork():
                    os.execve(sys.orig_argv[0], sys.orig_argv, {})
            finally:
                os._exit(0)
        os.waitpid(successor, 0)
        self._take_no_more()

    def _take_no_more(self) -> None:
        self._poll.unregister(self._requests)
        self._requests.close()
        self._plan_for_spare = b""
        self._take_spare(None)


def _try_to_write(descriptor: int, data: bytes) -> None:
    try:
        os.write(descriptor, data)
    except OSError:
        pass  # The server has gone, or the disk is full. Neither must end the launcher.
