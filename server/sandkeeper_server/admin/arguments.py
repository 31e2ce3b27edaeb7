"""The subcommands of `sandkeeper-server`, and their arguments."""

import argparse
from pathlib import Path
from typing import Any

from sandkeeper_server.api.access import DEFAULT_TENANT
from sandkeeper_server.startup import configuration
from sandkeeper_server.startup.settings import settings_model
from sandkeeper_server.store.keys import Role


class _Subcommand(argparse.ArgumentParser):
    """It takes every setting. Only the one that is chosen declares them, as they are many."""

    _has_settings = False

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        if not self._has_settings:
            configuration.add_flags(self, settings_model(), listed=False)
            self._has_settings = True
        return super().parse_known_args(*arguments, **options)


def declare(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(
        dest="command", title="commands", metavar="COMMAND", prog=parser.prog, parser_class=_Subcommand
    )

    keys = _add_group(commands, "keys", "Make, list and revoke API keys.")
    create = _add(keys, "create", "Make a key and print it. From then on every call needs a key.")
    create.add_argument("--name", default="", help="Who or what it is for.")
    adopt = _add(keys, "import", "Accept a key that was made elsewhere, in place of those with its name.")
    adopt.add_argument("file", type=Path, help="It holds the key: 32 or more random characters.")
    adopt.add_argument("--name", required=True, help="Who or what it is for.")
    for command in (create, adopt):
        command.add_argument(
            "--tenant", default=DEFAULT_TENANT, help="Whose sandboxes it sees. [default: default]"
        )
        command.add_argument(
            "--role", type=Role, choices=list(Role), default=Role.FULL, help="[default: full]"
        )
    _add(keys, "list", "List the keys.")
    _add(keys, "revoke", "Revoke a key, and end its open calls.").add_argument("key_id")

    boxes = _add_group(commands, "sandboxes", "List and destroy sandboxes across tenants.")
    listing = _add_selection(_add(boxes, "list", "List sandboxes.", "ls"))
    listing.add_argument("--json", action="store_true")
    destroy = _add_selection(_add(boxes, "destroy", "Have the server destroy sandboxes, and wait for that."))
    destroy.add_argument("--all", action="store_true", help="Every sandbox of every tenant.")

    image_store = _add_group(commands, "images", "List, pull and prune the local provider's images.")
    _add(image_store, "ls", "List the images.")
    pull = _add(image_store, "pull", "Pull images, or bring their tags up to date.")
    pull.add_argument("references", nargs="+", metavar="IMAGE")
    _add(image_store, "prune", "Remove every image that no sandbox or snapshot uses.")

    backup = _add(commands, "backup", "Copy the SQLite database, even while the server runs.")
    backup.add_argument("file", type=Path, metavar="FILE", help="An earlier backup there is replaced.")
    _add(commands, "move-to-postgres", "Move a stopped server's SQLite store to --database-url.")
    _add(commands, "rotate-encryption-key", "Encrypt the stored secrets with a new key, while servers run.")

    tls = _add(commands, "certificate", "Make a self-signed TLS certificate.")
    tls.add_argument("hosts", nargs="+", metavar="HOST", help="A name or an address that clients connect to.")
    tls.add_argument("--directory", type=Path, default=Path(), help="Where to write it. [default: .]")
    _add(commands, "doctor", "Say what this host supports.").add_argument("--json", action="store_true")


def _add(
    group: "argparse._SubParsersAction[_Subcommand]", name: str, summary: str, *aliases: str
) -> _Subcommand:
    epilog = "It also takes the server's settings, such as --data-dir and --config."
    return group.add_parser(
        name, aliases=aliases, help=summary, description=summary, epilog=epilog, allow_abbrev=False
    )


def _add_group(
    commands: "argparse._SubParsersAction[_Subcommand]", name: str, summary: str
) -> "argparse._SubParsersAction[_Subcommand]":
    return _add(commands, name, summary).add_subparsers(dest="action", required=True)


def _add_selection(command: argparse.ArgumentParser) -> argparse.ArgumentParser:
    command.add_argument("sandbox_ids", nargs="*", metavar="SANDBOX_ID")
    command.add_argument("--tenant", type=_not_empty, help="Only this tenant's.")
    command.add_argument("--created-by", type=_not_empty, metavar="KEY_ID", help="Only those this key made.")
    command.add_argument(
        "--label", type=_label, action="append", metavar="KEY=VALUE", help="Only those with this label."
    )
    return command


def _not_empty(text: str) -> str:
    """An unset shell variable must not widen what is destroyed."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, value
