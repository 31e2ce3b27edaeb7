"""Puts the guest, and a Python for it, into any registry image, without running anything in that image.

Modal's `add_python` would overwrite the image's own /usr/local, and needs a recent glibc. Instead, Python is
copied from an image of its own with its C library, and started through that library's loader. Snapshots hold
these paths, so they must never change.

A snapshot also holds the guest that its sandbox was created with. The current guest is therefore mounted
beside it whenever an instance starts from a snapshot, which needs no build and copies none of its files.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import modal

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason
from sandkeeper_server.providers import guest_bundle
from sandkeeper_server.providers.images.references import qualified, registry_name
from sandkeeper_server.providers.modal import inside
from sandkeeper_server.providers.modal.account import Account
from sandkeeper_server.providers.modal.failures import classified
from sandkeeper_server.providers.modal.relay import LONGEST_SILENCE
from sandkeeper_server.providers.modal.settings import ModalSettings

_PYTHON_HOME = f"{inside.RUNTIME}/python"
_LIBRARIES = f"{inside.RUNTIME}/lib"
_PYTHON = f"{_PYTHON_HOME}/bin/python3"
_LOADER = [f"{_LIBRARIES}/ld-linux-x86-64.so.2", "--library-path", f"{_PYTHON_HOME}/lib:{_LIBRARIES}"]
_RUN_PYTHON = [*_LOADER, _PYTHON, "-I", "-S"]

RELAY_ARGV = [
    *_LOADER,
    *guest_bundle.relay_argv(_PYTHON, f"{inside.RUNTIME}/guest", inside.SOCKET, silence=LONGEST_SILENCE),
]
USAGE_ARGV = [*_RUN_PYTHON, f"{inside.RUNTIME}/inside.py", "usage"]

_REMEMBERED_IMAGES = 256


@dataclass(frozen=True)
class Bootable:
    image: modal.Image
    argv: list[str]


class Images:
    def __init__(self, account: Account, settings: ModalSettings, directory: Path) -> None:
        self._account = account
        self._settings = settings
        self._directory = directory
        self._built: dict[str, Bootable] = {}
        self._bundling = threading.Lock()

    async def build(
        self, reference: str, deadline: Deadline, report: Callable[[str], None] | None = None
    ) -> Bootable:
        """Modal caches each layer, and callers that ask for the same one at once join one build."""
        reference = reference or self._settings.modal_default_image
        if image := self._built.get(reference):
            return image
        if report:
            report(f"building {reference} on Modal")
        with classified():
            async with deadline.phase("image"):
                bundle = await self._bundle()
                image = await self._bootable(self._define(reference), bundle, inside.RUNTIME, copy=True)
        self._built[reference] = image
        if len(self._built) > _REMEMBERED_IMAGES:
            del self._built[next(iter(self._built))]
        return image

    async def restore(self, snapshot: str, deadline: Deadline) -> Bootable:
        with classified(not_found=Reason.FILES_LOST):
            async with deadline.phase("image"):
                bundle = await self._bundle()
                image = modal.Image.from_id(snapshot, self._account.client)
                # Named for its content, so that files of two versions are never mixed.
                return await self._bootable(image, bundle, f"{inside.RUNTIME}/{bundle.name}", copy=False)

    async def delete(self, snapshot: str, deadline: Deadline) -> None:
        with classified(), suppress(modal.exception.NotFoundError):
            async with deadline.phase("snapshot"):
                await modal.Image.objects.delete.aio(snapshot, client=self._account.client)

    async def _bundle(self) -> Path:
        """Modal has its own copies of earlier guests, so only the current one is kept."""

        def build() -> Path:
            with self._bundling:
                bundle = guest_bundle.build(self._directory)
                guest_bundle.remove_bundles(self._directory, keep={bundle.name})
                return bundle

        return await asyncio.to_thread(build)

    def _define(self, reference: str) -> modal.Image:
        runtime = self._settings.modal_runtime_image
        return modal.Image.from_registry(reference, self._login(reference)).dockerfile_commands(
            f"COPY --from={runtime} /usr/local {_PYTHON_HOME}",
            f"COPY --from={runtime} /usr/lib/x86_64-linux-gnu {_LIBRARIES}",
            "ENTRYPOINT []",
            ignore=[],
        )

    async def _bootable(self, image: modal.Image, bundle: Path, directory: str, *, copy: bool) -> Bootable:
        """The image with the guest in `directory`: copied into a new image, or mounted at the start."""
        guest, entry = f"{directory}/guest", f"{directory}/inside.py"
        image = image.add_local_dir(bundle, guest, copy=copy).add_local_file(
            inside.__file__, entry, copy=copy
        )
        guest_argv = guest_bundle.guest_argv(_PYTHON, guest, listen=inside.LISTEN_FD, inherit=True)
        argv = [*_RUN_PYTHON, entry, "boot", *_LOADER, *guest_argv]
        return Bootable(await image.build.aio(self._account.app), argv)

    def _login(self, reference: str) -> modal.Secret | None:
        """Callers choose the image, so a login goes only to the registry that it is for."""
        registry = registry_name(qualified(reference))
        for entry in self._settings.modal_registry_secrets:
            host, _, secret = entry.partition("=")
            if registry_name(host) == registry:
                return modal.Secret.from_name(secret, client=self._account.client)
        return None
