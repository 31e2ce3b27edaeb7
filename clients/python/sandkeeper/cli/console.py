"""`console`."""

import importlib.util
import os
import sys
from typing import Annotated

import typer
from typer import Option

from sandkeeper.cli.parameters import Local

_MODULES_OF_THE_EXTRA = ("aiohttp", "jinja2", "nicegui")


def console(
    ctx: typer.Context,
    port: Annotated[
        int,
        Option(min=0, max=65535, help="The port on 127.0.0.1. By default, a free one.", show_default=False),
    ] = 0,
    no_open: Annotated[bool, Option("--no-open", help="Only print the address.")] = False,
    local: Local = False,
) -> None:
    """Open a web page that shows the server's sandboxes, snapshots, volumes and webhooks.

    It uses your API key, listens on loopback, and runs until you press Ctrl-C.
    """
    if not all(map(importlib.util.find_spec, _MODULES_OF_THE_EXTRA)):
        raise ValueError(
            "this needs the extra console: pip install 'sandkeeper[console]', "
            "or 'sandkeeper-client[console]' if you have only the client"
        )
    from sandkeeper.console.serving import run

    given = ctx.find_root().params
    # With no screen, the browser would be one that takes over this terminal.
    has_screen = sys.platform != "linux" or not {"DISPLAY", "WAYLAND_DISPLAY"}.isdisjoint(os.environ)
    opens = has_screen and sys.stdout.isatty() and not no_open
    run(given["address"], given["ca_file"], local=local, port=port, open_browser=opens)
