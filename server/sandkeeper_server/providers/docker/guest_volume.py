"""The volume that brings the guest's runtime into containers. Unlike a bind mount, it suits any engine."""

# aiodocker's volume and archive calls have no annotations.
# mypy: allow-untyped-calls

import asyncio
import io
import tempfile
from pathlib import Path
from typing import Any

from aiodocker.containers import DockerContainer
from aiodocker.volumes import DockerVolume

from sandkeeper_server.providers.docker.containers import scratch_container
from sandkeeper_server.providers.docker.engine import CONFLICT, NOT_FOUND, Engine, tolerating
from sandkeeper_server.providers.docker.names import DEPLOYMENT_LABEL, Names
from sandkeeper_server.providers.runtime import packed


class GuestVolume:
    def __init__(self, engine: Engine, names: Names) -> None:
        self._engine = engine
        self._names = names
        self._name = names.guest_volume(packed.digest())
        self._verified = False
        self._installing = asyncio.Lock()

    async def mount(self, image: str) -> dict[str, Any]:
        """A read-only mount of the volume, which is filled first if need be. Any `image` will do for that."""
        if not (self._verified and await self._exists()):
            self._verified = False
            async with self._installing:
                if not self._verified:
                    await self._install(image)
                    self._verified = True
        return self._mount(read_only=True)

    def _mount(self, *, read_only: bool) -> dict[str, Any]:
        return {
            "Type": "volume",
            "Source": self._name,
            "Target": packed.MOUNT_POINT,
            "ReadOnly": read_only,
            # Or the engine would fill an empty volume with whatever the image has at that path.
            "VolumeOptions": {"NoCopy": True, "Labels": {DEPLOYMENT_LABEL: self._names.deployment}},
        }

    async def _exists(self) -> bool:
        """While no container uses it, `docker volume prune` removes it."""
        with tolerating(NOT_FOUND):
            await self._engine.client.volumes.get(self._name)
            return True
        return False

    async def _install(self, image: str) -> None:
        mounts = [self._mount(read_only=False)]
        async with scratch_container(self._engine, self._names, "install", image, mounts) as installer:
            if not await _is_complete(installer):
                await installer.put_archive(packed.MOUNT_POINT, io.BytesIO(await asyncio.to_thread(_pack)))
        await self._remove_older_versions()

    async def _remove_older_versions(self) -> None:
        """The engine keeps those that a container still has."""
        client = self._engine.client
        listed = await client.volumes.list(filters={"label": [self._names.label_filter]})
        for volume in listed["Volumes"] or ():
            if volume["Name"] != self._name and volume["Name"].startswith(self._names.guest_volume("")):
                with tolerating(NOT_FOUND, CONFLICT):
                    await DockerVolume(client, volume["Name"]).delete()


async def _is_complete(installer: DockerContainer) -> bool:
    with tolerating(NOT_FOUND):
        await installer.get_archive(f"{packed.MOUNT_POINT}/{packed.LAST_ENTRY}")
        return True
    return False


def _pack() -> bytes:
    with tempfile.TemporaryDirectory(prefix="sandkeeper-runtime-") as directory:
        return packed.archive(Path(directory))
