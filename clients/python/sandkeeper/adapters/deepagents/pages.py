"""A window of a file's lines, as deepagents' `read` gives it. A long file is fetched only that far."""

import base64
import codecs
import io
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from deepagents.backends import utils
from deepagents.backends.protocol import FileData, ReadResult
from deepagents.backends.sandbox import MAX_BINARY_BYTES, MAX_OUTPUT_BYTES, TRUNCATION_MSG

from sandkeeper import Sandbox

_SNIFFED_BYTES = 8192
_MAX_COUNTED_BYTES = 1024 * 1024
"""A file up to this size is read to its end, so that the model learns how many lines it has."""


def read_page(sandbox: Sandbox, path: str, offset: int, limit: int) -> ReadResult:
    """Raises `ValueError` where there is nothing to show."""
    offset, limit = utils.normalize_read_bounds(offset, limit)
    start = sandbox.files.read_bytes(path, length=_MAX_COUNTED_BYTES + 1)
    if not start:
        return ReadResult(file_data=FileData(content=utils.EMPTY_CONTENT_WARNING, encoding="utf-8"))
    if utils._get_backend_read_file_type(path) != "text" or not _is_utf8(start[:_SNIFFED_BYTES]):
        if len(start) > MAX_BINARY_BYTES:
            raise ValueError(f"Binary file exceeds maximum preview size of {MAX_BINARY_BYTES} bytes")
        return ReadResult(file_data=FileData(content=base64.b64encode(start).decode(), encoding="base64"))
    if limit == 0:
        return ReadResult(file_data=FileData(content="", encoding="utf-8"), no_lines_requested=True)
    if len(start) <= _MAX_COUNTED_BYTES:
        lines = list(_lines(io.BytesIO(start)))
        return _page(iter(lines), offset, limit, total=len(lines))
    with sandbox.files.stream(path) as pieces:
        return _page(_lines(io.BufferedReader(_Pieces(pieces))), offset, limit, total=None)


def _page(lines: Iterator[str], offset: int, limit: int, total: int | None) -> ReadResult:
    end = sum(1 for _ in islice(lines, offset))
    room, page = MAX_OUTPUT_BYTES - len(TRUNCATION_MSG.encode()), bytearray()
    for line in islice(lines, limit):
        page += (b"\n" if end > offset else b"") + line.encode()
        if len(page) > room:
            break
        end += 1
    if len(page) > room:
        # The next page begins with the line that was cut, unless it would be cut there too.
        text, end = page[:room].decode(errors="ignore") + TRUNCATION_MSG, max(end, offset + 1)
    elif end <= offset:
        raise ValueError(f"Line offset {offset} exceeds file length ({end} lines)")
    else:
        text, total = page.decode(), end if next(lines, None) is None else total
    return ReadResult(
        file_data=FileData(content=text, encoding="utf-8"),
        total_lines=total,
        start_line=offset + 1,
        end_line=end,
        next_offset=None if end == total else end,
    )


def _lines(file: IO[bytes]) -> Iterator[str]:
    """Without their ends, of whichever kind. Of a line that no page could hold, only the beginning."""
    text = io.TextIOWrapper(file, encoding="utf-8", errors="replace")
    while part := text.readline(MAX_OUTPUT_BYTES):
        yield part.removesuffix("\n")
        while part and not part.endswith("\n"):
            part = text.readline(MAX_OUTPUT_BYTES)


def _is_utf8(beginning: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(beginning)
    except UnicodeDecodeError:
        return False
    return True


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._current.readinto(buffer):
            return count
        self._current = io.BytesIO(next(self._pieces, b""))
        return self._current.readinto(buffer)
