"""A cgroup for each instance, in version 1's separate hierarchies or in version 2's single one."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sandkeeper_guest.runtime.libc import write_setting
from sandkeeper_server.errors import StartupError
from sandkeeper_server.providers.local.limits import Limits

_V1_CONTROLLERS = ("memory", "pids", "cpu", "cpuacct", "freezer")
_V2_CONTROLLERS = ("memory", "pids", "cpu")
# In version 2, a group that hands out controllers holds no processes, so the server moves into this child.
_SERVER_GROUP = "server"
_OWN_TOP_GROUP = "sandkeeper"
_CPU_PERIOD_MICROSECONDS = 100_000
_SHOWN = Path("/sys/fs/cgroup")
_CPU_SET = _SHOWN / "cpuset/cpuset.cpus"


@dataclass(frozen=True)
class Cgroup:
    directories: Mapping[str, Path]
    """By the name of each usable controller in version 1. Several may share a directory."""
    unified: bool = False

    @classmethod
    def for_sandboxes(
        cls, chosen: Path | None, proc: Path = Path("/proc/self"), *, under_systemd: bool = False
    ) -> Self:
        """The group under which this server may make others, with no controllers if there is none."""
        if chosen:
            if (found := cls.under(chosen)).directories:
                return found
            raise StartupError(
                f"local_cgroup: cannot hand out the memory, pids or cpu controller under {chosen}; name a "
                "cgroup v2 directory that has them, that the server may write, and that holds no processes"
            )
        own = dict(_own_groups(proc))
        if not has_only_version_2(proc):
            separate = {name: own[name][1] for name in _V1_CONTROLLERS if name in own}
            return cls({name: path for name, path in separate.items() if os.access(path, os.W_OK)})
        top, group = own[""]
        if group.name == _SERVER_GROUP:
            group = group.parent
        if not under_systemd or _is_delegated(group):
            _vacate(group, is_containers=group == top)
            if (found := cls.under(group)).directories:
                return found
        # systemd turns the top's controllers off as it sees fit, but cannot while a child hands them on.
        if hand_out_controllers(top):
            with suppress(OSError):
                (top / _OWN_TOP_GROUP).mkdir(exist_ok=True)
        return cls.under(top / _OWN_TOP_GROUP)

    @classmethod
    def under(cls, directory: Path) -> Self:
        """A directory of version 2 as the parent of others, with no controllers if it cannot be one."""
        if controllers := hand_out_controllers(directory):
            return cls(dict.fromkeys((*controllers, "cpuacct", "freezer"), directory), unified=True)
        return cls({})

    def child(self, name: str) -> "Cgroup":
        return Cgroup({kind: path / name for kind, path in self.directories.items()}, self.unified)

    def create(self, limits: Limits | None) -> None:
        for directory in set(self.directories.values()):
            directory.mkdir(exist_ok=True)
            directory.chmod(0o755)
        if limits:
            self.limit(limits)

    def limit(self, limits: Limits) -> None:
        """For a group that has no limits yet: version 1 would not raise memory above the limit with swap."""
        self._write("pids", "pids.max", limits.processes + limits.supervisors)
        self._write("memory", "memory.max" if self.unified else "memory.limit_in_bytes", limits.memory_bytes)
        swap = (
            ("memory.swap.max", 0) if self.unified else ("memory.memsw.limit_in_bytes", limits.memory_bytes)
        )
        with suppress(FileNotFoundError):  # The kernel may not account for swap.
            self._write("memory", *swap)
        if limits.cpus:
            self._limit_cpu(round(limits.cpus * _CPU_PERIOD_MICROSECONDS))

    def _limit_cpu(self, quota: int) -> None:
        if self.unified:
            self._write("cpu", "cpu.max", f"{quota} {_CPU_PERIOD_MICROSECONDS}")
            return
        try:
            self._write("cpu", "cpu.cfs_quota_us", quota)
        except OSError as error:
            # Version 1 refuses a quota above an ancestor's, which is then the tighter limit.
            if error.errno != errno.EINVAL:
                raise

    @property
    def entrances(self) -> list[Path]:
        """The files to which a process writes 0 to join. `tasks` spares it a wait for the whole kernel."""
        name = "cgroup.procs" if self.unified else "tasks"
        return [directory / name for directory in set(self.directories.values())]

    @property
    def shown_inside(self) -> dict[Path, Path]:
        """Where containers have it: the guest reads the OOM count there, and runtimes read their limits."""
        if self.unified:
            return dict.fromkeys([_SHOWN], self.directories["freezer"])
        shown = {_SHOWN / name: path for name, path in self.directories.items() if name != "freezer"}
        # Java ignores all its limits unless this controller is mounted too. One file is enough for that.
        return shown | ({_CPU_SET: _CPU_SET} if shown and _CPU_SET.exists() else {})

    def oom_kills(self) -> int:
        return self._counter("memory", "memory.events" if self.unified else "memory.oom_control", "oom_kill")

    def memory_bytes(self) -> int:
        """Without the cache that the kernel would drop first. Zero if unknown."""
        charged = self._read("memory", "memory.current" if self.unified else "memory.usage_in_bytes")
        return max(0, int(charged or 0) - self._counter("memory", "memory.stat", "inactive_file"))

    def cpu_seconds(self) -> float:
        """Zero if unknown."""
        if self.unified:
            return self._counter("cpuacct", "cpu.stat", "usage_usec") / 1e6
        return int(self._read("cpuacct", "cpuacct.usage") or 0) / 1e9

    @property
    def freezer(self) -> tuple[Path, str, str] | None:
        """The file, the word that freezes and the word that thaws."""
        if "freezer" not in self.directories:
            return None
        if self.unified:
            return self.directories["freezer"] / "cgroup.freeze", "1", "0"
        return self.directories["freezer"] / "freezer.state", "FROZEN", "THAWED"

    def set_frozen(self, frozen: bool) -> None:
        if self.freezer:
            file, freeze, thaw = self.freezer
            try:
                write_setting(file, freeze if frozen else thaw)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENODEV):  # It is gone, or goes just now.
                    raise

    def remove(self) -> bool:
        """False while the kernel still counts a process in it."""
        try:
            for directory in set(self.directories.values()):
                with suppress(FileNotFoundError):
                    directory.rmdir()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    def _write(self, controller: str, name: str, value: object) -> None:
        if controller in self.directories:
            write_setting(self.directories[controller] / name, value)

    def _read(self, controller: str, name: str) -> str:
        try:
            return (self.directories[controller] / name).read_text()
        except (KeyError, OSError):
            return ""

    def _counter(self, controller: str, name: str, key: str) -> int:
        return int(dict(map(str.split, self._read(controller, name).splitlines())).get(key, 0))


def mount_path(field: str) -> Path:
    """A path as /proc/PID/mountinfo escapes it."""
    return Path(re.sub(r"\\(\d{3})", lambda match: chr(int(match[1], 8)), field))


def has_only_version_2(proc: Path = Path("/proc/self")) -> bool:
    own = dict(_own_groups(proc))
    return "" in own and not own.keys() & _V1_CONTROLLERS


def unified_group(proc: Path) -> Path | None:
    """The version 2 directory of the process whose directory in /proc this is."""
    return next((group for name, (_, group) in _own_groups(proc) if not name), None)


def _own_groups(proc: Path) -> Iterator[tuple[str, tuple[Path, Path]]]:
    """Each controller, or "" for version 2, with its mount point and this process's directory under it."""
    memberships: dict[str, Path] = {}
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        memberships |= dict.fromkeys(controllers.split(","), Path(path))
    for line in os.fsdecode((proc / "mountinfo").read_bytes()).splitlines():
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1]
        if kind not in ("cgroup", "cgroup2"):
            continue
        root, top = map(mount_path, fields[3:5])
        for name in options.split(",") if kind == "cgroup" else [""]:
            if name in memberships and memberships[name].is_relative_to(root):
                yield name, (top, top / memberships[name].relative_to(root))


