"""The same bytes, arriving in different pieces."""

import random


def cut(data):
    """Where it is cut depends on the data alone, so a finding can be replayed."""
    chance, pieces = random.Random(data), []
    while data:
        size = chance.choice((1, 2, 5, 13, 100))
        pieces.append(data[:size])
        data = data[size:]
    return pieces


class Peer:
    """The other end of a connection. It says its pieces and then no more."""

    def __init__(self, pieces):
        self._pieces = filter(None, pieces)
        self.heard = b""

    async def read(self):
        return next(self._pieces, b"")

    async def write(self, data):
        self.heard += data

    async def write_eof(self):
        pass

    async def close(self):
        pass
