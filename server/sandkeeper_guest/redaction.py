"""Keeps secret values out of the log. It matches them as they are; an encoded secret is not found."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_MASK = b"[redacted]"
_MAX_RECENT_PATTERNS = 256
# A secret of several lines is matched line by line. Its short lines, such as "}", would match too much.
_SHORTEST_LINE = 4


class Redactor:
    def __init__(self) -> None:
        self._current: list[bytes] = []
        self._recent: dict[bytes, None] = {}
        self._patterns: list[bytes] = []

    def set_sandbox_secrets(self, values: Iterable[str]) -> None:
        """Replaced values stay hidden too: running processes still have them."""
        replaced, self._current = self._current, _patterns(values)
        self._remember(replaced)

    def add(self, values: Iterable[str]) -> None:
        """A command's own secrets. The oldest are forgotten once there are many."""
        if patterns := _patterns(values):
            self._remember(patterns)

    def redact(self, text: bytes) -> bytes:
        found = [pattern for pattern in self._patterns if pattern in text]
        if len(found) < 2:
            return text.replace(found[0], _MASK) if found else text
        # In one pass, or a short secret would be found in another's mask, and masked again.
        import re

        return re.sub(b"|".join(map(re.escape, found)), _MASK, text)

    def safe_length(self, text: bytes) -> int:
        """How much of `text` cannot be the beginning of a secret whose rest is still to come."""
        safe = len(text)
        for pattern in self._patterns:
            start = text.find(pattern[:1], max(0, len(text) - len(pattern) + 1), safe)
            while start >= 0 and not pattern.startswith(text[start:]):
                start = text.find(pattern[:1], start + 1, safe)
            if start >= 0:
                safe = start
        return safe

    def _remember(self, patterns: list[bytes]) -> None:
        for pattern in patterns:
            self._recent.pop(pattern, None)
            self._recent[pattern] = None
        while len(self._recent) > max(_MAX_RECENT_PATTERNS, len(patterns)):
            del self._recent[next(iter(self._recent))]
        # Longest first, or a secret that contains another would be left half visible.
        self._patterns = sorted({*self._current, *self._recent}, key=len, reverse=True)


def _patterns(values: Iterable[str]) -> list[bytes]:
    patterns = []
    for value in values:
        lines = [line.strip() for line in os.fsencode(value).splitlines() if line.strip()]
        patterns += [line for line in lines if len(line) >= _SHORTEST_LINE] or lines
    return patterns
