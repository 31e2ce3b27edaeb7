"""Runs this directory's tests in Debian under QEMU: `python -m tests.hosts UV [PYTEST OPTIONS]`.

The processor is emulated, so it needs no KVM. The machine has no network device and shares no files.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.hosts import disks

_NEEDED = {
    "qemu-system-x86_64": "qemu-system-x86",
    "mmdebstrap": "mmdebstrap",
    "mke2fs": "e2fsprogs",
    "docker-registry": "docker-registry",
}
_LONGEST_RUN_SECONDS = 3600
_KERNEL_OPTIONS = (
    *("root=/dev/nvme0n1", "rw", "console=ttyS0", "panic=-1", "mitigations=off", "quiet"),
    "tsc=reliable",  # Any other clock is slow to read under emulation.
    "norandmaps",  # QEMU translates a library again for each address that it is loaded at.
    *("systemd.unit=multi-user.target", "systemd.mask=serial-getty@ttyS0.service"),
    "systemd.wants=kernel-command-line.service",
    f'systemd.run="/bin/mount --mkdir /dev/nvme0n2 {disks.INSTALLED}"',
    f'systemd.run="/bin/sh {disks.INSTALLED}/run"',
    *("systemd.run_success_action=poweroff-immediate", "systemd.run_failure_action=poweroff-immediate"),
)
# The serial ports are the console, the tests' output and their exit code.
_SCRIPT = """
cd {installed}/checkout
export PATH="$PATH:{installed}/bin"
../bin/python -m pytest tests/hosts --override-ini=addopts= --import-mode=importlib \\
    --disable-plugin-autoload -p timeout -p asyncio \\
    --timeout=900 --everything --no-skips --color=no --tb=short -v {options} >/dev/ttyS1 2>&1
echo $? >/dev/ttyS2
"""


def main(uv, *options):
    missing = [package for program, package in _NEEDED.items() if not shutil.which(program)]
    if missing or os.geteuid() != 0:
        sys.exit(f"This needs root, and Debian's {', '.join(_NEEDED.values())}; .ci/run installs them.")
    kernel, root = disks.debian()
    with tempfile.TemporaryDirectory(prefix="sk-hosts-") as name:
        directory = Path(name)
        script = _SCRIPT.format(installed=disks.INSTALLED, options=shlex.join(options))
        project = disks.project(directory, uv, script)
        console, result = directory / "console", directory / "result"
        command = ["qemu-system-x86_64", "-accel", "tcg", "-smp", "2", "-m", "3G", "-nic", "none"]
        command += ["-nodefaults", "-display", "none", "-no-reboot", "-snapshot"]
        command += ["-kernel", kernel, "-append", " ".join(_KERNEL_OPTIONS), "-device", "nvme,serial=disks"]
        for number, disk in enumerate((root, project), 1):
            command += ["-drive", f"file={disk},format=raw,if=none,id=disk{number}"]
            command += ["-device", f"nvme-ns,drive=disk{number},nsid={number}"]
        command += ["-serial", f"file:{console}", "-serial", "stdio", "-serial", f"file:{result}"]
        subprocess.run(command, stdin=subprocess.DEVNULL, timeout=_LONGEST_RUN_SECONDS, check=True)
        if not (code := result.read_text().strip()):
            sys.exit(f"The tests did not finish. The console said:\n{console.read_text(errors='replace')}")
        sys.exit(int(code))


if __name__ == "__main__":
    main(*sys.argv[1:])
