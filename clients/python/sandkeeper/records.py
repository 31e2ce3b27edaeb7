"""What the server reports. Fields are named as in the protos; durations are seconds, times are in UTC."""

import base64
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, TypeAlias

from sandkeeper.results import CommandResult, StreamName

SandboxState: TypeAlias = Literal["stopped", "starting", "running", "unhealthy", "stopping", "failed"]
RestartPolicy: TypeAlias = Literal["never", "on_failure", "always"]
IdleAction: TypeAlias = Literal["stop", "destroy"]
NetworkMode: TypeAlias = Literal["none", "public", "allowlist"]
CommandState: TypeAlias = Literal["queued", "running", "finished"]
FileType: TypeAlias = Literal["file", "directory", "symlink", "other"]
LogSource: TypeAlias = Literal["main_command", "command", "service"]
DeliveryState: TypeAlias = Literal["pending", "delivered", "failed"]


@dataclass(frozen=True, kw_only=True)
class HealthCheck:
    """Set exactly one of `http_path` (on the sandbox's `port`), `tcp_port` and `command`."""

    http_path: str | None = None
    tcp_port: int | None = None
    command: tuple[str, ...] = ()
    interval: float | None = None
    timeout: float | None = None
    failure_threshold: int | None = None


@dataclass(frozen=True)
class Resources:
    """None is the provider's default."""

    cpus: float | None
    memory_bytes: int | None
    max_processes: int | None
    disk_bytes: int | None
    gpu: str | None


@dataclass(frozen=True)
class Network:
    mode: NetworkMode
    allowed_hosts: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Mount:
    """Shows a volume, or a directory of the server's host, at `path`. Set one of the first two."""

    volume_id: str = ""
    host_path: str = ""
    path: str
    read_only: bool = False
    allow_full: bool = False
    """Start even if the volume is over its limit, to delete files from it. In text, `:allow-full`."""


@dataclass(frozen=True)
class Credential:
    """A header that the server sets on HTTPS requests to one host. The sandbox never has its value."""

    host: str
    """With a port, if that is not 443. The sandbox's network must allow it."""
    header: str = "Authorization"
    value: str = field(default="", repr=False)
    """Empty in what the server returns."""

    @classmethod
    def bearer(cls, host: str, token: str) -> "Credential":
        if not isinstance(token, str) or not token.strip():
            raise ValueError("the token must be a string that is not empty")
        return cls(host, value=f"Bearer {token.strip()}")

    @classmethod
    def basic(cls, host: str, user: str, password: str) -> "Credential":
        """As git and package registries expect."""
        if not isinstance(user, str) or not isinstance(password, str):
            raise ValueError("the user and the password must be strings")
        if ":" in user:
            raise ValueError("the user has a colon, which would be taken for the start of the password")
        login = base64.b64encode(f"{user.strip()}:{password.strip()}".encode()).decode()
        return cls(host, value=f"Basic {login}")


@dataclass(frozen=True)
class SandboxSpec:
    provider: str
    image: str
    snapshot_id: str
    env: dict[str, str]
    user: str
    workdir: str
    main_command: tuple[str, ...]
    port: int | None
    health_check: HealthCheck | None
    restart_policy: RestartPolicy
    resources: Resources
    network: Network
    idle_timeout: float | None
    idle_action: IdleAction
    ttl: float | None
    sudo: bool = False
    mounts: tuple[Mount, ...] = ()
    credentials: tuple[Credential, ...] = ()


@dataclass(frozen=True)
class ExposedPort:
    port: int
    url: str


@dataclass(frozen=True)
class SandboxInfo:
    sandbox_id: str
    uid: str
    instance_id: str
    state: SandboxState
    state_reason: str
    state_message: str
    spec: SandboxSpec
    labels: dict[str, str]
    healthy: bool
    base_url: str
    ports: tuple[ExposedPort, ...]
    pid: int | None
    restart_count: int
    last_exit: CommandResult | None
    last_health_check_time: datetime | None
    create_time: datetime
    last_activity_time: datetime | None
    expire_time: datetime | None
    files_expire_time: datetime | None
    created_by: str = ""
    """The id of the API key that made it."""


@dataclass(frozen=True)
class Health:
    healthy: bool
    detail: str


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    memory_bytes: int
    disk_bytes: int
    processes: int


@dataclass(frozen=True)
class Snapshot:
    snapshot_id: str
    sandbox_id: str
    provider: str
    labels: dict[str, str]
    create_time: datetime
    expire_time: datetime | None
    env: dict[str, str] = field(default_factory=dict)
    """With `user` and `workdir`: what the build that its files come from set, and forks begin with."""
    user: str = ""
    workdir: str = ""


