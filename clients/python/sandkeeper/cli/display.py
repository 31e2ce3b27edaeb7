"""Everything that the command line prints, apart from a command's own bytes.

Text may come from a sandbox, so it never passes through a markup parser, and control characters are escaped.
"""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeVar

from rich.cells import cell_len

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")
Columns = Mapping[str, Callable[[T], object]]


def inert(value: object) -> str:
    """The value on one line, with control characters escaped so that a terminal does not act on them."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(*parts: object) -> None:
    print(*map(inert, parts), flush=True)


def complain(problem: object) -> None:
    print("sandkeeper:", inert(" ".join(str(problem).split())), file=sys.stderr, flush=True)


def print_json(value: object, *, indent: int | None = 2) -> None:
    print(json.dumps(value, default=_plain, indent=indent), flush=True)


def _plain(value: "datetime | DataclassInstance") -> object:
    return value.isoformat() if isinstance(value, datetime) else dataclasses.asdict(value)


def print_list(records: Iterable[T], columns: Columns[T], *, as_json: bool, quiet: bool = False) -> None:
    """`quiet` prints only the first column, which is the id."""
    if as_json:
        print_json(list(records))
    elif quiet:
        identify = next(iter(columns.values()))
        for record in records:
            say(identify(record))
    else:
        print(table(records, columns))


def table(records: Iterable[T], columns: Columns[T]) -> str:
    return aligned([list(columns), *([cell(record) for cell in columns.values()] for record in records)])


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """Nothing is cut or wrapped, so that ids can be copied and lines can be searched."""
    cells = [["-" if value is None or value == "" else inert(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "   ".join(text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def pairs(mapping: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in mapping.items())


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f}{unit}" if unit == "B" else f"{count:.1f}{unit}"
        count /= 1024
    return f"{count:.1f}TiB"


def span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def when(moment: datetime | None) -> str:
    if moment is None:
        return ""
    elapsed = (datetime.now(UTC) - moment).total_seconds()
    return f"{span(abs(elapsed))} ago" if elapsed > -1 else f"in {span(-elapsed)}"


def timestamp(moment: datetime) -> str:
    return moment.astimezone().isoformat(timespec="milliseconds")
