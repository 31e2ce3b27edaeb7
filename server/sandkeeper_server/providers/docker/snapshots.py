"""Snapshots are committed images. A deleted one gets another tag at once, and goes after its last fork."""

import asyncio
from typing import Any

from sandkeeper_server.providers.docker.engine import CONFLICT, NOT_FOUND, Engine, tolerating
from sandkeeper_server.providers.docker.names import SNAPSHOT_LABEL, Names


class Snapshots:
    def __init__(self, engine: Engine, names: Names) -> None:
        self._engine = engine
        self._names = names
        self._commits: dict[str, asyncio.Event] = {}
        self._removing = asyncio.Lock()
        """Docker fails one of two deletions of the same image."""
        self._passes_begun = self._passes_ended = 0

    async def commit(self, container: str, snapshot_uid: str) -> str:
        """The container is paused meanwhile, so the files are those of one instant."""
        reference = self._names.snapshot(snapshot_uid)
        await self._settled(snapshot_uid)
        finished = self._commits[snapshot_uid] = asyncio.Event()
        try:
            with tolerating(NOT_FOUND):
                await self._engine.client.images.inspect(reference)
                return reference
            repository, _, tag = reference.partition(":")
            # Podman takes a label only as a change, and wants a configuration all the same.
            await self._engine.container(container).commit(
                repository=repository,
                tag=tag,
                changes=f"LABEL {SNAPSHOT_LABEL}={snapshot_uid}",
                config={"Labels": {SNAPSHOT_LABEL: snapshot_uid}},
            )
            return reference
        finally:
            del self._commits[snapshot_uid]
            finished.set()

    async def size(self, reference: str) -> int:
        """Of its own layer. Even an empty one takes some room."""
        layers: Any = await self._engine.client.images.history(reference)
        return max(1, int(layers[0]["Size"]))

    async def references(self) -> dict[str, str]:
        """By uid, those that have not been deleted."""
        images = await self._engine.client.images.list(filters={"label": [self._names.label_filter]})
        uids = (self._names.snapshot_uid(tag) for image in images for tag in image["RepoTags"] or ())
        return {uid: self._names.snapshot(uid) for uid in uids if uid}

    async def delete(self, snapshot_uid: str) -> None:
        """Taking an image's only tag needs force, which would remove it from under stopped containers."""
        await self._settled(snapshot_uid)
        images, reference = self._engine.client.images, self._names.snapshot(snapshot_uid)
        repository, _, tag = self._names.deleted_snapshot(snapshot_uid).partition(":")
        async with self._removing:
            with tolerating(NOT_FOUND):
                await images.tag(reference, repository, tag=tag)
                await images.delete(reference, noprune=True)
        await self.reclaim()

    async def reclaim(self) -> None:
        """Remove deleted snapshots that nothing uses.

        They are deleted one by one, because the engine's pruning would also delete an untagged base image.
        """
        filters = {"label": [self._names.label_filter]}
        passes_before = self._passes_begun
        async with self._removing:
            if self._passes_ended > passes_before:
                return  # One began and ended during the wait, so a burst of destroys shares it.
            self._passes_begun += 1
            removed = True
            while removed:
                removed = False
                for image in await self._engine.client.images.list(filters=filters):
                    snapshot_uid = image["Labels"].get(SNAPSHOT_LABEL)
                    if snapshot_uid and self._is_deleted(snapshot_uid, image):
                        removed |= await self._remove(snapshot_uid, image["Id"])
            self._passes_ended = self._passes_begun

    def _is_deleted(self, snapshot_uid: str, image: dict[str, Any]) -> bool:
        """A crash or the first release leaves one with no tag. One being committed has none yet either."""
        unwanted = "<none>:<none>", self._names.deleted_snapshot(snapshot_uid)
        tags = image.get("RepoTags") or ()
        return snapshot_uid not in self._commits and all(tag.endswith(unwanted) for tag in tags)

    async def _remove(self, snapshot_uid: str, image_id: str) -> bool:
        images = self._engine.client.images
        with tolerating(NOT_FOUND, CONFLICT):
            # Its commit may have ended since it was listed.
            if self._is_deleted(snapshot_uid, await images.inspect(image_id)):
                steps = await images.delete(image_id, noprune=True)
                return any(step.get("Deleted") for step in steps)
        return False

    async def _settled(self, snapshot_uid: str) -> None:
        while finished := self._commits.get(snapshot_uid):
            await finished.wait()
