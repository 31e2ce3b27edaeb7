"""JSON straight from the standard library's C codec. The `json` package would import `re` and `enum`."""

from __future__ import annotations

import _json

from sandkeeper_guest.protocol.op import Struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


def _refuse(value: object) -> NoReturn:
    raise ValueError(f"a {type(value).__name__} that JSON cannot hold")


def _fields(value: object) -> object:
    return vars(value) if isinstance(value, Struct) else _refuse(value)


class _Dialect:
    strict = True
    object_hook = object_pairs_hook = None
    parse_int = int
    parse_float = float
    parse_constant = staticmethod(_refuse)


_codec: Any = _json
_scan = _codec.make_scanner(_Dialect)
_encode = _codec.make_encoder(
    None, _fields, _json.encode_basestring_ascii, None, ":", ",", False, False, False
)


def dumps(value: object) -> bytes:
    """ASCII, so that the lone surrogates of an undecodable file name survive."""
    return "".join(_encode(value, 0)).encode("ascii")


def loads(data: bytes) -> Any:
    """Whatever is wrong with `data`, depth included, is a `ValueError`."""
    text = data.decode()
    try:
        value, end = _scan(text, 0)
    # The codec fails with SystemError when it wants `json`'s error class and `json` is not loaded.
    except (StopIteration, RecursionError, SystemError):
        raise ValueError("malformed JSON") from None
    if end != len(text):
        raise ValueError("text after the JSON value")
    return value
