"""A directory to unpack into, with neighbours that must stay as they are."""

import os
import subprocess
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

from sandkeeper_guest.files import trees

# Far more than any input of a few kilobytes describes, and far less than a sandbox's disk.
_MAX_WRITTEN_BYTES = 32 << 20


@contextmanager
def destination():
    """Gives the directory, and one beside it that holds the file `kept`."""
    top = Path(tempfile.mkdtemp())
    target, outside = top / "target", top / "outside"
    target.mkdir()
    outside.mkdir()
    (outside / "kept").write_text("kept")
    watched = (top, outside, outside / "kept")
    for path in watched:
        os.utime(path, (5, 5))  # The clock is too coarse to show a change that comes at once.
    before, descriptors = fingerprint(*watched), _open_descriptors()
    try:
        with chdir(top):
            yield target, outside
        assert fingerprint(*watched) == before, "something outside the destination has changed"
        assert _disk_use(target) < _MAX_WRITTEN_BYTES, "a small input filled the disk"
    finally:
        # Some unpackers leave their descriptors to the end of their process.
        for leaked in _open_descriptors() - descriptors:
            os.close(leaked)
        if os.geteuid() != 0:  # An archive's modes hold for anyone else.
            subprocess.run(["chmod", "-R", "u+rwX", top], check=True)
        with chdir("/"):
            trees.remove(str(top), recursive=True)


def fingerprint(*paths):
    return [
        (status.st_ino, status.st_mode, status.st_uid, status.st_nlink, status.st_size, status.st_mtime_ns)
        for status in map(os.lstat, paths)
    ]


def _disk_use(top):
    return sum(
        os.lstat(name, dir_fd=directory).st_blocks * 512
        for _, _, names, directory in os.fwalk(top)
        for name in names
    )


def _open_descriptors():
    listed = os.listdir("/proc/self/fd")
    return {int(name) for name in listed if os.path.lexists(f"/proc/self/fd/{name}")}
