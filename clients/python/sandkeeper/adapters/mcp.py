"""One sandbox's shell, interpreter, services and files as MCP tools."""

import asyncio
import codecs
import os
import signal
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Annotated

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ToolAnnotations
from pydantic import BaseModel, Field

from sandkeeper import AsyncClient, AsyncSandbox, SandboxOptions, SandkeeperError, errors
from sandkeeper.adapters.mcp_cells import cell_for_model
from sandkeeper.errors import SnapshotNotFoundError

# Results go into a model's context, so they are small.
_OUTPUT_BYTES = 32 * 1024
_READ_BYTES = 64 * 1024
_LISTED_ENTRIES = 1000
_MATCHES = 200

_INSTRUCTIONS = "These tools act on an isolated Linux sandbox, not on the user's computer."

Path = Annotated[str, Field(description="Absolute, under ~/, or relative to the shell's initial directory.")]
Port = Annotated[int, Field(ge=1, le=65535)]
WaitSeconds = Annotated[float, Field(gt=0, le=3600, description="Seconds to wait for the port.")]


class ShellResult(BaseModel):
    exit_code: int | None
    stdout: str
    stderr: str
    notes: list[str]


class _Tools:
    def __init__(self, sandbox: AsyncSandbox) -> None:
        self._sandbox = sandbox
        self._files = sandbox.files
        self._changing = asyncio.Lock()  # Agents send edits of one file in parallel.

    async def shell(
        self,
        command: Annotated[str, Field(description="Bash text; it may have several lines.")],
        timeout: Annotated[float, Field(gt=0, le=86400, description="Seconds until it is killed.")] = 120,
    ) -> ShellResult:
        """Run a command in a persistent bash: the directory, variables and functions stay for the next one.

        There is no terminal and no input. Start a server in the background, as in `server >log 2>&1 &`.
        """
        with _told_to_model():
            result = await self._sandbox.exec(command, timeout=timeout, max_output_bytes=_OUTPUT_BYTES)
        notes = {
            f"The command {result.describe()}.": result.outcome != "exited",
            f"Only the last {_OUTPUT_BYTES} bytes of each output are shown.": result.truncated,
            "The shell was restarted with its directory and variables, but no jobs.": result.shell_restarted,
        }
        return ShellResult(
            exit_code=result.exit_code,
            stdout=result.stdout,
            stderr=result.stderr or result.start_error,
            notes=[note for note, applies in notes.items() if applies],
        )

    async def run_code(
        self,
        code: Annotated[str, Field(description="A cell of Python, as in Jupyter.")],
        timeout: Annotated[
            float, Field(gt=0, le=86400, description="Seconds until it is interrupted.")
        ] = 120,
    ) -> CallToolResult:
        """Run Python in a persistent interpreter: variables and imports stay for the next cell.

        You get what it prints, its last expression's value, and Matplotlib's figures as images. Top-level
        `await`, `display()`, `!command` and `%pip install` work. There is no input.
        """
        with _told_to_model():
            return cell_for_model(await self._sandbox.run_code(code, timeout=timeout), _OUTPUT_BYTES)

    async def start_service(
        self,
        command: Annotated[str, Field(description="Bash text that runs the server in the foreground.")],
        port: Annotated[Port | None, Field(description="Wait until it listens on this port.")] = None,
        timeout: WaitSeconds = 60,
    ) -> str:
        """Start a server in the shell's directory. It is started again whenever the sandbox has slept.

        If it exits before its port is ready, you get the end of its output, and it is not kept.
        """
        with _told_to_model():
            service = await self._sandbox.spawn(command, service=True)
            try:
                if service.info.result and service.info.result.start_error:
                    raise ToolError(f"the command {service.info.result.describe()}")
                if port:
                    await self._sandbox.wait_for_port(port, command_id=service.id, timeout=timeout)
            except errors.CommandExitedError:
                await service.kill()
                raise
            except errors.DeadlineExceededError as error:
                raise ToolError(f"service {service.id} is running, but {error}") from error
        return f"Started service {service.id}." + (f" Port {port} is ready." if port else "")

    async def stop_service(self, service_id: str) -> str:
        """End a service for good."""
        with _told_to_model():
            await (await self._sandbox.get_command(service_id)).kill()
        return f"Stopped service {service_id}."

    async def wait_for_port(
        self,
        port: Port,
        http_path: Annotated[str, Field(description="Also wait until a GET of this path succeeds.")] = "",
        timeout: WaitSeconds = 60,
    ) -> str:
        """Wait until a port in the sandbox accepts connections. Use it in place of `sleep`."""
        with _told_to_model():
            await self._sandbox.wait_for_port(port, http_path=http_path, timeout=timeout)
        return f"Port {port} is ready."

    async def read_file(
        self, path: Path, offset: Annotated[int, Field(ge=0, description="The byte to begin at.")] = 0
    ) -> str:
        """Read a text file. A long one comes in parts, each ending with the offset of the next."""
        with _told_to_model():
            data = await self._files.read_bytes(
                await self._expanded(path), offset=offset, length=_READ_BYTES + 1
            )
        if len(data) <= _READ_BYTES:
            return data.decode(errors="replace")
        text, taken = codecs.utf_8_decode(data[:_READ_BYTES], "replace", False)
        return f"{text}\n[The file goes on at offset {offset + taken}.]"

    async def write_file(self, path: Path, content: str) -> str:
        """Create or replace a text file, and create its parent directories."""
        with _told_to_model():
            async with self._changing:
                info = await self._files.write(await self._expanded(path), content)
        return f"Wrote {info.size} bytes to {info.path}."

    async def edit_file(
        self,
        path: Path,
        old_text: Annotated[str, Field(min_length=1)],
        new_text: str,
        replace_all: bool = False,
    ) -> str:
        """Replace `old_text` with `new_text`. Without `replace_all`, it must occur exactly once."""
        with _told_to_model():
            async with self._changing:
                edited = await self._files.edit(
                    await self._expanded(path), old_text, new_text, replace_all=replace_all
                )
        places = f" in {edited.replacements} places" if edited.replacements > 1 else ""
        return f"Edited {edited.file.path}{places}."

    async def search_files(
        self,
        pattern: Annotated[str, Field(description="A Python regular expression. Empty finds names.")] = "",
        path: Path = ".",
        glob: Annotated[str, Field(description="Only files such as `*.py` or `src/**/*.{c,h}`.")] = "",
        literal: bool = False,
        ignore_case: bool = False,
        exclude: Annotated[Sequence[str], Field(description="Globs to leave out.")] = (
            ".git",
            "node_modules",
        ),
    ) -> str:
        """Find lines in text files, as path:number:line, or with no pattern find files by `glob`."""
        with _told_to_model():
            found = await self._files.search(
                pattern,
                await self._expanded(path),
                glob=glob,
                exclude=exclude,
                literal=literal,
                ignore_case=ignore_case,
                max_results=_MATCHES,
            )
        lines = [f"{m.path}:{m.line_number}:{m.line}" if pattern else m.path for m in found.matches]
        text = "\n".join(lines)
        if found.truncated or len(text) > _OUTPUT_BYTES:
            why = "The search ran out of time" if found.timed_out else "There are more matches"
            return f"{text[:_OUTPUT_BYTES]}\n[{why}; narrow the path, the glob or the pattern.]"
        return text or "[Nothing matches.]"

    async def list_directory(
        self, path: Path = ".", depth: Annotated[int, Field(ge=1, le=100, description="Levels to list.")] = 1
    ) -> str:
        """List a directory, one entry a line: type, size in bytes, name."""
        with _told_to_model():
            entries = await self._files.list(
                await self._expanded(path), depth=depth, max_results=_LISTED_ENTRIES + 1
            )
        start = len(entries[0].path) - len(entries[0].name) if entries else 0
        lines = [f"{entry.type}\t{entry.size}\t{entry.path[start:]}" for entry in entries[:_LISTED_ENTRIES]]
        if len(entries) > _LISTED_ENTRIES:
            lines.append("[There are more entries; use search_files.]")
        return "\n".join(lines) or "[The directory is empty.]"

    async def _expanded(self, path: str) -> str:
        """A model expects `~` to be the home, as in the shell. To the file API it is an ordinary name."""
        if path != "~" and not path.startswith("~/"):
            return path
        return (await self._sandbox.exec(["/bin/sh", "-c", "printf %s ~"])).check().stdout + path[1:]


