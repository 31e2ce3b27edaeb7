"""Builds what the machine boots from."""

import re
import subprocess

from tests.hosts import disks
from tests.hosts.power.machine import Hardware

SYNC_REMOVALS = {
    "files": {"os.fsync(": "id(", '"syncfs"': '"getpid"', 'which("sync")': 'which("true")'},
    "database": {"synchronous = FULL": "synchronous = OFF"},
}
"""Edits of the server's source, each of which the test should catch."""

# QEMU cannot save a machine that has NVMe disks, and the kernel has no other driver built in.
_MODULES = (
    *("virtio/virtio_ring", "virtio/virtio", "virtio/virtio_pci_legacy_dev", "virtio/virtio_pci_modern_dev"),
    *("virtio/virtio_pci", "block/virtio_blk"),
)
_FIRST_PROCESS = f"""#!/busybox sh
set -e
for module in /*.ko; do /busybox insmod $module; done
/busybox mkdir -p /dev /debian
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 -o ro /dev/vda /debian
/busybox mount --move /dev /debian/dev
exec /busybox switch_root /debian /bin/sh -ec '
  mount -t tmpfs opt /opt; mount --mkdir -o ro /dev/vdb {disks.INSTALLED}; . {disks.INSTALLED}/run'
"""


def assemble(directory, uv, registry, edits):
    kernel, root = disks.debian()
    (empty := directory / "empty").mkdir()
    disks.make_disk(empty, data := directory / "data.img", "4G")
    script = (disks.CHECKOUT / "tests/hosts/power/init.sh").read_text()
    project = disks.project(directory, uv, script, edit=lambda installed: _edit_server(installed, edits))
    initramfs = _initramfs(directory, root)
    return Hardware(
        kernel, root, initramfs, project, data, directory / "memory", directory / "console", registry
    )


def _edit_server(installed, edits):
    for old, new in edits.items():
        sources = installed.glob("lib/python*/site-packages/sandkeeper_server/**/*.py")
        found = [path for path in sources if old in path.read_text()]
        assert found, f"the server no longer has {old}"
        for path in found:
            path.write_text(path.read_text().replace(old, new))


def _initramfs(directory, root):
    def output(*argv, **options):
        return subprocess.run(argv, capture_output=True, check=True, **options).stdout

    (tree := directory / "initramfs").mkdir()
    listing = output("debugfs", "-R", "ls -p /usr/lib/modules", root).decode()
    drivers = f"/usr/lib/modules/{re.search(r'[^/]+-amd64', listing)[0]}/kernel/drivers"
    for number, name in enumerate(_MODULES):
        (tree / f"{number}.ko").write_bytes(output("debugfs", "-R", f"cat {drivers}/{name}.ko", root))
    (tree / "busybox").write_bytes(output("debugfs", "-R", "cat /bin/busybox", root))
    (tree / "init").write_text(_FIRST_PROCESS)
    for name in ("busybox", "init"):
        (tree / name).chmod(0o755)
    names = "\n".join(path.name for path in tree.iterdir()).encode()
    (archive := directory / "initramfs.cpio").write_bytes(
        output("busybox", "cpio", "-o", "-H", "newc", input=names, cwd=tree)
    )
    return archive
