"""Values as people type them."""

import os
import re
from string import Template

import typer

from sandkeeper import Credential
from sandkeeper._wire import encoding
from sandkeeper.cli import display
from sandkeeper.options import parse_mount
from sandkeeper.records import Mount

_NUMBER = r"(\d{1,20}(?:\.\d+)?)\s*"
_SECONDS = {
    spelling: length
    for length, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}


def seconds(text: str) -> float:
    """`90`, `10m` or `1h30m`; `never` is zero, as in the API."""
    clean = str(text).strip().lower()
    if clean == "never":
        return 0
    if re.fullmatch(_NUMBER, clean):
        return float(clean)
    term = re.compile(rf"{_NUMBER}([a-z]+)\s*")
    terms = term.findall(clean)
    if not terms or term.sub("", clean) or not all(unit in _SECONDS for _, unit in terms):
        raise typer.BadParameter(f"{text!r} is not a duration such as 90s, 10m or 1h30m")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in terms)


def byte_count(text: str) -> int:
    try:
        return encoding.byte_count("the size", text, warn=display.complain)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def labels(items: list[str] | None) -> dict[str, str]:
    parsed = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not key.strip() or not equals:
            raise typer.BadParameter(f"{item!r} is not KEY=VALUE", param_hint="--label")
        parsed[key.strip()] = value.strip()
    return parsed


def mounts(items: list[str] | None) -> list[Mount]:
    try:
        return [parse_mount(item) for item in items or ()]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--volume") from None


def variables(items: list[str] | None) -> dict[str, str]:
    """NAME=VALUE, or NAME for its value here, which keeps a secret out of the argument list."""
    parsed = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not equals and name not in os.environ:
            raise typer.BadParameter(f"{name!r} is not set here; export it, or give NAME=VALUE")
        parsed[name] = value if equals else os.environ[name]
    return parsed


def credentials(items: list[str] | None) -> list[Credential]:
    return [_credential(item) for item in items or ()]


def _credential(item: str) -> Credential:
    """`HOST=HEADER: VALUE`. `$NAME` is read here, which keeps the value out of the argument list."""
    if not (found := re.fullmatch(r"([^=]+)=\s*([^:\s]+)\s*:(.*)", item, re.DOTALL)):
        problem = "expected HOST=HEADER: VALUE, as in 'api.github.com=Authorization: Bearer $GITHUB_TOKEN'"
        raise typer.BadParameter(problem, param_hint="--credential")
    host, header, template = found.groups()
    try:
        value = Template(template).substitute(
            {name: text.strip() for name, text in os.environ.items() if text.strip()}
        )
    except KeyError as error:
        raise typer.BadParameter(f"{error} is not set here; export it", param_hint="--credential") from None
    except ValueError:
        raise typer.BadParameter("write $$ for a dollar sign", param_hint="--credential") from None
    # Base64 has no colon, so this is a login that is still to be encoded.
    if login := re.fullmatch(r"\s*basic\s+([^:]*):(.*)", value.rstrip(), re.IGNORECASE):
        value = Credential.basic(host, *login.groups()).value
    return Credential(host.strip(), header, value.strip())


def words(items: list[str] | None) -> list[str]:
    """A repeated option, each of which may be a list with commas."""
    return [word.strip() for item in items or () for word in item.split(",") if word.strip()]
