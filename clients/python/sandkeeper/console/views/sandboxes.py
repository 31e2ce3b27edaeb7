"""The list of sandboxes, and the actions on a sandbox's life."""

from collections import Counter
from typing import cast

from sandkeeper import SandboxOptions
from sandkeeper.cli import values
from sandkeeper.console import filtering, namesakes
from sandkeeper.console.visit import Done, State, Visit, link
from sandkeeper.records import NetworkMode

_STATES = ("running", "starting", "unhealthy", "stopping", "stopped", "failed")


async def show(visit: Visit) -> State:
    everything = await visit.console.fleet.look()
    terms, state = filtering.terms(visit.text("q")), visit.text("state").lower()
    matching = [box for box in everything or () if all(filtering.matches(box, term) for term in terms)]
    counts = Counter(str(box.state) for box in matching)
    shown = [box for box in matching if state in ("", box.state)]
    shown.sort(key=lambda box: (box.create_time, box.sandbox_id), reverse=True)
    return {
        "loading": everything is None,
        "has_any": bool(everything),
        "counts": {name: counts[name] for name in _STATES},
        "state": state,
        "page": visit.page_of(shown),
    }


async def create(visit: Visit) -> Done:
    idle_timeout, cpus = visit.text("idle_timeout"), visit.text("cpus")
    options = SandboxOptions(
        provider=visit.text("provider") or None,
        image=visit.text("image") or None,
        snapshot_id=visit.text("snapshot_id") or None,
        main_command=visit.text("main_command") or None,
        cpus=float(cpus) if cpus else None,
        memory_bytes=visit.text("memory") or None,
        network=cast(NetworkMode | None, visit.text("network") or None),
        allowed_hosts=visit.words("allowed_hosts") or None,
        idle_timeout=values.seconds(idle_timeout) if idle_timeout else None,
        mounts=visit.words("mounts"),
    )
    # Its page shows the start, which may have an image to pull first.
    visit.box = box = await visit.client.create_sandbox(
        await namesakes.unused_id(visit, "sandbox"), labels=visit.labels(), wait=False, **options
    )
    return Done(f"Created {box.id}", go_to=link("sandboxes", box.id))


async def start(visit: Visit) -> Done:
    box = await visit.sandbox()
    await box.start(wait=False)
    return Done(f"Starting {box.id}")


async def stop(visit: Visit) -> Done:
    box = await visit.sandbox()
    await box.stop()
    return Done(f"Stopped {box.id}")


async def fork(visit: Visit) -> Done:
    box = await visit.sandbox()
    copies = await box.fork(visit.number("count", 1), labels=visit.labels())
    if len(copies) == 1:
        return Done(f"Forked {box.id}", go_to=link("sandboxes", copies[0].id))
    return Done(f"Made {len(copies)} forks of {box.id}", go_to=link("sandboxes"))


async def destroy(visit: Visit) -> Done:
    box = await visit.sandbox()
    await box.destroy()
    return Done(f"Destroyed {box.id}", go_to=link("sandboxes"))
