"""A TCP relay that loses its connections at a chosen byte.

It knows no protocol, so it serves gRPC and HTTP/1.1 alike. A test puts a mark in a script or a file, and the
relay finds it in the bytes that pass. So these must be neither encrypted, compressed nor in base64.
"""

import socket
import threading
from contextlib import suppress
from enum import Enum


class Way(Enum):
    REQUESTS = "from the client"
    ANSWERS = "from the server"


class Relay:
    def __init__(self, server_address):
        """`server_address` is HOST:PORT or unix:PATH. Clients connect to `address`."""
        self._server_address = server_address
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.refusing = False
        """While it is set, a new connection is closed at once."""
        self.found_mark = False
        self._lock = threading.Lock()
        self._connections = []
        self._unnoticed = []
        self._trap = None
        self._dropping = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_from(self, mark, *, found_in, ways):
        """From where `mark` is first found until the next `cut`, nothing more passes in `ways`."""
        self._trap = mark, found_in, ways

    def drop(self, *ways):
        """From now until the next `cut`, nothing more passes in `ways`."""
        with self._lock:
            self._dropping.update(ways)

    def cut(self, *, server_notices):
        """Breaks every connection, and returns their number. The server's ends may be left open."""
        with self._lock:
            connections, self._connections = self._connections, []
            for connection in connections:
                connection.cut(server_notices)
            self._unnoticed += [] if server_notices else connections
            self._dropping.clear()
        return len(connections)

    def close(self):
        self.refusing = True
        _hang_up(self._listener)
        self._listener.close()
        self._connections += self._unnoticed
        self.cut(server_notices=True)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, self._dial() as server:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = _Connection(client, server)
            with self._lock:
                if self.refusing:
                    return
                self._connections.append(connection)
            requests = threading.Thread(target=self._pump, args=(connection, Way.REQUESTS), daemon=True)
            requests.start()
            self._pump(connection, Way.ANSWERS)
            requests.join()

    def _dial(self):
        if self._server_address.startswith("unix:"):
            family, address = socket.AF_UNIX, self._server_address.removeprefix("unix:")
        else:
            host, _, port = self._server_address.rpartition(":")
            family, address = socket.AF_INET, (host, int(port))
        server = socket.socket(family)
        try:
            server.connect(address)
        except OSError:
            server.close()
            raise
        if family == socket.AF_INET:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return server

    def _pump(self, connection, way):
        source, sink = connection.ends(way)
        recent = b""
        with suppress(OSError):
            while data := source.recv(1 << 16):
                with self._lock:
                    passing = b"" if connection.is_cut else self._passing(way, recent, data)
                # The client's end may be cut during the send, and that must not close the server's.
                with suppress(OSError):
                    sink.sendall(passing)
                recent = (recent + data)[-64:]
        if not connection.is_cut:
            _hang_up(sink)

    def _passing(self, way, recent, data):
        """The part of `data` that passes. A mark may have begun in the `recent` bytes before it."""
        if way in self._dropping:
            return b""
        if self._trap is None:
            return data
        mark, found_in, ways = self._trap
        if way is not found_in or (position := (recent + data).find(mark)) < 0:
            return data
        self._trap, self.found_mark = None, True
        self._dropping.update(ways)
        return data[: max(position - len(recent), 0)] if way in ways else data


class _Connection:
    def __init__(self, client, server):
        self._client, self._server = client, server
        self.is_cut = False

    def ends(self, way):
        return (self._client, self._server) if way is Way.REQUESTS else (self._server, self._client)

    def cut(self, server_notices):
        self.is_cut = True
        _hang_up(self._client)
        if server_notices:
            _hang_up(self._server)


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
