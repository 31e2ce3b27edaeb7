"""Puts the guest out of the reach of the code that it runs."""

import _signal as signal
import errno
import os
import sys

from sandkeeper_guest.runtime import libc

_MS_NOSUID_NODEV_NOEXEC = 0xE
_MS_REC_SLAVE = 0x4000 | 0x80000

# By machine: its audit number, the calls that signal a process, and prlimit.
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, (62, 129, 200, 234, 297), 302),
    "aarch64": (0xC00000B7, (129, 130, 131, 138, 240), 261),
}


def protect() -> None:
    """The kernel drops any signal from inside a PID namespace that its PID 1 has no handler for.

    So the guest is PID 1, of a namespace of its own making if need be. Where it may not make one, it
    ignores all that can be ignored, and only SIGKILL or SIGSTOP from its own user can reach it.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
        signal.signal(number, signal.SIG_DFL)
    libc.prctl(libc.PR_SET_NAME, b"sandkeeper")
    # Processes of the same user can now neither trace the guest nor open its descriptors and memory.
    libc.prctl(libc.PR_SET_DUMPABLE, 0)
    if os.getpid() == 1 or _become_init():
        filter_calls_aimed_at_init()
        ignored = {signal.SIGPIPE, signal.SIGXFSZ}
    else:
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
        ignored = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


def filter_calls_aimed_at_init() -> None:
    """Close two gaps with seccomp: gVisor delivers signals to PID 1, and prlimit can starve it anywhere."""
    machine = _SYSTEM_CALLS.get(os.uname().machine)
    if machine is None:
        return
    audit_number, signalling, prlimit = machine
    load, jump_if_equal, finish = 0x20, 0x15, 0x06
    call_number, architecture, first_argument = 0, 4, 16
    allow, fail_with = 0x7FFF0000, 0x00050000
    # Each is (operation, instructions to skip if equal, to skip if not, operand).
    program = [(load, 0, 0, architecture), (jump_if_equal, 1, 0, audit_number), (finish, 0, 0, allow)]
    program.append((load, 0, 0, call_number))
    # A signal "fails" with error 0: it seems to be sent, as on Linux.
    for call, error in (*((call, 0) for call in signalling), (prlimit, errno.EPERM)):
        program += [(jump_if_equal, 0, 4, call), (load, 0, 0, first_argument), (jump_if_equal, 0, 1, 1)]
        program += [(finish, 0, 0, fail_with | error), (finish, 0, 0, allow)]
    program.append((finish, 0, 0, allow))
    code = b"".join(
        (operation | equal << 16 | unequal << 24 | operand << 32).to_bytes(8, sys.byteorder)
        for operation, equal, unequal, operand in program
    )
    try:
        libc.add_seccomp_filter(code)
    except OSError:
        pass  # It takes no_new_privs or CAP_SYS_ADMIN, and imposing the first is the provider's choice.


def _become_init() -> bool:
    """Go on as PID 1 of a new namespace. The first process stays behind, only to pass on the exit code."""
    # A trial in a child, because a process cannot take back a PID namespace that turns out to be useless.
    trial = os.fork()
    if trial == 0:
        try:
            _enter_namespace()
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(trial, 0)[1] != 0:
        return False
    _enter_namespace()
    return True


def _enter_namespace() -> None:
    libc.call("unshare", libc.CLONE_NEWPID)
    if init := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(init, 0)[1])
        os._exit(128 - code if code < 0 else code)
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    libc.call("unshare", libc.CLONE_NEWNS)
    libc.call("mount", None, b"/", None, _MS_REC_SLAVE, None)
    libc.call("mount", b"proc", b"/proc", b"proc", _MS_NOSUID_NODEV_NOEXEC, None)
