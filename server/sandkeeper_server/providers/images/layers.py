"""Makes and deletes layers, each in a child process that is root only in a user namespace."""

import asyncio
import errno
import json
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar
from weakref import WeakValueDictionary

from sandkeeper_server.providers.images.directory import LayerSize, StoreDirectory, try_lock
from sandkeeper_server.providers.images.manifests import BadImage
from sandkeeper_server.providers.images.settings import ImageSettings
from sandkeeper_server.tasks import outlast_cancellation

T = TypeVar("T")

_ENTRY = (
    f"import sys; sys.path += sys.argv[2:]; from {__package__}.worker.main import main; main(sys.argv[1])"
)
_AT_ONCE = 4
_LOCK_POLL_SECONDS = 0.05


class Layers:
    def __init__(self, directory: StoreDirectory, settings: ImageSettings, reserve: int) -> None:
        self._directory = directory
        self._settings = settings
        self._reserve = reserve
        self._unpacking = asyncio.Semaphore(_AT_ONCE)
        self._fetching: WeakValueDictionary[tuple[Path, str], asyncio.Lock] = WeakValueDictionary()

    def turn_to_fetch(self, layer: Path, blob: str) -> asyncio.Lock:
        """Pulls share a download only if `blob`, its registry and digest, is the same for both.

        Any manifest can claim to have a layer, and its registry could then keep the others waiting.
        """
        return self._fetching.setdefault((layer, blob), asyncio.Lock())

    def require_room(self, size: int) -> None:
        disk = os.statvfs(self._directory.path)
        if disk.f_bavail * disk.f_frsize - size < self._reserve:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async def unpack(self, blob: IO[bytes], diff_id: str, layers: Sequence[Path], lock: IO[bytes]) -> None:
        """Make the last of `layers`, over the others. The child shares `lock`, in case it outlives us."""
        *lower, layer = layers
        async with self._unpacking:
            below = await asyncio.to_thread(self._directory.size, lower)
            draft = await _uninterrupted(lambda: self._directory.new_draft(layer))
            job = {
                "blob": blob.fileno(),
                "diff_id": diff_id,
                "lower": [str(each) for each in lower],
                "max_bytes": self._settings.local_image_max_size - below.bytes,
                "max_entries": self._settings.local_image_max_entries - below.entries,
                "reserve": self._reserve,
            }
            size = LayerSize(**await self._run(draft, job, [blob.fileno(), lock.fileno()]))
            await _uninterrupted(lambda: self._directory.finish_draft(layer, size))

    async def empty_trash(self) -> None:
        async with locked(self._directory.path / "trash.lock"):
            for tree in await asyncio.to_thread(self._directory.trash):
                with suppress(OSError):
                    await asyncio.to_thread(tree.rmdir)
                    continue
                await self._run(tree, None)
                await asyncio.to_thread(tree.rmdir)

    async def _run(self, tree: Path, unpack: dict[str, Any] | None, files: Sequence[int] = ()) -> Any:
        """Unpack into the tree, or else empty it. A cancellation kills the child, as does our own death."""
        owner = self._directory.owner
        job = {"tree": str(tree), "id_map": owner.argument, "many_ids": owner.many, "unpack": unpack}
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        children: list[subprocess.Popen[bytes]] = []
        try:
            with theirs:
                await _uninterrupted(lambda: children.append(_spawn(json.dumps(job), theirs, files)))
            output = await reader.read()
        finally:
            writer.close()
            for child in children:
                child.kill()
                await _uninterrupted(child.wait)
        return _result(output)


@asynccontextmanager
async def locked(path: Path) -> AsyncIterator[IO[bytes]]:
    """Excludes other tasks and other processes."""
    with await asyncio.to_thread(path.open, "ab") as lock:
        while not try_lock(lock):  # noqa: ASYNC110
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        yield lock


async def _uninterrupted(step: Callable[[], T]) -> T:
    """Runs it in a thread. A cancellation waits for it, so it outlasts no lock or descriptor that it uses."""
    result = asyncio.get_running_loop().run_in_executor(None, step)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        await outlast_cancellation(result)
        raise


def _spawn(job: str, link: socket.socket, files: Sequence[int]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-B", "-X", "utf8", "-c", _ENTRY, job, *map(os.path.abspath, sys.path)],
        stdin=link.fileno(),
        stdout=link.fileno(),
        stderr=link.fileno(),
        pass_fds=files,
        env={"PATH": os.environ.get("PATH", os.defpath)}
        | {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
        start_new_session=True,
    )


def _result(output: bytes) -> Any:
    try:
        reply = json.loads(output.splitlines()[-1])
    except (IndexError, ValueError):
        said = output[-300:].decode(errors="replace").strip() or "it was killed"
        raise OSError(errno.EIO, f"the process that handles layers failed: {said}") from None
    if "refused" in reply:
        raise BadImage(reply["refused"])
    if "errno" in reply:
        raise OSError(reply["errno"], os.strerror(reply["errno"]))
    return reply
