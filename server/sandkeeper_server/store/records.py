"""What is stored about sandboxes, snapshots and volumes. Records are JSON, so fields are only ever added."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from sandkeeper_server.spec import ProviderVolume, SandboxSpec


class State(StrEnum):
    STOPPED = "stopped"
    STARTING = "starting"
    RUNNING = "running"
    UNHEALTHY = "unhealthy"
    STOPPING = "stopping"
    FAILED = "failed"

    @property
    def active(self) -> bool:
        """An instance may exist, and one server owns it."""
        return self not in (State.STOPPED, State.FAILED)

    @property
    def up(self) -> bool:
        """The guest takes work."""
        return self in (State.RUNNING, State.UNHEALTHY)


class Files(StrEnum):
    """Where a sandbox's latest files are."""

    BASE = "base"
    """In its base snapshot. Without one, it has no files yet."""
    PROVIDER = "provider"
    """In its instance, or where its last instance left them."""
    LOST = "lost"


@dataclass(frozen=True, slots=True)
class SavedFiles:
    """A snapshot at a provider. It is deleted there once no sandbox and no snapshot record names it."""

    snapshot_uid: str
    reference: str
    expire_time: float | None = None


@dataclass(frozen=True, slots=True)
class Defaults:
    """The ENV, USER and WORKDIR that a build left. They stand in for the image's, under a spec's own."""

    env: Mapping[str, str] = field(default_factory=dict)
    user: str = ""
    workdir: str = ""


@dataclass(frozen=True, slots=True)
class Breaker:
    failures: int = 0
    last_failure_time: float = 0


@dataclass(frozen=True, slots=True)
class Failure:
    """Why the last start or stop failed, so that callers on any replica get the same error."""

    reason: str
    """The name of a `Reason`."""
    message: str
    transient: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Restore:
    restore_id: str
    snapshot_id: str
    defaults: Defaults | None = None
    """The snapshot's."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StopOrder:
    """All that another server needs to finish a stop."""

    grace: float = 0
    gone: bool = False
    """The provider has said that the instance is dead."""
    while_starting: bool = False
    """The stop interrupted a start, so the instance may yet appear at its provider."""
    restart: bool = False
    """The restart policy starts the sandbox again."""
    wake: bool = False
    """A caller has asked for a start meanwhile."""
    restore: Restore | None = None
    """The files are then replaced by those of the sandbox's base."""
    collected: bool = False
    """For a restore: the guest has handed over its last notices and its history."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxRecord:
    uid: str
    tenant: str
    sandbox_id: str
    version: int = 0
    """Counts the commits to this record."""
    fingerprint: str = ""
    """A hash of the spec and labels of the request that created it."""
    sealed_secrets_digest: str = field(default="", repr=False)
    """A hash of that request's secrets, sealed by the vault. Updates leave it. Old records have none."""
    spec: SandboxSpec
    labels: Mapping[str, str] = field(default_factory=dict)
    sealed_secrets: str = field(default="", repr=False)
    """See `sandbox_secrets.py`."""
    ports: Mapping[int, str] = field(default_factory=dict, repr=False)
    """The token of each exposed port."""

    create_time: float
    created_by: str = ""
    expire_time: float | None = None
    idle_destroy_time: float | None = None
    """When its idle action destroys it. Set only while it is down, since a guest times its own idleness."""
    claims: Mapping[str, float] = field(default_factory=dict)
    """By server, when to destroy the sandbox if its create goes unanswered. See `lifecycle.claims`."""
    wanted: bool = False
    """No claim may be put back, since a call at any replica may have been answered. False proves nothing."""
    throwaway: bool = False
    """It lives for one call, and using it leaves the claim in place."""
    building: bool = False
    """A throwaway one in which a build's steps run."""

    host: str = ""
    """The only server that can reach it, if its provider is bound to a host."""
    owner: str = ""
    """The server that starts, supervises and stops its instance, while it is active."""

    state: State = State.STOPPED
    reason: str = ""
    message: str = ""
    traceparent: str = ""
    """Of the call that caused the transition under way."""
    actor: str = ""
    """Whose call that was."""
    waker: str = ""
    """Who asked for the start that is to follow a stop."""
    stop: StopOrder | None = None
    failure: Failure | None = None

    instance_id: str = ""
    generation: int = 0
    """Counts its instances."""
    pid: int | None = None
    start_time: float = 0
    """When the instance became ready."""
    lifetime_end: float | None = None
    outbox_position: int = 0
    """The last of the guest's notices that is in the journal."""
    outbox_is_gapless: bool = False
    """Whether the next notice must follow that one directly. The first release left some uncounted."""
    notices_left: bool = False
    """An instance ended before its last notices were collected, so they are in the sandbox's files."""
    drained_until: float = 0
    """Until then its owner leaves the guest drained, for another replica that is destroying it."""
    egress_connected: tuple[str, ...] = ()
    """With `egress_refused`, digests of what is in the journal already. See `lifecycle.rules.contacts`."""
    egress_refused: tuple[str, ...] = ()
    last_exit: Mapping[str, Any] | None = None
    last_activity_time: float | None = None
    last_health_check_time: float | None = None

    breaker: Breaker = Breaker()
    restart_time: float | None = None
    restart_count: int = 0
    restart_streak: int = 0
    """Restarts since the last healthy run."""

    files: Files = Files.BASE
    base: SavedFiles | None = None
    inherits: bool = False
    """It is a fork or was restored, and has not started since. That start keeps the snapshot's sessions."""
    restores: tuple[tuple[str, str], ...] = ()
    """The restore id and the snapshot id of its latest restores, for retries."""
    defaults: Defaults | None = None
    """Those of the snapshot that its files came from. Its own snapshots keep them."""
    volumes: Mapping[str, ProviderVolume] = field(default_factory=dict)
    """Those that its spec's mounts name, by id. They never change."""

    @property
    def provider(self) -> str:
        return self.spec.provider

    @property
    def claim_time(self) -> float | None:
        return max(self.claims.values(), default=None)

    @property
    def due_time(self) -> float | None:
        """The earliest of its stored timers."""
        times = (self.expire_time, self.claim_time, self.idle_destroy_time, self.restart_time)
        return min((time for time in times if time is not None), default=None)


@dataclass(frozen=True, slots=True, kw_only=True)
class SnapshotRecord:
    uid: str
    tenant: str
    snapshot_id: str
    sandbox_id: str
    provider: str
    image: str = ""
    host: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    create_time: float
    files: SavedFiles
    defaults: Defaults | None = None
    size_bytes: int = 0
    """What it added at its provider, or 0 if that is not known."""
    build_key: str = ""
    """A hash of all that went into it, if a build made it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class VolumeRecord:
    uid: str
    tenant: str
    volume_id: str
    fingerprint: str
    """A hash of the request that created it."""
    provider: str
    host: str = ""
    size_bytes: int
    labels: Mapping[str, str] = field(default_factory=dict)
    create_time: float
