"""The end of a sandbox's log. It is read anew each time, since following it would extend an idle timeout."""

from sandkeeper.console.visit import State, Visit

_LINES = 500
_LINE_CHARACTERS = 2000


async def show(visit: Visit) -> State:
    entries = await (await visit.sandbox()).logs(_LINES)
    wanted = visit.text("q").lower()
    return {
        "entries": [entry for entry in entries if wanted in entry.line.lower()],
        "lines": _LINES,
        "line_characters": _LINE_CHARACTERS,
    }
