"""Runs this directory's tests in Debian under QEMU: `python -m tests.hosts UV [PYTEST OPTIONS]`.

The processor is emulated, so it needs no KVM. The tests keep one processor busy, so they are divided among
several machines that run at once. A machine has no network device and shares no files.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.hosts import disks

_LONGEST_RUN_SECONDS = 3600
_MOST_MACHINES = 3
_KERNEL_OPTIONS = (
    *("root=/dev/nvme0n1", "rw", *disks.KERNEL_OPTIONS),
    *("systemd.unit=multi-user.target", "systemd.mask=serial-getty@ttyS0.service"),
    "systemd.wants=kernel-command-line.service",
    f'systemd.run="/bin/mount --mkdir /dev/nvme0n2 {disks.INSTALLED}"',
    *("systemd.run_success_action=poweroff-immediate", "systemd.run_failure_action=poweroff-immediate"),
)
# The serial ports are the console, the tests' output and their exit code.
_SCRIPT = """
cd {installed}/checkout
export PATH="$PATH:{installed}/bin"
../bin/python -m pytest tests/hosts --override-ini=addopts= --import-mode=importlib \\
    --disable-plugin-autoload -p timeout -p asyncio --share="$1" \\
    --timeout=900 --everything --no-skips --color=no --tb=short -v {options} >/dev/ttyS1 2>&1
echo $? >/dev/ttyS2
"""


def main(uv, *options):
    disks.require_programs()
    kernel, root = disks.debian()
    count = min(len(os.sched_getaffinity(0)), _MOST_MACHINES)
    with tempfile.TemporaryDirectory(prefix="sk-hosts-") as name, ThreadPoolExecutor(count) as pool:
        script = _SCRIPT.format(installed=disks.INSTALLED, options=shlex.join(options))
        drives = root, disks.project(Path(name), uv, script)
        machines = [
            pool.submit(_run_machine, kernel, drives, Path(name), number, count)
            for number in range(1, count + 1)
        ]
        # With -k, a machine's share may be empty.
        codes = {machine.result() for machine in machines} - {pytest.ExitCode.NO_TESTS_COLLECTED}
    sys.exit(max(codes, default=pytest.ExitCode.NO_TESTS_COLLECTED))


def _run_machine(kernel, drives, directory, number, count):
    """Returns pytest's exit code."""
    console, result = directory / f"console-{number}", directory / f"result-{number}"
    kernel_options = (*_KERNEL_OPTIONS, f'systemd.run="/bin/sh {disks.INSTALLED}/run {number}/{count}"')
    command = [*disks.QEMU, "-nic", "none", "-snapshot"]
    command += ["-kernel", kernel, "-append", " ".join(kernel_options), "-device", "nvme,serial=disks"]
    for index, disk in enumerate(drives, 1):
        command += ["-drive", f"file={disk},format=raw,if=none,id=disk{index}"]
        command += ["-device", f"nvme-ns,drive=disk{index},nsid={index}"]
    command += ["-serial", f"file:{console}", "-serial", "stdio", "-serial", f"file:{result}"]
    with subprocess.Popen(
        ["timeout", "--foreground", str(_LONGEST_RUN_SECONDS), *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as qemu:
        for line in qemu.stdout:
            print(f"[{number}] {line.rstrip()}\n", end="", flush=True)
    if qemu.returncode or not (code := result.read_text().strip()):
        said = console.read_text(errors="replace") if console.exists() else ""
        print(f"Machine {number} did not finish its tests. Its console said:\n{said}", file=sys.stderr)
        return pytest.ExitCode.INTERRUPTED
    return int(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
