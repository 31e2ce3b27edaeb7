"""Checks on a tar's headers, for `tarfile` to use as its `tarinfo`. The server uses them too.

By itself, in releases that users still run, `tarfile` goes round for ever on a negative size, reads a header
of any length into memory, and takes quadratic time over an extended header, all of it holding the GIL.
"""

import re
import tarfile
from typing import Any

_MAX_HEADER_BYTES = 1024 * 1024
_MAX_GLOBAL_CHARACTERS = 4096
"""Of the global headers together, which are applied again to each entry."""
_HEADER_EXTENSIONS = (
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)
_RECORD_START = re.compile(rb"(\d+) [^=]+=")
_LONG_NUMBER = re.compile(rb"(?<!\d)\d{256}")  # A file's name can be 255 digits.


class BoundedEntry(tarfile.TarInfo):
    """Reading these takes time and memory in proportion to the archive. Others raise `ReadError`."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.size < 0 or (self.type in _HEADER_EXTENSIONS and self.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError(f"a header of {self.size} bytes at byte {archive.offset}")
        try:
            entry: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        except tarfile.HeaderError as error:
            # Some releases raise it for a negative size in an extension, and then take that for the end.
            raise tarfile.ReadError(f"{error} at byte {self.offset}") from None
        if not _fits(entry, archive.offset - entry.offset_data):
            raise tarfile.ReadError(f"an entry of impossible size at byte {entry.offset}")
        return entry

    def _proc_pax(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        archive.fileobj = _NextReadChecked(archive)  # type: ignore[assignment]
        entry: tarfile.TarInfo = super()._proc_pax(archive)  # type: ignore[misc]
        if sum(len(key) + len(value) for key, value in archive.pax_headers.items()) > _MAX_GLOBAL_CHARACTERS:
            raise tarfile.ReadError(f"global headers of more than {_MAX_GLOBAL_CHARACTERS} characters")
        return entry


class StrictEntry(BoundedEntry):
    """`tarfile` also takes a damaged or missing header for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "StrictEntry":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from None


def sparse_parts(entry: tarfile.TarInfo) -> list[tuple[int, int]] | None:
    """The offset and size of each part that is no hole. The archive holds them one after another."""
    return entry.sparse  # type: ignore[return-value]


def _fits(entry: tarfile.TarInfo, room: int) -> bool:
    """`room` is from the entry's data to the next header."""
    parts = sparse_parts(entry)
    if parts is None:
        parts = [(0, entry.size)] if entry.isreg() else []
    inside = all(0 <= offset <= offset + size <= entry.size for offset, size in parts)
    return inside and 0 <= entry.size < 2**63 and sum(size for _, size in parts) <= room


class _NextReadChecked:
    """Stands in for the archive's file while an extended header is read, since a stream cannot go back."""

    def __init__(self, archive: Any) -> None:
        self._archive, self._file = archive, archive.fileobj

    def read(self, size: int) -> bytes:
        self._archive.fileobj = self._file
        records: bytes = self._file.read(size)
        if not _are_well_formed(records):
            raise tarfile.ReadError(f"a malformed extended header at byte {self._archive.offset}")
        return records


def _are_well_formed(records: bytes) -> bool:
    if _LONG_NUMBER.search(records):
        return False
    position = 0
    while start := _RECORD_START.match(records, position):
        position += int(start[1])
        if position <= start.end():
            return False
    return True
