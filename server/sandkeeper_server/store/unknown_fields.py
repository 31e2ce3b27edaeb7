"""Keeps the fields of a stored JSON record that this version does not know, when it rewrites the record.

A newer replica may have written them. They are found by comparing the stored JSON with what this version
makes of it, so the record's types need not know about them.
"""

import json
from collections.abc import Collection
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")


def rewrite(adapter: TypeAdapter[T], stored: bytes, old: T, new: T, atomic: Collection[str] = ()) -> bytes:
    """The JSON of `new`, plus the unknown fields of `stored`, from which `old` was read.

    An `atomic` field that changes holds a different thing, so it inherits nothing from its old value.
    """
    known, wanted = adapter.dump_json(old), adapter.dump_json(new)
    if known == stored:
        return wanted
    merged = _merge(json.loads(stored), json.loads(known), json.loads(wanted), atomic)
    return json.dumps(merged, ensure_ascii=False, separators=(",", ":")).encode()


def _merge(stored: Any, known: Any, new: Any, atomic: Collection[str] = ()) -> Any:
    if all(isinstance(value, list) for value in (stored, known, new)):
        # Items may have moved, so an unchanged one is found by its value.
        originals = dict(zip(map(json.dumps, known), stored, strict=True))
        return [originals.get(json.dumps(item), item) for item in new]
    if not all(isinstance(value, dict) for value in (stored, known, new)):
        return new
    merged = {key: value for key, value in stored.items() if key not in known}
    for key, value in new.items():
        replaced = key in atomic and value != known[key]
        merged[key] = value if replaced else _merge(stored.get(key), known.get(key), value)
    return merged
