"""Images, as directories. The builder knows the few Dockerfile lines that the provider writes.

Every registry image is the host's /usr, read-only, with an /etc of its own. A Python image has the
interpreter that runs the tests in /usr/local.
"""

import asyncio
import hashlib
import json
import shutil
import sys
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path

MISSING_IMAGE = "registry.invalid/missing"
APPLICATION_IMAGE = "registry.invalid/application"
"""Has an ENV, a WORKDIR and an ENTRYPOINT that ignores its arguments."""

PASSWD = (
    "root:x:0:0:root:/root:/bin/bash\n"
    "nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n"
    "daemon:x:1:1:daemon:/usr/sbin:/usr/sbin/nologin\n"
)


class BuildFailed(Exception):
    pass


@dataclass(frozen=True)
class Image:
    root: Path
    host_directories: dict = field(default_factory=dict)
    """Mounted read-only, in place of copies."""
    env: dict = field(default_factory=dict)
    workdir: str = "/"
    entrypoint: tuple = ()


async def copy_tree(source, target):
    process = await asyncio.create_subprocess_exec("cp", "-a", source, target)
    await process.wait()


class ImageStore:
    def __init__(self, directory):
        directory.mkdir(parents=True)
        self._directory = directory
        self.by_id = {}
        self.definitions = []
        self.files = {}
        self.mounts = {}

    def build(self, definition):
        self.definitions.append(definition)
        image_id = "im-" + hashlib.sha256(definition.SerializeToString(deterministic=True)).hexdigest()[:22]
        if image_id not in self.by_id:
            image = Image(self._directory / uuid.uuid4().hex)
            for line in definition.dockerfile_commands:
                image = self._apply(image, line, definition)
            self.by_id[image_id] = image
        return image_id

    async def save(self, image, root):
        image_id = "im-" + uuid.uuid4().hex[:22]
        await copy_tree(root, self._directory / image_id)
        self.by_id[image_id] = replace(image, root=self._directory / image_id)
        return image_id

    def write_mount(self, mount_id, root):
        for file in self.mounts[mount_id]:
            path = root / file.filename.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.files[file.sha256_hex])
            path.chmod(file.mode & 0o777)

    def _apply(self, image, line, definition):
        match line.split():
            case ["FROM", "base"]:
                base = self.by_id[definition.base_images[0].image_id]
                shutil.copytree(base.root, image.root, symlinks=True)
                return replace(base, root=image.root)
            case ["FROM", reference]:
                return self._pull(reference, image.root)
            case ["COPY", origin, source, target] if origin.startswith("--from=python:"):
                directory = sys.base_prefix if source == "/usr/local" else source
                (image.root / target.lstrip("/")).mkdir(parents=True)
                return replace(image, host_directories=image.host_directories | {target: directory})
            case ["COPY", ".", "/"]:
                self.write_mount(definition.context_mount_id, image.root)
                return image
            case ["ENTRYPOINT", *words]:
                return replace(image, entrypoint=tuple(json.loads(" ".join(words))))
        raise BuildFailed(f"the stand-in cannot build {line!r}")

    def _pull(self, reference, root):
        if reference == MISSING_IMAGE:
            raise BuildFailed(f"manifest for {reference} not found")
        for name in ("etc", "root", "home", "run/lock", "tmp", "var/tmp", "usr", "proc", "dev"):
            (root / name).mkdir(parents=True)
        for name in ("tmp", "var/tmp", "run/lock"):
            (root / name).chmod(0o1777)
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        (root / "etc/passwd").write_text(PASSWD)
        (root / "etc/group").write_text("root:x:0:\ndaemon:x:1:\nnogroup:x:65534:\n")
        (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
        shared = {path: path for path in ("/usr", "/etc/alternatives") if Path(path).exists()}
        env = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        if reference == APPLICATION_IMAGE:
            (root / "app").mkdir()
            return Image(root, shared, env | {"FROM_IMAGE": "yes"}, "/app", ("/bin/false",))
        return Image(root, shared, env)
