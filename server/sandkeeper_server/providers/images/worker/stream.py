"""A layer's tar, which a second thread inflates and hashes while the first writes its files."""

import hashlib
import os
import queue
import threading
import zlib
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import zstandard

from sandkeeper_server.providers.images.worker.limits import TOO_LARGE, Refused

_CHUNK_BYTES = 1 << 20
_QUEUED_CHUNKS = 16
_GZIP = b"\x1f\x8b\x08"
_ZSTD = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE = b"\x2a\x4d\x18"
_GZIP_FORMAT = 16 + zlib.MAX_WBITS
# The padding at the end of a tar, which no entry accounts for.
_PADDING_BYTES = 1 << 20


class LayerStream:
    """A file for `tarfile`, which can only go forwards."""

    def __init__(self, blob: int, diff_id: str, max_bytes: int) -> None:
        algorithm, _, self._expected = diff_id.partition(":")
        self._hash = hashlib.new(algorithm)
        self._chunks: queue.Queue[bytes | Exception] = queue.Queue(_QUEUED_CHUNKS)
        self._rest = memoryview(b"")
        self._position = 0
        self._has_ended = False
        self.last_read = b""
        os.lseek(blob, 0, os.SEEK_SET)
        file = os.fdopen(blob, "rb")
        threading.Thread(target=self._inflate, args=(file, max_bytes + _PADDING_BYTES), daemon=True).start()

    def pieces(self, size: int) -> Iterator[memoryview]:
        """The next `size` bytes, or as many as there are, without copying them."""
        while size > 0 and (self._rest or self._refill()):
            piece, self._rest = self._rest[:size], self._rest[size:]
            self._position += len(piece)
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _CHUNK_BYTES:
            raise Refused("a layer has a header of more than 1 MiB")
        self.last_read = b"".join(self.pieces(size))
        return self.last_read

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise Refused("a layer has an entry of negative size")
        for _ in self.pieces(position - self._position):
            pass

    def verify(self) -> None:
        while self._refill():
            pass
        if self._hash.hexdigest() != self._expected:
            raise Refused("a layer does not have the digest that the image's config gives it")

    def _refill(self) -> bool:
        chunk = b"" if self._has_ended else self._chunks.get()
        if isinstance(chunk, Exception):
            raise chunk
        self._rest, self._has_ended = memoryview(chunk), not chunk
        return bool(chunk)

    def _inflate(self, file: BinaryIO, room: int) -> None:
        try:
            for chunk in filter(None, _decompressed(file)):
                if (room := room - len(chunk)) < 0:
                    raise Refused(TOO_LARGE)
                self._hash.update(chunk)
                self._chunks.put(chunk)
            self._chunks.put(b"")
        except Exception as error:
            self._chunks.put(error)


def _decompressed(file: BinaryIO) -> Iterator[bytes]:
    """The first bytes tell the format, as in Docker, since media types in the wild are often wrong."""
    magic = os.pread(file.fileno(), 4, 0)
    if magic.startswith(_GZIP):
        return _gunzipped(file)
    if magic == _ZSTD or magic[1:] == _ZSTD_SKIPPABLE:
        file = zstandard.ZstdDecompressor().stream_reader(file, _CHUNK_BYTES, read_across_frames=True)
    return iter(partial(file.read, _CHUNK_BYTES), b"")


def _gunzipped(file: BinaryIO) -> Iterator[bytes]:
    """`gzip` works in such small steps that this thread would mostly wait for the interpreter's lock."""
    member = zlib.decompressobj(_GZIP_FORMAT)
    while data := file.read(_CHUNK_BYTES // 4):
        while data:
            if member.eof:
                member = zlib.decompressobj(_GZIP_FORMAT)
            yield member.decompress(data, _CHUNK_BYTES)
            data = member.unused_data if member.eof else member.unconsumed_tail
    yield member.flush()
