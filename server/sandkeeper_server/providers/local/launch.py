"""What it takes to start one guest, whichever way it is started."""

from __future__ import annotations

import platform
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from sandkeeper_server.providers.id_map import IdMap
from sandkeeper_server.providers.local import seccomp
from sandkeeper_server.providers.local.cgroups import Cgroup
from sandkeeper_server.providers.local.limits import Limits
from sandkeeper_server.providers.local.processes import Process
from sandkeeper_server.providers.local.storage import RootFiles
from sandkeeper_server.spec import ProviderVolume

if TYPE_CHECKING:
    from sandkeeper_guest.launcher.plan import Share
    from sandkeeper_server.providers.images.store import Image


@dataclass(frozen=True)
class Sharing:
    """What a sandbox has from outside its own files."""

    shares: Sequence[Share] = ()
    user: str = ""
    """Its default user, who is given the host's directories. Empty is root."""
    written_volumes: Mapping[str, ProviderVolume] = field(default_factory=dict)
    """By id, those that it may write."""

    @property
    def writes_to_host(self) -> bool:
        return any(not (share["read_only"] or share["is_volume"]) for share in self.shares)


@dataclass(frozen=True)
class Launch:
    label: str
    """An argument of each process of the launch. Python ignores it; `ps` shows it."""
    arguments: Sequence[str]
    """The guest's own, but for its listening socket, which the launcher adds."""
    root: RootFiles
    image_layers: Sequence[str] | None
    """Topmost first. None for a sandbox that uses the host's tools."""
    ids: IdMap
    limits: Limits
    cgroup: Cgroup
    listener: int
    output: int
    status: int
    """JSON lines are written to this descriptor, the last with the exit code."""
    runtime: Path | None = None
    """For a sandbox from an image, the directory to show as /.sandkeeper."""
    sharing: Sharing = field(default_factory=Sharing)

    @property
    def max_file_bytes(self) -> int:
        """One limit holds for every file that a process writes, so it is the largest of them."""
        return max(
            [self.limits.disk_bytes, *(each.size_bytes for each in self.sharing.written_volumes.values())]
        )

    @property
    def seccomp(self) -> bytes:
        return seccomp.program(platform.machine(), writes_to_host=self.sharing.writes_to_host)

    @property
    def max_tasks(self) -> int | None:
        """For RLIMIT_NPROC, where that stands in for a cgroup. The guest is one of them."""
        is_needed = "pids" not in self.cgroup.directories and counts_processes_by_namespace()
        return self.limits.processes + 1 if is_needed else None


@dataclass(frozen=True)
class Started:
    guest: Process | None
    """None if it failed at once."""
    monitor: subprocess.Popen[bytes] | None = None
    """Bubblewrap's process outside the sandbox."""


class Launcher(Protocol):
    supervisors: int
    """How many of the processes in a sandbox's cgroup are not the caller's."""

    def start(self, launch: Launch, record: Callable[[Started], None]) -> None:
        """Calls `record` as soon as the processes are known. Blocks for milliseconds."""

    def close(self) -> None:
        """Sandboxes go on."""


def lower_directories(image: Image | None) -> list[str] | None:
    """For `Launch.image_layers`."""
    return [str(layer) for layer in reversed(image.layers)] if image else None


def counts_processes_by_namespace() -> bool:
    """Whether RLIMIT_NPROC applies to each user namespace, as it does since Linux 5.14."""
    major, minor = platform.release().replace("-", ".").split(".")[:2]
    return (int(major), int(minor)) >= (5, 14)
