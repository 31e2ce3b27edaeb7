"""Coverage-guided fuzzing of the parsers that this project wrote. `make fuzz` runs it.

A module in `targets/` has `SEEDS`, a list of valid inputs; `TOKENS`, which the fuzzer splices into them; and
`check(data)`, which raises if the parser misbehaves, and otherwise returns whether it accepted the input.
"""

import importlib
import pkgutil
from pathlib import Path

TARGETS = [module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("targets"))])]


def load(name):
    return importlib.import_module(f"tests.fuzz.targets.{name}")
