"""Images from registries, kept as the lower directories of overlays."""

import asyncio
import contextvars
import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason
from sandkeeper_server.net.lookups import Lookups
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.id_map import IdMap
from sandkeeper_server.providers.images import pulling, references
from sandkeeper_server.providers.images.directory import Image as Image
from sandkeeper_server.providers.images.directory import Lease, StoredImage, StoreDirectory
from sandkeeper_server.providers.images.empty import EmptyImage
from sandkeeper_server.providers.images.failures import Forbidden, NotFound, Unavailable
from sandkeeper_server.providers.images.layers import Layers
from sandkeeper_server.providers.images.manifests import BadImage
from sandkeeper_server.providers.images.references import Reference
from sandkeeper_server.providers.images.settings import ImageSettings
from sandkeeper_server.providers.images.shared_pulls import Report, SharedPulls
from sandkeeper_server.tasks import OwnedTasks

if TYPE_CHECKING:
    from sandkeeper_server.providers.images.registry import Repository

logger = logging.getLogger(__name__)

LOCATION = Path("local/images")
"""The store's place in the data directory."""
LEASE_SECONDS = 600
"""How long after `pull` returns an image no process prunes it. The caller takes a hold within this time."""
_TIDY_SECONDS = 60


class ImageStore:
    """Several processes may use one store. The methods that are not `async` block, and are thread-safe.

    A layer hides what is below it with whiteouts alone, never with an attribute. So the overlay may be
    mounted with or without `userxattr`.
    """

    def __init__(
        self,
        directory: Path,
        settings: ImageSettings,
        owner: IdMap,
        *,
        reserve: int = 0,
        clock: Clock | None = None,
        create: bool = True,
    ) -> None:
        """A pull fails with DISK_FULL rather than leave less than `reserve` bytes free."""
        self._directory = StoreDirectory(directory, owner)
        if create:
            self._directory.create()
        self._settings = settings
        self._clock = clock or Clock()
        self._layers = Layers(self._directory, settings, reserve)
        self._lookups = Lookups()
        self._tasks = OwnedTasks()
        self._pulls: SharedPulls[Image] = SharedPulls(self._tasks)
        self._leases: dict[str, tuple[Lease, float]] = {}
        self._tidying: asyncio.Task[None] | None = None

    def create(self) -> None:
        """Make its directory if need be, and mark it as the one that a server used last."""
        self._directory.create()

    @classmethod
    def found_in(cls, directory: Path, settings: ImageSettings, *, reserve: int = 0) -> list[Self]:
        """The stores that servers have made there, one for each owner. The latest comes first."""
        owners = StoreDirectory.owners_in(directory)
        return [cls(directory, settings, owner, reserve=reserve, create=False) for owner in owners]

    async def pull(
        self, reference: str, deadline: Deadline, report: Report = lambda _: None, *, refresh: bool = False
    ) -> Image:
        """A reference that is already here is not looked up again, unless `refresh` is set."""
        parsed = Reference.parse(reference)
        self.keep_tidy()
        with _classified(reference):
            if not refresh:
                async with deadline.phase("image", traced=False):
                    if image := await self._find(parsed):
                        return image
            return await self._pulls.join(
                str(parsed), lambda tell: self._pull(parsed, refresh, tell), deadline, report
            )

    def get(self, digest: str) -> Image:
        if image := self._directory.get(digest):
            return image
        raise _lost(digest)

    def hold(self, holder: str, digest: str) -> None:
        """Keep the image, across crashes, until `release`. A holder has one image: this replaces another."""
        if not self._directory.hold(holder, digest):
            raise _lost(digest)

    def release(self, holder: str) -> None:
        self._directory.release(holder)

    def stored(self) -> list[StoredImage]:
        """The most recently used comes first."""
        return self._directory.stored()

    async def prune(self, budget: int = 0) -> int:
        """Remove unused images, least recently used first, down to `budget`. Returns the bytes freed."""
        if not await asyncio.to_thread(self._directory.path.exists):
            return 0
        for digest, (lease, end) in list(self._leases.items()):
            if end <= self._clock.now():
                lease.close()
                del self._leases[digest]
        freed = await asyncio.to_thread(self._directory.prune, budget)
        await self._layers.empty_trash()
        return freed

    def keep_tidy(self) -> None:
        """Begin to apply `local_image_cache` in the background. It needs the event loop; `pull` calls it."""
        if self._tidying is None:
            self._tidying = contextvars.Context().run(self._tasks.spawn, self._tidy(), "image cache")

    async def close(self) -> None:
        await self._tasks.close()
        await self._lookups.close()
        while self._leases:
            self._leases.popitem()[1][0].close()

    async def _find(self, reference: Reference) -> Image | None:
        if found := await asyncio.to_thread(self._directory.find, str(reference)):
            return self._keep_for_a_while(*found)
        return None

    def _keep_for_a_while(self, image: Image, lease: Lease) -> Image:
        if earlier := self._leases.get(image.digest):
            earlier[0].close()
        self._leases[image.digest] = lease, self._clock.now() + LEASE_SECONDS
        return image

    async def _pull(self, reference: Reference, refresh: bool, report: Report) -> Image:
        # Another pull may have ended since the caller looked.
        if not refresh and (image := await self._find(reference)):
            return image
        if reference == Reference.parse(references.SCRATCH):
            return await self._fetch(reference, EmptyImage(), lambda _: None)
        report(f"pulling {reference}")
        with _classified(str(reference)):
            client = await asyncio.to_thread(_import_registry_client)
            async with client.open(reference, self._settings, self._lookups, report) as repository:
                image = await self._fetch(reference, repository, report)
        report(f"pulled {reference} as {image.digest}")
        return image

    async def _fetch(self, reference: Reference, repository: pulling.Source, report: Report) -> Image:
        directory, max_bytes = self._directory, self._settings.local_image_max_size
        plan = await pulling.plan(repository, reference.digest or reference.tag, directory.layers, max_bytes)
        lease = await asyncio.to_thread(directory.begin, plan.image)
        try:
            await pulling.fetch_layers(plan, reference.registry, repository, self._layers, report)
            await asyncio.to_thread(directory.tag, str(reference), plan.image.digest)
        except BaseException as error:
            lease.close()
            # The half-made layer may be large. After a cancellation, it waits for the next round.
            if isinstance(error, Exception):
                await self._apply_budget()
            raise
        return self._keep_for_a_while(plan.image, lease)

    async def _tidy(self) -> None:
        while True:
            await self._clock.sleep(_TIDY_SECONDS)
            await self._apply_budget()

    async def _apply_budget(self) -> None:
        try:
            await self.prune(self._settings.local_image_cache)
        except OSError as error:
            logger.warning("cannot remove unused image layers: %s", error)


def _import_registry_client() -> "type[Repository]":
    """It needs aiohttp, which would slow every start."""
    from sandkeeper_server.providers.images.registry import Repository

    return Repository


@contextmanager
def _classified(reference: str) -> Iterator[None]:
    def failure(reason: Reason, cause: object) -> ProviderError:
        message = f"spec.image: cannot pull {reference}: {str(cause)[:500]}"
        return ProviderError(reason, message, metadata={"field": "spec.image"})

    try:
        yield
    except NotFound as error:
        raise references.not_found(reference, str(error)) from None
    except Forbidden as error:
        raise failure(Reason.IMAGE_NOT_FOUND, error) from None
    except (BadImage, Unavailable) as error:
        raise failure(Reason.PROVIDER_FAILED, error) from None
    except OSError as error:
        reason = Reason.DISK_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else Reason.PROVIDER_FAILED
        raise failure(reason, error.strerror or error) from error


def _lost(digest: str) -> ProviderError:
    return ProviderError(Reason.FILES_LOST, f"the image {digest} has been removed from the data directory")
