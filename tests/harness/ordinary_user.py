"""Runs a Python command line as an ordinary user, for tests that are root: `python THIS UID -m MODULE ...`.

The interpreter and the checkout may lie in root's home. They are opened up in a private mount namespace,
where the user also gets an account, with or without a subordinate id range. The host's /etc is not changed.
"""

import os
import sys
import tempfile
from pathlib import Path

from sandkeeper_guest.launcher import mounts

UID = 65530
UID_WITH_RANGE = 65529
FIRST_SUBORDINATE_ID = 0x6F000000
CHECKOUT = Path(__file__).parents[2]
PYTHON = (sys.executable, __file__, str(UID))
PYTHON_WITH_RANGE = (sys.executable, __file__, str(UID_WITH_RANGE))


def open_up_the_interpreter():
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, CHECKOUT)}
    # The environment's link to its interpreter may lead through others.
    needed.add(Path(os.path.abspath(sys._base_executable)).parents[1])
    handles = {path: os.open(path, os.O_PATH) for path in sorted(needed)}
    for path, handle in handles.items():
        for parent in reversed(path.parents):
            parent.mkdir(exist_ok=True)
            if not parent.stat().st_mode & 0o001:
                mounts.tmpfs(str(parent), "mode=755,size=4k")
        if not path.exists():
            mounts.bind(f"/proc/self/fd/{handle}", str(path))


def grant_a_range():
    uid, grant = UID_WITH_RANGE, f"{UID_WITH_RANGE}:{FIRST_SUBORDINATE_ID}:65536\n"
    additions = {
        "passwd": f"sandkeeper-test:x:{uid}:{uid}::/nonexistent:/bin/sh\n",
        "subuid": grant,
        "subgid": grant,
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, line in additions.items():
            copy = Path(directory, name)
            copy.write_text(Path("/etc", name).read_text() + line)
            mounts.bind(str(copy), f"/etc/{name}")


if __name__ == "__main__":
    uid = int(sys.argv[1])
    os.umask(0o022)
    mounts.enter_namespace()
    open_up_the_interpreter()
    if uid == UID_WITH_RANGE:
        grant_a_range()
    os.chdir("/")
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    os.execve(sys.executable, [sys.executable, *sys.argv[2:]], os.environ | {"HOME": "/nonexistent"})
