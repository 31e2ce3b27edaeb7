"""The names and labels that mark a deployment's objects in an engine. They must never change."""

import re
from dataclasses import dataclass

from sandkeeper_server.providers.contract import Instance

DEPLOYMENT_LABEL = "sandkeeper.deployment"
SANDBOX_LABEL = "sandkeeper.sandbox"
DEFAULTS_LABEL = "sandkeeper.defaults"
"""The first image's ENV, USER and WORKDIR as JSON. A snapshot inherits it, for its forks."""
LINK_LABEL = "sandkeeper.link"
DISK_LABEL = "sandkeeper.disk-bytes"
WRITES_LABEL = "sandkeeper.writes"
"""The volumes that a container may write, as JSON: each one's id and size, by its name in the engine."""
SNAPSHOT_LABEL = "sandkeeper.snapshot"
SERVER_LABEL = "sandkeeper.server"
"""On a scratch container: which replica is using it."""


@dataclass(frozen=True)
class Names:
    deployment: str
    server: str = ""
    """Tells this server from its replicas, and stays the same when it restarts."""

    @property
    def prefix(self) -> str:
        return f"sandkeeper-{self.deployment}"

    @property
    def label_filter(self) -> str:
        return f"{DEPLOYMENT_LABEL}={self.deployment}"

    def container(self, instance: Instance) -> str:
        """A sandbox keeps one container, whose labels cannot change, so each wake renames it."""
        return f"{self.prefix}-{instance.sandbox_uid}-{instance.instance_id}"

    def instance(self, container_name: str) -> Instance | None:
        """The name decides, since anybody's container can inherit our labels from a committed image."""
        match = re.fullmatch(rf"/{self.prefix}-([0-9a-f]{{32}})-([0-9a-f]{{32}})", container_name)
        return Instance(*match.groups()) if match else None

    def snapshot(self, snapshot_uid: str) -> str:
        return f"{self.prefix}-snapshot:{snapshot_uid}"

    def deleted_snapshot(self, snapshot_uid: str) -> str:
        """Its tag from its deletion until nothing uses it."""
        return f"{self.prefix}-deleted:{snapshot_uid}"

    def snapshot_uid(self, tag: str) -> str | None:
        """Podman puts a registry in front."""
        match = re.fullmatch(rf"(?:.*/)?{self.prefix}-snapshot:([0-9a-f]{{32}})", tag)
        return match[1] if match else None

    def flattened(self, image_id: str) -> str:
        return f"{self.prefix}-flat:{image_id.removeprefix('sha256:')}"

    def guest_volume(self, digest: str) -> str:
        return f"{self.prefix}-guest-{digest}"

    def volume(self, volume_uid: str) -> str:
        return f"{self.prefix}-volume-{volume_uid}"

    def volume_uid(self, name: str) -> str | None:
        match = re.fullmatch(rf"{self.prefix}-volume-([0-9a-f]{{32}})", name)
        return match[1] if match else None

    def scratch_container(self, purpose: str) -> str:
        return f"{self.prefix}-scratch-{purpose}"
