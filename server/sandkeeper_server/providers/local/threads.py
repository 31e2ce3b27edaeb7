"""Blocking steps, kept off the event loop and out of the threads that the rest of the server shares."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from sandkeeper_server.tasks import outlast_cancellation

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Threads:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(8, "local")

    async def run(self, step: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """A step that has begun holds a cancellation back until it ends, so it never outlasts a lock."""
        submitted = self._pool.submit(step, *arguments)
        result = asyncio.wrap_future(submitted)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            if not submitted.cancel():
                await outlast_cancellation(result)
            raise

    def close(self) -> None:
        self._pool.shutdown(wait=False)