class _Checkpoints:
    """The model can restore only what it saved, and no other snapshot of the tenant."""

    def __init__(self, sandbox: AsyncSandbox, snapshot_ids: list[str]) -> None:
        self._sandbox = sandbox
        self._snapshot_ids = snapshot_ids

    async def save_checkpoint(self) -> str:
        """Save all files, the shell's state and the services, before a step that you may want to undo."""
        # It is noted first, because a snapshot is finished even if this call is cancelled.
        self._snapshot_ids.append(f"mcp-{os.urandom(8).hex()}")
        number = len(self._snapshot_ids)
        with _told_to_model():
            await self._sandbox.create_snapshot(self._snapshot_ids[-1])
        return f"Saved checkpoint {number}."

    async def restore_checkpoint(self, number: int) -> str:
        """Go back to a checkpoint. Later changes, running programs and run_code's variables are lost."""
        if not 1 <= number <= len(self._snapshot_ids):
            raise ToolError(f"there is no checkpoint {number}; {len(self._snapshot_ids)} have been saved")
        with _told_to_model():
            await self._sandbox.restore(self._snapshot_ids[number - 1])
        return f"Restored checkpoint {number}."


@contextmanager
def _told_to_model() -> Iterator[None]:
    """MCP shows the model only a `ToolError`'s message."""
    try:
        yield
    except SandkeeperError as error:
        raise ToolError(str(error)) from error


