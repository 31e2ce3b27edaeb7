"""Imports the guest's modules from one file of bytecode, in half the time that a search of the path takes.

`guest_bundle` writes the file: the length of an index, the index of each module's place, then their code. Its
name has the Python version in it. Another version finds no such file, and imports the sources.
"""

import marshal
import sys
from _frozen_importlib import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

FILE_NAME = f"{sys.implementation.cache_tag}.pack"
LENGTH_BYTES = 4


class _Importer:
    def __init__(self, path: str) -> None:
        self._path = path
        with open(path, "rb") as file:
            index = file.read(int.from_bytes(file.read(LENGTH_BYTES)))
        self._start = LENGTH_BYTES + len(index)
        self._places: dict[str, tuple[int, int, bool]] = marshal.loads(index)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._places:
            return None
        return ModuleSpec(name, self, is_package=self._places[name][2])  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        # Opened each time: the guest's children close its descriptors, and may still import.
        offset, size, _ = self._places[module.__name__]
        with open(self._path, "rb", buffering=0) as file:
            file.seek(self._start + offset)
            code = marshal.loads(file.read(size))
        exec(code, vars(module))


def use(bundle: str) -> None:
    try:
        sys.meta_path.insert(0, _Importer(f"{bundle}/{FILE_NAME}"))
    except FileNotFoundError:
        return
    # What remains to be found is mostly extension modules, whose directory comes last.
    sys.path.reverse()
