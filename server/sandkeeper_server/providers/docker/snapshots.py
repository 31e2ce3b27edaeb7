"""Snapshots are committed images. A deleted one loses its tag at once, and its layer after its last fork."""

import asyncio
from typing import Any

from sandkeeper_server.providers.docker.engine import CONFLICT, NOT_FOUND, Engine, tolerating
from sandkeeper_server.providers.docker.names import SNAPSHOT_LABEL, Names


class Snapshots:
    def __init__(self, engine: Engine, names: Names) -> None:
        self._engine = engine
        self._names = names
        self._commits: dict[str, asyncio.Event] = {}
        self._reclaiming = asyncio.Lock()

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
        await self._settled(snapshot_uid)
        with tolerating(NOT_FOUND):
            await self._engine.untag(self._names.snapshot(snapshot_uid))
        await self.reclaim()

    async def reclaim(self) -> None:
        """Remove deleted snapshots that nothing uses.

        They are deleted one by one, because the engine's pruning would also delete an untagged base image.
        """
        filters = {"dangling": ["true"], "label": [self._names.label_filter]}
        async with self._reclaiming:  # Docker fails one of two deletions of the same image.
            removed = True
            while removed:
                removed = False
                for image in await self._engine.client.images.list(filters=filters):
                    removed |= await self._remove_if_deleted(image)

    async def _remove_if_deleted(self, listed: dict[str, Any]) -> bool:
        """An image also has no tag while it is being committed, and may have got it since it was listed."""
        images = self._engine.client.images
        snapshot_uid = listed["Labels"].get(SNAPSHOT_LABEL)
        if snapshot_uid and snapshot_uid not in self._commits:
            with tolerating(NOT_FOUND, CONFLICT):
                if not (await images.inspect(listed["Id"])).get("RepoTags"):
                    return bool(await images.delete(listed["Id"], noprune=True))
        return False

    async def _settled(self, snapshot_uid: str) -> None:
        while finished := self._commits.get(snapshot_uid):
            await finished.wait()
