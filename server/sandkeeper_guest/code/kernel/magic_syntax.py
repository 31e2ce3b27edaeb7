"""Rewrites IPython's `!command` and `%magic` as calls of `magics`. Each line keeps its number."""

from __future__ import annotations

import re
import textwrap

_MAGICS = "__import__('sandkeeper_guest.code.kernel.magics', fromlist=['_'])"
_CELL_MAGIC = re.compile(r"(\s*)%%(\w+)(.*)\n?")
_UNINDENTED_LINE = re.compile(r"^\S", re.MULTILINE)
# `pip install` needs no mark, as in IPython.
_LINE_MAGIC = re.compile(
    r"([ \t]*)((?:[\w.]+[ \t]*=[ \t]*)?)(!|%(?=[A-Za-z])|(?=pip +install ))((?:.*\\\n)*.*)"
)
# What decides where a statement ends. A string that is not closed takes the rest of its line or of the cell.
_TOKEN = re.compile(
    r"""\#.* | \\\n | [][(){}\n]
    | (?P<triple>\"{3}|'{3}) (?:\\[\s\S]|[^\\])*? (?:(?P=triple)|\\?\Z)
    | (?P<single>["']) (?:\\[\s\S]|[^\\\n])*? (?:(?P=single)|(?=\n)|\\?\Z)""",
    re.VERBOSE,
)


def to_python(source: str) -> str:
    if cell := _CELL_MAGIC.match(source):
        blank_lines, name, arguments = cell.groups()
        lead, body = "\n" * blank_lines.count("\n"), source[cell.end() :]
        return f"{lead}{_MAGICS}.run_cell_magic({name!r}, {arguments.strip()!r}, {body!r})"
    # With no margin to remove, `dedent` would still empty the blank lines in strings.
    if not _UNINDENTED_LINE.search(source):
        source = textwrap.dedent(source)
    parts, position = [], 0
    while position < len(source):
        if magic := _LINE_MAGIC.match(source, position):
            parts.append(_as_call(*magic.groups()))
            position = magic.end()
        else:
            start, position = position, _end_of_statement(source, position)
            parts.append(source[start:position])
    return "".join(parts)


def _as_call(indent: str, assignment: str, mark: str, text: str) -> str:
    function = "run_line_magic" if mark != "!" else "capture" if assignment else "system"
    line, taken_lines = text.replace("\\\n", " "), "\n" * text.count("\n")
    return f"{indent}{assignment}{_MAGICS}.{function}({line!r}){taken_lines}"


def _end_of_statement(source: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(source, start):
        if token[0] == "\n" and depth <= 0:
            return token.end()
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
    return len(source)
