"""The connection to a Docker engine, and what its failures mean."""

import base64
import json
import platform
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiodocker
import aiohttp
from aiodocker.containers import DockerContainer
from aiodocker.jsonstream import json_stream_stream

from sandkeeper_server.errors import Reason
from sandkeeper_server.providers.contract import ProviderError

NOT_FOUND = 404
CONFLICT = 409
FAILED = 500
_UNREACHABLE = 900  # aiodocker's own status.
_TRANSIENT = (CONFLICT, 408, 429, 502, 503, 504, _UNREACHABLE)
_GO_SYMLINK = 1 << 27
# Docker names a machine as the kernel does, and Podman as Go does.
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


@contextmanager
def classified() -> Iterator[None]:
    """Status 500 counts as permanent: the engine uses it for anything that it tried and could not do."""
    try:
        yield
    except aiodocker.DockerError as error:
        reason = Reason.PROVIDER_UNAVAILABLE if error.status in _TRANSIENT else Reason.PROVIDER_FAILED
        raise ProviderError(reason, f"Docker: {error.message[:1000]}") from error
    except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
        message = f"the connection to the Docker engine broke ({type(error).__name__})"
        raise ProviderError(Reason.PROVIDER_UNAVAILABLE, message) from error


@contextmanager
def tolerating(*statuses: int) -> Iterator[None]:
    try:
        yield
    except aiodocker.DockerError as error:
        if error.status not in statuses:
            raise


@dataclass(frozen=True)
class EngineFacts:
    on_this_host: bool
    """Whether it shares the server's files and processes, unlike a remote engine or one in a VM."""
    default_runtime: str
    remaps_users: bool
    cpus: int
    limits_cpu: bool
    limits_memory: bool
    limits_processes: bool


class Engine:
    """Calls raise aiodocker's errors; the provider wraps them in `classified`."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._client: aiodocker.Docker | None = None
        self._facts: EngineFacts | None = None

    @property
    def client(self) -> aiodocker.Docker:
        # Made on first use, because it needs the event loop.
        if self._client is None:
            self._client = self.new_client()
        return self._client

    def new_client(self) -> aiodocker.Docker:
        """For a long-lived connection. A client has only 100, and other calls would wait for a free one."""
        return aiodocker.Docker(self._host, api_version=self._client.api_version if self._client else "auto")

    def container(self, name: str) -> DockerContainer:
        return self.client.containers.container(name)

    async def inspect(self, name: str, *, size: bool = False) -> dict[str, Any] | None:
        with tolerating(NOT_FOUND):
            return await self.container(name).show(size=size)
        return None

    async def facts(self) -> EngineFacts:
        if self._facts is None:
            info = await self.client.system.info()
            machine = _MACHINES.get(info["Architecture"], info["Architecture"])
            if (info["OSType"], machine) != ("linux", platform.machine()):
                raise ProviderError(
                    Reason.PROVIDER_FAILED,
                    f"the Docker engine runs {info['OSType']}/{info['Architecture']}, where this server's "
                    f"Python (linux/{platform.machine()}) cannot run the guest; use a matching engine",
                )
            self._facts = EngineFacts(
                on_this_host=self._host.startswith("unix://") and info["Name"] == socket.gethostname(),
                default_runtime=info.get("DefaultRuntime", ""),
                remaps_users="name=userns" in (info.get("SecurityOptions") or ()),
                cpus=info["NCPU"],
                limits_cpu=bool(info.get("CpuCfsQuota")),
                limits_memory=bool(info.get("MemoryLimit")),
                limits_processes=bool(info.get("PidsLimit")),
            )
        return self._facts

    # aiodocker has no public method for the rest.

    async def file_size(self, name: str, path: str) -> int:
        """Of a file in a container, or 0 if it is not there."""
        return int((await self._file_status(name, path)).get("size", 0))

    async def is_link(self, name: str, path: str) -> bool:
        return bool((await self._file_status(name, path)).get("mode", 0) & _GO_SYMLINK)

    async def _file_status(self, name: str, path: str) -> dict[str, Any]:
        # aiodocker parses the body of an error as JSON, and the answer to a HEAD has none.
        with tolerating(NOT_FOUND), suppress(json.JSONDecodeError):
            async with self.client._query(
                f"containers/{name}/archive", "HEAD", params={"path": path}
            ) as head:
                status = base64.urlsafe_b64decode(head.headers["X-Docker-Container-Path-Stat"])
                return dict(json.loads(status))
        return {}

    async def measure_volumes(self) -> list[dict[str, Any]]:
        """All that the engine has, with their `UsageData`. Docker before 23 measures its containers too."""
        usage = await self.client._query_json("system/df", params={"type": "volume"})
        return list(usage.get("Volumes") or ())

    async def stats(self, name: str) -> dict[str, Any]:
        """One sample at once. Without `one-shot` the engine takes two, a second apart."""
        params = {"stream": "false", "one-shot": "true"}
        async with self.client._query(f"containers/{name}/stats", params=params) as response:
            sample: dict[str, Any] = await response.json(content_type=None)  # Podman names no type.
        return sample

    async def import_files_of(self, container: str, image: str, changes: str) -> None:
        """Make an image of a container's files alone, streamed through this process."""
        async with self.client._query(f"containers/{container}/export") as files, files:
            await self.import_archive(files.content, image, changes)

    async def import_archive(self, tar: object, image: str, changes: str) -> None:
        params = {"fromSrc": "-", "repo": image, "changes": changes}
        upload = self.client._query_chunked_post("images/create", params=params, data=tar)
        async with upload as progress, progress:
            async for _ in json_stream_stream(progress):
                pass

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()
