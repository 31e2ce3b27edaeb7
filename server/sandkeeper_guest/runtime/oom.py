"""Tells whether the kernel has killed any of the sandbox's processes for lack of memory."""

import os

# The sandbox's own cgroup, v2 and v1, where a container runtime mounts it. The count in /proc/vmstat would
# include other sandboxes.
_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


class OomWatch:
    """One for the guest. A command notes `kills()` as it starts, and compares when it ends."""

    def __init__(self) -> None:
        readable = (path for path in _COUNTERS if os.access(path, os.R_OK))
        self._counter = next((os.open(path, os.O_RDONLY) for path in readable), None)

    def kills(self) -> bytes:
        if self._counter is None:
            return b""
        return os.pread(self._counter, 512, 0).partition(b"\noom_kill ")[2].partition(b"\n")[0]
