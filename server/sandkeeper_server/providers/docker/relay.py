"""A link through `docker exec`, for an engine on another host or a runtime that passes no sockets."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import aiodocker
import aiohttp
from aiodocker.stream import Stream

from sandkeeper_server.providers import guest_bundle
from sandkeeper_server.providers.docker.engine import Engine
from sandkeeper_server.providers.runtime import packed

# Not under /run, which scripts clear out.
LISTEN = "/dev/.sandkeeper/guest.sock"

_ARGV = [*packed.loader_argv(), *guest_bundle.relay_argv(packed.PYTHON, packed.BUNDLE, LISTEN)]
_STDOUT = 1


class RelayStream:
    """A `ByteStream`. The relay is a process in the container, and exits when its stdin closes."""

    def __init__(self, client: aiodocker.Docker, stream: Stream) -> None:
        self._client = client
        self._stream = stream

    @classmethod
    async def open(cls, engine: Engine, container: str) -> Self:
        client = engine.new_client()
        try:
            relay = await client.containers.container(container).exec(_ARGV, stdin=True, stderr=False)
            return cls(client, await relay.start(detach=False).__aenter__())
        except BaseException:
            await client.close()
            raise

    async def read(self) -> bytes:
        with _as_os_errors():
            while (message := await self._stream.read_out()) is not None:
                if message.stream == _STDOUT and message.data:
                    return message.data
        return b""

    async def write(self, data: bytes) -> None:
        with _as_os_errors():
            await self._stream.write_in(data)

    async def close(self) -> None:
        with suppress(OSError), _as_os_errors():
            await self._stream.close()
        await self._client.close()


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    # aiodocker asserts that the connection is still there.
    except (aiodocker.DockerError, aiohttp.ClientError, AssertionError, RuntimeError) as error:
        raise ConnectionResetError("the relay's connection has ended") from error
