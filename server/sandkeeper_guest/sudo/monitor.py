"""Runs one command for one client, in a child of the guest. Unlike the guest, it may block.

The monitor leads a process session, and the command has a process group in it. The command takes the client's
resource limits, among them the tag by which `runtime.descendants` finds it. The monitor has no tag, so it
outlives a kill and reports the status.
"""

from __future__ import annotations

import _signal as signal
import _socket
import errno
import fcntl
import os
import resource
import select
import termios

from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.runtime import users
from sandkeeper_guest.sudo import environment, messages
from sandkeeper_guest.sudo.signals import SignalQueue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from sandkeeper_guest.config import Config
    from sandkeeper_guest.runtime.users import User
    from sandkeeper_guest.sudo.messages import Options, Request

CONNECTION_FD = 3

_REQUEST_PATIENCE = 10
_MAX_COMMAND_CHARACTERS = 4096
# Terminals and `timeout` send these to a whole process group, where a command under real sudo would be too.
_FOR_THE_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGTSTP)


class _Failure(Exception):
    pass


def serve(config: Config) -> None:
    connection = _socket.socket(fileno=CONNECTION_FD)
    signal.alarm(_REQUEST_PATIENCE)
    text, descriptors, (uid, gid) = messages.ask_for_request(connection)
    if uid != 0 and not (config.sudo and uid == config.user.uid):
        messages.send(connection, messages.REFUSED)
        return
    request = messages.parse_request(text)
    signal.alarm(0)
    # Whatever is sent to every process of the sandbox, as at a stop, the command gets by itself.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    children = SignalQueue([signal.SIGCHLD])
    terminal = descriptors[4] if len(descriptors) > 4 else None
    if terminal is not None:
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    running, is_running = os.pipe()
    pid = os.fork()
    if pid == 0:
        _become_command(request, descriptors, terminal, config, f"{uid}:{gid}")
    # A reader must see the end of the output as soon as the command and the client have closed it.
    for fd in (is_running, *descriptors[:4]):
        os.close(fd)
    select.select([running, CONNECTION_FD], [], [])
    messages.send(connection, messages.STARTED)
    _watch(connection, pid, children, terminal)


def _watch(connection: _socket.socket, pid: int, children: SignalQueue, terminal: int | None) -> None:
    while True:
        ready, _, _ = select.select([children.fd, CONNECTION_FD], [], [])
        children.take()
        changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
        if changed and os.WIFSTOPPED(status):
            messages.send(connection, messages.STOPPED, os.WSTOPSIG(status))
        elif changed:
            # When the monitor exits, the foreground group gets SIGHUP. That must not be the command's jobs.
            _give_terminal(terminal, os.getpid())
            code = os.waitstatus_to_exitcode(status)
            messages.send(connection, messages.KILLED if code < 0 else messages.EXITED, abs(code))
            return
        if CONNECTION_FD in ready:
            try:
                kind, number = messages.receive(connection)
            except EOFError:
                _send(-pid, signal.SIGKILL)
                _send(pid, signal.SIGKILL)
                return
            if kind == messages.RESUME:
                _give_terminal(terminal, pid if number else os.getpid())
                _send(-pid, signal.SIGCONT)
            else:
                _send(-pid if number in _FOR_THE_GROUP else pid, number)


def _give_terminal(terminal: int | None, group: int) -> None:
    try:
        if terminal is not None:
            os.tcsetpgrp(terminal, group)
    except OSError:
        pass  # The terminal has been hung up, or the group has ended.


