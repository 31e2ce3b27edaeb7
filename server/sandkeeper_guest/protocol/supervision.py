"""The ops by which a server supervises a sandbox. `sandkeeper_guest.ops` handles them."""

from __future__ import annotations

from sandkeeper_guest.protocol.op import Op, Struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    from sandkeeper_guest.protocol.values import Count, Detail, Int32, Time

    class HealthCheck(TypedDict):
        http_path: str | None
        tcp_port: int | None
        command: tuple[str, ...]
        interval: float
        timeout: float
        failure_threshold: int

    class Built(TypedDict):
        env: dict[str, str]
        user: str
        workdir: str


class Health(Struct):
    healthy: bool
    detail: Detail = ""
    time: Time  # When it was checked.


class MainExit(Struct):
    exit_code: Int32  # As in a shell: 128 plus the signal, and 126 or 127 for a command that did not start.
    signal: Int32 = 0
    detail: Detail = ""
    time: Time


class GuestStatus(Struct):
    idle_seconds: Time  # Zero while work is under way.
    followers: Count  # Log followers and idle terminals.
    draining: bool
    drains: Count = 0  # It rises with each drain and shutdown.
    health: Health  # With the failure threshold applied. Once the main command has exited, it is unhealthy.
    main_exit: MainExit | None  # None while it runs, when there is none, and when a shutdown ended it.
    clock: Time = 0  # The guest's monotonic clock.


class LogProgress(Struct):
    after: Count | None = None
    skipped_to: Count | None = None
    time: Time = 0


class Configure(Op[GuestStatus], name="guest.configure"):
    sandbox_uid: str
    instance_id: str
    generation: int
    env: dict[str, str]
    user: str
    workdir: str
    main_command: tuple[str, ...]
    port: int | None
    health_check: HealthCheck | None
    secret_env: dict[str, str]
    proxy: bool
    users: bool
    sudo: bool = False
    memory_bytes: int = 0  # The sandbox's limit, if it has one.
    proxy_reaches_loopback: bool = False
    authorities: str = ""  # Certificates, in PEM, for programs to trust beside their usual ones.
    public_roots: str = ""  # The usual ones, for an image that has none.
    inherits: bool = False  # A fork or a restore keeps its snapshot's shells. A body is its packed history.
    collecting: bool = False  # The instance is only to be read, so no service starts.
    built: Built | None = None  # What the build that made the files set, in place of the image's settings.
    building: bool = False  # It runs a build's steps, so the guest adds nothing to its files unasked.


class GetStatus(Op[GuestStatus], name="guest.status"): ...


class WaitReady(Op[GuestStatus], name="guest.wait_ready"): ...


class CheckHealth(Op[Health], name="guest.check_health"): ...


class Drain(Op[GuestStatus], name="guest.drain"):
    if_idle_for: float | None


class Undrain(Op[None], name="guest.undrain"):
    if_drains: int | None = None  # Do nothing if `drains` has moved on from this.


class Shutdown(Op[GuestStatus], name="guest.shutdown"):
    grace: float


class SaveShells(Op[None], name="guest.save_shells"):
    """Bring the shells' saved states up to date, for a snapshot."""


class PackHistory(Op[None], name="guest.pack_history"):
    """After a shutdown. Its messages' bodies together are the pack that `sandkeeper_guest.history` makes."""


class ReadLog(Op[None], name="log.read"):
    """Messages have a `LogProgress`, and records as their body. The first says where the answer begins."""

    after: int | None
    tail: int | None
    follow: bool


class AppendLog(Op[None], name="log.append"):
    lines: list[str]


class ReadOutbox(Op[None], name="outbox.read"):
    """The body of each message is one or more notices."""

    after: int
    follow: bool


class Acknowledge(Op[None], name="outbox.acknowledge"):
    position: int
