"""A guest as its supervisor sees it. Every call may also fail with `LinkLost` or `DeadlineExceeded`."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Self

import certifi

from sandkeeper_guest.protocol import supervision as ops
from sandkeeper_guest.protocol.limits import MAX_HISTORY_BYTES
from sandkeeper_guest.protocol.supervision import GuestStatus, Health
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.link.link import Link, Stream
from sandkeeper_server.link.replies import GuestDraining, GuestOutdated, LinkLost
from sandkeeper_server.link.reports import (
    LogEntry,
    LogSource,
    Notice,
    log_entries,
    notices,
)
from sandkeeper_server.link.stream import ByteStream
from sandkeeper_server.spec import HealthCheck, SandboxSpec

MAX_LOG_TAIL = 10_000
LOG_GAP = "the log outran this reader; some lines are missing here"
_LOG_BATCH_ENTRIES = 500
# Twice the size of the outbox, which is larger than the log.
_MAX_READ_BYTES = 8 << 20
_OLD_SAVE_DELAY = 0.6
"""A guest that cannot be asked to save its shells does so by itself within this time."""


@dataclass(frozen=True, kw_only=True)
class GuestConfig:
    sandbox_uid: str
    instance_id: str
    generation: int
    """Greater for each new instance of the sandbox."""
    spec: SandboxSpec
    secret_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    proxy: bool = False
    """Whether commands get the variables that point to the egress proxy."""
    users: bool = False
    """Whether the provider has more than one user."""
    memory_bytes: int = 0
    """The instance's memory limit, or 0 if it has none."""
    proxy_reaches_loopback: bool = False
    """The operator has opened part of 127.0.0.0/8, so programs must not keep all of that from the proxy."""
    authorities: str = ""
    """Certificates, in PEM, for programs to trust while the proxy is on."""
    inherits: bool = False
    """The files are fresh from a snapshot whose sessions and services are to be kept."""
    history: bytes = field(default=b"", repr=False)
    """From `pack_history`, for a restored instance."""
    collecting: bool = False
    """The instance is only to be read, so its services stay down."""
    built: "ops.Built | None" = None
    """The ENV, USER and WORKDIR of the build that made its files."""
    building: bool = False


