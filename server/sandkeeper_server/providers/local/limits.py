"""The limits that one instance runs under: those of its spec, or else the defaults."""

import os
from dataclasses import dataclass
from typing import Self

from sandkeeper_server.providers.local.settings import LocalSettings
from sandkeeper_server.spec import Resources

# The kernel refuses larger limits, which would mean nothing anyway.
_MAX_PROCESSES = 1 << 22
_MAX_BYTES = 1 << 60


@dataclass(frozen=True)
class Limits:
    memory_bytes: int
    cpus: float | None
    processes: int
    """Threads count too."""
    supervisors: int
    """Those of Sandkeeper's own processes that a cgroup counts on top."""
    disk_bytes: int

    @classmethod
    def of(cls, asked: Resources, settings: LocalSettings, supervisors: int = 2) -> Self:
        cpus = asked.cpus or settings.local_default_cpus
        processes = asked.max_processes or settings.local_default_processes
        return cls(
            memory_bytes=min(asked.memory_bytes or int(settings.local_default_memory), _MAX_BYTES),
            cpus=cpus and min(cpus, os.cpu_count() or cpus),
            processes=min(processes, _MAX_PROCESSES - supervisors),
            supervisors=supervisors,
            disk_bytes=min(asked.disk_bytes or int(settings.local_default_disk), _MAX_BYTES),
        )

    @property
    def tmpfs_bytes(self) -> int:
        """The size of /run and of /dev/shm. Killing frees neither, so full ones must leave the guest room."""
        return self.memory_bytes // 4
