"""Turns a fork of the launcher, the first process of new PID and mount namespaces, into a sandbox's guest."""

from __future__ import annotations

import _socket
import fcntl
import marshal
import os
import resource
import sys

from sandkeeper_guest import boot
from sandkeeper_guest.launcher import mounts, privileges, root_files, stage, user_namespace
from sandkeeper_guest.runtime import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from sandkeeper_guest.launcher.plan import Ids, Mount, RootPlan, SandboxPlan

_NEW_CGROUP_UTS_IPC_NET = 0x02000000 | 0x04000000 | 0x08000000 | 0x40000000
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 0x1
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
# Positions in /proc/PID/stat, counted from the field after the name.
_ARGUMENTS_START, _ARGUMENTS_END = 45, 46


def become_guest(exchange: int, listener: int, output: int) -> NoReturn:
    """The server sends the plan only once it has recorded this process, so it can lose track of none."""
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        low, high = sorted((exchange, listener))
        for first, end in (
            (3, low),
            (low + 1, high),
            (high + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[1]),
        ):
            os.closerange(first, end)
        with open(exchange, "rb") as file:
            plan: SandboxPlan = marshal.loads(file.read())
        _isolate(plan)
        if listener != plan["listener"]:
            os.dup2(listener, plan["listener"])
            os.close(listener)
        sys.argv[1:] = plan["arguments"]
        boot.main()
    except OSError as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _isolate(plan: SandboxPlan) -> None:
    os.setsid()
    _show_as(plan["label"])
    for entrance in plan["cgroups"]:
        libc.write_setting(entrance, 0)
    _mount_root(plan["root"], plan["privileged"])
    for mount in plan["mounts"]:
        _mount(mount, plan["root"]["owner"])
    mounts.change_root(stage.ROOT)

    # Through /proc, the sandbox's root could change the guest's OOM score and the namespaces' settings.
    # What is still to be written there goes through descriptors from before they were covered.
    own, settings = (os.open(path, os.O_PATH) for path in ("/proc/1", "/proc/sys"))
    for path in ("/proc/1", "/proc/sys"):
        mounts.bind_read_only(path, path)
    # The mounts stay with the outer user namespace, where nothing in the sandbox has any say.
    _enter_user_namespace(plan, f"/proc/self/fd/{own}")
    libc.call("unshare", _NEW_CGROUP_UTS_IPC_NET)
    libc.write_setting(f"/proc/self/fd/{settings}/user/max_user_namespaces", 0)
    os.close(own)
    os.close(settings)
    _socket.sethostname(plan["hostname"])
    _raise_loopback()

    user_namespace.become(plan["guest_id"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _lower_limit(resource.RLIMIT_FSIZE, plan["max_file_bytes"])
    privileges.keep_only(plan["capabilities"])
    libc.add_seccomp_filter(plan["seccomp"])


def _show_as(label: str) -> None:
    """Overwrite the launcher's command line, which is longer."""
    with open("/proc/self/stat", "rb", buffering=0) as file:
        fields = file.read().rpartition(b")")[2].split()
    start, end = int(fields[_ARGUMENTS_START]), int(fields[_ARGUMENTS_END])
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), f"sandkeeper\0{label}".encode().ljust(end - start, b"\0"), start)


def _mount_root(root: RootPlan, privileged: bool) -> None:
    """An overlay's layers each lie on one mount, so each tool directory takes an overlay of its own."""
    root_files.prepare(root)
    top, layers = root["top"], root["layers"]
    if not layers and not root["base"]:
        mounts.mount(top, stage.ROOT, "", mounts.BIND)
        mounts.ignore_set_id_and_devices(stage.ROOT)
        return
    marks = "xino=auto" if privileged else "userxattr"
    # These come first: the kernel complains of an upper directory inside one that is in use.
    for number, path in enumerate(root["tools"]):
        place = stage.tool(number)
        lower = [layer + path for layer in layers if root_files.is_real_directory(layer, path)]
        lower += [f"{place}/directories", f"{place}/host"]
        options = f"{marks},redirect_dir=nofollow"
        mounts.overlay(f"{place}/mount", lower, options, top + path, _work_directory(top, f"work.{number}"))
    # Redirects let a directory of a lower layer be renamed. Only the host's root may have them.
    options = f"{marks},redirect_dir={'on' if privileged else 'nofollow'}"
    mounts.overlay(stage.ROOT, [*layers, *root["base"]], options, top, _work_directory(top, "work"))
    for number, path in enumerate(root["tools"]):
        mounts.move(f"{stage.tool(number)}/mount", stage.ROOT + path)


def _work_directory(top: str, name: str) -> str:
    path = os.path.join(os.path.dirname(top), name)
    os.makedirs(path, exist_ok=True)
    return path


def _mount(mount: Mount, owner: Ids) -> None:
    target = stage.ROOT + mount["target"]
    match mount["kind"]:
        case "bind":
            mounts.bind_read_only(mount["source"], target)
        case "tmpfs":
            mounts.tmpfs(target, f"size={mount['size']},mode={mount['mode']:o},uid={owner[0]},gid={owner[1]}")
        case "directory":
            root_files.make(target, (None, mount["mode"], owner))
        case "proc":
            mounts.mount("proc", target, "proc", mounts.NOSUID | mounts.NODEV | mounts.NOEXEC)
        case "dev":
            _mount_devices(target)
        case "read-only":
            mounts.make_read_only(target)


def _mount_devices(target: str) -> None:
    mounts.tmpfs(target, "size=4096,mode=755")
    for name in _DEVICES:
        os.mknod(f"{target}/{name}")
        mounts.mount(f"/dev/{name}", f"{target}/{name}", "", mounts.BIND)
    for name, destination in _DEVICE_LINKS.items():
        os.symlink(destination, f"{target}/{name}")
    os.mkdir(f"{target}/shm")
    os.mkdir(f"{target}/pts")
    options = "newinstance,ptmxmode=0666,mode=620"
    mounts.mount("devpts", f"{target}/pts", "devpts", mounts.NOSUID | mounts.NOEXEC, options)


def _enter_user_namespace(plan: SandboxPlan, process: str) -> None:
    """Without a cgroup, RLIMIT_NPROC bounds the processes, but it counts each uid's apart.

    The limit that a namespace's maker had bounds all of that namespace's together, so several ids take a
    second namespace inside the first.
    """
    uids, gids, max_tasks = plan["uids"], plan["gids"], plan["max_tasks"]
    user_namespace.enter(uids, gids, process)
    if max_tasks is None:
        return
    _lower_limit(resource.RLIMIT_NPROC, max_tasks)
    if len(uids) > 1:
        user_namespace.become(0)
        libc.prctl(libc.PR_SET_DUMPABLE, 1)
        same_uids, same_gids = ([(first, first, count) for first, _, count in ids] for ids in (uids, gids))
        user_namespace.enter(same_uids, same_gids, process)


def _lower_limit(kind: int, value: int) -> None:
    most = resource.getrlimit(kind)[1]
    value = value if most == resource.RLIM_INFINITY else min(value, most)
    resource.setrlimit(kind, (value, value))


def _raise_loopback() -> None:
    probe = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        request = b"lo".ljust(16, b"\0") + _INTERFACE_UP.to_bytes(2, sys.byteorder)
        fcntl.ioctl(probe, _SET_INTERFACE_FLAGS, request.ljust(40, b"\0"))
    finally:
        probe.close()
