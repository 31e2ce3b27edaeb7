"""The images that sandboxes begin with: pulled once, and copied if snapshots would miss files."""

import asyncio
import io
import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from aiodocker import DockerError

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.docker.containers import scratch_container
from sandkeeper_server.providers.docker.engine import NOT_FOUND, Engine, classified, tolerating
from sandkeeper_server.providers.docker.names import DEFAULTS_LABEL, DEPLOYMENT_LABEL, Names
from sandkeeper_server.providers.images import logins, references
from sandkeeper_server.providers.images.empty import EMPTY_TAR
from sandkeeper_server.providers.images.shared_pulls import Report, SharedPulls
from sandkeeper_server.tasks import OwnedTasks

_REFUSALS = (401, 403, NOT_FOUND)
_RETRY_PAUSES = (0.25, 1.0)
_PROGRESS_INTERVAL = 5.0


@dataclass(frozen=True)
class ImageDefaults:
    env: dict[str, str]
    user: str
    workdir: str

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        env = dict(entry.split("=", 1) for entry in config.get("Env") or () if "=" in entry)
        return cls(env, config.get("User") or "", config.get("WorkingDir") or "")

    def to_label(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Image:
    id: str
    defaults: ImageDefaults


class Images:
    def __init__(self, engine: Engine, names: Names, tasks: OwnedTasks) -> None:
        self._engine = engine
        self._names = names
        self._pulls: SharedPulls[Image] = SharedPulls(tasks)
        self._flattening = asyncio.Lock()

    async def get(self, reference: str, deadline: Deadline, report: Report = lambda _: None) -> Image:
        return await self._pulls.join(reference, lambda tell: self._fetch(reference, tell), deadline, report)

    async def of_snapshot(self, reference: str) -> Image:
        found = await self._inspect(reference)
        if found is None:
            raise ProviderError(
                Reason.FILES_LOST, "the snapshot's image has been removed from the Docker engine"
            )
        return Image(found["Id"], ImageDefaults(**json.loads(found["Config"]["Labels"][DEFAULTS_LABEL])))

    async def _fetch(self, reference: str, report: Report) -> Image:
        with classified():
            if reference == references.SCRATCH:
                return Image(await self._empty(), ImageDefaults.of({}))
            found = await self._inspect(reference)
            if found is None:
                await self._pull(reference, report)
                found = await self._inspect(reference)
            config = (found or {}).get("Config") or {}
            # A snapshot holds one tenant's files, so it must not be usable as an image.
            if found is None or DEPLOYMENT_LABEL in (config.get("Labels") or {}):
                raise references.not_found(reference, "no such image")
            image = found["Id"]
            if config.get("Volumes"):
                image = await self._without_volumes(image, report)
            return Image(image, ImageDefaults.of(config))

    async def _inspect(self, reference: str) -> dict[str, Any] | None:
        with tolerating(NOT_FOUND):
            return await self._engine.client.images.inspect(reference)
        return None

    async def _pull(self, reference: str, report: Report) -> None:
        """Retries are few, because the engine reports a missing login just like an outage."""
        for pause in _RETRY_PAUSES:
            try:
                return await self._pull_once(reference, report)
            except DockerError as error:
                report(error.message)
            await asyncio.sleep(pause)
        return await self._pull_once(reference, report)

    async def _pull_once(self, reference: str, report: Report) -> None:
        report(f"pulling {reference}")
        login = await logins.credentials(reference)
        clock, next_progress = asyncio.get_running_loop().time, 0.0
        try:
            async for step in self._engine.client.images.pull(
                references.qualified(reference), auth=login, stream=True
            ):
                detail = step.get("progressDetail") or {}
                line = ": ".join(step[part] for part in ("id", "status") if step.get(part))
                if not detail.get("current"):
                    report(line)
                elif clock() >= next_progress:
                    next_progress = clock() + _PROGRESS_INTERVAL
                    report(f"{line} {detail['current'] / 1e6:.1f} of {detail.get('total', 0) / 1e6:.1f} MB")
        except DockerError as error:
            if error.status in _REFUSALS:
                raise references.not_found(reference, error.message) from error
            raise

    async def _empty(self) -> str:
        name = self._names.flattened(references.SCRATCH)
        if await self._inspect(name) is None:
            label = f"LABEL {self._names.label_filter}"
            await self._engine.import_archive(io.BytesIO(EMPTY_TAR), name, label)
        return name

    async def _without_volumes(self, image_id: str, report: Report) -> str:
        """A commit leaves out what is under an image's VOLUMEs, and they cannot be switched off.

        So such an image is copied, once, into one that has the same files and no settings.
        """
        name = self._names.flattened(image_id)
        async with self._flattening:
            if await self._inspect(name) is None:
                report("copying the image without its VOLUME declarations, so that snapshots keep every file")
                async with scratch_container(self._engine, self._names, "flatten", image_id) as source:
                    await self._engine.import_files_of(source.id, name, f"LABEL {self._names.label_filter}")
        return name
