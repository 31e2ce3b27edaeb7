"""Forks a sandbox for each request, and writes down how each one ended.

A request is one byte with four descriptors: a socket for the rest of the exchange, the guest's listening
socket, and the files for its output and its exit code. The answer is the launcher's pid and the fork's.
"""

from __future__ import annotations

import _socket
import gc
import os
import resource
import select
import sys

from sandkeeper_guest.launcher import sandbox, stage
from sandkeeper_guest.runtime import libc

DESCRIPTORS = 4
FORKS_EACH = 256
"""Forks share their parent's address layout, so after this many a new process takes the requests."""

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
        for name in modules.read().split():
            try:
                __import__(name)
            except ImportError:
                if name.startswith("sandkeeper_guest"):
                    raise  # The others may be missing, as `lzma` is from some Pythons.
    sys.meta_path.clear()
    # Otherwise each guest's collector would write to every object, and so copy the pages that all share.
    gc.freeze()


class _Forker:
    def __init__(self, requests: _socket.socket) -> None:
        self._requests = requests
        self._forks = 0
        self._children: dict[int, tuple[int, int]] = {}
        """By pidfd, each one's pid and the file for its exit code."""
        self._poll = select.poll()
        self._poll.register(requests, select.POLLIN)
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._open_files[1], self._open_files[1]))

    def run(self) -> None:
        """Until no more requests can come and the last of its sandboxes has ended."""
        while self._requests.fileno() != -1 or self._children:
            for handle, _ in self._poll.poll():
                if handle in self._children:
                    self._reap(handle)
                else:
                    self._take_request()

    def _take_request(self) -> None:
        message, ancillary, _, _ = self._requests.recvmsg(1, _socket.CMSG_SPACE(4 * DESCRIPTORS))
        if not message:
            self._take_no_more()
            return
        exchange, listener, output, status = memoryview(ancillary[0][2]).cast("i")
        try:
            answer = f"{os.getpid()} {self._fork(exchange, listener, output, status)}"
        except OSError as error:
            os.close(status)
            answer = f"error {error.errno}"
        try:
            os.write(exchange, answer.encode())
        except OSError:
            pass  # The server has gone, and the fork ends when it finds no plan.
        for handle in (exchange, listener, output):
            os.close(handle)
        self._forks += 1
        if self._forks >= FORKS_EACH:
            self._hand_over()

    def _fork(self, exchange: int, listener: int, output: int, status: int) -> int:
        # `os.fork` cannot put its child in a new PID namespace without putting all later ones there too.
        flags = libc.CLONE_NEWPID | libc.CLONE_NEWNS | _SIGCHLD
        if not (pid := libc.call("syscall", _CLONE[os.uname().machine], flags, None, None, None, None)):
            resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)
            sandbox.become_guest(exchange, listener, output)
        handle = libc.pidfd_open(pid)
        self._children[handle] = pid, status
        self._poll.register(handle, select.POLLIN)
        return pid

    def _reap(self, handle: int) -> None:
        """The exit code is written first, so that it can be read once the process is gone."""
        pid, status = self._children.pop(handle)
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        assert ended is not None
        code = ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status
        try:
            os.write(status, b'\n{"exit-code": %d}\n' % code)
        except OSError:
            pass  # The disk is full, and the sandbox has ended all the same.
        os.waitpid(pid, 0)
        self._poll.unregister(handle)
        os.close(handle)
        os.close(status)

    def _hand_over(self) -> None:
        try:
            successor = os.fork()
        except OSError:
            return  # It is tried again after the next request.
        if not successor:
            try:
                for handle, (_, status) in self._children.items():
                    os.close(handle)
                    os.close(status)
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
