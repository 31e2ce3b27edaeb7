"""One pull: from a reference to the image's documents, and from those to unpacked layers."""

import asyncio
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from sandkeeper_server.providers.images import manifests
from sandkeeper_server.providers.images.directory import Image
from sandkeeper_server.providers.images.empty import EmptyImage
from sandkeeper_server.providers.images.failures import NotFound
from sandkeeper_server.providers.images.layers import Layers, locked
from sandkeeper_server.providers.images.manifests import BadImage, Config, Defaults, Descriptor, Manifest
from sandkeeper_server.providers.images.shared_pulls import Report

if TYPE_CHECKING:
    from sandkeeper_server.providers.images.registry import Repository

_MAX_NESTED_INDEXES = 3
_DOWNLOADS_AT_ONCE = 3
_PROGRESS_SECONDS = 5

Source: TypeAlias = "Repository | EmptyImage"


@dataclass(frozen=True)
class Plan:
    image: Image
    blobs: Sequence[Descriptor]
    diff_ids: Sequence[str]


async def plan(repository: Source, tag_or_digest: str, layers: Path, max_bytes: int) -> Plan:
    digest, manifest = await _manifest_for_this_host(repository, tag_or_digest)
    if manifest.config is None or manifest.config.media_type not in manifests.CONFIG_MEDIA_TYPES:
        raise BadImage("it is not a container image in the OCI format or Docker's schema 2")
    blobs = manifest.layers or []
    if not 0 < len(blobs) <= manifests.MAX_LAYERS:
        raise BadImage(f"it has {len(blobs)} layers, and must have from 1 to {manifests.MAX_LAYERS}")
    if sum(blob.size for blob in blobs) > max_bytes:
        raise BadImage("it is larger than local_image_max_size")
    config = await asyncio.to_thread(manifests.parse, Config, await repository.config(manifest.config))
    if not config.runs_here:
        raise NotFound(f"it is for {config}, and this host is linux/{manifests.ARCHITECTURE}")
    diff_ids, defaults = config.rootfs.diff_ids, config.config or Defaults()
    if len(diff_ids) != len(blobs):
        raise BadImage("its manifest and its config have different numbers of layers")
    image = Image(
        digest,
        tuple(layers / name for name in manifests.layer_names(diff_ids)),
        env=dict(entry.split("=", 1) for entry in defaults.env or () if entry.find("=") > 0),
        user=defaults.user or "",
        workdir=defaults.workdir or "",
    )
    return Plan(image, blobs, diff_ids)


async def _manifest_for_this_host(repository: Source, name: str) -> tuple[str, Manifest]:
    for _ in range(_MAX_NESTED_INDEXES + 1):
        content = await repository.manifest(name)
        manifest = await asyncio.to_thread(manifests.parse, Manifest, content)
        if manifest.manifests is None:
            return manifests.digest_of(content), manifest
        if (entry := manifest.for_this_host()) is None:
            others = ", ".join(sorted({str(each.platform) for each in manifest.manifests})) or "none"
            raise NotFound(f"it has no image for linux/{manifests.ARCHITECTURE}, only: {others}")
        name = entry.digest
    raise BadImage("its indexes are nested too deeply")


async def fetch_layers(plan: Plan, registry: str, repository: Source, layers: Layers, report: Report) -> None:
    """Layers are unpacked in order, each once its digest is checked, while later ones are downloaded."""
    downloads, now = asyncio.Semaphore(_DOWNLOADS_AT_ONCE), asyncio.get_running_loop().time
    paths = plan.image.layers

    async def fetch(index: int) -> None:
        blob, title = plan.blobs[index], f"layer {index + 1} of {len(paths)}"
        next_progress = now() + _PROGRESS_SECONDS

        def progress(size: int) -> None:
            nonlocal next_progress
            if now() >= next_progress:
                next_progress = now() + _PROGRESS_SECONDS
                report(f"{title}: {size / 1e6:.1f} of {blob.size / 1e6:.1f} MB")

        async def is_here() -> bool:
            if found := await asyncio.to_thread(paths[index].is_dir):
                report(f"{title}: already here")
            return found

        async with layers.turn_to_fetch(paths[index], f"{registry}@{blob.digest}"):
            if await is_here():
                return
            # The file has no name, so a crash leaves nothing of it.
            with await asyncio.to_thread(lambda: tempfile.TemporaryFile(dir=paths[0].parent)) as file:
                async with downloads:
                    await asyncio.to_thread(layers.require_room, blob.size)
                    report(f"{title}: downloading {blob.size / 1e6:.1f} MB")
                    await repository.download(blob, file, progress)
                await asyncio.gather(*tasks[:index])
                async with locked(paths[index].with_suffix(".lock")) as lock:
                    if not await is_here():
                        report(f"{title}: unpacking")
                        await layers.unpack(file, plan.diff_ids[index], paths[: index + 1], lock)

    tasks = [asyncio.create_task(fetch(index)) for index in range(len(paths))]
    try:
        for task in tasks:
            await task
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
