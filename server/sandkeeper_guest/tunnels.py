"""The handlers of the `tunnel.*` ops, each of which carries one TCP connection on the sandbox's loopback."""

from __future__ import annotations

import _socket
import errno
from time import monotonic

from sandkeeper_guest import frames
from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.protocol.tunnels import Accept, Connect, Connected
from sandkeeper_guest.runtime import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandkeeper_guest.guest import Guest
    from sandkeeper_guest.runtime.links import Call

# As bytes, because text would import the IDNA codec. A server bound to "localhost" may have either.
_LOOPBACK = ((_socket.AF_INET, b"127.0.0.1"), (_socket.AF_INET6, b"::1"))
_WAKING_SECONDS = 15
_SERVICE_STARTING_SECONDS = 60
_RETRY_SECONDS = 0.025


@Connect.handler
async def connect(guest: Guest, call: Call, op: Connect) -> None:
    """Traffic counts as activity. With `keep_awake`, a silent connection does too."""
    with guest.activity.hold() as hold:
        connection = await _connect_when_listening(guest, op.port)
        if not op.keep_awake:
            hold.release()
        await _carry(guest, call, connection, guest.activity.touch)


@Accept.handler
async def accept(guest: Guest, call: Call, op: Accept) -> None:
    """The next connection to the proxy's port. It is not activity: a daemon could keep the sandbox up."""
    while (listener := guest.proxy_listener) is not None and call.link is guest.proxy_link:
        await loop.readable(listener.fileno())
        try:
            descriptor, _ = listener._accept()  # type: ignore[attr-defined]
        except OSError:
            await loop.sleep(_RETRY_SECONDS)
        else:
            return await _carry(guest, call, _socket.socket(fileno=descriptor), lambda: None)
    raise GuestError("INTERRUPTED", "the sandbox's proxy is off, or another link has taken it over")


async def _connect_when_listening(guest: Guest, port: int) -> _socket.socket:
    """The request that wakes a sandbox arrives before its main command or services can be listening."""
    while True:
        for family, host in _LOOPBACK:
            if connection := await _try_connect(family, host, port):
                return connection
        if not _may_listen_soon(guest, port):
            raise GuestError("PORT_NOT_LISTENING", f"nothing in the sandbox is listening on port {port}")
        await loop.sleep(_RETRY_SECONDS)


def _may_listen_soon(guest: Guest, port: int) -> bool:
    config, workload, now = guest.config, guest.workload, monotonic()
    if any(now < start + _SERVICE_STARTING_SECONDS for start in guest.service_starts.values()):
        return True
    expected = bool(config.main_command) and (port == config.port or config.generation > 1)
    return expected and not workload.exit and now <= workload.start_time + _WAKING_SECONDS


async def _try_connect(family: int, host: bytes, port: int) -> _socket.socket | None:
    try:
        connection = _socket.socket(family, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
    except OSError as error:
        if error.errno == errno.EAFNOSUPPORT:
            return None
        raise
    connected = False
    try:
        if connection.connect_ex((host, port)) in (0, errno.EINPROGRESS):
            await loop.writable(connection.fileno())
            # With no listener, a socket that happens to get the port as its own connects to itself.
            failed = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
            connected = not failed and connection.getsockname()[1] != port
        return connection if connected else None
    finally:
        if not connected:
            connection.close()


async def _carry(
    guest: Guest, call: Call, connection: _socket.socket, on_traffic: Callable[[], None]
) -> None:
    descriptor, window = connection.fileno(), guest.allowance.tunnel_window
    call.narrow_receive_window(window)

    async def inward() -> None:
        try:
            while (message := await call.receive()) and message[1]:
                on_traffic()
                await loop.write(descriptor, message[1])
            connection.shutdown(_socket.SHUT_WR)
        except OSError:
            pass  # The program has closed its end, which reading finds too.

    receiving = loop.spawn(inward())
    try:
        connection.setblocking(False)
        connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        await call.send(Connected(window=window))
        try:
            while data := await loop.read(descriptor, min(window, frames.CHUNK_BYTES)):
                on_traffic()
                await call.send(None, data)
        except OSError:
            return
        await call.send()
        await receiving
    finally:
        receiving.cancel()
        loop.close(connection.detach())
