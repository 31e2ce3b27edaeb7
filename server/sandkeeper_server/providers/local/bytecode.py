"""Bytecode for a standard library that has none cached, as in Python's Docker images.

A sandbox sees the library read-only, so each guest would otherwise compile all that it imports, every time.
"""

import hashlib
import os
import py_compile
import sys
from pathlib import Path

from sandkeeper_server.providers import guest_bundle, guest_imports
from sandkeeper_server.providers.local.view import BUNDLE, View

# One that every start needs, and one that a server might never have imported and so cached itself.
_SAMPLES = ("encodings/aliases.py", "tarfile.py")


def python_options(view: View) -> tuple[str, ...]:
    """What makes the guest's interpreter use the bytecode, which goes with its bundle. It blocks."""
    library = Path(os.__file__).resolve().parent
    if all(os.path.exists(library / guest_bundle.bytecode_path(Path(sample))) for sample in _SAMPLES):
        return ()

    def fill(directory: Path) -> None:
        # The interpreter then looks nowhere else, not even for the guest's own.
        sources = {BUNDLE / name: view.runtime[BUNDLE] / name for name in guest_bundle.BEFORE_THE_PACK}
        for file in guest_imports.standard_library_files():
            if file.suffix == ".py":
                sources[view.standard_library / file.resolve().relative_to(library)] = file
        for inside, file in sources.items():
            target = directory / inside.parent.relative_to("/") / guest_bundle.bytecode_path(inside).name
            py_compile.compile(str(file), str(target), str(inside), doraise=True)

    name = "bytecode-" + hashlib.sha256(f"{sys.version} {view.standard_library}".encode()).hexdigest()[:16]
    guest_bundle.publish(view.runtime[BUNDLE] / name, fill)
    return ("-X", f"pycache_prefix={BUNDLE / name}")
