"""A program's output as text with colours. Every other escape sequence is dropped."""

import re
from dataclasses import dataclass

_ESCAPE = re.compile(
    r"\x1b\[(?P<style>[0-9;:]{0,64})m"
    r"|\x1b\[[0-?]{0,64}[ -/]{0,4}[@-~]"  # The cursor, erasing and modes
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"  # Titles, links and the clipboard
    r"|\x1b[ -/]{0,4}[0-~]"
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COLOURS = ("grey", "red", "green", "yellow", "blue", "magenta", "cyan", "")


@dataclass(frozen=True)
class Span:
    text: str
    colour: str = ""
    bold: bool = False


def spans(output: str, most: int) -> list[Span]:
    """Each becomes an element of the page, so the text after `most` of them has no colour."""
    # A progress bar draws its line again after each carriage return, and only the last counts.
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in output.split("\n"))
    found: list[Span] = []
    position, colour, bold = 0, "", False
    for escape in _ESCAPE.finditer(text):
        if len(found) == most:
            break
        if escape.start() > position:
            found.append(Span(_CONTROL.sub("", text[position : escape.start()]), colour, bold))
        position = escape.end()
        if escape["style"] is not None:
            colour, bold = _restyled(colour, bold, escape["style"])
    else:
        return [*found, Span(_CONTROL.sub("", text[position:]), colour, bold)]
    return [*found, Span(_CONTROL.sub("", _ESCAPE.sub("", text[position:])))]


def _restyled(colour: str, bold: bool, style: str) -> tuple[str, bool]:
    codes = (int(code or 0) for code in style.split(";") if ":" not in code)
    for code in codes:
        if code == 0:
            colour, bold = "", False
        elif code in (1, 22):
            bold = code == 1
        elif 30 <= code <= 37 or 90 <= code <= 97:
            colour = _COLOURS[code % 10]
        elif code in (38, 48):  # Its arguments, an index or red, green and blue, are not codes.
            for _ in range(1 if next(codes, 0) == 5 else 3):
                next(codes, 0)
            colour = "" if code == 38 else colour
        elif code == 39:
            colour = ""
    return colour, bold
