"""What passes between the server and a fork, on the socket that they share until the fork is a guest.

    server   a `MachinePlan`
    fork     `DONE` or `NO_ROOM`, for its namespaces
    fork     `DONE`, for its mounts
    server   a `GuestPlan`, at once or much later

A fork that fails in any other way ends without a word. It also ends if the server leaves, or dies, too soon.
"""

from __future__ import annotations

import _socket
import marshal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandkeeper_guest.launcher.plan import GuestPlan, MachinePlan

DONE, NO_ROOM = b"+", b"-"
_LENGTH_BYTES = 4


def send_plan(fork: _socket.socket, plan: MachinePlan | GuestPlan) -> None:
    packed = marshal.dumps(plan)  # type: ignore[arg-type]
    try:
        fork.sendall(len(packed).to_bytes(_LENGTH_BYTES) + packed)
    except ConnectionError:
        pass  # The fork has ended, and its output says why.


def receive_plan(server: _socket.socket) -> Any:
    length = int.from_bytes(server.recv(_LENGTH_BYTES, _socket.MSG_WAITALL))
    if not length:
        raise ConnectionError("the server left before this process had a sandbox")
    return marshal.loads(server.recv(length, _socket.MSG_WAITALL))


def report(server: _socket.socket, outcome: bytes) -> None:
    try:
        server.send(outcome)
    except ConnectionError:
        pass  # A server that has sent both plans need not wait.
