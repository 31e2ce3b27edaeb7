"""The volume that brings the guest's runtime into containers. Unlike a bind mount, it works with any engine.

Each version of the runtime has its own volume. A container's mounts and command line cannot be changed, so
an older container gets the current guest by an addition to its volume. Its own files are not touched.
"""

# aiodocker's volume and archive calls have no annotations.
# mypy: allow-untyped-calls

import asyncio
import io
from typing import Any

from aiodocker.containers import DockerContainer
from aiodocker.volumes import DockerVolume

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.providers.docker.containers import scratch_container
from sandkeeper_server.providers.docker.engine import CONFLICT, NOT_FOUND, Engine, tolerating
from sandkeeper_server.providers.docker.images import Images
from sandkeeper_server.providers.docker.names import DEPLOYMENT_LABEL, Names
from sandkeeper_server.providers.images.references import SCRATCH
from sandkeeper_server.providers.runtime import packed


class GuestVolume:
    def __init__(self, engine: Engine, names: Names, images: Images) -> None:
        self._engine = engine
        self._names = names
        self._images = images
        self._digest = packed.digest()
        self._name = names.guest_volume(self._digest)
        self._ready: set[str] = set()
        """The volumes that are known to start the current guest."""
        self._installing = asyncio.Lock()

    async def mount(self, image: str) -> dict[str, Any]:
        """A read-only mount of the volume, which is filled first if need be. Any `image` will do for that."""
        if self._name in self._ready and not await self._exists():
            self._ready.discard(self._name)
        await self._make_ready(self._name, image)
        return self._mount(self._name, read_only=True)

    async def upgrade(self, container: str, deadline: Deadline) -> None:
        """Make the container's next start run the current guest."""
        found = await self._engine.container(container).show()
        [volume] = (mount["Name"] for mount in found["Mounts"] if mount["Destination"] == packed.MOUNT_POINT)
        if volume not in self._ready:
            # The container's own image may have been removed.
            await self._make_ready(volume, (await self._images.get(SCRATCH, deadline)).id)

    def _mount(self, volume: str, *, read_only: bool) -> dict[str, Any]:
        return {
            "Type": "volume",
            "Source": volume,
            "Target": packed.MOUNT_POINT,
            "ReadOnly": read_only,
            # Otherwise the engine fills an empty volume with whatever the image has at that path.
            "VolumeOptions": {"NoCopy": True, "Labels": {DEPLOYMENT_LABEL: self._names.deployment}},
        }

    async def _exists(self) -> bool:
        """While no container uses it, `docker volume prune` removes it."""
        with tolerating(NOT_FOUND):
            await self._engine.client.volumes.get(self._name)
            return True
        return False

    async def _make_ready(self, volume: str, image: str) -> None:
        if volume in self._ready:
            return
        async with self._installing:
            if volume not in self._ready:
                mounts = [self._mount(volume, read_only=False)]
                async with scratch_container(self._engine, self._names, "install", image, mounts) as scratch:
                    await self._install(volume, scratch)
                await self._remove_older_versions()
                self._ready.add(volume)

    async def _install(self, volume: str, scratch: DockerContainer) -> None:
        """Each step checks its own result first, so whatever a crash left unfinished is done again."""
        forwarder = await _read(scratch, packed.FORWARDER)
        # After a downgrade, even this version's own volume forwards to another guest.
        must_forward = volume != self._name or forwarder is not None
        subdirectory = self._digest if must_forward else "."
        if await _read(scratch, f"{subdirectory}/{packed.LAST_ENTRY}") is None:
            await _write(scratch, await asyncio.to_thread(packed.archive, subdirectory))
        if must_forward and forwarder != packed.forwarder(subdirectory):
            await _write(scratch, packed.forwarder_archive(subdirectory))

    async def _remove_older_versions(self) -> None:
        """The engine refuses to remove a volume that a container uses."""
        client = self._engine.client
        listed = await client.volumes.list(filters={"label": [self._names.label_filter]})
        for volume in listed["Volumes"] or ():
            if volume["Name"] != self._name and volume["Name"].startswith(self._names.guest_volume("")):
                with tolerating(NOT_FOUND, CONFLICT):
                    await DockerVolume(client, volume["Name"]).delete()


async def _read(scratch: DockerContainer, name: str) -> bytes | None:
    with tolerating(NOT_FOUND):
        archive = await scratch.get_archive(f"{packed.MOUNT_POINT}/{name}")
        content = archive.extractfile(archive.getmembers()[0])
        return bytes(content.read()) if content else None
    return None


async def _write(scratch: DockerContainer, archive: bytes) -> None:
    await scratch.put_archive(packed.MOUNT_POINT, io.BytesIO(archive))
