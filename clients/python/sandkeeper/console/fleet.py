"""A copy of the list of sandboxes, which all pages share.

Events say which sandboxes have changed, and those are read again when a page next looks. So a busy server
costs one read for each changed sandbox, however many events it had, and none while nobody looks.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandkeeper import AsyncClient, SandboxInfo, SandkeeperError, deadline
from sandkeeper.errors import SandboxNotFoundError

_STATE_CHANGES = [
    f"sandbox.{change}"
    for change in (
        *("created", "started", "stopped", "stop_failed", "restored"),
        *("failed", "unhealthy", "recovered", "destroyed"),
    )
]
_MAX_SINGLE_READS = 300
"""With more changes than this, listing everything is quicker."""
_PARALLEL_READS = 10
_RELIST_SECONDS = 30
"""Some changes have no event, such as new labels."""
_UPDATE_SECONDS = 60
_PAGE_WAIT_SECONDS = 0.1
_REWATCH_SECONDS = 2


class Fleet:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._sandboxes: dict[str, SandboxInfo] | None = None
        self._changed: set[str] = set()
        self._relist_at = 0.0
        self._failure: SandkeeperError | None = None
        self._wanted, self._updated = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._watch()), group.create_task(self._update_when_wanted())]
            yield
            for task in tasks:
                task.cancel()

    async def look(self) -> list[SandboxInfo] | None:
        """None until the first list has come. An update that takes long shows at the next look."""
        self._updated.clear()
        self._wanted.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._updated.wait(), _PAGE_WAIT_SECONDS)
        if self._failure:
            raise self._failure.with_traceback(None)
        return None if self._sandboxes is None else list(self._sandboxes.values())

    def note_change(self, sandbox_id: str) -> None:
        if len(self._changed) < _MAX_SINGLE_READS:
            self._changed.add(sandbox_id)
        else:
            self._relist_at = 0

    async def _watch(self) -> None:
        """The SDK resumes a watch after an outage. It ends only on a refusal, such as an expired cursor."""
        while True:
            with suppress(SandkeeperError):
                async with self._client.watch_events(event_types=_STATE_CHANGES) as events:
                    self._relist_at = 0
                    async for event in events:
                        self.note_change(event.sandbox_id)
            await asyncio.sleep(_REWATCH_SECONDS)

    async def _update_when_wanted(self) -> None:
        while await self._wanted.wait():
            self._wanted.clear()
            try:
                with deadline(_UPDATE_SECONDS):
                    await self._update()
                self._failure = None
            except SandkeeperError as error:
                self._failure, self._relist_at = error, 0
            self._updated.set()

    async def _update(self) -> None:
        changed, self._changed = iter(self._changed), set()
        if self._sandboxes is None or time.monotonic() >= self._relist_at:
            self._relist_at = time.monotonic() + _RELIST_SECONDS
            self._sandboxes = {box.id: box.info for box in await self._client.list_sandboxes()}
            return
        while ids := list(itertools.islice(changed, _PARALLEL_READS)):
            answers = await asyncio.gather(*map(self._client.get_sandbox, ids), return_exceptions=True)
            for sandbox_id, answer in zip(ids, answers, strict=True):
                if isinstance(answer, SandboxNotFoundError):
                    self._sandboxes.pop(sandbox_id, None)
                elif isinstance(answer, BaseException):
                    raise answer
                else:
                    self._sandboxes[sandbox_id] = answer.info
