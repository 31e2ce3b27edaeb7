"""The layers below the one that is being unpacked, seen as an overlay would show them.

They lie outside the process's root. A path is looked up in a layer only once each of its parents is known to
be a real directory there, so no link is ever followed.
"""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LowerEntry:
    status: os.stat_result
    layers: list[int]
    """The layers that it comes from, topmost first. Only a directory has several."""


class LowerLayers:
    def __init__(self, layers: Sequence[int]) -> None:
        """`layers` are open directories, lowest first."""
        root = LowerEntry(os.fstat(layers[-1]), list(reversed(layers))) if layers else None
        self._found = {"/": root}

    def find(self, path: str) -> LowerEntry | None:
        """`path` is absolute and normal."""
        unknown = [path]
        while unknown[-1] not in self._found:
            unknown.append(os.path.dirname(unknown[-1]))
        for each in reversed(unknown[:-1]):
            self._found[each] = self._look_up(each)
        return self._found[path]

    def directory(self, path: str) -> LowerEntry | None:
        entry = self.find(path)
        return entry if entry and stat.S_ISDIR(entry.status.st_mode) else None

    def children(self, path: str) -> set[str]:
        """The paths of a directory's entries, deleted ones included."""
        entry, names = self.directory(path), set()
        for layer in entry.layers if entry else ():
            handle = os.open(f".{path}", os.O_RDONLY, dir_fd=layer)
            names.update(os.listdir(handle))
            os.close(handle)
        return {os.path.join(path, name) for name in names}

    def _look_up(self, path: str) -> LowerEntry | None:
        parent, entry = self.directory(os.path.dirname(path)), None
        for layer in parent.layers if parent else ():
            try:
                status = os.lstat(f".{path}", dir_fd=layer)
            except FileNotFoundError:
                continue
            if not stat.S_ISDIR(status.st_mode):
                is_whiteout = stat.S_ISCHR(status.st_mode)
                return entry or (None if is_whiteout else LowerEntry(status, [layer]))
            entry = entry or LowerEntry(status, [])
            entry.layers.append(layer)
        return entry
