"""The guest's end of sudo. It accepts callers, and leaves all that they send to a monitor."""

from __future__ import annotations

import _socket
import os

from sandkeeper_guest.runtime import loop, users
from sandkeeper_guest.sudo import installation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.guest import Guest

MAX_RUNNING = 256
_PAUSE_WITHOUT_DESCRIPTORS = 0.1


def start(guest: Guest) -> None:
    """A sandbox in which this fails, as on a full disk, must still start."""
    config, socket_path = guest.config, f"{guest.run_directory}/sudo"
    try:
        client = ""
        if config.has_users and os.getuid() == 0:
            client = installation.own_client() if config.sudo_client is None else config.sudo_client
        installation.install(config, guest.run_directory, client and f"{client} {socket_path}")
        if client:
            _Service(guest, socket_path).listen()
    except OSError as error:
        if config.sudo:
            guest.log.note(f"sudo could not be set up: {error}")


class _Service:
    def __init__(self, guest: Guest, path: str) -> None:
        self._guest = guest
        self._running = 0
        self._listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
        if os.access(path, os.F_OK):
            os.unlink(path)
        self._listener.bind(path)
        # The monitor decides who may use sudo. This keeps the others from so much as starting one.
        os.chmod(path, 0o600)
        if guest.config.sudo:
            os.chown(path, guest.config.user.uid, -1)
        self._listener.listen(MAX_RUNNING)

    def listen(self) -> None:
        loop.on_readable(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            fd, _ = self._listener._accept()  # type: ignore[attr-defined]
        except BlockingIOError:
            return
        except OSError:
            loop.forget(self._listener.fileno())
            loop.call_later(_PAUSE_WITHOUT_DESCRIPTORS, self.listen)
            return
        connection = _socket.socket(fileno=fd)
        try:
            self._answer(connection)
        finally:
            connection.close()

    def _answer(self, connection: _socket.socket) -> None:
        """A refusal is the first two bytes on a new connection, so sending it cannot block."""
        from sandkeeper_guest.sudo import messages, monitor

        try:
            if self._running < MAX_RUNNING:
                process = self._guest.processes.fork(
                    lambda: monitor.serve(self._guest.config),
                    user=users.current(),
                    fds={monitor.CONNECTION_FD: connection.fileno()},
                )
                self._running += 1
                process.exited.when_done(self._on_exit)
                return
        except OSError:
            pass
        messages.send(connection, messages.BUSY)

    def _on_exit(self) -> None:
        self._running -= 1
