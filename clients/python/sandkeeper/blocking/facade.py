"""Turns an asyncio method into a blocking one that keeps its parameters, types and docstring."""

import functools
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar

from sandkeeper._wire.transport import run_blocking

P = ParamSpec("P")
T = TypeVar("T")
Wrapped = TypeVar("Wrapped")
Core = TypeVar("Core")
Core_co = TypeVar("Core_co", covariant=True)


class Facade(Generic[Core_co]):
    def __init__(self, core: Core_co) -> None:
        self._core = core

    def __repr__(self) -> str:
        return repr(self._core)


def blocking(
    method: Callable[Concatenate[Core, P], Awaitable[T]],
) -> Callable[Concatenate[Facade[Core], P], T]:
    return returning(method, run_blocking)


def handle(
    method: Callable[Concatenate[Core, P], Awaitable[T]], wrap: Callable[[T], Wrapped]
) -> Callable[Concatenate[Facade[Core], P], Wrapped]:
    return returning(method, lambda step: wrap(run_blocking(step)))


def handles(
    method: Callable[Concatenate[Core, P], Awaitable[list[T]]], wrap: Callable[[T], Wrapped]
) -> Callable[Concatenate[Facade[Core], P], list[Wrapped]]:
    return returning(method, lambda step: [wrap(core) for core in run_blocking(step)])


def block(
    method: Callable[Concatenate[Core, P], AbstractAsyncContextManager[T]], wrap: Callable[[T], Wrapped]
) -> Callable[Concatenate[Facade[Core], P], AbstractContextManager[Wrapped, None]]:
    return returning(method, lambda manager: _Block(manager, wrap))


def returning(
    method: Callable[Concatenate[Core, P], T], convert: Callable[[T], Wrapped]
) -> Callable[Concatenate[Facade[Core], P], Wrapped]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> Wrapped:
        try:
            started = method(self._core, *args, **kwargs)
        except TypeError as error:
            # For wrong arguments Python names the asyncio class, which the caller never used.
            error.args = (
                str(error).replace(method.__qualname__, f"{type(self).__name__}.{method.__name__}"),
            )
            raise
        return convert(started)

    return call


class _Block(AbstractContextManager[Wrapped, None]):
    def __init__(self, manager: AbstractAsyncContextManager[T], wrap: Callable[[T], Wrapped]) -> None:
        self._manager = manager
        self._wrap = wrap

    def __enter__(self) -> Wrapped:
        return self._wrap(run_blocking(self._manager.__aenter__()))

    def __exit__(self, *exception: Any) -> None:
        run_blocking(self._manager.__aexit__(*exception))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a block has no {name!r}; enter it with `with ... as`, or use create_sandbox or create_session"
        )
