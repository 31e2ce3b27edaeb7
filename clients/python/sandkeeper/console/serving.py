"""The console's process: its client, its socket, and the browser that it opens."""

import asyncio
import html
import signal
import socket
import sys
import tempfile
import webbrowser
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Thread

from aiohttp import web

from sandkeeper import AsyncClient, LocalServer, deadline
from sandkeeper.console.guard import Guard
from sandkeeper.console.routes import application
from sandkeeper.console.visit import Console

_FIRST_CALL_SECONDS = 20


def run(
    address: str | None, ca_file: Path | str | None, *, local: bool, port: int, open_browser: bool
) -> None:
    """Serves until a signal ends it."""
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", port)))
        except OSError as error:
            raise OSError(f"cannot listen on port {port}: {error.strerror}") from None
        api_key = None
        if local:
            address, api_key, ca_file = stack.enter_context(LocalServer()).address, "", ""
            print(f"To use its private server: export SANDKEEPER_ADDRESS={address}", file=sys.stderr)
        # The page says that the server is away and asks again, so no call waits for it.
        client = AsyncClient(address, api_key=api_key, ca_file=ca_file, retry_for=0, no_wake=True)
        asyncio.run(_serve(client, listener, open_browser))


async def _serve(client: AsyncClient, listener: socket.socket, open_browser: bool) -> None:
    ended = asyncio.Event()
    with suppress(NotImplementedError):  # Windows has only Ctrl-C, which cancels this task.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, ended.set)
    async with client:
        with deadline(_FIRST_CALL_SECONDS):
            await client.server_info()  # A wrong address or key is best reported in the terminal.
        guard, console = Guard(listener.getsockname()[1]), Console(client)
        runner = web.AppRunner(
            application(console, guard), access_log=None, handler_cancellation=True, shutdown_timeout=0.5
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            print(f"The console is at {guard.address}", flush=True)
            with tempfile.TemporaryDirectory(prefix="sandkeeper-console-") as private:
                if open_browser:
                    # With some browsers, opening returns only when the user quits them.
                    Thread(target=_open, args=(guard.address, Path(private)), daemon=True).start()
                async with console.fleet.following():
                    await ended.wait()
        finally:
            await runner.cleanup()


def _open(address: str, private: Path) -> None:
    """Every user can read a browser's arguments, so the token goes to it in a file."""
    page = private / "open.html"
    page.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(address)}">')
    webbrowser.open(page.as_uri())