@dataclass(frozen=True)
class Volume:
    volume_id: str
    uid: str
    provider: str
    size_bytes: int
    """The limit, not what it holds."""
    labels: dict[str, str]
    create_time: datetime


@dataclass(frozen=True)
class SessionInfo:
    session_id: str
    cwd: str
    env: dict[str, str]
    user: str
    create_time: datetime


@dataclass(frozen=True)
class CommandInfo:
    command_id: str
    session_id: str
    instance_id: str
    state: CommandState
    summary: str
    create_time: datetime
    result: CommandResult | None
    output_bytes: int
    service: bool = False
    """It will be started again after the next wake."""


@dataclass(frozen=True)
class FileInfo:
    name: str
    path: str
    type: FileType
    size: int
    mode: int
    modify_time: datetime
    uid: int
    gid: int
    symlink_target: str


@dataclass(frozen=True)
class Edit:
    """Unless `replace_all` is set, `old_text` must occur exactly once."""

    old_text: str
    new_text: str
    replace_all: bool = False


@dataclass(frozen=True)
class EditResult:
    file: FileInfo
    replacements: int


@dataclass(frozen=True)
class SearchMatch:
    path: str
    line_number: int
    line: str


@dataclass(frozen=True)
class SearchResult:
    matches: tuple[SearchMatch, ...]
    truncated: bool
    timed_out: bool


@dataclass(frozen=True)
class FileChange:
    """`overflow` says that changes were missed, and has the watched path as it was given."""

    path: str
    kind: Literal["created", "modified", "removed", "overflow"]


@dataclass(frozen=True)
class LogEntry:
    time: datetime
    source: LogSource
    command_id: str
    stream: StreamName | None
    line: str
    cursor: str


@dataclass(frozen=True)
class EventData:
    instance_id: str
    session_id: str
    command_id: str
    result: CommandResult | None
    snapshot_id: str
    message: str
    volume_id: str = ""
    host: str = ""
    port: int | None = None


@dataclass(frozen=True)
class Event:
    event_id: str
    event_type: str
    sandbox_id: str
    uid: str
    timestamp: datetime
    trace_id: str
    reason: str
    labels: dict[str, str]
    cursor: str
    data: EventData
    actor: str = ""
    """The id of the API key whose call caused it. Empty when Sandkeeper acted by itself."""


@dataclass(frozen=True)
class Webhook:
    webhook_id: str
    url: str
    event_types: tuple[str, ...]
    labels: dict[str, str]
    create_time: datetime
    disabled: bool


@dataclass(frozen=True)
class NewWebhook(Webhook):
    secret: str = field(repr=False)
    """Verifies deliveries. No later call shows it."""


@dataclass(frozen=True)
class WebhookDelivery:
    webhook_id: str
    event_id: str
    state: DeliveryState
    attempts: int
    http_status: int | None
    error: str
    next_attempt_time: datetime | None


@dataclass(frozen=True)
class ProviderCapabilities:
    images: bool
    users: bool
    gpus: bool
    cpu_limit: bool
    memory_limit: bool
    process_limit: bool
    disk_limit: bool
    snapshots: bool
    copy_on_write_forks: bool
    network_modes: tuple[NetworkMode, ...]
    sudo: bool = False
    volumes: bool = False
    host_mounts: bool = False
    proxied_egress: bool = False


@dataclass(frozen=True)
class ProviderInfo:
    name: str
    capabilities: ProviderCapabilities
    is_default: bool


@dataclass(frozen=True)
class ServerLimits:
    max_request_bytes: int
    max_script_bytes: int
    max_argv_bytes: int
    max_output_bytes: int
    spool_bytes: int
    max_sessions: int
    max_queued_commands: int
    max_running_commands: int
    max_env_bytes: int
    max_labels: int
    max_edits: int = 0
    max_edit_file_bytes: int = 0
    max_pattern_bytes: int = 0
    max_forks: int = 0
    max_services: int = 0
    max_service_bytes: int = 0
    max_dockerfile_bytes: int = 0
    max_build_context_bytes: int = 0
    max_build_context_entries: int = 0
    max_mounts: int = 0


@dataclass(frozen=True)
class ServerInfo:
    version: str
    providers: tuple[ProviderInfo, ...]
    limits: ServerLimits
    read_only: bool = False
    """Whether the client's key may only read."""