def build_server(sandbox: AsyncSandbox, *, checkpoints: list[str] | None = None) -> MCPServer:
    """An MCP server for a sandbox that the caller owns.

    With `checkpoints`, the model can take snapshots. Their ids are added to it, for the caller to delete.
    """
    server = MCPServer("sandkeeper", instructions=_INSTRUCTIONS, log_level="WARNING")
    tools = _Tools(sandbox)
    reads = ToolAnnotations(read_only_hint=True, open_world_hint=False)
    writes = ToolAnnotations(open_world_hint=False)
    server.add_tool(tools.shell)
    server.add_tool(tools.run_code, structured_output=False)
    server.add_tool(tools.start_service, structured_output=False)
    server.add_tool(tools.stop_service, annotations=writes, structured_output=False)
    server.add_tool(tools.wait_for_port, annotations=reads, structured_output=False)
    server.add_tool(tools.read_file, annotations=reads, structured_output=False)
    server.add_tool(tools.list_directory, annotations=reads, structured_output=False)
    server.add_tool(tools.search_files, annotations=reads, structured_output=False)
    server.add_tool(tools.write_file, annotations=writes, structured_output=False)
    server.add_tool(tools.edit_file, annotations=writes, structured_output=False)
    if checkpoints is not None:
        saved = _Checkpoints(sandbox, checkpoints)
        server.add_tool(saved.save_checkpoint, annotations=writes, structured_output=False)
        server.add_tool(saved.restore_checkpoint, annotations=writes, structured_output=False)
    return server


@asynccontextmanager
async def _deleted_afterwards(client: AsyncClient) -> AsyncIterator[list[str]]:
    snapshot_ids: list[str] = []

    async def delete() -> None:
        for snapshot_id in snapshot_ids:
            with suppress(SnapshotNotFoundError):
                await client.delete_snapshot(snapshot_id)

    # An MCP client closes the input and sends SIGTERM soon after, which must not cut this short.
    async with client._connection.finishing_with(delete):
        yield snapshot_ids


async def serve(
    connecting: AbstractAsyncContextManager[AsyncClient],
    sandbox_id: str | None,
    labels: Mapping[str, str],
    options: SandboxOptions,
) -> None:
    """The whole life of `sandkeeper mcp`: until standard input ends or a signal arrives."""
    received: list[int] = []
    main = asyncio.current_task()
    assert main is not None

    def leave(number: int) -> None:
        received.append(number)
        main.cancel()

    endings = [signal.SIGINT, signal.SIGTERM]
    # What `nohup` ignores stays ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        endings.append(signal.SIGHUP)
    for number in endings:
        with suppress(NotImplementedError):  # Windows
            asyncio.get_running_loop().add_signal_handler(number, leave, number)
    try:
        async with connecting as client, _deleted_afterwards(client) as checkpoints:
            existing = await client.get_sandbox(sandbox_id) if sandbox_id else None
            async with nullcontext(existing) if existing else client.sandbox(labels=labels, **options) as box:
                await asyncio.shield(build_server(box, checkpoints=checkpoints).run_stdio_async())
    except asyncio.CancelledError:
        # MCP reads standard input in a thread that cannot be stopped, and a normal exit would wait for it.
        os._exit(128 + (received or [signal.SIGINT])[0])
