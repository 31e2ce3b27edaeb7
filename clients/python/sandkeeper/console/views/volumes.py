"""Volumes, and the sandboxes that mount them."""

from collections import defaultdict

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
        visit.text("id") or None, size_bytes=visit.text("size") or None, labels=visit.labels()
    )
    return Done(f"Created {volume.volume_id}")


async def delete(visit: Visit) -> Done:
    await visit.client.volumes.delete(volume_id := visit.fields["volume_id"])
    return Done(f"Deleted {volume_id}")
