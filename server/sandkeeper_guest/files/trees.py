"""Making, walking and removing directory trees, of any depth."""

import os
import stat

from sandkeeper_guest.files.failures import FileFailure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_READ_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Closing:
    """Closes a descriptor at the end of a `with` block."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __enter__(self) -> int:
        return self._descriptor

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)


def open_directory(path: str) -> Closing:
    """A descriptor to resolve names against. It needs no permission to read the directory."""
    return Closing(os.open(path, os.O_PATH | os.O_DIRECTORY))


def nearest_existing(path: str) -> str:
    """The absolute path itself, or the longest beginning of it that exists."""
    while True:
        try:
            os.stat(path)
            return path
        except FileNotFoundError:
            path = os.path.dirname(path.rstrip("/"))


def make_directories(path: str, mode: int | None = None) -> None:
    """As `mkdir -p -m`. `os.makedirs` recurses, and so fails on paths that the kernel accepts."""
    directory = nearest_existing(path)
    if not os.path.isdir(directory):
        raise FileFailure("FILE_EXISTS", "it exists, and is not a directory")
    made = False
    for name in filter(None, path[len(directory) :].split("/")):
        directory = os.path.join(directory, name)
        try:
            os.mkdir(directory)
            made = True
        except FileExistsError:
            if not os.path.isdir(directory):
                raise
            made = False
    if made and mode is not None:
        os.chmod(path, mode)


class Walk:
    """Visits all below a directory, in name order, without following links.

    It holds one descriptor and goes back up through `..`, so neither the limit on a path's length nor that
    on open files bounds the depth. At each step, `directory` and `name` locate the entry.
    """

    def __init__(self, root: str) -> None:
        self.directory = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        self.name = ""
        self._parents: list[str] = []

    @property
    def path(self) -> str:
        """Of the current entry, from the root."""
        return "/".join((*self._parents, self.name))

    def steps(self, *, children_first: bool = False) -> "Iterator[os.stat_result]":
        levels = [self._level()]
        while levels:
            status, names = levels[-1]
            if names:
                self.name = names.pop()
                try:
                    status = os.stat(self.name, dir_fd=self.directory, follow_symlinks=False)
                except FileNotFoundError:
                    continue
                if not (children_first and stat.S_ISDIR(status.st_mode)):
                    yield status
                if stat.S_ISDIR(status.st_mode) and self._descend():
                    levels.append(self._level())
                    self._parents.append(self.name)
                continue
            levels.pop()
            if levels:
                self.name = self._parents.pop()
                self._enter("..")
                if not os.path.samestat(os.fstat(self.directory), levels[-1][0]):
                    raise FileFailure("FILE_OPERATION_FAILED", "it was moved while it was being read")
                if children_first:
                    yield status

    def _level(self) -> tuple[os.stat_result, list[str]]:
        return os.fstat(self.directory), sorted(os.listdir(self.directory), reverse=True)

    def _descend(self) -> bool:
        try:
            self._enter(self.name)
        except FileNotFoundError:
            return False
        return True

    def _enter(self, name: str) -> None:
        entered = os.open(name, _READ_DIRECTORY, dir_fd=self.directory)
        os.close(self.directory)
        self.directory = entered

    def __enter__(self) -> "Walk":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.directory)


def own_entry(path: str) -> str:
    """The path of an entry that is to be moved or removed. A final slash does not lead through a link."""
    entry = path.rstrip("/")
    if os.path.basename(entry) in ("", ".", ".."):
        raise FileFailure("INVALID_PATH", "the path must end with a name, and not be /, . or ..", path)
    if entry != path:
        os.stat(path)
    if os.path.ismount(entry):
        raise FileFailure("INVALID_PATH", "it is a mount point; only what is in it can go", path)
    return entry


def remove(path: str, *, recursive: bool) -> None:
    path = own_entry(path)
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return
    if recursive:
        with Walk(path) as walk:
            try:
                for status in walk.steps(children_first=True):
                    _remove_entry(walk, status)
            except OSError as error:
                raise FileFailure.of(error, os.path.join(path, walk.path)) from None
    os.rmdir(path)


def _remove_entry(walk: Walk, status: os.stat_result) -> None:
    try:
        (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(walk.name, dir_fd=walk.directory)
    except FileNotFoundError:
        pass
