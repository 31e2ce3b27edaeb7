"""Reads settings from flags, `SANDKEEPER_*` variables and a TOML file, in that order of precedence."""

import argparse
import difflib
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from sandkeeper_server.errors import StartupError
from sandkeeper_server.startup.descriptions import descriptions
from sandkeeper_server.units import ambiguity

Model = TypeVar("Model", bound=BaseModel)

PREFIX = "SANDKEEPER_"
CONFIG_VARIABLE = f"{PREFIX}CONFIG"
_CLIENT_VARIABLES = {f"{PREFIX}ADDRESS", f"{PREFIX}API_KEY", f"{PREFIX}CA_FILE"}


@dataclass(frozen=True)
class _Given:
    name: str
    value: Any
    origin: str
    """How the user wrote it, for errors."""


def add_flags(parser: argparse.ArgumentParser, model: type[BaseModel], *, listed: bool = True) -> None:
    def add(flag: str, description: str, **options: Any) -> None:
        shown = description.replace("%", "%%") if listed else argparse.SUPPRESS
        parser.add_argument(flag, default=argparse.SUPPRESS, help=shown, **options)

    described = descriptions(model) if listed else {}
    add("--config", "A TOML file of settings.", metavar="FILE")
    for name, field in model.model_fields.items():
        description = " ".join(described.get(name, "").split())
        if default := default_text(field):
            description += f" [default: {default}]"
        if field.annotation is bool:
            add(_flag(name), description, nargs="?", const="true", metavar="BOOL")
        else:
            add(_flag(name), description, action="append" if _is_list(field) else "store", metavar="VALUE")


def default_text(field: FieldInfo) -> str:
    default = field.default
    if field.default_factory is not None or default is None:
        return ""
    if isinstance(default, list | tuple):
        return ",".join(map(str, default))
    return str(default).lower() if isinstance(default, bool) else str(default)


def load(
    model: type[Model],
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    *,
    warn: Callable[[str], object] = lambda _: None,
    unchecked_prefixes: tuple[str, ...] = (),
) -> Model:
    """Raises `StartupError`, which names every unknown key and bad value, and where it was written.

    An unknown key that begins with one of `unchecked_prefixes` is passed over.
    """
    fields = model.model_fields
    given: list[_Given] = []
    if config := flags.get("config") or environ.get(CONFIG_VARIABLE, "").strip():
        given += _from_file(Path(config).expanduser(), fields)
    given += _from_environment(environ, fields)
    for name in fields.keys() & flags.keys():
        value = flags[name]
        given.append(_Given(name, ",".join(value) if isinstance(value, list) else value, _flag(name)))

    problems = [
        f"{setting.origin}: unknown setting{_suggestion(setting.name, fields)}"
        for setting in given
        if setting.name not in fields and not setting.name.startswith(unchecked_prefixes)
    ]
    chosen = {setting.name: setting for setting in given if setting.name in fields}
    try:
        settings = model.model_validate({name: _plain(s.value, fields[name]) for name, s in chosen.items()})
    except ValidationError as error:
        for detail in error.errors():
            setting = chosen.get(str(detail["loc"][0])) if detail["loc"] else None
            problem = detail["msg"].removeprefix("Value error, ")
            secret = setting is None or "SecretStr" in str(fields[setting.name].annotation)
            shown = "" if secret else f" = {detail['input']!r}"
            problems.append(f"{setting.origin}{shown}: {problem}" if setting else problem)
    if problems:
        raise StartupError("\n".join(problems))
    for name, setting in chosen.items():
        if isinstance(setting.value, str) and (doubt := ambiguity(setting.value, getattr(settings, name))):
            warn(f"{setting.origin} = {setting.value!r}: {doubt}")
    return settings


def ignored_variables(model: type[BaseModel], environ: Mapping[str, str]) -> list[str]:
    """Variables with the prefix that mean nothing to the server or to its clients."""
    known = {PREFIX + name.upper() for name in model.model_fields} | _CLIENT_VARIABLES | {CONFIG_VARIABLE}
    return sorted(name for name in environ if name.upper().startswith(PREFIX) and name.upper() not in known)


def _from_environment(environ: Mapping[str, str], fields: Mapping[str, FieldInfo]) -> Iterator[_Given]:
    """Others use the prefix too (Kubernetes sets SANDKEEPER_PORT), so only a likely typo is an error."""
    for variable, value in environ.items():
        if variable.upper().startswith(PREFIX) and variable not in _CLIENT_VARIABLES and value.strip():
            name = variable[len(PREFIX) :].lower()
            if name in fields or difflib.get_close_matches(name, fields, 1, cutoff=0.85):
                yield _Given(name, value, variable)


def _from_file(path: Path, fields: Mapping[str, FieldInfo]) -> list[_Given]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise StartupError(f"cannot read the config file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8; save it with that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f'{path} is not valid TOML: {error}; write settings as name = "value"') from None
    settings: dict[str, _Given] = {}
    for key, value in _flattened(table, "", fields):
        name = _normal(key)
        if name in settings:
            raise StartupError(f"{path}: {key} is set twice")
        settings[name] = _Given(name, value, f"{path}: {key}")
    return list(settings.values())


def _flattened(
    table: Mapping[str, Any], prefix: str, fields: Mapping[str, FieldInfo]
) -> Iterator[tuple[str, Any]]:
    """`runtime` in a `[docker]` table is `docker_runtime`."""
    for key, value in table.items():
        if isinstance(value, dict) and not prefix and _normal(key) not in fields:
            yield from _flattened(value, f"{key}.", fields)
        else:
            yield prefix + key, value


def _normal(key: str) -> str:
    return key.strip().lower().replace("-", "_").replace(".", "_")


def _plain(value: Any, field: FieldInfo) -> Any:
    if not isinstance(value, str):
        return value
    if _is_list(field):
        items = (
            item.strip().strip("\"'") for item in value.strip().removeprefix("[").removesuffix("]").split(",")
        )
        return [item for item in items if item]
    return Path(value.strip()).expanduser() if "Path" in str(field.annotation) else value.strip()


def _is_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) in (list, tuple)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _suggestion(name: str, fields: Mapping[str, FieldInfo]) -> str:
    close = difflib.get_close_matches(name, fields, 1)
    return f"; did you mean {close[0]}?" if close else "; `sandkeeper-server --help` lists them"
