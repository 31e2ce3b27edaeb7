"""A sandbox's use of CPU, memory and disk, its latest commands, its ports and its settings."""

from collections.abc import Callable
from dataclasses import dataclass

from sandkeeper import SandboxInfo, SandkeeperError, deadline
from sandkeeper.console.drawing import size
from sandkeeper.console.usage import Sample
from sandkeeper.console.visit import Done, State, Visit

_COMMANDS = 10
_MEASURE_SECONDS = 3
_MIN_SPAN_SECONDS = 30
_HEADROOM = 1.25


@dataclass(frozen=True)
class Chart:
    title: str
    latest: str
    limit: str
    top: str
    seconds: float
    points: list[tuple[float, float]]
    """From 0 to 100 both ways, with the origin at the top left."""


async def show(visit: Visit) -> State:
    box = await visit.sandbox()
    if box.info.state not in ("running", "unhealthy"):
        return _unmeasured("Its use of CPU, memory and disk is charted while it runs.")
    try:
        with deadline(_MEASURE_SECONDS):
            samples, commands = await visit.console.usage.measure(box), await box.list_commands()
    except SandkeeperError as error:  # The rest of the page matters most when the sandbox does not answer.
        return _unmeasured(f"It could not be measured: {error}")
    return {
        "charts": _charts(box.info, samples),
        "processes": samples[-1].usage.processes,
        "commands": [command.info for command in reversed(commands[-_COMMANDS:])],
    }


def _unmeasured(why: str) -> State:
    return {"charts": [], "commands": [], "unmeasured": why}


def _charts(box: SandboxInfo, samples: list[Sample]) -> list[Chart]:
    now, limits = samples[-1].time, box.spec.resources
    seconds = max(now - samples[0].time, _MIN_SPAN_SECONDS)

    def chart(
        title: str,
        read: Callable[[Sample], float | None],
        words: Callable[[float], str],
        limit: float | None,
        least_top: float,
    ) -> Chart:
        series = [(sample.time, value) for sample in samples if (value := read(sample)) is not None]
        top = max([least_top, *(value * _HEADROOM for _, value in series)])
        points = [(100 - 100 * (now - time) / seconds, 100 - 100 * value / top) for time, value in series]
        latest = words(series[-1][1]) if series else "…"
        return Chart(title, latest, words(limit) if limit else "", words(top), seconds, points)

    return [
        chart("CPU", lambda sample: sample.cpu_percent, "{:.0f}%".format, 100 * (limits.cpus or 0), 100),
        chart("Memory", lambda sample: sample.usage.memory_bytes, size, limits.memory_bytes, 2**25),
        chart("Disk", lambda sample: sample.usage.disk_bytes, size, limits.disk_bytes, 2**20),
    ]


async def expose(visit: Visit) -> Done:
    port = visit.number("port", 0)
    await (await visit.sandbox()).expose_port(port)
    return Done(f"Exposed port {port}")


async def unexpose(visit: Visit) -> Done:
    port = visit.number("port", 0)
    await (await visit.sandbox()).unexpose_port(port)
    return Done(f"Closed port {port}")
