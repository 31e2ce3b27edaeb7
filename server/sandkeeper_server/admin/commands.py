"""What each subcommand of `sandkeeper-server` runs."""

import argparse
import sys

import uvloop

from sandkeeper_server.admin import api_keys, certificate, doctor, images, rotation, sandboxes, store
from sandkeeper_server.startup.settings import Settings


def run(arguments: argparse.Namespace, settings: Settings) -> None:
    match arguments.command, getattr(arguments, "action", None):
        case "doctor", _:
            sys.exit(doctor.report(settings, as_json=arguments.json))
        case "certificate", _:
            certificate.make_certificate(arguments.hosts, arguments.directory)
        case "keys", "create":
            uvloop.run(api_keys.create_key(settings, arguments.name, arguments.tenant, arguments.role))
        case "keys", "import":
            uvloop.run(
                api_keys.import_key(
                    settings, arguments.file, arguments.name, arguments.tenant, arguments.role
                )
            )
        case "keys", "list":
            uvloop.run(api_keys.list_keys(settings))
        case "keys", "revoke":
            uvloop.run(api_keys.revoke_key(settings, arguments.key_id))
        case "sandboxes", "list" | "ls":
            uvloop.run(sandboxes.list_sandboxes(settings, _selection(arguments), as_json=arguments.json))
        case "sandboxes", "destroy":
            uvloop.run(sandboxes.destroy_sandboxes(settings, _selection(arguments), everything=arguments.all))
        case "images", "ls":
            uvloop.run(images.list_images(settings))
        case "images", "pull":
            uvloop.run(images.pull_images(settings, arguments.references))
        case "images", "prune":
            uvloop.run(images.prune_images(settings))
        case "backup", _:
            store.back_up(settings, arguments.file)
        case "move-to-postgres", _:
            store.move_to_postgres(settings)
        case "rotate-encryption-key", _:
            uvloop.run(rotation.rotate(settings))


def _selection(arguments: argparse.Namespace) -> sandboxes.Selection:
    labels = frozenset(arguments.label or ())
    return sandboxes.Selection(arguments.sandbox_ids, arguments.tenant, arguments.created_by, labels)
