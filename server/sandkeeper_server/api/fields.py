"""Checks and conversions for the fields that requests share. Each error names its field."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Protocol, TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from sandkeeper_guest.protocol.values import ID_PATTERN
from sandkeeper_server.errors import InvalidArgument, Reason

Item = TypeVar("Item", bound=Message)

MAX_REQUEST_BYTES = 4 << 20
MAX_ENV_BYTES = 512 << 10
# Linux refuses to start a program when one variable or argument is longer than this.
MAX_STRING_BYTES = (128 << 10) - 1
MAX_PATH_BYTES = 4095
MAX_LABELS = 64
MAX_LABEL_KEY_LENGTH = 128
MAX_LABEL_VALUE_LENGTH = 256
MAX_SECONDS = 100 * 365 * 86400
DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000

_PAGE_BYTES = 3 << 20
_FRAMING_BYTES = 5
_IDENTIFIER = re.compile(ID_PATTERN)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def quoted(value: str) -> str:
    """A caller's text, short and escaped, for an error message."""
    return repr(value if len(value) <= 70 else value[:67] + "...")


def identifier(field: str, value: str) -> str:
    if not value:
        raise InvalidArgument(field, "is required")
    if not _IDENTIFIER.fullmatch(value):
        raise InvalidArgument(
            field,
            f"{quoted(value)} is not a valid id; use 1 to 63 letters, digits, '-', '_' or '.', "
            "beginning with a letter or digit",
        )
    return value


class NamesSandbox(Protocol):
    sandbox_id: str


def sandbox_id(request: NamesSandbox) -> str:
    return identifier("sandbox_id", request.sandbox_id)


def optional_identifier(field: str, value: str, default: str = "") -> str:
    return identifier(field, value) if value else default


def new_identifier(field: str, value: str) -> str:
    """The caller's choice, or a generated id."""
    return identifier(field, value) if value else os.urandom(8).hex()


def text(field: str, value: str, max_bytes: int) -> str:
    """A string that is handed to the operating system."""
    if "\0" in value:
        raise InvalidArgument(field, "must not contain a NUL character")
    within_limit(field, len(value.encode()), max_bytes)
    return value


def no_wake(request: object) -> bool:
    """Only the requests that read have this field."""
    return getattr(request, "no_wake", False)


def within_limit(field: str, size: int, limit: int, unit: str = "bytes") -> None:
    if size > limit:
        raise InvalidArgument(field, f"has {size:,} {unit}; the limit is {limit:,}", Reason.LIMIT_EXCEEDED)


def path(field: str, value: str) -> str:
    return text(field, value, MAX_PATH_BYTES)


def http_path(field: str, value: str) -> str:
    is_plain = path(field, value).isascii() and value.isprintable() and " " not in value
    if value and not (value.startswith("/") and is_plain):
        raise InvalidArgument(field, "must begin with '/' and be percent-encoded")
    return value


def user(field: str, value: str) -> str:
    return text(field, value, 256)


def arguments(field: str, values: Iterable[str], max_bytes: int) -> tuple[str, ...]:
    argv = tuple(values)
    text(field, "".join(argv), max_bytes)
    within_limit(field, len(argv), max_bytes // 8, "arguments")
    if argv and not argv[0]:
        raise InvalidArgument(field, "begins with an empty program name")
    return argv


def environment(field: str, values: Mapping[str, str]) -> dict[str, str]:
    """An error names the variable and never its value, which may be a secret."""
    variables, size = dict(values), 0
    for name, value in variables.items():
        if not name or "=" in name:
            raise InvalidArgument(field, "a variable's name must not be empty or contain '='")
        size += len(text(f"{field}[{quoted(name)}]", f"{name}={value}", MAX_STRING_BYTES).encode())
    within_limit(field, size, MAX_ENV_BYTES)
    return variables


def labels(field: str, values: Mapping[str, str]) -> dict[str, str]:
    within_limit(field, len(values), MAX_LABELS, "labels")
    for key, value in values.items():
        if not key or _CONTROL.search(key + value):
            raise InvalidArgument(field, f"label {quoted(key)} has an empty key or a control character")
        within_limit(f"{field}[{quoted(key)}]", len(key), MAX_LABEL_KEY_LENGTH, "characters in its key")
        within_limit(f"{field}[{quoted(key)}]", len(value), MAX_LABEL_VALUE_LENGTH, "characters")
    return dict(values)


def not_negative(field: str, value: int) -> int:
    if value < 0:
        raise InvalidArgument(field, "must not be negative")
    return value


def port(field: str, value: int) -> int:
    if not 1 <= value <= 65535:
        raise InvalidArgument(field, f"{value} is not a port; use 1 to 65535")
    return value


def page_size(field: str, value: int) -> int:
    return min(not_negative(field, value) or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)


def seconds(field: str, value: Duration) -> float:
    total = value.seconds + value.nanos / 1e9
    if not 0 <= total <= MAX_SECONDS:
        raise InvalidArgument(field, "must be from zero to 100 years")
    return total


def optional_seconds(field: str, message: Message) -> float | None:
    """The duration that `message` has under the last part of `field`, if it is set."""
    name = field.rpartition(".")[2]
    return seconds(field, getattr(message, name)) if message.HasField(name) else None


def instant(field: str, value: Timestamp) -> float:
    total = value.seconds + value.nanos / 1e9
    if not 0 <= total < 253402300799:
        raise InvalidArgument(field, "must be in the years 1970 to 9999")
    return total


def timestamp(time: float | None) -> Timestamp | None:
    """None leaves the response's field unset."""
    if time is None:
        return None
    whole, micros = divmod(round(time * 1e6), 1_000_000)
    return Timestamp(seconds=whole, nanos=micros * 1000)


def duration(length: float | None) -> Duration | None:
    if length is None:
        return None
    whole, micros = divmod(round(length * 1e6), 1_000_000)
    return Duration(seconds=whole, nanos=micros * 1000)


def fitting_a_response(messages: Iterable[Item]) -> list[Item]:
    """As many of the first messages as stay under the 4 MiB that clients accept by default."""
    fitting: list[Item] = []
    size = 0
    for message in messages:
        size += message.ByteSize() + _FRAMING_BYTES
        if size > _PAGE_BYTES and fitting:
            break
        fitting.append(message)
    return fitting
