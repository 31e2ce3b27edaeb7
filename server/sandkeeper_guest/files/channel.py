"""What the guest and a file worker say over their socket. A message is a kind, a length and a body.

    guest:   ORDER  (CONTENT*  COMMIT)?    the part in brackets is an upload's
    worker:  CONTENT*  SUCCEEDED | FAILED

The bodies of ORDER, SUCCEEDED and FAILED are JSON. An ORDER may bring a descriptor with it.
"""

from __future__ import annotations

from sandkeeper_guest.protocol import files as ops

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ORDER, CONTENT, COMMIT, SUCCEEDED, FAILED = b"OC.+-"
PREFIX_BYTES = 5
DESCRIPTOR_BYTES = 4

_LIGHT_OPS = (ops.Read, ops.Write, ops.Stat, ops.List, ops.Edit, ops.MakeDirectory, ops.Remove)


def prefix(kind: int, length: int) -> bytes:
    return (kind << 32 | length).to_bytes(PREFIX_BYTES)


def message(kind: int, body: bytes) -> bytes:
    return prefix(kind, len(body)) + body


def kind_and_length(prefix: bytes) -> tuple[int, int]:
    return prefix[0], int.from_bytes(prefix[1:])


def is_light(op: ops.FileOp[Any]) -> bool:
    """Whether any worker can do it, and be as small afterwards. The others import modules of their own."""
    return isinstance(op, _LIGHT_OPS)


def takes_another(op: ops.FileOp[Any], verdict: int) -> bool:
    """Whether the worker now waits for an order. A failed upload may have left some of its content unread."""
    return is_light(op) and not (verdict == FAILED and isinstance(op, ops.Write))
