import json
import re
from contextlib import closing

from tests.faults.processes import Held
from tests.faults.providers.base import Provider, entries
from tests.harness import docker_backend
from tests.harness.registry import running_registry

_OURS = "--filter=label=sandkeeper.deployment"
_SHARED_BY_ALL = r"-guest-|-flat +scratch "
"""The volume that holds the guest, and the empty image."""


class Docker(Provider):
    name = "docker"
    clients = 2

    def __init__(self, stack, directory, images):
        self._engine = stack.enter_context(docker_backend.running_engine(directory))
        registry = running_registry(
            directory, images.storage, tls=False, auth=None, beside=self._engine.beside
        )
        self.registry = stack.enter_context(registry).address
        self.image = f"{self.registry}/{images.BASE}"
        self.backend = docker_backend.backend_for(self._engine, self.image)

    @property
    def strikes(self):
        return [*super().strikes, self._stall_engine]

    def leftovers(self, data_dir):
        listings = {
            "container": ("ps", "--all"),
            "volume": ("volume", "ls"),
            "image": ("images", "--all", _OURS),
        }
        found = [
            f"Docker {kind} {line}"
            for kind, command in listings.items()
            for line in self._engine.docker(*command).splitlines()[1:]
            if not re.search(_SHARED_BY_ALL, line)
        ]
        return found + entries(data_dir / "docker/sockets")

    def description(self, sandbox):
        return json.dumps(self._container(sandbox))

    def find_guest(self, sandbox):
        container = self._container(sandbox)
        guest = container and Held.guest_in(container["Id"])
        # The container may have been started again meanwhile, under its next instance's name.
        if guest and not self._container(sandbox):
            guest.close()
            return None
        return guest

    def _container(self, sandbox):
        only = f"--filter=name={sandbox.instance_id}"
        for container_id in self._engine.docker("ps", "--quiet", only).split():
            for container in json.loads(self._engine.docker("inspect", container_id, check=False) or "[]"):
                return container
        return None

    def _stall_engine(self, injector):
        with (
            closing(Held(self._engine.process.pid)) as engine,
            injector.recording("stall engine"),
            engine.stopped(),
        ):
            injector.stall()
