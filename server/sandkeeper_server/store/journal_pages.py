"""Reads a page of the journal, with work that does not depend on the journal's size.

A filter is a few clauses, each a range of the index. The clause with the fewest entries gives candidate
positions, which are looked up in the others. Clauses that each match often, but seldom together, could make
that a long search. So the search has a budget, and a page may end early.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, select

from sandkeeper_server.store import journal
from sandkeeper_server.store.event_model import Event, EventFilter
from sandkeeper_server.store.schema import lookups

_INDEX_ENTRIES_PER_PAGE = 20_000
_SEARCH_STRIDE = 1000

_terms = journal.event_terms.c
_OF_TERM = select(_terms.position).where(
    _terms.tenant == bindparam("tenant"), _terms.term == bindparam("term")
)
_RUN = _OF_TERM.where(_terms.position.between(bindparam("low"), bindparam("high"))).limit(bindparam("count"))
_RUN_BY_STEP = {1: _RUN.order_by(_terms.position), -1: _RUN.order_by(_terms.position.desc())}
_PROBE = lookups(_OF_TERM, _terms.position)


@dataclass(frozen=True, slots=True)
class Page:
    events: list[Event]
    position: int
    """How far the search went: the next page goes on after this."""
    has_more: bool


def read_page(
    connection: Connection,
    tenant: str,
    wanted: EventFilter,
    after: int | None,
    limit: int,
    *,
    newest_first: bool = False,
) -> Page:
    """The matching events that follow a position in the chosen direction; None is that direction's start."""
    extent = journal.extent(connection, tenant)
    if after is not None:
        extent.require(after)
    if newest_first:
        unread = range(extent.head if after is None else after - 1, extent.pruned, -1)
    else:
        unread = range((extent.pruned if after is None else after) + 1, extent.head + 1)

    search = _Search(connection, tenant, journal.clauses(wanted), unread)
    found: list[Event] = []
    # One event beyond the limit shows that there is another page.
    stride = limit + 1
    while search.unread and len(found) <= limit and search.cost < _INDEX_ENTRIES_PER_PAGE:
        positions = search.advance(stride, most=limit + 1 - len(found))
        found += filter(wanted.matches, journal.events_at(connection, tenant, positions))
        stride = max(stride, _SEARCH_STRIDE)
    if len(found) > limit:
        return Page(found[:limit], found[limit - 1].position, has_more=True)
    return Page(found, min(search.unread.start - unread.step, extent.head), has_more=bool(search.unread))


@dataclass
class _Search:
    connection: Connection
    tenant: str
    clauses: list[list[int]]
    unread: range
    cost: int = 0

    def advance(self, stride: int, most: int) -> Sequence[int]:
        """Move through `stride` entries of the sparsest clause, or to the `most`th match. Returns matches."""
        if self.clauses:
            runs = [(self._run(clause, stride), clause) for clause in self.clauses]
            # A run that falls short has reached the end of the journal.
            ends = [run[-1] if len(run) == stride else self.unread[-1] for run, _ in runs]
            end = max(ends, key=self.unread.index)
            matches, sparsest = runs[ends.index(end)]
            for clause in self.clauses:
                if matches and clause is not sparsest:
                    matches = self._probe(clause, matches)
        else:
            matches = list(self.unread[:most])
            end = matches[-1]
        if len(matches) > most:
            matches, end = matches[:most], matches[most - 1]
        self.unread = self.unread[self.unread.index(end) + 1 :]
        return matches

    def _run(self, clause: list[int], count: int) -> list[int]:
        """The next positions that have any of the clause's terms."""
        low, high = sorted((self.unread[0], self.unread[-1]))
        bounds = {"tenant": self.tenant, "low": low, "high": high, "count": count}
        positions: set[int] = set()
        for term in clause:
            positions.update(self.connection.scalars(_RUN_BY_STEP[self.unread.step], bounds | {"term": term}))
        self.cost += len(positions)
        return sorted(positions, reverse=self.unread.step < 0)[:count]

    def _probe(self, clause: list[int], positions: list[int]) -> list[int]:
        probe = _PROBE[self.connection.dialect.name]
        present: set[int] = set()
        for term in clause:
            present.update(
                self.connection.scalars(probe, {"tenant": self.tenant, "term": term, "keys": positions})
            )
        return [position for position in positions if position in present]
