"""The store under a run: its servers' settings, its faults, and its files."""

import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg

from tests.cluster import forwarder
from tests.faults.history import CRASH_POSTGRES, CUT_OFF, LOCK_SQLITE
from tests.harness.postgres import running_postgres

LEASE_SECONDS = 4
_DEPLOYMENT = "SELECT value FROM properties WHERE name = 'deployment'"


class Sqlite:
    replicas = 1

    def __init__(self, data_dir):
        self._path = data_dir / "sandkeeper.db"
        self.strikes = [self._lock]

    def settings(self, replica):
        return {}

    def deployment_tag(self):
        with closing(sqlite3.connect(self._path)) as connection:
            return connection.execute(_DEPLOYMENT).fetchone()[0]

    def files(self):
        return list(self._path.parent.glob(f"{self._path.name}*"))

    def _lock(self, injector):
        with closing(sqlite3.connect(self._path, timeout=60)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            with injector.recording(LOCK_SQLITE):
                injector.stall(longest=8)


class SharedPostgres:
    """Each replica reaches it through a relay of its own."""

    replicas = 2

    def __init__(self, postgres, relays):
        self._postgres, self._relays = postgres, relays
        self.strikes = [self._crash, self._cut_off]

    def settings(self, replica):
        return {
            "database_url": f"postgresql://sandkeeper@127.0.0.1:{self._relays[replica].port}/postgres",
            "encryption_key": "the same thirty-two characters on both",
            "replica_lease": LEASE_SECONDS,
            "webhook_lease": LEASE_SECONDS,
        }

    def deployment_tag(self):
        with psycopg.connect(self.settings(0)["database_url"]) as connection:
            return connection.execute(_DEPLOYMENT).fetchone()[0]

    def files(self):
        return [self._postgres.directory]

    def _crash(self, injector):
        with injector.recording(CRASH_POSTGRES):
            self._postgres.stop(signal.SIGQUIT)
            injector.stall(longest=3 * LEASE_SECONDS)
            self._postgres.start()

    def _cut_off(self, injector):
        """Nothing passes and nobody is told. Afterwards the bytes arrive late, or the connections break."""
        replica = injector.rng.randrange(self.replicas)
        relay = self._relays[replica]
        with injector.recording(CUT_OFF, replica=replica):
            relay.process.send_signal(signal.SIGSTOP)
            time.sleep(injector.rng.uniform(0.2, 5) * LEASE_SECONDS)
            if injector.rng.random() < 0.5:
                relay.process.send_signal(signal.SIGCONT)
            else:
                relay.restart()


class _Relay:
    """It is a process, so that a signal can silence it."""

    def __init__(self, target):
        self._listener, self._target = socket.create_server(("127.0.0.1", 0)), target
        self.port = self._listener.getsockname()[1]
        self._start()

    def restart(self):
        self._kill()
        self._start()

    def close(self):
        self._kill()
        self._listener.close()

    def _start(self):
        descriptor = self._listener.fileno()
        command = [sys.executable, Path(forwarder.__file__), str(descriptor), self._target]
        self.process = subprocess.Popen(command, pass_fds=[descriptor])

    def _kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def shared_postgres():
    with (
        running_postgres() as postgres,
        closing(_Relay(postgres.socket_path)) as first,
        closing(_Relay(postgres.socket_path)) as second,
    ):
        yield SharedPostgres(postgres, [first, second])
