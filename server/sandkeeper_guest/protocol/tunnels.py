"""The ops that join their stream to a TCP connection on loopback. `sandkeeper_guest.tunnels` handles them.

The first message says that the connection is there. After it, messages carry bytes both ways, and an empty
one is the end of its direction. The op returns once both directions have ended.
"""

from sandkeeper_guest.protocol.op import Op


class Connect(Op[None], name="tunnel.connect"):
    port: int
    keep_awake: bool


class Accept(Op[None], name="tunnel.accept"): ...
