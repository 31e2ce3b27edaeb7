"""From Python values to the fields of requests. Protobuf's own errors do not say which value is wrong."""

import math
import os
import re
import sys
import warnings
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any, TypeAlias

from google.protobuf.duration_pb2 import Duration

from sandkeeper._wire.decoding import enum_numbers
from sandkeeper._wire.transport import Transport

CHUNK_BYTES = 256 * 1024
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?")
_SURROGATE = re.compile("[\udc80-\udcff]")

Seconds: TypeAlias = float | timedelta
Size: TypeAlias = int | str
"""Bytes, or text such as `"2GiB"`."""
Text: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = str | bytes | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]
"""Text is sent as UTF-8. Files and iterables are read as they are sent; async ones need `AsyncClient`."""


def new_id() -> str:
    return os.urandom(8).hex()


def wrong_type(name: str, wanted: str, value: object) -> TypeError:
    """It leaves out the value, which may be a secret."""
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def as_seconds(name: str, seconds: Seconds) -> float:
    if isinstance(seconds, timedelta):
        return seconds.total_seconds()
    if not isinstance(seconds, int | float):
        raise wrong_type(name, "a number of seconds or a timedelta", seconds)
    if math.isnan(seconds):
        raise ValueError(f"{name} must be finite, not nan")
    return seconds


def as_timedelta(name: str, seconds: Seconds) -> timedelta:
    if not math.isfinite(amount := as_seconds(name, seconds)):
        raise ValueError(f"{name} must be finite, not {amount}")
    return timedelta(seconds=amount)


def duration(name: str, seconds: Seconds | None) -> Duration | None:
    if seconds is None:
        return None
    message = Duration()
    message.FromTimedelta(as_timedelta(name, seconds))
    return message


def text(name: str, value: Text | None) -> str:
    return "" if value is None else _required_text(name, value)


def text_map(name: str, values: Mapping[str, Text] | None) -> dict[str, str]:
    if not isinstance(values, Mapping | None):
        raise wrong_type(name, "a mapping", values)
    return {
        _required_text(f"a key of {name}", key): _required_text(f"{name}[{key!r}]", value)
        for key, value in (values or {}).items()
    }


def argv(name: str, words: Iterable[Text]) -> list[str]:
    if isinstance(words, bytes) or not isinstance(words, Iterable):
        raise wrong_type(name, "a string or a list of strings", words)
    return [_required_text(f"{name}[{position}]", word) for position, word in enumerate(words)]


def _required_text(name: str, value: Text) -> str:
    if not isinstance(value, str | os.PathLike):
        raise wrong_type(name, "a string", value)
    return os.fspath(value)


def count(name: str, value: float | None) -> int:
    """`2e9` is as good as an integer."""
    if value is not None and not (isinstance(value, int | float) and value % 1 == 0):
        raise wrong_type(name, "a whole number", value)
    return int(value or 0)


def byte_count(name: str, size: Size | None, warn: Callable[[str], object] = warnings.warn) -> int:
    """As in docker, units are powers of 1024, however they are spelled."""
    if not isinstance(size, str):
        return sys.maxsize if size == math.inf else count(name, size)
    if not (found := _SIZE.fullmatch(size.strip().lower())):
        raise ValueError(f"{name} must be a number of bytes or a size such as 512MiB or 1.5GiB, not {size!r}")
    number, prefix, binary = found.groups("")
    total = int(float(number) * 1024 ** " kmgt".index(prefix or " "))
    if prefix and not binary:
        warn(
            f"{name} {size!r} is read in powers of 1024, as {total:,} bytes, but the server's settings would "
            f"read it in powers of 1000; write {number}{prefix.upper()}iB"
        )
    return total


def strings(values: Iterable[str] | None) -> list[str]:
    """One string is a list of one, not of its letters."""
    return [values] if isinstance(values, str) else list(values or ())


def enum_value(enum: Any, name: str, word: str | None) -> Any:
    if word is None:
        return None
    numbers = enum_numbers(enum.DESCRIPTOR)
    try:
        return numbers[str(word).strip().lower().replace("-", "_")]
    except KeyError:
        raise ValueError(f"{name} must be one of {', '.join(numbers)}, not {word!r}") from None


def remote_path(path: str | PurePosixPath) -> str:
    """A byte that is not UTF-8, which Python holds as a surrogate, travels as U+FFFD and two hex digits."""
    return _SURROGATE.sub(lambda found: f"\ufffd{ord(found[0]) & 0xFF:02X}", os.fspath(path))


def as_bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


def check_data(name: str, data: Data) -> None:
    """A mapping is refused although it is iterable, since only its keys would be sent."""
    if isinstance(data, Mapping) or not (isinstance(data, Iterable | AsyncIterable) or hasattr(data, "read")):
        raise wrong_type(name, "text, bytes, an open file or an iterable of bytes", data)


async def chunks(transport: Transport, data: Data) -> AsyncGenerator[bytes, None]:
    """`data` in pieces that fit a message."""
    if isinstance(data, str | bytes | bytearray | memoryview):
        for piece in _split(data):
            yield piece
    elif isinstance(data, AsyncIterable):
        async for block in data:
            for piece in _split(block):
                yield piece
    else:
        # `read1` returns what a pipe has now, where `read` would wait for a whole chunk.
        read = getattr(data, "read1", None) or getattr(data, "read", None)
        blocks = iter(lambda: read(CHUNK_BYTES) or None, None) if read else iter(data)
        while (more := await transport.offload(partial(next, blocks, None))) is not None:
            for piece in _split(more):
                yield piece


def _split(block: str | bytes | bytearray | memoryview) -> Iterator[bytes]:
    data = block.encode() if isinstance(block, str) else block
    return (bytes(data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES))
