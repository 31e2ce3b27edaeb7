"""The program that Modal runs in a sandbox, as root. It can import nothing of the server.

    boot GUEST...   run the guest, as PID 1 of a nested PID namespace
    usage           print CPU seconds, bytes of memory and the number of processes

The guest is in the directory `guest` beside this file. `usage` runs from the copy that the sandbox was first
created with, so its output, and the paths below, must never change.
"""

import ctypes
import os
import socket
import sys

RUNTIME = "/.sandkeeper"
SOCKET_DIRECTORY = "/dev/sandkeeper"
SOCKET = f"{SOCKET_DIRECTORY}/guest"
LISTEN_FD = 3

_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWPID = 0x20000, 0x10000000, 0x20000000
_MS_RDONLY, _MS_NOSUID_NODEV, _MS_REMOUNT = 0x1, 0x6, 0x20
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_PR_CAPBSET_DROP, _CAPABILITY_VERSION_3 = 24, 0x20080522
_CAP_SYS_PTRACE, _CAP_SYS_ADMIN = 19, 21


def boot(guest: list[str]) -> None:
    """Commands run as root too, so only a namespace keeps them from killing the guest or its relays."""
    try:
        _call("unshare", _CLONE_NEWPID)
    except PermissionError:
        _enter_user_namespace()
        _call("unshare", _CLONE_NEWPID)
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        sys.exit(code if code >= 0 else 128 - code)
    _listen()
    _call("unshare", _CLONE_NEWNS)
    try:
        _hide_own_files()
    except OSError as error:
        # Older versions of gVisor lack these mounts. A root command can then break its own sandbox.
        print(f"commands can reach {RUNTIME} and {SOCKET_DIRECTORY}: {error}", file=sys.stderr, flush=True)
    _mount("proc", "/proc", "proc", _MS_NOSUID_NODEV)
    _keep_run_in_memory()
    _drop_signals_to_init()
    # With either of these, a command could undo the mounts or trace the guest.
    _drop_capabilities(_CAP_SYS_ADMIN, _CAP_SYS_PTRACE)
    os.execv(guest[0], guest)


def _enter_user_namespace() -> None:
    """Modal's root lacks CAP_SYS_ADMIN, and has it only in a user namespace. Every id stays what it was.

    Only a process outside the namespace may map more than its own id, so a child stays behind to do that.
    """
    entering, (wait, entered) = os.getpid(), os.pipe()
    if not (mapper := os.fork()):
        os.close(entered)
        os.read(wait, 1)
        for name in ("uid_map", "gid_map"):
            with open(f"/proc/self/{name}") as own:
                ranges = [f"{first} {first} {count}\n" for first, _, count in map(str.split, own)]
            with open(f"/proc/{entering}/{name}", "w") as new:
                new.write("".join(ranges))
        os._exit(0)
    _call("unshare", _CLONE_NEWUSER)
    os.close(entered)
    os.close(wait)
    if os.waitpid(mapper, 0)[1]:
        sys.exit("cannot map the users into the sandbox's user namespace")


def _listen() -> None:
    os.makedirs(SOCKET_DIRECTORY, 0o700, exist_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SOCKET)
    listener.listen()
    os.dup2(listener.detach(), LISTEN_FD)
    os.set_inheritable(LISTEN_FD, True)


def _hide_own_files() -> None:
    """Relays start outside this mount namespace, and so still see the socket."""
    _mount("none", "/", "", _MS_REC | _MS_PRIVATE)
    _mount("tmpfs", SOCKET_DIRECTORY, "tmpfs", _MS_RDONLY)
    _mount(RUNTIME, RUNTIME, "", _MS_BIND | _MS_REC)
    _mount("none", RUNTIME, "", _MS_BIND | _MS_REMOUNT | _MS_RDONLY | _MS_NOSUID_NODEV)


def _keep_run_in_memory() -> None:
    """The guest's working files must stay out of snapshots. Daemons expect the image's directories there."""
    os.makedirs("/run", exist_ok=True)
    directories = [(path, os.stat(path)) for path, _, _ in os.walk("/run")]
    _mount("tmpfs", "/run", "tmpfs", _MS_NOSUID_NODEV)
    for path, status in directories:
        os.makedirs(path, exist_ok=True)
        os.chown(path, status.st_uid, status.st_gid)
        os.chmod(path, status.st_mode)


def _drop_signals_to_init() -> None:
    """The guest can do this itself only under no_new_privs, which would break sudo."""
    sys.path.insert(0, f"{os.path.dirname(__file__)}/guest")
    from sandkeeper_guest.runtime.protection import filter_calls_aimed_at_init

    filter_calls_aimed_at_init()


def _drop_capabilities(*capabilities: int) -> None:
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    for capability in capabilities:
        _call("prctl", _PR_CAPBSET_DROP, ctypes.c_ulong(capability), None, None, None)
        for index in range(3):  # Effective, permitted and inheritable.
            sets[index] &= ~(1 << capability)
    _call("capset", header, sets)


def _mount(source: str, target: str, kind: str, flags: int) -> None:
    _call("mount", source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), None)


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}{arguments}: {os.strerror(number)}")


def usage() -> None:
    ticks = pages = processes = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
        except OSError:
            continue
        ticks += sum(map(int, fields[11:15]))  # Its own time, and that of the children it has reaped.
        pages += int(fields[21])
        processes += 1
    print(ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"), processes)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["boot", *guest_argv]:
            boot(guest_argv)
        case ["usage"]:
            usage()
        case _:
            sys.exit(__doc__)
