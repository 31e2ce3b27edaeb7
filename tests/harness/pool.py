"""A local server's pool, seen without the server's help."""

import os
from pathlib import Path

from sandkeeper_server.providers.local.processes import Process


def pooled_guests(data_dir):
    """By name, the processes of those that have all their mounts, and wait for a sandbox."""
    names, found = os.listdir(data_dir / "local/pool"), {}
    for directory in Path("/proc").glob("[0-9]*"):
        try:
            label = (directory / "cmdline").read_bytes().rstrip(b"\0").decode(errors="replace")
            name = label.removeprefix("sandkeeper\0-Xsandkeeper=pool/")
            if name in names and _has_changed_root(directory, data_dir) and _sleeps(directory):
                found[name] = Process.find(int(directory.name))
        except (FileNotFoundError, ProcessLookupError):
            continue
    return found


def _has_changed_root(process, data_dir):
    return not (process / "root" / data_dir.relative_to("/") / "local").exists()


def _sleeps(process):
    return (process / "stat").read_text().rpartition(")")[2].split()[0] == "S"


def cgroup_name(pid):
    """That of a guest's own cgroup, or None. One from the pool is not named after its instance."""
    names = (line.rpartition("/")[2] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    return next((name for name in names if name.startswith("sandkeeper-") and "." not in name), None)
