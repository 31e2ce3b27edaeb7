"""Keeps Typer from preparing commands and parameters that a command line does not use."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import typer
from typer.core import TyperCommand

_TESTED_TYPER = "0.29."


@dataclass(frozen=True)
class Entry:
    """A command, or a group of them."""

    work: Callable[..., None] | typer.Typer
    panel: str | None
    """Where the help lists it. None hides it."""
    cls: type[TyperCommand] | None = None


class Commands(Mapping[str, Any]):
    """A group's commands. Each is built when it is first looked up."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._built: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._built:
            self._built[name] = _build(name, self._entries[name])
        return self._built[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _build(name: str, entry: Entry) -> Any:
    parent = typer.Typer(rich_markup_mode="markdown")
    if isinstance(entry.work, typer.Typer):
        parent.add_typer(entry.work, name=name, rich_help_panel=entry.panel)
    else:
        parent.command(name, cls=entry.cls, rich_help_panel=entry.panel, hidden=not entry.panel)(entry.work)
    return typer.main.get_group(parent).commands[name]


def convert_on_demand() -> None:
    """Typer imports pydantic to convert any parameter, even an absent one. That takes longer than a call.

    It has no setting for this, so its function is wrapped. That relies on Typer's internals, so any version
    that was not tested is left as it is, and is only slower.
    """
    if typer.__version__.startswith(_TESTED_TYPER) and (build := vars(typer.core).get("build_runtime_param")):
        vars(typer.core)["build_runtime_param"] = partial(_Conversion, build)


@dataclass(frozen=True)
class _Conversion:
    build: Callable[[Any], Any]
    kind: Any

    def coerce(self, value: object, param: Any, ctx: Any) -> object:
        if value is None:
            return () if param.multiple or param.nargs == -1 else None
        wants_text = self.kind.validation_annotation is str and self.kind.parameter_info.parser is None
        if wants_text and isinstance(value, str) and value.isascii():
            return value
        return self.build(self.kind).coerce(value, param, ctx)
