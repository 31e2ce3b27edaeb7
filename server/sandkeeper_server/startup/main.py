"""The command `sandkeeper-server`."""

import argparse
import asyncio
import logging
import os
import resource
import secrets
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import uvloop

from sandkeeper_guest.runtime import libc
from sandkeeper_server.admin.arguments import declare
from sandkeeper_server.app import EPHEMERAL_CLEANUP_SECONDS, serving
from sandkeeper_server.clock import Clock
from sandkeeper_server.errors import SandkeeperError, StartupError
from sandkeeper_server.observability import telemetry
from sandkeeper_server.startup import configuration
from sandkeeper_server.startup.greeting import greeting
from sandkeeper_server.startup.settings import Settings, settings_model, unloaded_prefixes

logger = logging.getLogger(__name__)


def main() -> None:
    # uvloop forks to start a program, and gRPC's fork handlers can abort the child before it gets to exec.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    arguments = _parser().parse_args()
    try:
        warnings: list[str] = []
        settings = configuration.load(
            settings_model(),
            vars(arguments),
            os.environ,
            warn=warnings.append,
            unchecked_prefixes=unloaded_prefixes(),
        )
        telemetry.configure_logging(settings)
        for warning in warnings:
            logger.warning("%s", warning)
        if arguments.command is None:
            uvloop.run(_serve(settings))
        else:
            from sandkeeper_server.admin import commands

            commands.run(arguments, settings)
    except (StartupError, SandkeeperError, OSError) as error:
        sys.exit(f"sandkeeper-server: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sandkeeper-server",
        usage="%(prog)s [--listen ADDRESS] [--data-dir DIR] [--config FILE] [SETTING ...] [COMMAND]",
        description="Serve isolated Linux sandboxes over gRPC. A setting is a flag (--idle-timeout 10m), a "
        'variable (SANDKEEPER_IDLE_TIMEOUT=10m) or a line in the config file (idle_timeout = "10m").',
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('sandkeeper')}")
    declare(parser)
    configuration.add_flags(parser, settings_model(), listed=not {"-h", "--help"}.isdisjoint(sys.argv))
    # The flags of a plug-in that cannot be loaded are accepted and ignored, so that the server still starts.
    unloaded = tuple("--" + prefix.replace("_", "-") for prefix in unloaded_prefixes())
    for flag in {word.partition("=")[0] for word in sys.argv if word.startswith(unloaded)}:
        with suppress(argparse.ArgumentError):  # It is one of the server's own.
            parser.add_argument(flag, nargs="?", help=argparse.SUPPRESS)
    return parser


async def _serve(settings: Settings) -> None:
    for variable in configuration.ignored_variables(settings_model(), os.environ):
        logger.warning("%s is not a setting, and is ignored", variable)
    _allow_many_descriptors()
    libc.share_one_heap()
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            loop.add_signal_handler(number, stop.set)
    if settings.ephemeral:
        settings = _with_private_data(settings).for_own_user()
        threading.Thread(target=_stop_when_stdin_closes, args=(loop, stop), daemon=True).start()
    async with serving(settings, Clock()) as listeners:
        with suppress(BrokenPipeError):
            print(greeting(settings, listeners), flush=True)
        await stop.wait()
        _exit_within(settings.shutdown_timeout + (EPHEMERAL_CLEANUP_SECONDS if settings.ephemeral else 0))


def _exit_within(seconds: float) -> None:
    """Exit by force after `seconds`. Python would wait for a thread that is stuck on a database or resolver.

    Nothing is lost, since the server's stored state survives a kill at any moment.
    """

    def give_up() -> None:
        logger.error("still stopping after %g s; exiting without the rest", seconds)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()


def _allow_many_descriptors() -> None:
    """Each running sandbox holds a few, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20), hard))


def _with_private_data(settings: Settings) -> Settings:
    """An ephemeral server destroys all that it finds, so it never picks up the usual data by default."""
    if settings.database_url is not None:
        raise StartupError("ephemeral would destroy the other replicas' sandboxes; leave out database_url")
    if "data_dir" in settings.model_fields_set:
        return settings
    data_dir = Path(tempfile.gettempdir()) / f"sandkeeper-{secrets.token_hex(8)}"
    return settings.model_copy(update={"data_dir": data_dir})


def _stop_when_stdin_closes(loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    with suppress(OSError):
        while os.read(0, 4096):
            pass
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(stop.set)
