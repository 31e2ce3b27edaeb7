"""The virtual machine's two disks, and the options that boot them.

One is a plain Debian, and the other is this checkout as an operator would install it.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
CACHE = CHECKOUT / ".tools/hosts"
INSTALLED = "/opt/sandkeeper"
QEMU = (
    *("qemu-system-x86_64", "-accel", "tcg", "-smp", "2", "-m", "2G"),
    *("-nodefaults", "-display", "none", "-no-reboot"),
)
KERNEL_OPTIONS = (
    *("console=ttyS0", "panic=-1", "mitigations=off", "quiet"),
    "tsc=reliable",  # Any other clock is slow to read under emulation.
    "norandmaps",  # QEMU translates a library again for each address that it is loaded at.
)

_NEEDED = {
    "qemu-system-x86_64": "qemu-system-x86",
    "mmdebstrap": "mmdebstrap",
    "mke2fs": "e2fsprogs",
    "docker-registry": "docker-registry",
    "busybox": "busybox-static",
}
_PACKAGES = (
    *("systemd-sysv", "dbus", "dbus-user-session", "libpam-systemd", "kmod", "procps", "python3"),
    *("bubblewrap", "uidmap", "busybox-static", "default-jre-headless"),
)
# The kernel is only unpacked: it has NVMe and ext4 built in, so it needs no initramfs.
_FINISH = """
cd "$1"
kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')
apt-get download -qq -o APT::Sandbox::User=root "$kernel"
dpkg-deb --extract "$kernel"_*.deb kernel
mv kernel/lib/modules usr/lib/ && mv kernel/boot/vmlinuz-* boot/vmlinuz && rm -r kernel "$kernel"_*.deb
chroot . depmod "${kernel#linux-image-}"
chroot . useradd --create-home ranged
chroot . useradd --create-home --key SUB_UID_COUNT=0 --key SUB_GID_COUNT=0 ordinary
chroot . useradd --system --create-home service
chroot . usermod --add-subuids 300000-365535 --add-subgids 300000-365535 service
"""


def require_programs():
    missing = [package for program, package in _NEEDED.items() if not shutil.which(program)]
    if missing or os.geteuid() != 0:
        sys.exit(f"This needs root, and Debian's {', '.join(_NEEDED.values())}; .ci/run installs them.")


def debian():
    """The kernel and the root disk, of the host's own release and from its package sources. They are kept."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    kept = CACHE / hashlib.sha256(repr((release, _PACKAGES, _FINISH)).encode()).hexdigest()[:12]
    if not kept.exists():
        shutil.rmtree(CACHE, ignore_errors=True)
        CACHE.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as root:
            Path(root).chmod(0o755)
            sources = [
                *Path("/etc/apt").glob("sources.list"),
                *Path("/etc/apt/sources.list.d").glob("debian*"),
            ]
            _run(
                *("mmdebstrap", "--quiet", "--variant=apt", f"--include={','.join(_PACKAGES)}"),
                *("--dpkgopt=force-unsafe-io", "--dpkgopt=path-exclude=/usr/share/doc/*"),
                "--setup-hook=sync-in /etc/apt/apt.conf.d /etc/apt/apt.conf.d",
                *(release, root, *sources),
            )
            _run("sh", "-ec", _FINISH, "sh", root)
            (draft := CACHE / "draft").mkdir()
            shutil.copy(Path(root, "boot/vmlinuz"), draft)
            make_disk(root, draft / "root.img", "4G")
            draft.rename(kept)
    return kept / "vmlinuz", kept / "root.img"


def project(directory, uv, script, edit=lambda environment: None):
    """An environment on Debian's Python, with the locked dependencies, the tests, and `script` as `run`."""
    environment, disk = directory / "project", directory / "project.img"
    python = environment / "bin/python"
    _run(uv, "venv", "--quiet", "--relocatable", "--python", "/usr/bin/python3", environment)
    locked = directory / "requirements.txt"
    _run(uv, "export", "--quiet", "--frozen", "--no-hashes", "--no-emit-project", "--output-file", locked)
    wanted = (CHECKOUT, "pytest", "pytest-asyncio", "pytest-timeout", "hypothesis")
    # An emulated processor would spend minutes on compiling.
    options = ("--quiet", "--compile-bytecode", "--link-mode=copy", "--reinstall-package=sandkeeper")
    _run(uv, "pip", "install", *options, "--python", python, "--constraint", locked, *wanted)
    for name in ("tests", "docs"):
        shutil.copytree(CHECKOUT / name, environment / "checkout" / name)
    _run(python, "-m", "compileall", "-q", environment / "checkout/tests/harness")
    shutil.copy(CHECKOUT / "pyproject.toml", environment / "checkout")
    shutil.copy(shutil.which("docker-registry"), environment / "bin")
    (environment / "run").write_text(script)
    edit(environment)
    _run("chmod", "-R", "a+rX", environment)
    make_disk(environment, disk, "1G")
    return disk


def make_disk(directory, disk, size):
    _run("mke2fs", "-q", "-t", "ext4", "-d", directory, disk, size)


def _run(*argv):
    subprocess.run(argv, check=True, cwd=CHECKOUT, stdin=subprocess.DEVNULL, stdout=sys.stderr)


if __name__ == "__main__":
    debian()
