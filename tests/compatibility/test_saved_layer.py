"""A layer that a release saved wakes under today's guest."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.compatibility.saved_layer import ARCHIVE, UID, container_in, output

ARCHIVES = sorted(Path(__file__).parent.glob(f"fixtures/*/{ARCHIVE}"))


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting an overlay needs root")
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.parent.name)
async def test_its_files_and_its_shell_are_as_they_were(tmp_path, archive):
    subprocess.check_call(["tar", "-xzf", archive, "-C", tmp_path])
    async with container_in(tmp_path, UID) as container:
        script = (
            b"echo $v $PWD *; cat soft new/kept; stat -c '%u:%g %a %h %Y' hard; stat -c '%F %s' pipe sparse"
        )
        assert (await output(container, "look", script)).splitlines() == [
            "1 /tree added hard new pipe soft sparse",
            "added",
            "from the image",
            "12:34 2750 2 1000000",
            "fifo 0",
            f"regular file {64 << 20}",
        ]
        assert os.getxattr(container.root / "tree/added", "user.note") == b"kept"
