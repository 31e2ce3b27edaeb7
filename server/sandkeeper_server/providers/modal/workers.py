"""Calls to the Modal worker that runs a sandbox: execs, output and snapshots."""

import asyncio
import math
from contextlib import suppress

import modal
from modal.stream_type import StreamType

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.providers.contract import ProviderError, Usage
from sandkeeper_server.providers.modal.account import Account
from sandkeeper_server.providers.modal.images import RELAY_ARGV, USAGE_ARGV
from sandkeeper_server.providers.modal.instances import Handle
from sandkeeper_server.providers.modal.relay import RelayStream

_BOOT_OUTPUT_BYTES = 16 << 10
_BOOT_OUTPUT_SECONDS = 2
_USAGE_BYTES = 256
_LONGEST_SNAPSHOT_SECONDS = 3600


class Workers:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._relays: dict[asyncio.Task[None], RelayStream] = {}

    async def connect(self, sandbox: modal.Sandbox, deadline: Deadline) -> RelayStream:
        """If this is cancelled, a relay may still start. It gets no input, and exits after a while."""
        async with self._account.router(sandbox, "connect", deadline):
            process = await sandbox.exec.aio(*RELAY_ARGV, text=False, stderr=StreamType.DEVNULL, workdir="/")
        stream = RelayStream(process)
        task = asyncio.create_task(stream.run(), name="modal relay")
        self._relays[task] = stream
        task.add_done_callback(self._relays.pop)
        return stream

    async def snapshot(self, sandbox: modal.Sandbox, retention: int, deadline: Deadline) -> str:
        async with self._account.router(sandbox, "snapshot", deadline):
            # The SDK's timeout is the longer one, so that a slow snapshot fails as DEADLINE_EXCEEDED.
            timeout = int(min(deadline.remaining(), _LONGEST_SNAPSHOT_SECONDS)) + 5
            return (await sandbox.snapshot_filesystem.aio(timeout, ttl=retention)).object_id

    async def usage(self, sandbox: modal.Sandbox, deadline: Deadline) -> Usage:
        """Measured inside, because Modal's own statistics are minutes late."""
        report = b""
        async with self._account.router(sandbox, "guest", deadline):
            process = await sandbox.exec.aio(*USAGE_ARGV, text=False, stderr=StreamType.DEVNULL, workdir="/")
            async for chunk in process.stdout:
                if len(report := report + chunk) > _USAGE_BYTES:
                    break
        with suppress(ValueError):
            cpu_seconds, memory_bytes, processes = map(float, report.split())
            if 0 <= cpu_seconds < math.inf and 0 <= memory_bytes < 2**63 and 0 <= processes < 2**31:
                return Usage(cpu_seconds, int(memory_bytes), processes=int(processes))
        raise ProviderError(Reason.PROVIDER_UNAVAILABLE, "the sandbox did not report its usage; try again")

    async def boot_output(self, handle: Handle, deadline: Deadline) -> bytes:
        """The stream stays open while the sandbox runs and can be read only once, so what came is kept."""
        with suppress(SandkeeperError, UnicodeDecodeError):
            async with self._account.control("guest", deadline.within(_BOOT_OUTPUT_SECONDS)):
                async for line in handle.sandbox.stderr:
                    handle.boot_output = (handle.boot_output + line.encode())[-_BOOT_OUTPUT_BYTES:]
        return handle.boot_output

    async def close(self) -> None:
        for stream in list(self._relays.values()):
            await stream.close()
        if self._relays:
            await asyncio.wait(set(self._relays))
