"""The `sudo` that people run. It has no privilege, and stands in for the command until that ends."""

from __future__ import annotations

import _signal as signal
import _socket
import os
import resource
import select
import sys

from sandkeeper_guest.runtime.descendants import TAG_VARIABLE
from sandkeeper_guest.sudo import arguments, messages
from sandkeeper_guest.sudo.signals import SignalQueue
from sandkeeper_guest.sudo.terminal import Terminal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from sandkeeper_guest.sudo.messages import Options

_FORWARDED = [
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGTSTP,
]
_GUEST_PID = 1
_KINDS_OF_LIMIT = 16


class _Refused(Exception):
    pass


def main() -> None:
    """The first two arguments are the service's socket, and what to tell a caller who is refused."""
    socket_path, refusal, *words = sys.argv[1:]
    try:
        options = arguments.parse(words)
    except arguments.UsageError as error:
        _fail(f"{error}\n{arguments.USAGE.rstrip()}")
    if options.action == "help":
        print(arguments.HELP, end="")
    elif options.action == "version":
        print("Sudo version 1.9 (Sandkeeper's own command, with the usual options)")
    elif options.action != "forget":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            _run(options, socket_path)
        except _Refused:
            _fail(refusal)
        except EOFError:
            _fail("the process that watched the command has been killed")
        except OSError as error:
            _fail(f"cannot reach the sandbox's guest: {error.strerror}")


def _run(options: Options, socket_path: str) -> NoReturn:
    while (spare := os.open("/dev/null", os.O_RDWR)) <= 2:
        pass  # It takes the place of a standard descriptor that the caller has closed.
    os.close(spare)
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(socket_path)
    except PermissionError:
        raise _Refused from None
    if messages.receive(connection)[0] == messages.BUSY:
        _fail("the sandbox has no room for another process, or too many run under sudo already")
    if options.background:
        if os.fork():
            os._exit(0)
        os.setpgid(0, 0)
    terminal = None if options.background else _open_terminal()
    ignored = [number for number in _FORWARDED if signal.getsignal(number) == signal.SIG_IGN]
    signals = SignalQueue([*_FORWARDED, signal.SIGWINCH])
    descriptors = [0, 1, 2, os.open("/proc/self/cwd", os.O_PATH)]
    try:
        if terminal:
            # In a pipeline, another program may want the keys. The command gets them once it tries to read.
            if terminal.is_callers(0) and terminal.is_callers(1):
                terminal.capture()
            descriptors[:3] = (terminal.inner if terminal.is_callers(fd) else fd for fd in (0, 1, 2))
            descriptors.append(terminal.inner)
        request = messages.Request(
            options=options,
            env=_environment(),
            umask=os.umask(0),
            soft_limits=_soft_limits(),
            ignored_signals=ignored,
            foreground=bool(terminal and terminal.captured),
        )
        messages.send_request(connection, request, descriptors)
        kind, number = _attend(connection, signals, terminal)
    finally:
        if terminal:
            terminal.finish()
    if kind == messages.KILLED:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _raise(number)
    os._exit(128 + number if kind == messages.KILLED else number)


def _attend(connection: _socket.socket, signals: SignalQueue, terminal: Terminal | None) -> tuple[int, int]:
    """Relay until the command has ended, and return the message that says how."""
    started = False
    while True:
        readers, writers = terminal.waits_for() if terminal else ([], [])
        readable, _, _ = select.select([signals.fd, connection.fileno(), *readers], writers, [])
        for number, sender in signals.take():
            if number == signal.SIGWINCH:
                if terminal:
                    terminal.copy_size()
            # The guest signals the command itself, but where tags are variables it may not find it.
            elif sender != _GUEST_PID or not started or TAG_VARIABLE:
                messages.send(connection, messages.SIGNAL, number)
        if terminal:
            terminal.relay(readable)
        if connection.fileno() in readable:
            kind, number = messages.receive(connection)
            if kind == messages.STARTED:
                started = True
            elif kind == messages.REFUSED:
                raise _Refused
            elif kind != messages.STOPPED:
                return kind, number
            elif terminal or number != signal.SIGSTOP:
                _stop_with_command(number, terminal)
                messages.send(connection, messages.RESUME, bool(terminal and terminal.captured))


def _stop_with_command(number: int, terminal: Terminal | None) -> None:
    """Returns when the command should go on. One that only wants the terminal gets it at once if it may."""
    if terminal is None:
        _raise(number)
        return
    wants_terminal = terminal.captured or number in (signal.SIGTTIN, signal.SIGTTOU)
    if number not in (signal.SIGTTIN, signal.SIGTTOU) or not terminal.in_foreground:
        # The caller's terminal did not see a captured Ctrl-Z, so the rest of the job has yet to stop.
        whole_job = terminal.captured
        terminal.finish()
        _raise(signal.SIGTSTP if number == signal.SIGSTOP else number, whole_job=whole_job)
        terminal.copy_size()
        if wants_terminal and not terminal.in_foreground:
            # A job whose shell has gone cannot be stopped, and must not spin.
            select.select([], [], [], 0.1)
    if wants_terminal:
        terminal.capture()


def _raise(number: int, *, whole_job: bool = False) -> None:
    """Let the signal do to this process what it did to the command."""
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(0 if whole_job else os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _open_terminal() -> Terminal | None:
    try:
        return Terminal()
    except OSError:
        return None


def _environment() -> dict[str, str]:
    """As it was before Python added to it. The loader's variables are this program's, and not passed on."""
    with open("/proc/self/environ", "rb") as file:
        entries = (entry.partition("=") for entry in os.fsdecode(file.read()).split("\0"))
    return {name: value for name, equals, value in entries if name and equals and not name.startswith("LD_")}


def _soft_limits() -> list[tuple[int, int]]:
    limits = []
    for limit in range(_KINDS_OF_LIMIT):
        try:
            limits.append((limit, resource.getrlimit(limit)[0]))
        except (OSError, ValueError):
            pass
    return limits


def _fail(message: str) -> NoReturn:
    try:
        os.write(2, os.fsencode(f"sudo: {message}\n"))
    finally:
        os._exit(1)
