"""A private server for scripts and tests. It is a subprocess, so the client imports none of its code."""

import asyncio
import importlib.util
import json
import logging
import os
import selectors
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from sandkeeper._wire.encoding import new_id
from sandkeeper._wire.transport import finish_task
from sandkeeper.errors import LocalServerError

_log = logging.getLogger("sandkeeper")

_READY = b"Sandkeeper is listening on "
_QUOTED_CHARACTERS = 1000
_START_SECONDS = 120
_STOP_SECONDS = 150
_SECRET_SETTINGS = ("egress_proxy", "encryption_key", "next_encryption_key")
"""They go in the server's environment, since any user can read its arguments."""


def server_command() -> list[str] | None:
    """None where only `sandkeeper-client` is installed."""
    if importlib.util.find_spec("sandkeeper_server") is None:
        return None
    return [sys.executable, "-P", "-m", "sandkeeper_server"]


class LocalServer:
    """A server on a Unix socket that only this user can reach, with a temporary data directory.

    When it is closed, or this process dies, it destroys its sandboxes and exits. `settings` are the server's,
    as in `LocalServer(idle_timeout=60)`. SANDKEEPER_* variables are ignored, since they could name a shared
    database. Use it in a `with` or `async with` block, or call `start` and `close`.
    """

    address: str

    def __init__(self, **settings: object) -> None:
        # An HTTP port would let any user of the machine mount this user's files.
        if reserved := settings.keys() & {"listen", "http_listen", "data_dir", "database_url", "config"}:
            raise TypeError(
                f"a private server chooses its own {min(reserved)}; run sandkeeper-server to set it"
            )
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> Self:
        command = server_command()
        if command is None:
            raise LocalServerError(
                "a private server needs the package sandkeeper, in place of sandkeeper-client"
            )
        # The server makes the directory, so that it also removes it, even if this process is killed.
        directory = Path(tempfile.gettempdir(), f"sandkeeper-{new_id()}")
        self.address = f"unix:{directory}/socket"
        # Only this user can call it, so it may mount whatever this user can reach.
        settings = (
            {"host_mount_roots": "/"} | self._settings | {"listen": self.address, "data_dir": directory}
        )
        inherited = {
            name: value for name, value in os.environ.items() if not name.upper().startswith("SANDKEEPER_")
        }
        secrets = {
            f"SANDKEEPER_{name.upper()}": str(value)
            for name in _SECRET_SETTINGS
            if (value := settings.pop(name, None))
        }
        with tempfile.TemporaryFile() as log:
            # A session of its own keeps Ctrl-C from killing it, so the script can still clean up.
            self._process = subprocess.Popen(
                [*command, "--ephemeral", *_flags(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=inherited | secrets,
                start_new_session=True,
            )
            try:
                _wait_until_ready(self._process, log)
                _warn_of_missing_limits(log)
            except BaseException:
                self.close()
                raise
        return self

    def close(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        with process:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await finish_task(asyncio.to_thread(self.start))
        except asyncio.CancelledError:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await finish_task(asyncio.to_thread(self.close))


def _wait_until_ready(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    assert process.stdout is not None
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        if not selector.select(_START_SECONDS):
            raise LocalServerError(f"the private server was not ready within {_START_SECONDS} s")
    if not process.stdout.readline().startswith(_READY):
        log.seek(0)
        said = log.read().decode(errors="replace").strip()[-_QUOTED_CHARACTERS:]
        raise LocalServerError(f"the private server did not start: {said}")


def _warn_of_missing_limits(log: IO[bytes]) -> None:
    """Nobody else reads a private server's log. The server shares the file's position, so it is not moved."""
    for line in os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).splitlines():
        with suppress(ValueError, TypeError):
            if "missing_limit" in (entry := json.loads(line)):
                _log.warning("%s", entry["message"])


def _flags(settings: Mapping[str, object]) -> list[str]:
    def text(value: object) -> str:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    return [f"--{name.replace('_', '-')}={text(value)}" for name, value in settings.items()]
