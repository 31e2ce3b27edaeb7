"""A private PostgreSQL, and fixtures that run a test on both databases."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest

from sandkeeper_server.store.database import Database
from sandkeeper_server.store.settings import StoreSettings
from tests.harness.waiting import wait_for

# PostgreSQL refuses to run as root.
NOBODY = 65534


def find_programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb = shutil.which("initdb", path=os.pathsep.join([*map(str, debian), os.environ["PATH"]]))
    return initdb and Path(initdb).resolve().parent


class Postgres:
    """Listens only on a Unix socket in a directory of its own."""

    def __init__(self, programs, directory):
        self._programs = programs
        self.directory = directory
        self.socket_path = directory / ".s.PGSQL.5432"
        self._url = f"postgresql://sandkeeper@{quote(str(directory), safe='')}:5432/postgres"
        self._as_user = []
        if os.geteuid() == 0:
            os.chown(directory, NOBODY, NOBODY)
            # Popen's own `user` would fork, and gRPC's fork handlers can crash the child.
            self._as_user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        options = ["--auth=trust", "--username=sandkeeper", "--encoding=UTF8", "--no-locale", "--no-sync"]
        assert self._spawn("initdb", *options).wait() == 0, self._log()

    def start(self):
        options = ["-k", self.directory, "-h", "", "-p", "5432", "-F", "-c", "deadlock_timeout=100ms"]
        self._process = self._spawn("postgres", *options)
        wait_for(self._accepts_connections)

    def stop(self, how=signal.SIGINT):
        """SIGQUIT is a crash: the next start recovers from its log."""
        self._process.send_signal(how)
        self._process.wait()

    def create_database(self):
        """Returns the URL of an empty store. It is a schema, since a real database is hundreds of files."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self._url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self._url}?options=-csearch_path%3D{name}"

    def _spawn(self, program, *options):
        with open(self.directory / "log", "a") as log:
            command = [*self._as_user, self._programs / program, "-D", self.directory / "data", *options]
            return subprocess.Popen(command, stdout=log, stderr=log, cwd=self.directory)

    def _accepts_connections(self):
        assert self._process.poll() is None, self._log()
        try:
            psycopg.connect(self._url).close()
        except psycopg.OperationalError:
            return False
        return True

    def _log(self):
        return (self.directory / "log").read_text()


@contextmanager
def running_postgres():
    programs = find_programs()
    if not programs:
        pytest.skip("PostgreSQL is not installed (apt-get install postgresql)")
    # pytest's own temporary directories are closed to other users, and too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="sandkeeper-postgres-", dir="/tmp") as directory:
        server = Postgres(programs, Path(directory))
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """An empty database."""
    return postgres.create_database()


@pytest.fixture(params=["sqlite", "postgres"])
def store_settings(request):
    if request.param == "sqlite":
        return StoreSettings()
    return StoreSettings(database_url=request.getfixturevalue("postgres_url"))


@pytest.fixture
async def database(store_settings, tmp_path):
    async with Database.open(store_settings, tmp_path) as database:
        yield database
