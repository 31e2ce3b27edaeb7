"""The local provider's settings."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from sandkeeper_server.providers.contract import LeastResources
from sandkeeper_server.providers.id_map import ID_COUNT
from sandkeeper_server.providers.images.settings import ImageSettings
from sandkeeper_server.units import Bytes

LEAST = LeastResources(disk_bytes=16 << 20)

_SYSTEM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")


def split_root(entry: str) -> tuple[str, Path]:
    """The tenant and the directory of an entry of `host_mount_roots`."""
    tenant, _, path = ("default", "", entry) if entry.startswith(("/", "~")) else entry.partition(":")
    root = Path(os.path.expanduser(path.strip()))
    if not tenant.strip() or not root.is_absolute():
        raise ValueError(f"{entry!r} is not an absolute PATH, or TENANT:PATH")
    return tenant.strip(), root


def _checked_root(entry: str) -> str:
    split_root(entry)
    return entry


class LocalSettings(ImageSettings):
    local_enabled: bool = True
    """Offer sandboxes on this host."""
    local_root: bool | None = None
    """Give sandboxes root and users where the host allows. Unset, it is on in a new data directory."""
    local_id_range: int | None = Field(default=None, ge=ID_COUNT, le=2**32 - 2 - ID_COUNT)
    """The first of the 65,536 host ids that sandboxes get. Unset, a free or granted range is picked."""
    local_launcher: Literal["auto", "bubblewrap"] = "auto"
    """With "bubblewrap", each guest is a new program, not a fork: slower, and with no root or images."""
    local_pool: int = Field(default=2, ge=0, le=64)
    """Guests to keep launched for the default machine, and for each image and snapshot in recent use."""
    local_bubblewrap: str = "bwrap"
    """The bubblewrap program, version 0.8 or later, for hosts that let nothing else make namespaces."""
    local_tool_directories: list[Path] = Field(default=list(map(Path, _SYSTEM_DIRECTORIES)))
    """The host's directories that sandboxes see and cannot change. Those that do not exist are left out."""
    local_etc_entries: list[str] = Field(default=[])
    """More of the host's /etc to copy into sandboxes, as patterns such as pip.conf."""
    local_uid: int = Field(default=65531, gt=0, lt=2**32 - 1)
    """The host uid and gid of sandboxes' default user when the server is root. Nothing else may use it."""
    local_overlays: bool = True
    """Fork snapshots with overlays where the host allows it, rather than by copying."""
    local_cgroup: Path | None = None
    """A delegated cgroup v2 directory, with no processes of its own, to keep sandboxes in."""
    local_default_memory: Bytes = Field(default=Bytes(4 << 30), ge=LEAST.memory_bytes)
    """The memory limit of a sandbox that names none, where cgroups can enforce it."""
    local_default_cpus: float | None = Field(default=None, ge=LEAST.cpus, allow_inf_nan=False)
    """The CPU limit of a sandbox that names none. Unset, busy sandboxes get equal shares."""
    local_default_processes: int = Field(default=1024, gt=0)
    """The limit on processes and threads of a sandbox that names none."""
    local_default_disk: Bytes = Field(default=Bytes(10 << 30), ge=LEAST.disk_bytes)
    """The disk limit of a sandbox that names none."""
    local_disk_reserve: Bytes = Bytes(512 << 20)
    """Space kept free for the database: below it, no files are copied and growing sandboxes are stopped."""
    host_mount_roots: list[Annotated[str, AfterValidator(_checked_root)]] = Field(default=[])
    """Sandboxes may mount the host's directories under these: PATH for the default tenant, or TENANT:PATH."""
