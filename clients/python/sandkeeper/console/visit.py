"""What a view is given, and what it gives back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar
from urllib.parse import quote, urlencode

from aiohttp import web

from sandkeeper import AsyncClient, AsyncSandbox
from sandkeeper.cli import values
from sandkeeper.console.fleet import Fleet
from sandkeeper.console.tickets import Tickets
from sandkeeper.console.usage import UsageHistory
from sandkeeper.errors import UidChangedError

T = TypeVar("T")
State: TypeAlias = Mapping[str, object]
"""The variables of a view's template."""

_PAGE_ROWS = 50


class Console:
    """All that outlives a request."""

    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self.fleet = Fleet(client)
        self.usage = UsageHistory()
        self.tickets = Tickets()


@dataclass(frozen=True)
class Done:
    """What the page does after an action."""

    notice: str = ""
    go_to: str = ""
    download: str = ""
    secret: str = ""
    """Stays on the screen until it is dismissed."""


@dataclass(frozen=True)
class Page(Generic[T]):
    """One page of a list."""

    rows: Sequence[T]
    number: int
    last_number: int
    total: int


@dataclass
class Visit:
    """One request for a page or an action."""

    console: Console
    request: web.Request
    fields: Mapping[str, str]
    """Those of the path, the query and the form."""
    box: AsyncSandbox | None = field(default=None, init=False)
    """Once it has been read, even a page that fails has the sandbox's heading and tabs."""

    @property
    def client(self) -> AsyncClient:
        return self.console.client

    async def sandbox(self) -> AsyncSandbox:
        """A form names the uid that its page showed, so that it never acts on a namesake."""
        box = await self.client.get_sandbox(self.fields["sandbox_id"])
        if self.fields.get("uid", box.info.uid) != box.info.uid:
            raise UidChangedError(f"{box.id} is now another sandbox than the one that the page showed")
        self.box = box
        return box

    def text(self, name: str) -> str:
        return self.fields.get(name, "").strip()

    def words(self, name: str) -> list[str]:
        return values.words([self.text(name)])

    def labels(self) -> dict[str, str]:
        return values.labels(self.words("labels"))

    def number(self, name: str, default: int) -> int:
        if not (text := self.text(name)):
            return default
        if not text.isdecimal() or len(text) > 18:
            raise ValueError(f"{name} must be a whole number, not {text!r}")
        return int(text)

    def page_of(self, rows: Sequence[T]) -> Page[T]:
        last = max(math.ceil(len(rows) / _PAGE_ROWS), 1)
        number = min(max(self.number("page", 1), 1), last)
        return Page(rows[(number - 1) * _PAGE_ROWS : number * _PAGE_ROWS], number, last, len(rows))


def link(*segments: str, **query: object) -> str:
    """An address in the console. Parameters that are None or empty are left out."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, safe="/")
    return "".join(f"/{quote(segment, safe='')}" for segment in segments) + (f"?{given}" if given else "")
