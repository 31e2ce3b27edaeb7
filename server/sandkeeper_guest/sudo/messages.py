"""What the client and the monitor send each other: one request, and messages of a kind and a number."""

from __future__ import annotations

import _socket
import sys

from sandkeeper_guest import jsontext
from sandkeeper_guest.protocol.limits import MIB
from sandkeeper_guest.protocol.op import Struct

# To the client. The first message is READY or BUSY, and the answer to the request is STARTED or REFUSED.
READY, BUSY, STARTED, REFUSED = 1, 2, 3, 4
STOPPED = 5  # With the signal.
EXITED = 6  # With the exit code.
KILLED = 7  # With the signal.
# To the monitor.
SIGNAL = 8
RESUME = 9  # With 1 if the client relays what is typed, so that the command may read its terminal.

MAX_REQUEST_BYTES = 16 * MIB
_MAX_DESCRIPTORS = 5
_INT_BYTES = 4


class Options(Struct):
    """What the command line asks for."""

    action: str = "run"  # Or "list", "validate", "forget", "version" or "help".
    argv: list[str]
    assignments: dict[str, str]
    preserved: list[str]
    user: str = ""
    group: str = ""
    directory: str = ""
    preserve_env: bool = False
    preserve_groups: bool = False
    set_home: bool = False
    login: bool = False
    shell: bool = False
    background: bool = False


class Request(Struct):
    """It comes with descriptors: input, output, errors, the working directory, and perhaps a terminal."""

    options: Options
    env: dict[str, str]
    umask: int
    soft_limits: list[tuple[int, int]]
    ignored_signals: list[int]
    foreground: bool


def send(connection: _socket.socket, kind: int, number: int = 0) -> None:
    """If the other side has gone, the next `receive` says so."""
    try:
        connection.send(bytes((kind, number)), _socket.MSG_NOSIGNAL)
    except OSError:
        pass


def receive(connection: _socket.socket) -> tuple[int, int]:
    """Raises `EOFError` if the other side has gone."""
    kind, number = _read(connection, 2)
    return kind, number


def send_request(connection: _socket.socket, request: Request, descriptors: list[int]) -> None:
    text = jsontext.dumps(request)
    packed = b"".join(fd.to_bytes(_INT_BYTES, sys.byteorder) for fd in descriptors)
    connection.sendmsg([len(text).to_bytes(_INT_BYTES)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])
    connection.sendall(text)


def ask_for_request(connection: _socket.socket) -> tuple[bytes, list[int], tuple[int, int]]:
    """The request's text, its descriptors, and its sender's uid and gid as the kernel gives them.

    SO_PEERCRED would not do: gVisor answers it with the ids of whoever asks.
    """
    connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    send(connection, READY)
    room = _socket.CMSG_SPACE(_MAX_DESCRIPTORS * _INT_BYTES) + _socket.CMSG_SPACE(3 * _INT_BYTES)
    length, extras, _, _ = connection.recvmsg(_INT_BYTES, room)
    numbers = {kind: list(memoryview(data).cast("I")) for _, kind, data in extras}
    _, uid, gid = numbers[_socket.SCM_CREDENTIALS]
    if int.from_bytes(length) > MAX_REQUEST_BYTES:
        raise ValueError("the request is too large")
    return _read(connection, int.from_bytes(length)), numbers[_socket.SCM_RIGHTS], (uid, gid)


def parse_request(text: bytes) -> Request:
    fields = jsontext.loads(text)
    return Request(**fields | {"options": Options(**fields["options"])})


def _read(connection: _socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        try:
            piece = connection.recv(min(size - len(data), MIB))
        except ConnectionError:
            piece = b""
        if not piece:
            raise EOFError
        data += piece
    return bytes(data)
