"""Reads a request in protobuf's JSON, more strictly than protobuf does.

Its parser makes noise of text that is not base64, takes `""` or `[]` for a message, lets the second of two
fields win, and quotes values, which may be credentials, in its errors.
"""

import json
import re
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from sandkeeper_server.api import fields
from sandkeeper_server.errors import InvalidArgument, Reason

_MAX_ENTRIES = 500_000
"""Of all lists and maps together: more than any call takes. One thread converts them, for every tenant."""
_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]*+[=\r\n]*+")
_TEXTS = {
    "google.protobuf.Duration": (r"-?[0-9]+(\.[0-9]+)?s", 'must be seconds, as a string such as "1.5s"'),
    "google.protobuf.FieldMask": (r"[\w.,]*", 'must be names with commas, such as "labels,idleTimeout"'),
    "google.protobuf.Timestamp": (r"[0-9TZ:.+-]+", 'must be a time such as "2030-01-31T12:00:00Z"'),
}


def parse(message: Message, data: bytes) -> Message:
    try:
        document = json.loads(data if data.strip() else b"{}", object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument("request", f"is not JSON: {error}") from None
    _Checker().message(message.DESCRIPTOR, document, "")
    try:
        return json_format.ParseDict(document, message)
    except json_format.ParseError as error:
        raise InvalidArgument("request", " ".join(str(error).split()).rstrip(".")) from None
    except OverflowError:
        raise InvalidArgument("request", "has a number that is too large") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for name, value in pairs:
        if name in members:
            raise InvalidArgument("request", f"has {fields.quoted(name)} twice in one object")
        members[name] = value
    return members


class _Checker:
    """It leaves the ranges of numbers, booleans and the names of enums' values to protobuf."""

    def __init__(self) -> None:
        self._entries = 0

    def message(self, kind: Any, document: Any, path: str) -> None:
        if not isinstance(document, dict):
            raise InvalidArgument(path or "request", "must be a JSON object")
        seen = set()
        for name, value in document.items():
            # Protobuf fails on looking up half of a surrogate pair.
            field = name.isascii() and (
                kind.fields_by_name.get(name) or kind.fields_by_camelcase_name.get(name)
            )
            if not field:
                known = ", ".join(kind.fields_by_name) or "none"
                problem = f"has no field named {fields.quoted(name)}; its fields are {known}"
                raise InvalidArgument(path or "request", problem)
            inner = f"{path}.{field.name}" if path else field.name
            if field.name in seen:
                raise InvalidArgument(inner, "is given twice")
            seen.add(field.name)
            if value is not None:
                (self._collection if field.is_repeated else self._value)(field, value, inner)

    def _collection(self, field: Any, value: Any, path: str) -> None:
        if field.message_type and field.message_type.GetOptions().map_entry:
            if not isinstance(value, dict):
                raise InvalidArgument(path, "must be a JSON object")
            field, value = field.message_type.fields_by_name["value"], value.values()
        elif not isinstance(value, list):
            raise InvalidArgument(path, "must be a JSON array")
        self._entries += len(value)
        if self._entries > _MAX_ENTRIES:
            problem = f"brings the request to more than {_MAX_ENTRIES:,} entries"
            raise InvalidArgument(path, problem, Reason.LIMIT_EXCEEDED)
        for entry in value:
            self._value(field, entry, f"{path}[]")

    def _value(self, field: Any, value: Any, path: str) -> None:
        is_text = isinstance(value, str)
        if field.message_type and field.message_type.full_name in _TEXTS:
            pattern, problem = _TEXTS[field.message_type.full_name]
            if not (is_text and re.fullmatch(pattern, value)):
                raise InvalidArgument(path, problem)
        elif field.message_type:
            self.message(field.message_type, value, path)
        elif field.type == FieldDescriptor.TYPE_BYTES and not (is_text and _BASE64.fullmatch(value)):
            raise InvalidArgument(path, "is bytes, so it must be a string of base64")
        elif field.type == FieldDescriptor.TYPE_STRING and not is_text:
            raise InvalidArgument(path, "must be a string")
        elif field.type == FieldDescriptor.TYPE_ENUM and not (
            value.isascii() if is_text else type(value) is int
        ):
            raise InvalidArgument(path, "must be the name of one of its values, or that value's number")
        elif field.type != FieldDescriptor.TYPE_BOOL and isinstance(value, bool):
            raise InvalidArgument(path, "must be a number")
