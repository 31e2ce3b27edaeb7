"""Prints, as JSON, all that programs and operators can name in the Sandkeeper that this Python has installed.

It runs under each release's Python as well as today's, so it imports nothing from `tests`.
"""

import argparse
import contextlib
import dataclasses
import enum
import importlib.util
import inspect
import io
import json
import re
import sys
import typing

import typer

from sandkeeper.cli.app import app
from sandkeeper_server.errors import Reason

_MODULES = (
    *("sandkeeper", "sandkeeper.errors", "sandkeeper.options", "sandkeeper.records", "sandkeeper.results"),
    *(
        f"sandkeeper_server.{name}"
        for name in ("clock", "deadline", "errors", "link.stream", "spec", "units")
    ),
    *("sandkeeper_server.providers.contract", "sandkeeper_server.providers.guest_bundle"),
)
"""The SDK, and what a plug-in imports."""
_PROTOCOLS = ("__init__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__next__", "__anext__")


def _shown(value):
    if isinstance(value, set | frozenset):
        return str(sorted(map(_shown, value)))
    return re.sub(r" at 0x\w+", "", repr(value))


def _server_module(name):
    package = "sandkeeper_server.startup"
    return importlib.import_module(
        f"{package}.{name}" if importlib.util.find_spec(package) else f"sandkeeper_server.{name}"
    )


def _server_flags(parser, path):
    # A subcommand declares the settings only when it is used.
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        parser.parse_known_args(["--help"])
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield f"{path} {name}", "command"
                yield from _server_flags(command, f"{path} {name}")
        else:
            for flag in action.option_strings or [action.dest]:
                yield (
                    f"{path} {flag}",
                    f"takes {action.nargs}, {'required' if action.required else 'optional'}",
                )


def _client_flags(command, path):
    yield path, "command"
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            facts = (
                parameter.nargs,
                parameter.multiple,
                parameter.required,
                parameter.default,
                parameter.envvar,
            )
            yield f"{path} {flag}", _shown(facts)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _client_flags(subcommand, f"{path} {name}")


def _signature(function, path):
    yield path, "async" if inspect.iscoroutinefunction(function) else "function"
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"{path}({parameter.kind.description})", "taken"
            hint = parameter.annotation
            if isinstance(hint, str):
                hint = eval(hint, inspect.unwrap(function).__globals__)
            for options in filter(typing.is_typeddict, typing.get_args(hint)):
                yield from ((f"{path}({name})", "optional") for name in options.__annotations__)
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{path}(position {position})", parameter.name
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        yield f"{path}({parameter.name})", _shown(parameter.default)
    yield f"{path} requires", " ".join(required)


def _class(kind, path):
    yield path, "class"
    yield f"{path} requires", " ".join(sorted(getattr(kind, "__abstractmethods__", ())))
    for base in kind.__mro__[1:]:
        if issubclass(base, BaseException):
            yield f"{path} is a {base.__name__}", "yes"
    if issubclass(kind, enum.Enum):
        yield from (
            (f"{path}.{each.name}", each.value if isinstance(each, str) else "member") for each in kind
        )
        return
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for name in (*fields, *getattr(kind, "__annotations__", ()), *getattr(kind, "model_fields", ())):
        if not name.startswith("_"):
            yield f"{path}.{name}", "attribute"
    for name in dir(kind):
        if (name in _PROTOCOLS or not name.startswith("_")) and name not in fields:
            member = getattr(kind, name, None)
            if isinstance(member, property):
                yield f"{path}.{name}", "attribute"
            elif inspect.isroutine(member) and _is_ours(member):
                yield from _signature(member, f"{path}.{name}")


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("sandkeeper")


def _python_names(module):
    for name in getattr(module, "__all__", dir(module)):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if name.startswith("_") or not _is_ours(value):
            continue
        if inspect.isclass(value):
            yield from _class(value, path)
        elif inspect.isfunction(value):
            yield from _signature(value, path)


def public_names():
    for name, field in _server_module("settings").settings_model().model_fields.items():
        yield f"setting {name}", _shown(field.get_default(call_default_factory=True))
    yield from _server_flags(_server_module("main")._parser(), "$ sandkeeper-server")
    yield from _client_flags(typer.main.get_command(app), "$ sandkeeper")
    yield from ((f"reason {name}", reason.code.name) for name, reason in Reason.__members__.items())
    for name in _MODULES:
        yield from _python_names(importlib.import_module(name))


if __name__ == "__main__":
    json.dump(dict(public_names()), sys.stdout, indent=1)