def _is_delegated(group: Path) -> bool:
    """systemd gives a delegated group to the unit's user, and since version 251 it also marks it."""
    with suppress(OSError):
        return os.access(group, os.W_OK) if os.geteuid() else os.getxattr(group, "trusted.delegate") == b"1"
    return False


def _vacate(group: Path, *, is_containers: bool) -> None:
    """The server may rearrange a group that it has to itself, or that is all of its container's."""
    with suppress(OSError):
        processes = (group / "cgroup.procs").read_text().split()
        # The host's own top group has no type, and may hold processes.
        if (group / "cgroup.type").exists() and (is_containers or processes == [str(os.getpid())]):
            (group / _SERVER_GROUP).mkdir(exist_ok=True)
            for pid in processes:
                with suppress(ProcessLookupError):
                    write_setting(
                        group / _SERVER_GROUP / "cgroup.procs", 0 if int(pid) == os.getpid() else pid
                    )


def hand_out_controllers(group: Path) -> list[str]:
    """The controllers that the group's children will have."""
    try:
        available = (group / "cgroup.controllers").read_text().split()
        wanted = [name for name in _V2_CONTROLLERS if name in available]
        # Only the top group, which has no type, may both hold processes and hand out controllers.
        if (group / "cgroup.type").exists() and (group / "cgroup.procs").read_text():
            return []
        write_setting(group / "cgroup.subtree_control", " ".join(f"+{name}" for name in wanted))
    except OSError:
        return []
    return wanted
