"""The commands that an agent starts with `exec_command`, and comes back to with `write_stdin`.

Their output waits in the sandbox, so nothing runs here between two of the agent's calls.
"""

import asyncio
import codecs
from collections.abc import Mapping, Sequence
from contextlib import suppress

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session.pty_types import (
    PtyExecUpdate,
    allocate_pty_process_id,
    clamp_pty_yield_time_ms,
    resolve_pty_write_yield_time_ms,
    truncate_text_by_tokens,
)

from sandkeeper import AsyncCommand, AsyncSandbox, CommandResult, deadline, errors
from sandkeeper._wire.deadlines import cleanup_deadline
from sandkeeper._wire.encoding import new_id
from sandkeeper._wire.transport import finish_task

_TERMINAL = (24, 80)
_MAX_UNREAD_CHARACTERS = 1024 * 1024
_WRITE_SECONDS = 30
# The framework's tool knows this error by its text, and then tells the model to ask for a terminal.
_NO_STDIN = "stdin is not available for this process"


class _Process:
    def __init__(self, command: AsyncCommand, *, has_terminal: bool) -> None:
        self.command = command
        self.has_terminal = has_terminal
        self.result: CommandResult | None = None
        self._offset = 0
        self._unread = ""
        self._dropped = False
        self._decoders = {
            stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in ("stdout", "stderr")
        }
        self._reading = asyncio.Lock()

    async def read(self, seconds: float) -> str:
        """What it has written since the last read, once it ends or `seconds` pass. Cancelling loses none."""
        async with self._reading:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while self.result is None:
                        await self._follow()
            text = self._unread
            if self._dropped:
                text = f"[Earlier output was dropped.]\n{text}"
            if self.result and self.result.outcome != "exited":
                text += f"\n[The command {self.result.describe()}.]"
            self._unread, self._dropped = "", False
            return text

    async def _follow(self) -> None:
        try:
            async with self.command.stream(offset=self._offset) as output:
                async for chunk in output:
                    self._offset = chunk.next_offset
                    self._keep(self._decoders[chunk.stream].decode(chunk.data))
        except errors.OffsetOutOfRangeError as error:
            self._offset, self._dropped = int(error.metadata["offset"]), True
        else:
            self._keep("".join(decoder.decode(b"", final=True) for decoder in self._decoders.values()))
            self.result = output.result

    def _keep(self, text: str) -> None:
        self._unread += text
        if len(self._unread) > _MAX_UNREAD_CHARACTERS:
            self._unread, self._dropped = self._unread[-_MAX_UNREAD_CHARACTERS:], True


class Processes:
    """By the numbers that the model knows them by. One is forgotten once its end has been reported."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Process] = {}

    async def start(
        self,
        sandbox: AsyncSandbox,
        argv: Sequence[str],
        *,
        secret_env: Mapping[str, str],
        user: str | None,
        timeout: float | None,
        tty: bool,
        wait: float,
        max_tokens: int | None,
    ) -> PtyExecUpdate:
        """If this is cancelled the command is killed, since the model would never learn its number."""
        command_id = new_id()
        try:
            command = await sandbox.spawn(
                argv,
                command_id=command_id,
                terminal=_TERMINAL if tty else None,
                secret_env=secret_env,
                user=user,
                timeout=timeout,
            )
            process_id = allocate_pty_process_id(set(self._by_id))
            self._by_id[process_id] = _Process(command, has_terminal=tty)
            return await self._report(process_id, clamp_pty_yield_time_ms(int(wait * 1000)), max_tokens)
        except errors.InvalidArgumentError as error:
            # The model wrote the command, and an exception would end its run.
            return PtyExecUpdate(None, output=str(error).encode(), exit_code=126, original_token_count=None)
        except asyncio.CancelledError:
            await finish_task(_kill(sandbox, command_id))
            raise

    async def write(
        self, process_id: int, text: str, *, wait: float, max_tokens: int | None
    ) -> PtyExecUpdate:
        process = self._find(process_id)
        if text and not process.has_terminal:
            raise RuntimeError(_NO_STDIN)
        wait_ms = resolve_pty_write_yield_time_ms(yield_time_ms=int(wait * 1000), input_empty=not text)
        try:
            if text:
                # If it has ended, the report says so.
                with suppress(errors.StdinClosedError), deadline(_WRITE_SECONDS):
                    await process.command.write_stdin(text)
            return await self._report(process_id, wait_ms, max_tokens)
        except errors.CommandNotFoundError as error:
            self._by_id.pop(process_id, None)
            raise PtySessionNotFoundError(session_id=process_id, cause=error) from error

    async def kill_all(self, sandbox: AsyncSandbox) -> None:
        processes, self._by_id = self._by_id.values(), {}
        await asyncio.gather(*(_kill(sandbox, process.command.id) for process in processes))

    def _find(self, process_id: int) -> _Process:
        if process_id not in self._by_id:
            raise PtySessionNotFoundError(session_id=process_id)
        return self._by_id[process_id]

    async def _report(self, process_id: int, wait_ms: int, max_tokens: int | None) -> PtyExecUpdate:
        process = self._find(process_id)
        text, token_count = truncate_text_by_tokens(await process.read(wait_ms / 1000), max_tokens)
        if process.result:
            self._by_id.pop(process_id, None)
        return PtyExecUpdate(
            process_id=None if process.result else process_id,
            output=text.encode(),
            exit_code=process.result.exit_code if process.result else None,
            original_token_count=token_count,
        )


async def _kill(sandbox: AsyncSandbox, command_id: str) -> None:
    """If this fails, the command still ends with the session's sandbox."""
    with suppress(errors.SandkeeperError), cleanup_deadline():
        await (await sandbox.get_command(command_id)).kill()
