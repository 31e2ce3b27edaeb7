"""A shell in a sandbox, over a WebSocket. The shell ends with the socket.

The page sends keys as binary messages. Its text messages are JSON: a new size, or how many bytes it has
drawn. Output waits for those reports, so a program that prints without end is slowed to the page's pace.
"""

import asyncio
from contextlib import suppress

from aiohttp import WSMsgType, web

from sandkeeper import AsyncCommand, AsyncSandbox, SandkeeperError
from sandkeeper.console.drawing import explain
from sandkeeper.console.guard import TERMINAL_PROTOCOL
from sandkeeper.console.visit import State, Visit
from sandkeeper.errors import LimitExceededError, SandboxStoppedError

_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]
_MAX_UNDRAWN_BYTES = 256 * 1024
_MAX_UNSENT_BYTES = 4 * 1024 * 1024
_HEARTBEAT_SECONDS = 30


async def show(visit: Visit) -> State:
    await _running_sandbox(visit)
    return {}


async def connect(visit: Visit) -> web.WebSocketResponse:
    size = visit.number("rows", 24), visit.number("columns", 80)
    socket = web.WebSocketResponse(
        protocols=[TERMINAL_PROTOCOL], heartbeat=_HEARTBEAT_SECONDS, compress=False
    )
    await socket.prepare(visit.request)
    try:
        ending = await _Relay(socket).run(await _running_sandbox(visit), size)
    except (SandkeeperError, ConnectionError) as error:
        ending = f"The terminal closed. {explain(error)}"
    with suppress(ConnectionError):
        await socket.send_str(ending)
    await socket.close()
    return socket


async def _running_sandbox(visit: Visit) -> AsyncSandbox:
    box = await visit.sandbox()
    if box.info.state not in ("running", "unhealthy"):
        raise SandboxStoppedError(f"the sandbox is {box.info.state}")
    return box


class _Relay:
    def __init__(self, socket: web.WebSocketResponse) -> None:
        self._socket = socket
        self._undrawn = 0
        self._unsent = bytearray()
        self._drew, self._typed = asyncio.Event(), asyncio.Event()

    async def run(self, box: AsyncSandbox, size: tuple[int, int]) -> str:
        """Returns what to tell the user. Leaving the stream kills the shell."""
        async with box.stream(_SHELL, terminal=size, env={"TERM": "xterm-256color"}) as output:
            shell = await box.get_command(output.command_id)

            async def draw() -> None:
                async for chunk in output:
                    self._undrawn += len(chunk.data)
                    await self._socket.send_bytes(chunk.data)
                    while self._undrawn > _MAX_UNDRAWN_BYTES:
                        self._drew.clear()
                        await self._drew.wait()

            drawing, listening = asyncio.create_task(draw()), asyncio.create_task(self._listen(shell))
            tasks = [drawing, listening, asyncio.create_task(self._send_keys(shell))]
            try:
                done, _ = await asyncio.wait([drawing, listening], return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            for task in done:
                task.result()
            return f"The shell {output.result.describe()}." if drawing in done else ""

    async def _listen(self, shell: AsyncCommand) -> None:
        async for message in self._socket:
            if message.type is WSMsgType.BINARY:
                self._unsent += message.data
                self._typed.set()
                # Waiting here would hold up the page's reports, and with them the shell.
                if len(self._unsent) > _MAX_UNSENT_BYTES:
                    raise LimitExceededError("the shell is not reading what was pasted into it")
            elif message.type is WSMsgType.TEXT:
                match message.json():
                    case {"drawn": int(count)}:
                        self._undrawn -= count
                        self._drew.set()
                    case {"rows": int(rows), "columns": int(columns)}:
                        with suppress(SandkeeperError):  # If the shell has ended, its output says how.
                            await shell.resize(rows, columns)

    async def _send_keys(self, shell: AsyncCommand) -> None:
        """Apart from `_listen`, since a shell may read no more until its output has been drawn."""
        while await self._typed.wait():
            self._typed.clear()
            keys, self._unsent = bytes(self._unsent), bytearray()
            with suppress(SandkeeperError):
                await shell.write_stdin(keys)
