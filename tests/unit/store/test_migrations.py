import importlib
import pkgutil
import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import MetaData, inspect, text

from sandkeeper_server import store
from sandkeeper_server.errors import StartupError
from sandkeeper_server.store import migrations
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.schema import metadata
from tests.harness.store import write

OPEN_WHEN_TOLD = """
import asyncio, pathlib, sys
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.settings import StoreSettings

async def main(data_dir, url):
    print(flush=True)
    sys.stdin.read()
    async with Database.open(StoreSettings(database_url=url or None), pathlib.Path(data_dir)) as database:
        print(database.deployment)

asyncio.run(main(*sys.argv[1:]))
"""


def described(connection):
    found = inspect(connection)
    tables = {
        name: (
            sorted((c["name"], str(c["type"]), c["nullable"], c["default"]) for c in found.get_columns(name)),
            found.get_pk_constraint(name),
            found.get_foreign_keys(name),
            found.get_unique_constraints(name),
            found.get_check_constraints(name),
            [{key: str(value) for key, value in index.items()} for index in found.get_indexes(name)],
            connection.dialect.name == "sqlite" and found.get_table_options(name),
        )
        for name in found.get_table_names()
    }
    return tables, connection.scalar(text("SELECT version_num FROM alembic_version"))


def remove_every_table(connection):
    present = MetaData()
    present.reflect(connection)
    present.drop_all(connection)


async def test_the_migrations_make_the_tables_that_a_new_database_gets(database):
    for module in pkgutil.iter_modules(store.__path__):
        importlib.import_module(f"{store.__name__}.{module.name}")

    def compare(connection):
        made_at_once = described(connection)
        remove_every_table(connection)
        migrations.run_migrations(connection)
        assert described(connection) == made_at_once
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        for name, table in metadata.tables.items():
            primary_key = inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert primary_key == table.primary_key.columns.keys()

    await write(database, compare)


def test_processes_that_open_a_new_database_together_agree(store_settings, tmp_path):
    url = store_settings.database_url.get_secret_value() if store_settings.database_url else ""
    command = [sys.executable, "-c", OPEN_WHEN_TOLD, tmp_path, url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        first.stdout.readline()
        second.stdout.readline()
        first.stdin.close()
        second.stdin.close()
        assert first.stdout.read() == second.stdout.read()
    assert (first.returncode, second.returncode) == (0, 0)


async def test_a_database_from_a_newer_release_is_refused(database, store_settings, tmp_path):
    await write(database, lambda c: c.execute(text("UPDATE alembic_version SET version_num = '9999'")))
    with pytest.raises(StartupError, match="schema 9999, from a newer release"):
        async with Database.open(store_settings, tmp_path):
            pass
