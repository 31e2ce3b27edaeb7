"""One command, and a window on its output."""

import itertools
from dataclasses import dataclass

from sandkeeper import AsyncCommand, OutputChunk
from sandkeeper.console.visit import Done, State, Visit
from sandkeeper.errors import OffsetOutOfRangeError

_WINDOW_BYTES = 64 * 1024
_MAX_RUNS = 2000
"""Of stdout and stderr in turn. With more, the two are not told apart."""
_ATTEMPTS = 5


@dataclass(frozen=True)
class Window:
    start: int
    end: int
    runs: list[tuple[str, str]]
    """The name of a stream, and its text."""
    earlier_is_gone: bool


async def show(visit: Visit) -> State:
    command = await (await visit.sandbox()).get_command(visit.fields.get("id", ""))
    written = command.info.output_bytes
    end = min(visit.number("end", written), written)
    window = await _read(command, max(end - _WINDOW_BYTES, 0), end)
    later = window.end + _WINDOW_BYTES
    return {"command": command.info, "window": window, "later_end": later if later < written else None}


async def _read(command: AsyncCommand, start: int, end: int) -> Window:
    """If the sandbox has dropped that output, this reads the oldest that it still has."""
    for attempt in range(_ATTEMPTS):
        try:
            return Window(start, end, _runs(await _chunks(command, start, end), end - start), attempt > 0)
        except OffsetOutOfRangeError as error:
            start = int(error.metadata["offset"])
            end = min(start + _WINDOW_BYTES, (await command.refresh()).output_bytes)
    return Window(end, end, [], earlier_is_gone=True)


async def _chunks(command: AsyncCommand, start: int, end: int) -> list[OutputChunk]:
    chunks: list[OutputChunk] = []
    missing = end - start
    if missing > 0:
        async with command.stream(offset=start) as output:
            async for chunk in output:
                chunks.append(chunk)
                if (missing := missing - len(chunk.data)) <= 0:
                    break
    return chunks


def _runs(chunks: list[OutputChunk], length: int) -> list[tuple[str, str]]:
    runs: list[tuple[str, str]] = []
    for stream, group in itertools.groupby(chunks, lambda chunk: chunk.stream):
        data = b"".join(chunk.data for chunk in group)[:length]
        length -= len(data)
        runs.append((stream, data.decode(errors="replace")))
    return runs if len(runs) <= _MAX_RUNS else [("stdout", "".join(text for _, text in runs))]


async def kill(visit: Visit) -> Done:
    await (await (await visit.sandbox()).get_command(visit.fields.get("id", ""))).kill()
    return Done("Killed the command")
