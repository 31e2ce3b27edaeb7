"""Volumes, and the sandboxes that mount them."""

from collections import defaultdict

from sandkeeper.console import namesakes
from sandkeeper.console.visit import Done, State, Visit


async def show(visit: Visit) -> State:
    volumes = sorted(await visit.client.volumes.list(), key=lambda volume: volume.volume_id)
    sandboxes, users = await visit.console.fleet.look(), defaultdict(list)
    for box in sandboxes or ():
        for volume_id in {mount.volume_id for mount in box.spec.mounts}:
            users[volume_id].append(box.sandbox_id)
    return {"page": visit.page_of(volumes), "users": users, "loading": sandboxes is None}


async def create(visit: Visit) -> Done:
    volume = await visit.client.volumes.create(
        await namesakes.unused_id(visit, "volume"),
        size_bytes=visit.text("size") or None,
        labels=visit.labels(),
    )
    return Done(f"Created {volume.volume_id}")


async def delete(visit: Visit) -> Done:
    volume_id = await namesakes.shown_id(visit, "volume")
    await visit.client.volumes.delete(volume_id)
    return Done(f"Deleted {volume_id}")
