"""Facts about the deployment as a whole, each written once."""

import secrets

from sqlalchemy import Column, Connection, Table, Text, select

from sandkeeper_server.store.schema import metadata, upsert

properties = Table(
    "properties",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)


def get(connection: Connection, name: str) -> str | None:
    return connection.scalars(select(properties.c.value).where(properties.c.name == name)).first()


def set_default(connection: Connection, name: str, value: str) -> str:
    """Store the value unless there is one already, and return the one that is stored."""
    connection.execute(upsert(connection, properties).values(name=name, value=value).on_conflict_do_nothing())
    return get(connection, name) or value


def deployment_tag(connection: Connection) -> str:
    return set_default(connection, "deployment", secrets.token_hex(8))
