"""The templates, and the words for values in them. Every value is escaped."""

import re
import stat
from datetime import datetime

import jinja2

from sandkeeper import CommandInfo, errors
from sandkeeper.cli import display
from sandkeeper.console import ansi, filtering
from sandkeeper.console.visit import link

_MAX_NAME_CHARACTERS = 500
_REASONS = {
    "requested": "A call asked for it.",
    "operator": "The server's operator ordered it.",
    "woken": "A call or port traffic needed it.",
    "restarted": "Its restart policy started it again.",
    "idle": "Nothing used it for its idle timeout.",
    "exited": "Its main command ended.",
    "crashed": "Its processes died unexpectedly.",
    "out_of_memory": "It ran out of memory.",
    "out_of_disk": "It ran out of disk space.",
    "heartbeat_lost": "It stopped answering the server.",
    "health_check_failed": "Its health check failed.",
    "lifetime_limit": "It reached the provider's longest lifetime.",
    "evicted": "The provider took its place away.",
    "save_failed": "Its files could not be saved.",
    "start_failed": "It could not start.",
    "start_timeout": "It took too long to start.",
    "files_lost": "Its latest files were lost.",
    "expired": "Its time to live ran out.",
    "deadline_exceeded": "The call that created it gave up.",
}
_TONES = {
    "good": ("running", "delivered", "started", "recovered"),
    "busy": ("starting", "stopping", "pending", "unhealthy", "idle_warning"),
    "bad": ("failed", "stop_failed", "events_lost", "refused"),
}


def size(count: float) -> str:
    return re.sub(r"(?<=\d)(\.0)?(?=[A-Z])", " ", display.size(count))


def sentence(message: str) -> str:
    """The server's messages have no capital and no full stop."""
    return message[:1].upper() + message[1:] + ("." if message and message[-1] not in ".?" else "")


def explain(error: Exception) -> str:
    if isinstance(error, errors.ConnectionFailedError):  # The SDK's advice is for a first connection.
        return "The console has lost its connection to the server."
    if isinstance(error, errors.UnauthenticatedError):
        return f"The server refuses the API key ({error}). Start the console again with a valid one."
    return sentence(str(error))


def _name(value: object) -> str:
    """Short, and with no character that hides or reorders its neighbours."""
    text = str(value)
    return display.inert(text[:_MAX_NAME_CHARACTERS]) + ("…" if len(text) > _MAX_NAME_CHARACTERS else "")


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else display.span(seconds)


def _clock(moment: datetime, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    try:
        return moment.astimezone().strftime(pattern)
    except (OverflowError, ValueError, OSError):  # A sandbox can give a file any time.
        return moment.isoformat()


def _why(reason: str) -> str:
    return _REASONS.get(reason) or reason.replace("_", " ").capitalize()


def _tone(word: str) -> str:
    return next((tone for tone, words in _TONES.items() if word in words), "plain")


def _outcome(command: CommandInfo) -> tuple[str, str]:
    """Its words and its tone."""
    if (result := command.result) is None:
        return command.state, "busy"
    words = {"exited": f"exit {result.exit_code}", "signaled": f"signal {result.signal}"}
    return words.get(result.outcome, result.outcome.replace("_", " ")), "good" if result.ok else "bad"


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("sandkeeper.console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals.update(link=link, label_term=filtering.label_term)
templates.filters.update(
    ago=display.when,
    clock=_clock,
    duration=_duration,
    name=_name,
    outcome=_outcome,
    permissions=lambda mode: stat.filemode(mode & 0o7777)[1:],
    sentence=sentence,
    size=size,
    spans=ansi.spans,
    tone=_tone,
    why=_why,
)
