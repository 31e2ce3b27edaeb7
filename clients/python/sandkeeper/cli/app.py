"""The table of commands, and how the program ends."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Option
from typer.core import TyperGroup

from sandkeeper import SandkeeperError
from sandkeeper.cli import (
    agents,
    building,
    code,
    console,
    copying,
    display,
    doctor,
    forks,
    observing,
    running,
    sandboxes,
    top,
)
from sandkeeper.cli.files import files
from sandkeeper.cli.on_demand import Commands, Entry, convert_on_demand
from sandkeeper.cli.sessions import commands, sessions
from sandkeeper.cli.snapshots import snapshots
from sandkeeper.cli.volumes import volumes
from sandkeeper.cli.webhooks import webhooks
from sandkeeper.errors import VolumeNotFoundError

_EXIT_BROKEN_PIPE = 141

_COMMANDS = {
    "run": Entry(running.run, "Work", running.TakesCommand),
    "exec": Entry(running.exec_, "Work", running.TakesCommand),
    "shell": Entry(running.shell, "Work"),
    "code": Entry(code.code, "Work"),
    "cp": Entry(copying.cp, "Work"),
    "mcp": Entry(agents.mcp, "Work"),
    "build": Entry(building.build, "Sandboxes"),
    "create": Entry(sandboxes.create, "Sandboxes"),
    "ls": Entry(sandboxes.ls, "Sandboxes"),
    "get": Entry(sandboxes.get, "Sandboxes"),
    "update": Entry(sandboxes.update, "Sandboxes"),
    "fork": Entry(forks.fork, "Sandboxes"),
    "restore": Entry(forks.restore, "Sandboxes"),
    "start": Entry(sandboxes.start, "Sandboxes"),
    "stop": Entry(sandboxes.stop, "Sandboxes"),
    "rm": Entry(sandboxes.rm, "Sandboxes"),
    "expose": Entry(sandboxes.expose, "Sandboxes"),
    "unexpose": Entry(sandboxes.unexpose, "Sandboxes"),
    "wait-for-port": Entry(sandboxes.wait_for_port, "Sandboxes"),
    "console": Entry(console.console, "Observe"),
    "logs": Entry(observing.logs, "Observe"),
    "events": Entry(observing.events, "Observe"),
    "top": Entry(top.top, "Observe"),
    "health": Entry(sandboxes.health, "Observe"),
    "doctor": Entry(doctor.doctor, "Observe"),
    "ps": Entry(sandboxes.ls, panel=None),
    "files": Entry(files, "More"),
    "sessions": Entry(sessions, "More"),
    "commands": Entry(commands, "More"),
    "snapshots": Entry(snapshots, "More"),
    "volumes": Entry(volumes, "More"),
    "webhooks": Entry(webhooks, "More"),
}


@contextmanager
def _usage_errors_on_one_line() -> Iterator[None]:
    try:
        yield
    except typer.TyperException as error:
        problem, context = error.format_message().removeprefix("Invalid value: "), getattr(error, "ctx", None)
        # A group with no arguments has printed its help, and has nothing to add.
        if problem:
            stop = "" if problem.endswith((".", "?")) else "."
            display.complain(f"{problem}{stop} See `{context.command_path if context else 'sandkeeper'} -h`.")
        raise typer.Exit(error.exit_code) from None


class _Program(TyperGroup):
    def __init__(self, **options: Any) -> None:
        options["commands"] = Commands(_COMMANDS)
        super().__init__(**options)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _usage_errors_on_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> None:
        try:
            try:
                with _usage_errors_on_one_line():
                    super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            # Python flushes again as it exits, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(_EXIT_BROKEN_PIPE) from None
        except (SandkeeperError, OSError, ValueError, OverflowError) as error:
            display.complain(_explain(error))
            passes_exit_code = ctx.invoked_subcommand in ("run", "exec", "shell", "code")
            raise typer.Exit(running.EXIT_SANDKEEPER_FAILED if passes_exit_code else 1) from None


def _explain(error: Exception) -> str:
    if isinstance(error, VolumeNotFoundError):
        return f"{error}; see `sandkeeper volumes ls`. After -v, a directory begins with ./ or /"
    if isinstance(error, SandkeeperError):
        wait = f" (try again in {display.span(max(error.retry_after, 1))})" if error.retry_after else ""
        return f"{error}{wait}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, UnicodeEncodeError):
        return "an argument or variable is not valid UTF-8; pass such bytes on standard input or in a file"
    return str(error)


convert_on_demand()
app = typer.Typer(
    cls=_Program,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        installed = [
            *metadata.distributions(name="sandkeeper"),
            *metadata.distributions(name="sandkeeper-client"),
        ]
        display.say("sandkeeper", installed[0].version if installed else "(not installed)")
        raise typer.Exit


@app.callback()
def _global_options(
    address: Annotated[
        str | None,
        Option(envvar="SANDKEEPER_ADDRESS", help="The server: HOST:PORT, https://HOST:PORT or unix:PATH."),
    ] = None,
    ca_file: Annotated[
        Path | None, Option(envvar="SANDKEEPER_CA_FILE", help="The certificate of a private authority.")
    ] = None,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Isolated Linux sandboxes. If the server needs a key, set SANDKEEPER_API_KEY."""


def _leave(number: int, _frame: object) -> NoReturn:
    """Exits by an exception, so that `run` destroys its sandbox and the terminal is restored."""
    raise SystemExit(128 + number)


def main() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        # What `nohup` ignores stays ignored.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _leave)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="sandkeeper")
