"""Guests that are launched before anyone asks for them. `pool.py` decides how many there are.

A pooled guest is a fork that has its namespaces, its cgroup and its mounts, and waits for its second plan. It
has run no program, and it ends by itself if the server dies.

`pool/NAME/cgroup` names the guest's cgroup. It is written before that is made, and stays until that is gone
or is in an instance's record. So the next server can clear away what a crash left, even if its own cgroups
lie elsewhere.
"""

import asyncio
import errno
import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from sandkeeper_server.providers.local import guest_files
from sandkeeper_server.providers.local.cgroups import Cgroup
from sandkeeper_server.providers.local.forks import Fork, Forks
from sandkeeper_server.providers.local.host import Host
from sandkeeper_server.providers.local.image_stores import ImageStores
from sandkeeper_server.providers.local.launch import Launch, lower_directories
from sandkeeper_server.providers.local.limits import Limits
from sandkeeper_server.providers.local.processes import Process, end_all_with_argument
from sandkeeper_server.providers.local.storage import Origin, RootFiles
from sandkeeper_server.providers.local.sudo import PackedPython
from sandkeeper_server.providers.local.threads import Threads
from sandkeeper_server.providers.local.trees import Trees
from sandkeeper_server.providers.local.unmounts import Unmounts

_EXIT_SECONDS = 2
_CGROUP = TypeAdapter(Cgroup)
_CGROUP_FILE = "cgroup"


@dataclass(frozen=True)
class Kind:
    """All that a pooled guest has already, and cannot change for the sandbox that takes it."""

    tenant: str = ""
    """Empty for the host's tools alone, which are nobody's."""
    image: str = ""
    """A digest."""
    snapshot: str | None = None
    sudo: bool = False
    """In an image, it takes a mount."""
    processes: int | None = None
    """The limit, where no cgroup enforces it and so the user namespace does."""


@dataclass
class PooledGuest:
    name: str
    directory: Path
    """It is to become the sandbox's."""
    fork: Fork
    stamp: Sequence[int]
    """Of the host's tools or of the image, from before they were mounted."""
    is_handed_over: bool = False

    @property
    def process(self) -> Process | None:
        return self.fork.process

    @property
    def cgroup(self) -> Cgroup:
        return self.fork.launch.cgroup

    def hand_over(self, label: str, arguments: Sequence[str], limits: Limits) -> None:
        """Call it once a sandbox has the directory, and an instance's record has the rest. It blocks."""
        with closing(self.fork):
            self.directory.with_name(_CGROUP_FILE).unlink()
            self.directory.parent.rmdir()
            self.is_handed_over = True
            self.cgroup.limit(limits)
            self.fork.become_guest(replace(self.fork.launch, label=label, arguments=arguments, limits=limits))


@dataclass
class PooledGuests:
    _host: Host
    _images: ImageStores
    _packed_python: PackedPython
    _default_limits: Limits
    _require_room: Callable[[], None]
    _threads: Threads
    _trees: Trees
    _unmounts: Unmounts

    async def launch(self, kind: Kind) -> PooledGuest:
        """After a cancellation, what it made is left for `clear_all`."""
        name, forks = uuid.uuid4().hex, list[Fork]()
        try:
            return await self._threads.run(self._launch, kind, name, forks)
        except BaseException as error:
            for fork in forks:
                fork.close()
            if isinstance(error, Exception):
                await self._clear(name)
            raise

    def _launch(self, kind: Kind, name: str, forks: list[Fork]) -> PooledGuest:
        host, directory = self._host, self._host.storage.pool / name / "sandbox"
        assert isinstance(host.launcher, Forks)
        if kind.snapshot:
            root = host.storage.snapshot_under(directory / "files", kind.snapshot)
        else:
            root = RootFiles(directory / "files", origin=Origin(kind.image, host.ids.current.many))
        ids = host.ids_for(root.origin)
        image = self._images.of(ids).get(root.origin.image) if root.origin.image else None
        runtime = self._packed_python.directory() if image and kind.sudo else None
        limits = replace(self._default_limits, processes=kind.processes or self._default_limits.processes)
        layers, cgroup = lower_directories(image), host.cgroup_for(name)
        stamp = self._stamp(layers)
        self._require_room()
        root.top.mkdir(parents=True)
        directory.with_name(_CGROUP_FILE).write_bytes(_CGROUP.dump_json(cgroup))
        cgroup.create(limits=None)
        with guest_files.made_in(directory) as descriptors:
            launch = Launch(_label(name), (), root, layers, ids, limits, cgroup, *descriptors, runtime)
            forks.append(fork := host.launcher.fork(launch))
        if not (fork.confirm_step() and fork.confirm_step()):
            raise OSError(errno.EIO, (directory / "output").read_text(errors="replace").strip())
        return PooledGuest(name, directory, fork, stamp)

    def is_fresh(self, guest: PooledGuest) -> bool:
        """Whether it is still what a cold start would give. It blocks."""
        return guest.fork.is_waiting() and guest.stamp == self._stamp(guest.fork.launch.image_layers)

    def _stamp(self, image_layers: Sequence[str] | None) -> list[int]:
        if image_layers is None:
            return self._host.view.tools_stamp()
        # An image that is pruned and pulled again has the same paths. A mount keeps its inodes from reuse.
        return [os.stat(layer).st_ino for layer in image_layers if os.path.exists(layer)]

    async def remove(self, guest: PooledGuest) -> None:
        with self._unmounts.put_off(guest.name, guest.process):
            guest.fork.close()
            if guest.process:
                guest.process.kill()
                await guest.process.ended()
        await self._clear(guest.name)

    async def clear_all(self) -> None:
        """Remove what a crash or a cancellation left. No pooled guest may be in use."""
        for name in await self._threads.run(os.listdir, self._host.storage.pool):
            await self._clear(name)

    async def _clear(self, name: str) -> None:
        cgroup = await self._threads.run(self._cgroup_of, name)
        while not await self._threads.run(cgroup.remove):
            await self._threads.run(end_all_with_argument, _label(name), _EXIT_SECONDS)
            await asyncio.sleep(0.01)
        await self._trees.remove(self._host.storage.pool / name)

    def _cgroup_of(self, name: str) -> Cgroup:
        try:
            return _CGROUP.validate_json((self._host.storage.pool / name / _CGROUP_FILE).read_bytes())
        except (FileNotFoundError, ValidationError):
            return Cgroup({})


def _label(name: str) -> str:
    return f"-Xsandkeeper=pool/{name}"
