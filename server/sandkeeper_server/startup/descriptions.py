"""The help text of each setting, which is the docstring under its field.

Pydantic can read these, but only as each class is defined, which would slow every start.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from itertools import pairwise

from pydantic import BaseModel

from sandkeeper_server.units import SettingsGroup


def descriptions(model: type[BaseModel]) -> dict[str, str]:
    groups = (group for group in reversed(model.__mro__) if issubclass(group, SettingsGroup))
    found = dict(docstring for group in groups for docstring in _docstrings(group))
    return {name: field.description or found.get(name, "") for name, field in model.model_fields.items()}


def _docstrings(group: type) -> Iterator[tuple[str, str]]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(group))).body
    except (OSError, TypeError, SyntaxError):
        return  # A plug-in may have made the class in code, or come without its source.
    for statements in pairwise(ast.iter_child_nodes(definition)):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                yield name, inspect.cleandoc(text)
