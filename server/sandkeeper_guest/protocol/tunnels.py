"""The ops that join their stream to a TCP connection on loopback. `sandkeeper_guest.tunnels` handles them.

The first message says that the connection is there. After it, messages carry bytes both ways, and an empty
one is the end of its direction. The op returns once both directions have ended.
"""

from __future__ import annotations

from sandkeeper_guest.protocol.op import Op, Struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Annotated

    from sandkeeper_guest.protocol.values import Bounds


class Connected(Struct):
    """The first message. A guest with little memory asks for a smaller window than a stream's usual one."""

    window: Annotated[int, Bounds(ge=1024)] | None = None


class Connect(Op[None], name="tunnel.connect"):
    port: int
    keep_awake: bool


class Accept(Op[None], name="tunnel.accept"): ...
