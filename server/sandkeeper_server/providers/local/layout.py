"""What a sandbox's file system looks like, as plans that both launchers follow.

With the host's tools and one id, its own files are its root and the tools are mounted on that, read-only.
With many ids, the root lies over a skeleton and the tool directories take writes. With an image, the root
lies over the image's layers.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sandkeeper_guest.launcher import root_files, stage
from sandkeeper_server.providers.guest_bundle import STATE_DIRECTORY
from sandkeeper_server.providers.local.identity import HOME, NETWORK_FILES
from sandkeeper_server.providers.local.launch import Launch
from sandkeeper_server.providers.local.view import RUNTIME, SPECIAL, WORKSPACE, View

if TYPE_CHECKING:
    from sandkeeper_guest.launcher.plan import Entry, Ids, Mount, MountKind, RootPlan

IN_MEMORY = ("/dev/shm", "/run")
"""The mounts whose size follows the memory limit."""

_SHARED = 0o1777
_APT_SETTINGS = "/etc/apt/apt.conf.d"
# What `lscpu`, browsers and language runtimes read to learn about processors and memory.
_FROM_SYS = [
    path
    for path in ("/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/kernel/mm/transparent_hugepage")
    if os.path.isdir(path)
]


def root_plan(launch: Launch, view: View, root: Ids, user: Ids, launcher: Ids) -> RootPlan:
    """The ids are those of the sandbox's root, of its default user, and of whoever follows the plan."""
    files = launch.root
    plan: RootPlan = {
        "top": str(files.top),
        "top_entry": (None, 0o755, root),
        "layers": list(map(str, files.layers)),
        "base": [],
        "tools": [],
        "owner": root,
        "furniture": {},
        "directories": list(map(str, SPECIAL)),
        "mount_points": [share["target"] for share in launch.sharing.shares],
        "links": {},
        "claim": False,
    }
    if launch.image_layers is not None:
        plan["base"] = [*launch.image_layers, stage.UNDER_IMAGES]
        plan["furniture"] = {"/etc": (None, 0o755, root)} | {
            f"/etc/{name}": (text.encode(), 0o644, root) for name, text in NETWORK_FILES.items()
        }
        if not launch.ids.many and any(
            root_files.is_real_directory(layer, _APT_SETTINGS) for layer in plan["base"]
        ):
            # Apt would download as its own user, whom one id cannot become.
            plan["furniture"] |= dict.fromkeys(("/etc/apt", _APT_SETTINGS), (None, 0o755, root))
            plan["furniture"][f"{_APT_SETTINGS}/00sandkeeper"] = b'APT::Sandbox::User "root";\n', 0o644, root
        return plan
    plan["furniture"] = furniture(root, user)
    if launch.ids.many:
        plan["base"], plan["tools"] = [stage.SKELETON], list(map(str, view.writable))
        plan["directories"] += map(str, (*view.writable, *view.directories_for_read_only, STATE_DIRECTORY))
        plan["links"] = {str(path): target for path, target in view.links.items()}
        if not files.origin.many_ids:
            plan["claim"] = True
            plan["directories"] += ["/etc", "/home"]
    else:
        plan["furniture"] |= dict.fromkeys(
            ("/mnt", "/opt", "/srv", "/var/cache", "/var/log"), (None, 0o755, user)
        )
        plan["directories"] += map(str, view.binds_for_one_id)
        plan["directories"] += plan["mount_points"]  # Bubblewrap could not make them under this root.
        plan["links"] = {str(path): target for path, target in view.links_for_one_id.items()}
        # Against accidents such as `rm -rf /*`, which would take /workspace and /tmp themselves. Only a
        # server that is root can also keep a sandbox from changing the mode back.
        plan["top_entry"] = None, 0o555, launcher
    return plan


def furniture(root: Ids, user: Ids) -> dict[str, Entry]:
    """What a new sandbox with the host's tools has among its own files."""
    return {
        WORKSPACE: (None, 0o755, user),
        "/home": (None, 0o755, root),
        HOME: (None, 0o755, user),
        "/tmp": (None, _SHARED, root),
        "/var": (None, 0o755, root),
        "/var/tmp": (None, _SHARED, root),
        "/var/run": ("/run", 0, root),
        "/var/lock": ("/run/lock", 0, root),
        "/var/lib": (None, 0o755, root),
        STATE_DIRECTORY: (None, 0o700, root),
    }


def mounts(launch: Launch, view: View) -> list[Mount]:
    """What is mounted on the root, in order."""
    steps = [
        _step("proc", "/proc"),
        _step("dev", "/dev"),
        *(_step("tmpfs", path, size=launch.limits.tmpfs_bytes, mode=_SHARED) for path in IN_MEMORY),
        _step("directory", "/run/lock", mode=_SHARED),
        _step("tmpfs", "/sys"),
        _step("bind", RUNTIME, source=launch.runtime) if launch.runtime else _step("tmpfs", RUNTIME),
    ]
    steps += (_step("bind", path, source=path) for path in _FROM_SYS)
    steps += (_step("bind", inside, source=source) for inside, source in launch.cgroup.shown_inside.items())
    hidden: Sequence[Path] = ()
    if launch.image_layers is None:
        # PostgreSQL as distributions build it puts its socket there, and does not make the directory.
        steps.append(_step("directory", "/run/postgresql", mode=_SHARED))
        binds = (view.read_only if launch.ids.many else view.binds_for_one_id) | view.runtime
        if not launch.ids.many:
            # The host may have removed a JDK since the server started.
            binds |= {path: copy for path, copy in view.java_binds.items() if os.path.exists(path)}
        steps += (_step("bind", inside, source=source) for inside, source in binds.items())
        hidden = view.hidden
    steps += (_step("tmpfs", path) for path in hidden)
    return steps + [_step("read-only", path) for path in ("/dev", "/sys", *map(str, (RUNTIME, *hidden)))]


def _step(
    kind: MountKind, target: Path | str, *, source: Path | str = "", size: int = 4096, mode: int = 0o755
) -> Mount:
    return {"kind": kind, "target": str(target), "source": str(source), "size": size, "mode": mode}
