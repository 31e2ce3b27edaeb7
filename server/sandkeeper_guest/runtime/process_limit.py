"""How many processes the sandbox may have, as far as the guest can see."""

import resource

# The sandbox's own cgroup, v2 and v1, where a container runtime mounts it.
_SETTINGS = ("/sys/fs/cgroup/pids.max", "/sys/fs/cgroup/pids/pids.max")


def allows_processes(count: int) -> bool:
    for path in _SETTINGS:
        try:
            with open(path, "rb", buffering=0) as setting:
                if int(setting.read(32)) < count:
                    return False
        except (OSError, ValueError):
            continue  # There is no such cgroup, or it says "max".
    most = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return most == resource.RLIM_INFINITY or most >= count
