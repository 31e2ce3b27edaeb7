"""Which of a directory's files to leave out, by the patterns of a .dockerignore or of an upload.

The last rule that matches a path decides, and one that begins with `!` takes it in. To Docker, a rule that
matches a directory also matches all that is in it. Git judges each path by itself, and never looks into a
directory that it leaves out.
"""

import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

NO_RULE = -1

_SYMBOL = re.compile(r"\*\*/?|\[\^?(?:\\.|[^\]\\])+\]|\\.|.", re.DOTALL)
_LINE_END = re.compile(r"(?<!\\) *\r?$|\r$")
_STARS_IN_A_NAME = re.compile(r"(?<=[^/\\*])\*\*+|(?<!\\)\*\*+(?=[^/*])")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_MAX_BACKTRACKING_STARS = 3
"""Each one multiplies a regular expression's worst time by the length of the path."""


@dataclass(frozen=True)
class _Rule:
    glob: str
    matches: Callable[[str], object]
    includes: bool
    only_directories: bool


@dataclass(frozen=True)
class Exclusions:
    _rules: tuple[_Rule, ...] = ()
    _as_git: bool = False

    @classmethod
    def from_dockerignore(cls, text: str) -> Self:
        """As Docker reads the file: every pattern counts from the root, so `*.md` leaves `docs/a.md` in."""
        lines = (line for line in text.removeprefix("\ufeff").splitlines() if not line.startswith("#"))
        return cls(tuple(_rule(line, from_root=True) for line in map(str.strip, lines) if line))

    @classmethod
    def from_patterns(cls, patterns: str | Iterable[str]) -> Self:
        """As in .gitignore: a bare name matches at any depth, and one that ends in `/` only directories.

        They may be such a file's text, or its lines with their ends.
        """
        text = patterns if isinstance(patterns, str) else "\n".join(patterns)
        lines = (_LINE_END.sub("", line) for line in text.removeprefix("\ufeff").split("\n"))
        rules = (_rule(line, from_root=False) for line in lines if line and not line.startswith("#"))
        return cls(tuple(rules), _as_git=True)

    def deciding_rule(self, path: str, is_directory: bool, inherited: int) -> int:
        """The place of the rule that decides about `path`, where `inherited` decided about its parent."""
        if self._as_git:
            inherited = NO_RULE
        for place in range(len(self._rules) - 1, inherited, -1):
            rule = self._rules[place]
            if (is_directory or not rule.only_directories) and rule.matches(path):
                return place
        return inherited

    def excludes(self, place: int) -> bool:
        return place != NO_RULE and not self._rules[place].includes

    def may_include_below(self, directory: str, place: int) -> bool:
        """Whether an excluded directory has to be read at all. It may be huge, or unreadable."""
        later = () if self._as_git else self._rules[place + 1 :]
        return any(rule.includes and _reaches_into(rule.glob, directory) for rule in later)


NOTHING = Exclusions()


def _rule(written: str, *, from_root: bool) -> _Rule:
    pattern = written.removeprefix("!").strip() if from_root else written.removeprefix("!")
    if not pattern:
        raise ValueError("the pattern '!' names nothing to include")
    glob = posixpath.normpath(pattern).lstrip("/")
    if not from_root:
        glob = _STARS_IN_A_NAME.sub("*", glob)
    if not from_root and "/" not in pattern.rstrip("/"):
        glob = "**/" + glob
    symbols = _SYMBOL.findall(glob)
    if not from_root:
        # To Git, but not to Docker, `[!a]` means `[^a]`.
        symbols = [re.sub(r"^\[!", "[^", symbol) for symbol in symbols]
    try:
        matches = _matcher(symbols)
    except re.error as error:
        raise ValueError(f"the pattern {written!r} is malformed: {error.msg}") from None
    return _Rule(glob, matches, written.startswith("!"), not from_root and pattern.endswith("/"))


def _matcher(symbols: list[str]) -> Callable[[str], object]:
    """Between two stars the earliest match is as good as any, so atomic groups rule out backtracking."""
    stars = [place for place, symbol in enumerate(symbols) if symbol.startswith("*")]
    parts = [_expression(symbol) for symbol in symbols]
    atomic = [
        (first, second) for first, second in pairwise(stars) if symbols[first] == symbols[second] == "*"
    ]
    if len(stars) - len(atomic) > _MAX_BACKTRACKING_STARS:
        steps = [(symbol, re.compile(part, re.DOTALL)) for symbol, part in zip(symbols, parts, strict=True)]
        return partial(_matches_in_steps, steps)
    for first, second in atomic:
        parts[first] = "(?>[^/]*?"
        parts[second - 1] += ")"
    return re.compile("".join(parts), re.DOTALL).fullmatch


def _matches_in_steps(steps: list[tuple[str, re.Pattern[str]]], path: str) -> bool:
    """Slower than an expression on most paths, but it never goes back: it tries all ways at once."""
    places = {0}
    for symbol, expression in steps:
        if not symbol.startswith("*"):
            places = {place + 1 for place in places if expression.match(path, place)}
        elif places:
            for place in range(min(places), len(path)):
                at_slash = path[place] == "/"
                if {"**": True, "**/": at_slash, "*": place in places and not at_slash}[symbol]:
                    places.add(place + 1)
    return len(path) in places


def _expression(symbol: str) -> str:
    if symbol in _WILDCARDS:
        return _WILDCARDS[symbol]
    if symbol == "[":
        raise re.error("a [ is never closed")
    if not symbol.startswith("["):
        return re.escape(symbol[-1])
    negated = symbol[1] == "^" and len(symbol) > 3
    members = re.findall(r"(?s)\\?.", symbol[1 + negated : -1])
    ranges = "".join("-" if member == "-" else re.escape(member[-1]) for member in members)
    return f"(?!/)[{'^' * negated}{ranges}]"


def _reaches_into(glob: str, directory: str) -> bool:
    if "**" not in glob and glob.count("/") <= directory.count("/"):
        return False
    literal = re.split(r"[*?\[\\]", glob, maxsplit=1)[0]
    return literal.startswith(directory + "/") or (directory + "/").startswith(literal)
