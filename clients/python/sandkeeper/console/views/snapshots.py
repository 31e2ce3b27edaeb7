"""All snapshots, or those of one sandbox."""

from sandkeeper.console import namesakes
from sandkeeper.console.visit import Done, State, Visit


async def show(visit: Visit) -> State:
    return await _listed(visit, None)


async def show_of_sandbox(visit: Visit) -> State:
    return await _listed(visit, (await visit.sandbox()).id)


async def _listed(visit: Visit, sandbox_id: str | None) -> State:
    snapshots = await visit.client.list_snapshots(sandbox_id=sandbox_id)
    snapshots.sort(key=lambda snapshot: snapshot.create_time, reverse=True)
    return {"page": visit.page_of(snapshots)}


async def create(visit: Visit) -> Done:
    box = await visit.sandbox()
    snapshot = await box.create_snapshot(await namesakes.unused_id(visit, "snapshot"), labels=visit.labels())
    return Done(f"Took the snapshot {snapshot.snapshot_id}")


async def restore(visit: Visit) -> Done:
    box, snapshot_id = await visit.sandbox(), await namesakes.shown_id(visit, "snapshot")
    await box.restore(snapshot_id)
    return Done(f"Restored {box.id} to {snapshot_id}")


async def delete(visit: Visit) -> Done:
    snapshot_id = await namesakes.shown_id(visit, "snapshot")
    await visit.client.delete_snapshot(snapshot_id)
    return Done(f"Deleted {snapshot_id}")