def _send(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except OSError:
        pass


def _become_command(
    request: Request, descriptors: list[int], terminal: int | None, config: Config, ids: str
) -> NoReturn:
    try:
        os.setpgid(0, 0)
        if request.foreground:
            _give_terminal(terminal, os.getpid())
        for standard in (0, 1, 2):
            os.dup2(descriptors[standard], standard)
        os.fchdir(descriptors[3])
        for fd in (CONNECTION_FD, *descriptors):
            os.set_inheritable(fd, False)
        _run(request, terminal, config, users.find(ids))
        os._exit(0)
    except (_Failure, OSError, ValueError) as error:
        os.write(2, os.fsencode(f"sudo: {error}\n"))
    finally:
        os._exit(1)


def _run(request: Request, terminal: int | None, config: Config, caller: User) -> None:
    """Returns only if there is nothing to run."""
    options = request.options
    target = _target(options, caller)
    sandbox_env = environment.passed_on(config, target)
    env = environment.for_command(options, request.env, sandbox_env, caller, target)
    if options.action == "validate":
        return
    if options.action == "list" and not options.argv:
        rights = f"User {caller.name} may run the following commands on {os.uname().nodename}:\n"
        os.write(1, os.fsencode(f"{rights}    (ALL : ALL) NOPASSWD: ALL\n"))
        return
    argv = options.argv
    if options.login or options.shell:
        callers = "/bin/sh" if caller.shell.endswith(("/nologin", "/false")) else caller.shell
        shell = target.shell if options.login else request.env.get("SHELL") or callers
        argv = [shell, "-c", " ".join(map(_escaped, argv))] if argv else [shell]
    if terminal is not None:
        target.take_ownership(terminal)
    if not target.is_guest or len(target.groups) > 1:
        os.setgroups(target.groups)
    target.become()
    _enter_directory(options, target)
    program = _find(argv[0], f"{env['PATH']}:{sandbox_env['PATH']}")
    command = " ".join((program, *argv[1:]))
    if options.action == "list":
        os.write(1, os.fsencode(f"{command}\n"))
        return
    env["SUDO_COMMAND"] = command[:_MAX_COMMAND_CHARACTERS]
    if options.login:
        argv[0] = f"-{os.path.basename(program)}"
    _inherit(request)
    _execute(program, argv, env)


def _target(options: Options, caller: User) -> User:
    name = options.user.removeprefix("#") or (str(caller.uid) if options.group else "0")
    try:
        target = users.find(name)
    except GuestError:
        raise _Failure(f"unknown user {options.user}") from None
    if options.group:
        try:
            target.gid = users.find(f"0:{options.group.removeprefix('#')}").gid
        except GuestError:
            raise _Failure(f"unknown group {options.group}") from None
    groups = users.find(str(caller.uid)).groups if options.preserve_groups else target.groups
    target.groups = sorted({target.gid, *groups})
    return target


def _escaped(word: str) -> str:
    """For the shell of -i and -s. As with real sudo, that shell expands variables."""
    return "".join(c if c.isalnum() or c in "_-$" or not c.isascii() else f"\\{c}" for c in word) or "''"


def _enter_directory(options: Options, target: User) -> None:
    directory = options.directory or (target.home if options.login else "")
    if directory == "~" or directory.startswith("~/"):
        directory = target.home + directory[1:]
    try:
        if directory:
            os.chdir(directory)
    except OSError as error:
        problem = f"unable to change directory to {directory}: {error.strerror}"
        if options.directory:
            raise _Failure(problem) from None
        os.write(2, os.fsencode(f"sudo: {problem}\n"))


def _find(name: str, search_path: str) -> str:
    for path in [name] if "/" in name else [os.path.join(entry, name) for entry in search_path.split(":")]:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    if "/" in name and os.path.isfile(name):
        raise _Failure(f"{name}: Permission denied")
    raise _Failure(f"{name}: command not found")


def _inherit(request: Request) -> None:
    """What a child of the client would have inherited. As on Debian, root's files are not made shared."""
    os.umask(request.umask | 0o022)
    for limit, soft in request.soft_limits:
        try:
            resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))
        except (OSError, ValueError):
            pass
    for number in request.ignored_signals:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _execute(program: str, argv: list[str], env: dict[str, str]) -> NoReturn:
    try:
        os.execve(program, argv, env)
    except OSError as error:
        if error.errno == errno.ENOEXEC:
            os.execve("/bin/sh", ["sh", program, *argv[1:]], env)
        raise _Failure(f"unable to execute {program}: {error.strerror}") from None
