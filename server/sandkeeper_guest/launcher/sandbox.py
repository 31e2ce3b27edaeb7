"""Turns a fork of the launcher, the first process of new PID and mount namespaces, into a sandbox's guest."""

from __future__ import annotations

import _socket
import errno
import os
import resource
import sys

from sandkeeper_guest import boot
from sandkeeper_guest.launcher import (
    mounts,
    namespaces,
    privileges,
    root_files,
    shares,
    stage,
    user_namespace,
)
from sandkeeper_guest.launcher.exchange import DONE, NO_ROOM, receive_plan, report
from sandkeeper_guest.runtime import libc, loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from sandkeeper_guest.launcher.plan import GuestPlan, Ids, MachinePlan, Mount, NamespacePlan, RootPlan

# ENOSPC is how the kernel says that it allows no more namespaces or mounts.
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)
_MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS = 4096, 4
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


def become_guest(launcher: _socket.socket, shared: NamespacePlan) -> NoReturn:
    """Do what needs no plan, and then wait to be given a sandbox. If none comes, end."""
    try:
        os.closerange(3, launcher.fileno())
        os.closerange(launcher.fileno() + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        prepared = _prepare(shared)
        exchange, listener, output = receive_descriptors(launcher)[1]
        launcher.close()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        server = _socket.socket(fileno=exchange)
        # The server sends a plan only once it has recorded this process, so it can lose track of none.
        machine: MachinePlan = receive_plan(server)
        made = _report_namespaces(server, prepared)
        _build(machine, shared)
        report(server, DONE)
        guest: GuestPlan = receive_plan(server)
        server.close()
        if guest["label"] != machine["label"]:
            _show_as(guest["label"])
        _confine(guest, shared, made)
        sys.argv[1:] = ["--listen-fd", str(listener), *guest["arguments"]]
        boot.main()
    except OSError as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def receive_descriptors(sender: _socket.socket) -> tuple[bytes, list[int]]:
    message, ancillary, _, _ = sender.recvmsg(_MAX_MESSAGE_BYTES, _socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS))
    return message, [fd for _, _, data in ancillary for fd in memoryview(data).cast("i")]


def _report_namespaces(server: _socket.socket, prepared: loop.Future[list[int]]) -> list[int]:
    try:
        made = prepared.result()
    except OSError as error:
        if error.errno in _SHORTAGES:
            report(server, NO_ROOM)
        raise
    report(server, DONE)
    return made


def _prepare(shared: NamespacePlan) -> loop.Future[list[int]]:
    """A failure is kept for the sandbox that this process is given, whose boot output then shows it."""
    prepared: loop.Future[list[int]] = loop.Future()
    try:
        os.setsid()
        mounts.mount("proc", "/proc", "proc", mounts.NOSUID | mounts.NODEV | mounts.NOEXEC)
        _mount_devices(stage.DEVICES)
        prepared.resolve(namespaces.make(shared))
    except OSError as error:
        prepared.fail(error)
    return prepared


def _build(plan: MachinePlan, shared: NamespacePlan) -> None:
    _show_as(plan["label"])
    for entrance in plan["cgroups"]:
        libc.write_setting(entrance, 0)
    _mount_root(plan["root"], plan["privileged"])
    for mount in plan["mounts"]:
        _mount(mount, plan["root"]["owner"])
    trees = list(map(shares.detach, plan["shares"]))
    mounts.change_root(stage.ROOT)
    for share, tree in zip(plan["shares"], trees, strict=True):
        shares.attach(share, tree, plan["user"], shared)


def _confine(plan: GuestPlan, shared: NamespacePlan, made: list[int]) -> None:
    for target, size in plan["resized"].items():
        mounts.resize_tmpfs(target, size)
    # Through these, the sandbox's root could change the guest's OOM score and its namespaces' settings.
    for path in ("/proc/1", "/proc/sys"):
        mounts.bind_read_only(path, path)
    namespaces.join(made, shared)
    user_namespace.become(plan["guest_id"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    namespaces.lower_limit(resource.RLIMIT_FSIZE, plan["max_file_bytes"])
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
    # The layers lie on several file systems. Without xino, a file would have another device than its
    # directory, and a directory's inode number could change, which `du -x` and `tar` do not expect.
    shared = "xino=on" if privileged else "xino=on,userxattr"
    # These come first: the kernel complains of an upper directory inside one that is in use.
    for number, path in enumerate(root["tools"]):
        place = stage.tool(number)
        beneath = (*layers, *root["base"])
        lower = [layer + path for layer in beneath if root_files.is_real_directory(layer, path)]
        lower += [f"{place}/directories", f"{place}/host"]
        options = f"{shared},redirect_dir=nofollow"
        mounts.overlay(f"{place}/mount", lower, options, top + path, _work_directory(top, f"work.{number}"))
    # Redirects let a directory of a lower layer be renamed. Only the host's root may have them.
    options = f"{shared},redirect_dir={'on' if privileged else 'nofollow'}"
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
            if not _is_replaced(target, mount["source"]):
                mounts.bind_read_only(mount["source"], target)
        case "tmpfs":
            mounts.tmpfs(target, f"size={mount['size']},mode={mount['mode']:o},uid={owner[0]},gid={owner[1]}")
        case "directory":
            root_files.make(target, (None, mount["mode"], owner))
        case "proc":
            mounts.bind("/proc", target)
        case "dev":
            mounts.move(stage.DEVICES, target)
        case "read-only":
            mounts.make_read_only(target)


def _is_replaced(target: str, source: str) -> bool:
    """Whether the sandbox put a link or a directory in a file's place, while nothing was mounted there."""
    return not os.path.isdir(source) and (os.path.islink(target) or os.path.isdir(target))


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
