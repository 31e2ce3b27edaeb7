"""Alembic migrations. A released one is never edited: add the next to `versions/`, named for its revision.

Alembic is slow to import, so it is used only on a database that an earlier version made.
"""

from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, PrimaryKeyConstraint, String, Table, inspect, select

from sandkeeper_server.errors import StartupError
from sandkeeper_server.store import all_tables

_DIRECTORY = Path(__file__).parent
_versions = Table(
    "alembic_version",
    MetaData(),
    Column("version_num", String(32), nullable=False),
    PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)


def upgrade(connection: Connection) -> None:
    """Apply what is missing, within the caller's transaction."""
    known = sorted(path.name.partition("_")[0] for path in _DIRECTORY.glob("versions/[0-9]*.py"))
    if not inspect(connection).has_table(_versions.name):
        all_tables.metadata.create_all(connection, checkfirst=False)
        _versions.create(connection)
        connection.execute(_versions.insert(), {"version_num": known[-1]})
        return
    current = connection.scalar(select(_versions.c.version_num))
    if current is not None and current not in known:
        raise StartupError(
            f"the database has schema {current}, from a newer release of Sandkeeper (this one knows up to "
            f"{known[-1]}); upgrade this server, or restore a backup made before the upgrade"
        )
    if current != known[-1]:
        run_migrations(connection)


def run_migrations(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_DIRECTORY).replace("%", "%%"))
    command.upgrade(config, "head")
