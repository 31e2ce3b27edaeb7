"""Looking up host names that others chose, and so can make as slow as they like."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from aiohappyeyeballs import AddrInfoType

if TYPE_CHECKING:
    from aiohttp.abc import AbstractResolver, ResolveResult
else:
    # aiohttp is slow to import, and asks of a resolver only that it has the methods.
    AbstractResolver, ResolveResult = object, dict

Resolver = Callable[[str, int], Sequence[AddrInfoType]]
"""Blocks, and answers as `getaddrinfo` does."""

_THREADS = 32


def system_resolver(host: str, port: int) -> Sequence[AddrInfoType]:
    return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)


class Lookups(AbstractResolver):
    """It has threads of its own. uvloop's `getaddrinfo` has two, for the whole server."""

    def __init__(self, resolver: Resolver = system_resolver) -> None:
        self._resolver = resolver
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="lookup")

    async def find(self, host: str, port: int) -> Sequence[AddrInfoType]:
        return await asyncio.wrap_future(self._threads.submit(self._resolver, host, port))

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_UNSPEC) -> list[ResolveResult]:
        """As `find`, for aiohttp."""
        return [
            ResolveResult(
                hostname=host, host=found[4][0], port=port, family=found[0], proto=found[2], flags=0
            )
            for found in await self.find(host, port)
        ]

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
