"""A sandbox's user, network, host name and IPC namespaces. They are made first, and joined last."""

from __future__ import annotations

import _socket
import fcntl
import os
import resource
import sys

from sandkeeper_guest.launcher import user_namespace
from sandkeeper_guest.runtime import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.launcher.plan import NamespacePlan

_NEW_CGROUP, _NEW_UTS_IPC_NET = 0x02000000, 0x04000000 | 0x08000000 | 0x40000000
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 0x1


def make(plan: NamespacePlan) -> list[int]:
    kinds, max_tasks = ("user", "net", "uts", "ipc"), plan["max_tasks"]
    if max_tasks and len(plan["uids"]) > 1:
        return user_namespace.made_by(lambda: _enter_nested(plan, max_tasks), kinds)
    return user_namespace.made_by(lambda: _enter(plan), kinds, (plan["uids"], plan["gids"]))


def join(namespaces: list[int], plan: NamespacePlan) -> None:
    """The mounts stay with the outer user namespace, where nothing in the sandbox has any say."""
    for namespace in namespaces:
        libc.call("setns", namespace, 0)
        os.close(namespace)
    libc.call("unshare", _NEW_CGROUP)
    if plan["max_tasks"]:
        lower_limit(resource.RLIMIT_NPROC, plan["max_tasks"])


def lower_limit(kind: int, value: int) -> None:
    most = resource.getrlimit(kind)[1]
    value = value if most == resource.RLIM_INFINITY else min(value, most)
    resource.setrlimit(kind, (value, value))


def _enter(plan: NamespacePlan) -> None:
    user_namespace.enter_unmapped()
    _make_the_others(plan)


def _enter_nested(plan: NamespacePlan, max_tasks: int) -> None:
    """RLIMIT_NPROC counts each uid's processes apart. But the limit that a namespace's maker had bounds all
    of that namespace's together, so several ids take a second namespace inside the first."""
    uids, gids = plan["uids"], plan["gids"]
    user_namespace.enter(uids, gids)
    lower_limit(resource.RLIMIT_NPROC, max_tasks)
    user_namespace.become(0)
    libc.prctl(libc.PR_SET_DUMPABLE, 1)
    same_uids, same_gids = ([(first, first, count) for first, _, count in ids] for ids in (uids, gids))
    user_namespace.enter(same_uids, same_gids)
    _make_the_others(plan)


def _make_the_others(plan: NamespacePlan) -> None:
    libc.call("unshare", _NEW_UTS_IPC_NET)
    libc.write_setting("/proc/sys/user/max_user_namespaces", 0)
    _socket.sethostname(plan["hostname"])
    request = b"lo".ljust(16, b"\0") + _INTERFACE_UP.to_bytes(2, sys.byteorder)
    fcntl.ioctl(_socket.socket(_socket.AF_INET), _SET_INTERFACE_FLAGS, request.ljust(40, b"\0"))
