"""An instance's log, written once for every provider: from its guest, or else from its boot output."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.link.replies import LinkLost
from sandkeeper_server.link.reports import LogEntry
from sandkeeper_server.link.stream import ByteStream
from sandkeeper_server.providers.instance import Instance

_BOOT_BYTES = 16 << 10


class _Provider(Protocol):
    """The part of `SandboxProvider` that is needed here. That class imports this module."""

    async def connect(self, instance: Instance, deadline: Deadline) -> ByteStream: ...
    async def health_check(self, instance: Instance, deadline: Deadline) -> bool: ...
    async def boot_output(self, instance: Instance, deadline: Deadline) -> bytes: ...


@dataclass(frozen=True, slots=True)
class InstanceLog:
    entries: Sequence[LogEntry] = ()
    boot_lines: Sequence[str] = ()
    """In place of the entries, when the guest does not answer."""


async def get_logs(
    provider: _Provider,
    instance: Instance,
    tail: int,
    deadline: Deadline,
    *,
    guest: Guest | None = None,
) -> InstanceLog:
    """The last `tail` entries. Without `guest`, it opens a link of its own."""
    # A guest that hangs must leave time to ask the provider.
    patience = deadline.within(deadline.remaining() / 2)
    try:
        async with _reach(provider, instance, guest, patience) as reached:
            return InstanceLog(await reached.read_log(patience, tail=tail))
    except (SandkeeperError, OSError):
        output = await provider.boot_output(instance, deadline)
        return InstanceLog(boot_lines=output[-_BOOT_BYTES:].decode(errors="replace").splitlines())


async def stream_logs(
    provider: _Provider,
    instance: Instance,
    deadline: Deadline,
    *,
    after: int | None = None,
    follow: bool = True,
    guest: Guest | None = None,
) -> AsyncGenerator[list[LogEntry]]:
    """Batches of the entries past `after`, then of new ones. LINK_LOST when the instance ends."""
    async with (
        _reach(provider, instance, guest, deadline) as reached,
        aclosing(reached.follow_log(deadline, after=after, follow=follow)) as batches,
    ):
        async for batch in batches:
            yield batch


@asynccontextmanager
async def _reach(
    provider: _Provider, instance: Instance, guest: Guest | None, deadline: Deadline
) -> AsyncIterator[Guest]:
    if guest is not None and not guest.closed:
        yield guest
        return
    if not await provider.health_check(instance, deadline):
        raise LinkLost("the instance has ended")
    own = await Guest.connect(await provider.connect(instance, deadline), instance.instance_id, deadline)
    try:
        yield own
    finally:
        await own.close()
