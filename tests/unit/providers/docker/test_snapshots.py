"""Reclaiming beside a commit. A real engine cannot be held between making an image and tagging it."""

import asyncio
from types import SimpleNamespace

from sandkeeper_server.providers.docker.names import SNAPSHOT_LABEL, Names
from sandkeeper_server.providers.docker.snapshots import Snapshots


class Images:
    """As in Docker, a deletion by id also takes an image that has one tag."""

    def __init__(self, *ids):
        self.tags = {each: [] for each in ids}
        self.after_listing = lambda: None
        self.listings = 0

    async def list(self, filters):
        untagged = [each for each, tags in self.tags.items() if not tags]
        self.listings += 1
        self.after_listing()
        return [{"Id": each, "Labels": {SNAPSHOT_LABEL: each}} for each in untagged]

    async def inspect(self, image_id):
        return {"RepoTags": self.tags[image_id]}

    async def delete(self, image_id, noprune):
        await asyncio.sleep(0)
        del self.tags[image_id]
        return [{"Deleted": image_id}]


def snapshots_of(images):
    return Snapshots(SimpleNamespace(client=SimpleNamespace(images=images)), Names("tag"))


async def test_a_snapshot_that_gets_its_tag_after_it_was_listed_stays():
    images = Images("deleted", "new")
    images.after_listing = lambda: images.tags.update(new=["its:tag"])

    await snapshots_of(images).reclaim()

    assert list(images.tags) == ["new"]


async def test_a_burst_of_reclaims_deletes_an_image_once_and_shares_its_listings():
    snapshots = snapshots_of(images := Images("deleted"))

    await asyncio.gather(*(snapshots.reclaim() for _ in range(50)))

    assert images.tags == {}
    assert images.listings == 3