class Guest:
    def __init__(self, link: Link, instance_id: str) -> None:
        self.link = link
        self.instance_id = instance_id

    @classmethod
    async def connect(cls, stream: ByteStream, instance_id: str, deadline: Deadline) -> Self:
        """Takes over `stream`, and closes it on failure."""
        return cls(await Link.connect(stream, deadline), instance_id)

    @property
    def takes_authorities(self) -> bool:
        return self.link.has_feature("guest.configure:authorities")

    async def configure(self, config: GuestConfig, deadline: Deadline) -> GuestStatus:
        """The first call starts the main command; until then, other calls raise `GuestDraining`.

        Later calls change only the secrets and the proxy. A spec that does not fit the sandbox's files is
        USER_NOT_FOUND or INVALID_ARGUMENT.
        """
        spec, check = config.spec, config.spec.health_check
        op = ops.Configure(
            sandbox_uid=config.sandbox_uid,
            instance_id=config.instance_id,
            generation=config.generation,
            env=dict(spec.env),
            user=spec.user,
            workdir=spec.workdir,
            main_command=spec.main_command,
            port=spec.port,
            health_check=None if check is None else _health_check(check),
            secret_env=dict(config.secret_env),
            proxy=config.proxy,
            users=config.users,
            memory_bytes=config.memory_bytes,
        )
        if not self.link.supports(op):
            del op.memory_bytes  # An older guest has fixed bounds.
        if config.proxy and config.proxy_reaches_loopback:
            op.proxy_reaches_loopback = True
            if not self.link.supports(op):
                del op.proxy_reaches_loopback  # An older guest keeps only 127.0.0.1 from the proxy.
        if config.proxy and config.authorities and self.takes_authorities:
            op.authorities, op.public_roots = config.authorities, await asyncio.to_thread(_public_roots)
        if config.built:
            op.built = config.built
        if config.building:
            op.building = True
        if spec.sudo:
            op.sudo = True
        if config.inherits:
            op.inherits = True
        if config.collecting:
            op.collecting = True
        return await self._report(op, deadline, config.history)

    async def wait_ready(self, deadline: Deadline) -> GuestStatus:
        """Wait for the first passed health check. START_FAILED if the main command has ended by then."""
        status = await self.link.call(ops.WaitReady(), deadline, phase="health")
        if status.main_exit is not None:
            metadata = {"exit_code": str(status.main_exit.exit_code)}
            raise SandkeeperError(Reason.START_FAILED, status.main_exit.detail, metadata=metadata)
        if status.draining and not status.health.healthy:
            raise GuestDraining
        return status

    async def status(self, deadline: Deadline) -> GuestStatus:
        """The heartbeat. It is not activity."""
        return await self._report(ops.GetStatus(), deadline)

    async def check_health(self, deadline: Deadline) -> Health:
        """Run the health check now, whatever the periodic ones say."""
        return await self.link.call(ops.CheckHealth(), deadline, phase="health")

    async def drain(self, if_idle_for: float | None, deadline: Deadline) -> GuestStatus:
        """Refuse new work from now on: always, or only if idle for that long. `draining` is the answer."""
        return await self.link.call(ops.Drain(if_idle_for=if_idle_for), deadline)

    async def undrain(self, deadline: Deadline, *, seen: GuestStatus | None = None) -> None:
        """Take work again. After a shutdown, this runs the main command again.

        It does nothing if there has been a drain since the status `seen`, though an older guest cannot tell.
        """
        op = ops.Undrain()
        if seen is not None and self.link.has_feature("guest.undrain:if_drains"):
            op.if_drains = seen.drains
        await self.link.call(op, deadline)

    async def shutdown(self, grace: float, deadline: Deadline) -> GuestStatus:
        """Drain, end every process (SIGTERM, then SIGKILL) and save state. The log and outbox stay open."""
        return await self.link.call(ops.Shutdown(grace=grace), deadline, phase="terminate")

    async def save_shells(self, deadline: Deadline) -> None:
        """Returns once the files have the state that each session's last script left."""
        try:
            await self.link.call(ops.SaveShells(), deadline)
        except GuestOutdated:
            await asyncio.sleep(min(_OLD_SAVE_DELAY, deadline.remaining()))

    async def pack_history(self, deadline: Deadline) -> bytes:
        """The log and the command records, for the instance that follows a restore."""
        with self.link.open(ops.PackHistory(), deadline) as stream:
            return b"".join([piece async for piece in _bounded_batches(stream, MAX_HISTORY_BYTES)])

    async def read_outbox(self, after: int, deadline: Deadline) -> list[Notice]:
        """The notices past `after` that are there now."""
        found: list[Notice] = []
        with self.link.open(ops.ReadOutbox(after=after, follow=False), deadline) as stream:
            async for batch in _bounded_batches(stream):
                found += notices(batch, found[-1].position if found else after)
        return found

    async def follow_outbox(self, after: int) -> AsyncGenerator[list[Notice]]:
        """Batches of notices in rising order, until the link is lost. Each stays until it is acknowledged."""
        with self.link.open(ops.ReadOutbox(after=after, follow=True), Deadline.after(math.inf)) as stream:
            while message := await stream.receive():
                # The guest sends each notice at once. All that came during the last commit share the next.
                batch: list[Notice] = []
                for part in (message, *stream.receive_waiting()):
                    batch += notices(part.body, batch[-1].position if batch else after)
                if batch:
                    after = batch[-1].position
                    yield batch
        raise LinkLost("the guest ended its outbox")

    async def acknowledge(self, position: int, deadline: Deadline) -> None:
        await self.link.call(ops.Acknowledge(position=position), deadline)

    async def read_log(
        self, deadline: Deadline, *, tail: int = MAX_LOG_TAIL, after: int | None = None
    ) -> list[LogEntry]:
        """The last `tail` entries, at most `MAX_LOG_TAIL`, of those past `after`."""
        entries: deque[LogEntry] = deque(maxlen=min(tail, MAX_LOG_TAIL))
        with self.link.open(ops.ReadLog(after=after, tail=entries.maxlen, follow=False), deadline) as stream:
            after = (await stream.accepted()).parse(ops.LogProgress).after or 0
            async for batch in _bounded_batches(stream):
                found = list(islice(log_entries(batch, after), MAX_LOG_TAIL))
                entries += found
                after = found[-1].position if found else after
        return list(entries)

    async def follow_log(
        self, deadline: Deadline, *, after: int | None = None, tail: int | None = None, follow: bool = True
    ) -> AsyncGenerator[list[LogEntry]]:
        """Batches of the entries past `after`, or of the last `tail`, or of all; then of new ones.

        CURSOR_EXPIRED if, without `tail`, entries past `after` are gone already. A reader that falls behind
        later gets a line from the service in place of what it missed.
        """
        with self.link.open(ops.ReadLog(after=after, tail=tail, follow=follow), deadline) as stream:
            position = (await stream.accepted()).parse(ops.LogProgress).after or 0
            while message := await stream.receive():
                progress = message.parse(ops.LogProgress)
                if progress.skipped_to is not None:
                    position = progress.skipped_to
                    yield [LogEntry(position, progress.time, LogSource.SERVICE, "stderr", "", LOG_GAP)]
                entries = log_entries(message.body, position)
                while batch := list(islice(entries, _LOG_BATCH_ENTRIES)):
                    position = batch[-1].position
                    yield batch
                    # One message can hold 250,000 short lines.
                    await asyncio.sleep(0)

    async def append_log(self, lines: Sequence[str] | str, deadline: Deadline) -> None:
        """Write lines to the log as the service."""
        await self.link.call(
            ops.AppendLog(lines=[lines] if isinstance(lines, str) else list(lines)), deadline
        )

    @property
    def closed(self) -> bool:
        return self.link.closed

    async def close(self) -> None:
        """Calls in progress fail with `LinkLost`, and their commands go on."""
        await self.link.close()

    async def wait_closed(self) -> None:
        await self.link.wait_closed()

    async def _report(
        self, op: ops.Configure | ops.GetStatus, deadline: Deadline, body: bytes = b""
    ) -> GuestStatus:
        asked_at = asyncio.get_running_loop().time()
        status = await self.link.call(op, deadline, body=body)
        self.link.note_clock(status.clock, asked_at)
        return status


def _health_check(check: HealthCheck) -> "ops.HealthCheck":
    return {
        "http_path": check.http_path,
        "tcp_port": check.tcp_port,
        "command": check.command,
        "interval": check.interval,
        "timeout": check.timeout,
        "failure_threshold": check.failure_threshold,
    }


async def _bounded_batches(stream: Stream[None], limit: int = _MAX_READ_BYTES) -> AsyncGenerator[bytes]:
    total = 0
    while message := await stream.receive():
        total += len(message.body)
        if total > limit:
            raise LinkLost("the guest sent more records than it can hold")
        yield message.body
        await asyncio.sleep(0)


@cache
def _public_roots() -> str:
    return certifi.contents()
