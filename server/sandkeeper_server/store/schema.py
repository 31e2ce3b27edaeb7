"""The registry of tables. Each is declared beside its queries, and changed only by a migration."""

from typing import TYPE_CHECKING, Any

from sqlalchemy import ARRAY, Column, Connection, MetaData, Select, Table, bindparam, func, select, true
from sqlalchemy.dialects import sqlite

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
    }
)


def upsert(connection: Connection, table: Table) -> "postgresql.Insert | sqlite.Insert":
    """An INSERT that takes `on_conflict_do_update` and `on_conflict_do_nothing`."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql  # Slow to import, but its connection has done that.

    return postgresql.insert(table)


def lookups(query: Select[Any], key: Column[Any]) -> dict[str, Select[Any]]:
    """By dialect: the query for each value in the parameter `keys`, where `key` completes a primary key.

    PostgreSQL answers a plain IN by reading all of a tenant's rows if its statistics say that they are few.
    """
    keys = func.unnest(bindparam("keys", type_=ARRAY(key.type))).table_valued("key").render_derived()
    found = query.where(key == keys.c.key).limit(1).lateral()
    return {
        "sqlite": query.where(key.in_(bindparam("keys", expanding=True))),
        "postgresql": select(found).select_from(keys.join(found, true())),
    }
