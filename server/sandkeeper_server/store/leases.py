"""Named locks that lapse unless renewed, so that one replica at a time does a job.

Times come from the servers' clocks, which must agree to well within a lease's length.
"""

from sqlalchemy import Column, Connection, Double, Table, Text

from sandkeeper_server.store.schema import metadata, upsert

leases = Table(
    "leases",
    metadata,
    Column("name", Text, primary_key=True),
    Column("holder", Text, nullable=False),
    Column("expire_time", Double, nullable=False),
)


def acquire(connection: Connection, name: str, holder: str, now: float, seconds: float) -> bool:
    """Take a lease that is free or has lapsed, or renew one's own."""
    claim = {"holder": holder, "expire_time": now + seconds}
    statement = (
        upsert(connection, leases)
        .values(name=name, **claim)
        .on_conflict_do_update(
            index_elements=[leases.c.name],
            set_=claim,
            where=(leases.c.holder == holder) | (leases.c.expire_time <= now),
        )
        .returning(leases.c.name)
    )
    return connection.execute(statement).first() is not None


def release(connection: Connection, name: str, holder: str) -> None:
    connection.execute(leases.delete().where(leases.c.name == name, leases.c.holder == holder))
