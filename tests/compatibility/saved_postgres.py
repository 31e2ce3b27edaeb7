"""The store of a saved data directory, as PostgreSQL holds it."""

import gzip
import shutil
import subprocess

import psycopg

from tests.harness.postgres import find_programs, running_postgres

DUMP = "root.sql.gz"
_IDENTITY = "server-id"
"""The move adds it to the data directory."""


def save(server, directory):
    """Moves the stopped server's store to PostgreSQL, and dumps it there."""
    with running_postgres() as postgres:
        url = server.settings["database_url"] = postgres.create_database()
        moved = server.run("move-to-postgres")
        assert moved.returncode == 0, moved.stderr
        with psycopg.connect(url) as connection:
            (schema,) = connection.execute("SELECT current_schema()").fetchone()
        options = ("--no-owner", "--no-privileges", f"--schema={schema}")
        dump = subprocess.check_output([find_programs() / "pg_dump", *options, url], text=True)
    (directory / DUMP).write_bytes(gzip.compress(dump.replace(schema, "SCHEMA_NAME").encode(), mtime=0))
    shutil.copyfile(server.data_dir / _IDENTITY, directory / _IDENTITY)


def load(server, postgres, directory):
    """Gives a server that has the saved data directory the dump as its store."""
    (server.data_dir / "sandkeeper.db").unlink()
    shutil.copyfile(directory / _IDENTITY, server.data_dir / _IDENTITY)
    url = server.settings["database_url"] = postgres.create_database()
    with psycopg.connect(url) as connection:
        (schema,) = connection.execute("SELECT current_schema()").fetchone()
        connection.execute(f"DROP SCHEMA {schema}")
    dump = gzip.decompress((directory / DUMP).read_bytes()).replace(b"SCHEMA_NAME", schema.encode())
    psql = [find_programs() / "psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", url]
    subprocess.run(psql, input=dump, stdout=subprocess.DEVNULL, check=True)
