"""One build: works out every step, and then runs those that the cache lacks.

All that can be known beforehand is checked first: images, variables, the files that COPY names, and whether
the result could be stored. Only then does a step run.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import asdict, dataclass, field

from sandkeeper_server.builds import failures
from sandkeeper_server.builds.cache import Cache, digest, step_id
from sandkeeper_server.builds.context import Context
from sandkeeper_server.builds.dockerfile import (
    Config,
    Copy,
    DockerfileError,
    EarlierStage,
    Image,
    MakeWorkdir,
    Origin,
    Run,
    Scratch,
    Stage,
    Step,
)
from sandkeeper_server.builds.results import Results, Wanted
from sandkeeper_server.builds.transcript import Item, StepBegun, Transcript
from sandkeeper_server.builds.workshop import Workshop
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError, printable
from sandkeeper_server.lifecycle.manager import LifecycleManager
from sandkeeper_server.providers.images.references import SCRATCH
from sandkeeper_server.spec import SandboxSpec
from sandkeeper_server.store.records import Defaults, SnapshotRecord

_ATTEMPTS = 3
# As for a spec's `env`. Linux starts no program that has more.
_MAX_ENV_BYTES, _MAX_VARIABLE_BYTES = 512 << 10, (128 << 10) - 1
_REUSE_BYTES = 4 << 20
"""A snapshot copies all that its sandbox has written. Past this, the next step gets a new sandbox."""


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    tenant: str
    context_id: str
    snapshot_id: str
    dockerfile: str
    build_args: Mapping[str, str]
    target: str
    no_cache: bool
    labels: Mapping[str, str]
    spec: SandboxSpec


@dataclass(frozen=True)
class _Planned:
    stage: Stage
    base: Origin
    steps: Sequence[tuple[Step, str]]
    """Each with a hash of what it does, which leaves out what it is done to."""


@dataclass
class Build:
    _manager: LifecycleManager
    _cache: Cache
    _results: Results
    _request: BuildRequest
    _stages: Sequence[Stage]
    _context: Context
    _transcript: Transcript
    _start_time: float
    _deadline: Deadline
    pinned: list[str] = field(default_factory=list)
    """The steps in the cache that it has needed. Its owner releases them."""
    _files: dict[Origin, SnapshotRecord] = field(default_factory=dict)
    _image_ids: dict[str, str] = field(default_factory=dict)
    _workshop: tuple[Workshop, SnapshotRecord] | None = None
    """The sandbox of the latest step, and the snapshot whose files it has."""
    _closing: AsyncExitStack = field(default_factory=AsyncExitStack)
    _number = 0
    _count = 0

    async def run(self) -> SnapshotRecord:
        """Another replica, or a build with `no_cache`, may remove a step that this one stands on."""
        async with self._closing:
            for _ in range(_ATTEMPTS - 1):
                try:
                    return await self._attempt()
                except SandkeeperError as error:
                    if error.reason is not Reason.SNAPSHOT_NOT_FOUND:
                        raise
            return await self._attempt()

    async def _attempt(self) -> SnapshotRecord:
        self._files.clear()
        await self._leave_workshop()
        planned, config = await self._plan()
        wanted = self._wanted(planned, config)
        self._number, self._count = 0, sum(1 + len(each.steps) for each in planned)
        earlier = await self._results.earlier(wanted, self._deadline)
        if earlier and not self._request.no_cache:
            for each in planned:
                for step in (each.stage, *(step for step, _ in each.steps)):
                    await self._announce(step, cached=True)
            await self._pin_steps(planned)
            return earlier
        for each in planned:
            await self._announce(each.stage, cached=self._files[each.base].create_time < self._start_time)
            files = self._files[each.base]
            for step, action in each.steps:
                files = await self._take_step(step, action, files)
            self._files[EarlierStage(each.stage.index)] = files
        await self._leave_workshop()
        return await self._results.store(wanted, files, self._deadline)

    async def _pin_steps(self, planned: Sequence[_Planned]) -> None:
        """Those that the cache still has count as used, since the build after an edit will need them."""
        for each in planned:
            files = self._files.get(each.base)
            for step, action in each.steps:
                origin = step.origin if isinstance(step, Copy) else None
                if files is None or (origin is not None and origin not in self._files):
                    files = None
                    break
                cached_as = self._pin_step(step, action, files)
                files = await self._cache.find(self._request.tenant, cached_as, self._deadline)
            if files is not None:
                self._files[EarlierStage(each.stage.index)] = files

    async def _plan(self) -> tuple[list[_Planned], Config]:
        planned, configs = [], dict[Origin, Config]()
        for stage in self._stages:
            base = Image(SCRATCH) if isinstance(stage.base, Scratch) else stage.base
            if isinstance(base, Image):
                image = (await self._image(base, stage.line)).defaults or Defaults()
                configs[base] = Config(image.env, image.user, image.workdir)
            resolved = await asyncio.to_thread(stage.resolve, configs[base])
            config = configs[EarlierStage(stage.index)] = resolved.config
            _check_size(config.env, stage.line)
            steps = []
            for step in resolved.steps:
                if isinstance(step, Copy) and isinstance(step.origin, Image):
                    await self._image(step.origin, step.line)
                steps.append((step, await asyncio.to_thread(self._action, step)))
            planned.append(_Planned(stage, base, steps))
        return planned, config

    def _action(self, step: Step) -> str:
        """It blocks."""
        settings = asdict(step) | {"line": 0, "text": ""}
        if isinstance(step, Run):
            _check_size(step.env, step.line)
            return digest(settings, self._request.spec.network.model_dump(mode="json"))
        if isinstance(step, Copy) and step.origin is None:
            return digest(settings, self._context.digest_of(step))
        return digest(settings | {"origin": None})

    def _wanted(self, planned: Sequence[_Planned], config: Config) -> Wanted:
        """A derived id leaves out which image a tag stands for, so a build on a newer one replaces it."""
        request, defaults = self._request, Defaults(config.env, config.user, config.workdir)
        stages = [
            (each.stage.index, repr(each.stage.origins), [action for _, action in each.steps])
            for each in planned
        ]
        recipe = digest(self._place(), stages, asdict(defaults))
        snapshot_id = request.snapshot_id or f"build-{digest(recipe, request.labels)[:24]}"
        return Wanted(request.tenant, snapshot_id, request.labels, digest(recipe, self._image_ids), defaults)

    def _place(self) -> tuple[str, str]:
        return self._request.spec.provider, self._manager.placement.host_for(self._request.spec.provider)

    async def _image(self, image: Image, line: int) -> SnapshotRecord:
        """The image as a step in the cache, which also remembers its ENV, USER and WORKDIR."""
        if image in self._files:
            return self._files[image]
        spec = self._request.spec.model_copy(update={"image": image.reference})
        provider = self._manager.placement.providers[spec.provider]

        def report(progress: str) -> None:
            self._transcript.add(f"{printable(progress, 500)}\n".encode())

        with failures.at_line(line):
            provider.check(spec)
            async with self._deadline.phase("image", traced=False):
                self._image_ids[spec.image] = await provider.image_id(spec, self._deadline, report)
            cached_as = self._pin(step_id(self._place(), spec.image, self._image_ids[spec.image]))
            async with self._cache.lookup(self._request.tenant, cached_as, 0, self._deadline) as files:
                if files is None:
                    workshop = await self._enter_workshop(spec)
                    settings = await workshop.image_settings()
                    files = await self._cache.save(workshop.record, cached_as, self._deadline, settings)
                    self._workshop = workshop, files
        self._files[image] = files
        return files

    async def _take_step(self, step: Step, action: str, before: SnapshotRecord) -> SnapshotRecord:
        cached_as = self._pin_step(step, action, before)
        made_after = self._start_time if self._request.no_cache else 0
        async with self._cache.lookup(self._request.tenant, cached_as, made_after, self._deadline) as after:
            await self._announce(step, cached=after is not None)
            if after is None:
                workshop = await self._workshop_with(before)
                await self._perform(step, workshop)
                with failures.at_line(step.line):
                    after = await self._cache.save(workshop.record, cached_as, self._deadline)
                self._workshop = workshop, after
        return after

    async def _perform(self, step: Step, workshop: Workshop) -> None:
        tail = failures.OutputTail()

        async def on_output(data: bytes) -> None:
            tail.add(data)
            await self._say(data)

        async with AsyncExitStack() as stack:
            source: Context | Workshop = self._context
            if origin := self._origin_of(step):
                source = await stack.enter_async_context(self._open(self._spec_for(origin)))
            try:
                match step:
                    case Run():
                        await workshop.run(step, on_output)
                    case Copy():
                        await workshop.copy(step, source)
                    case MakeWorkdir():
                        await workshop.make_workdir(step)
            except SandkeeperError as error:
                if error.reason is Reason.LINK_LOST:
                    error = SandkeeperError(Reason.BUILD_FAILED, await workshop.cause_of_death())
                raise failures.of_step(step, error, tail) from None

    async def _workshop_with(self, files: SnapshotRecord) -> Workshop:
        if self._workshop is not None:
            workshop, saved = self._workshop
            # If a replica saved the step first, the snapshot is not of this sandbox.
            has_them = saved is files and files.sandbox_id == workshop.record.sandbox_id
            if has_them and files.size_bytes <= _REUSE_BYTES:
                return workshop
        return await self._enter_workshop(self._spec_for(files))

    async def _enter_workshop(self, spec: SandboxSpec) -> Workshop:
        await self._leave_workshop()
        return await self._closing.enter_async_context(self._open(spec))

    async def _leave_workshop(self) -> None:
        self._workshop = None
        await self._closing.aclose()

    def _open(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Workshop]:
        return Workshop.open(self._manager, self._request.tenant, spec, self._deadline)

    def _spec_for(self, files: SnapshotRecord) -> SandboxSpec:
        return self._request.spec.model_copy(update={"snapshot_id": files.snapshot_id})

    def _origin_of(self, step: Step) -> SnapshotRecord | None:
        """The files of the stage or image that it copies from, if it does."""
        return self._files[step.origin] if isinstance(step, Copy) and step.origin else None

    def _pin_step(self, step: Step, action: str, before: SnapshotRecord) -> str:
        origin = self._origin_of(step)
        return self._pin(step_id(before.files.snapshot_uid, action, origin and origin.files.snapshot_uid))

    def _pin(self, step: str) -> str:
        self._cache.pin(self._request.tenant, step)
        self.pinned.append(step)
        return step

    async def _announce(self, step: Step | Stage, *, cached: bool) -> None:
        self._number += 1
        await self._say(StepBegun(self._number, self._count, step.line, failures.summary(step), cached))

    async def _say(self, item: Item) -> None:
        """A caller that has stopped reading holds the build up, but not past its deadline."""
        async with self._deadline.phase("build", traced=False):
            await self._transcript.write(item)


def _check_size(env: Mapping[str, str], line: int) -> None:
    sizes = [len(f"{name}={value}".encode()) for name, value in env.items()]
    if sum(sizes) > _MAX_ENV_BYTES or max(sizes, default=0) > _MAX_VARIABLE_BYTES:
        problem = f"variables may take {_MAX_VARIABLE_BYTES:,} bytes each, and {_MAX_ENV_BYTES:,} in all"
        raise DockerfileError(line, problem, Reason.LIMIT_EXCEEDED)
