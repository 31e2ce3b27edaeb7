"""How an op is declared. To mypy these classes are dataclasses, which the guest cannot afford to import."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform

    R = TypeVar("R")

    @dataclass_transform(kw_only_default=True)
    class Struct:
        """A JSON object with declared fields. A field that was not given is not sent, and has its default."""

    class _Replying(Struct, Generic[R]): ...
else:
    R = None
    Struct = type(sys.implementation)  # This is `types.SimpleNamespace`.

    class _Replying(Struct):
        __class_getitem__ = classmethod(type(list[int]))  # And this is `types.GenericAlias`.
        __repr__ = object.__repr__  # Arguments can be secret.


HANDLERS: dict[str, tuple[type[Op[Any]], Callable[..., Awaitable[Any]]]] = {}
"""By the op's name, for the handlers whose modules have been imported."""


class Op(_Replying[R]):
    """A request. A subclass gives the op's name and the type of its reply. Its fields are the arguments."""

    op_name: ClassVar[str]

    def __init_subclass__(cls, name: str = "") -> None:
        cls.op_name = name

    @classmethod
    def handler(cls, function: Callable[[Any, Any, Self], Awaitable[R | tuple[R, bytes]]]) -> None:
        """Decorates the guest's `async def (guest, call, op)`, which returns the reply and perhaps a body."""
        HANDLERS[cls.op_name] = cls, function

    def reply(self, value: R) -> R:
        """Has mypy check a reply that is made outside the handler."""
        return value
