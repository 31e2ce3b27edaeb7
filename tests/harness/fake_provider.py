"""A provider and its guests in memory, with faults that are named for what they do.

The guests run in virtual time, which a real one cannot. tests/contract/test_guest.py tests both alike.
"""

import asyncio
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from sandkeeper_guest.protocol.limits import GENERATION_SHIFT
from sandkeeper_guest.protocol.supervision import GuestStatus, Health, MainExit
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.link.guest import MAX_LOG_TAIL
from sandkeeper_server.link.replies import GuestDraining, LinkLost
from sandkeeper_server.link.reports import LogEntry, LogSource, Notice
from sandkeeper_server.providers.contract import (
    Capabilities,
    InstanceInfo,
    ProviderError,
    ProviderSnapshot,
    SandboxProvider,
    Usage,
)

FOR_EVER = 10**6


@dataclass(frozen=True)
class Slow:
    seconds: float = 20


@dataclass(frozen=True)
class Failing:
    reason: Reason = Reason.PROVIDER_FAILED


@dataclass(frozen=True)
class Late:
    """The call takes effect after this long, even if its caller has gone."""

    seconds: float = 20


NEVER = Slow(FOR_EVER)
FLAKY = Failing(Reason.PROVIDER_UNAVAILABLE)


class FakeInstance:
    def __init__(self, provider, name, files):
        self.name, self.files, self.clock = name, files, provider.clock
        self.running = True
        self.healthy = provider.healthy_at_start
        self.draining = self.frozen = self.out_of_memory = self.out_of_disk = False
        self.config = self.main_exit = None
        self.followers = self.holds = self.drains = 0
        self.last_activity = self.clock.now()
        self.lifetime_end = provider.lifetime and self.clock.now() + provider.lifetime
        self.outbox, self.log, self.links, self.graces = [], [], [], []
        self.changed = asyncio.Event()
        self._counts = Counter()

    def _position(self, ring):
        self._counts[ring] += 1
        self.announce()
        return self.config.generation << GENERATION_SHIFT | self._counts[ring]

    def announce(self):
        self.changed.set()
        self.changed = asyncio.Event()

    def notify(self, kind, trace_id="", **data):
        place = {"time": self.clock.now(), "instance_id": self.name.instance_id}
        position = self._position("outbox")
        self.outbox.append(Notice(position=position, kind=kind, trace_id=trace_id, data=data, **place))

    def print(self, *lines):
        for line in lines:
            position = self._position("log")
            self.log.append(LogEntry(position, self.clock.now(), LogSource.MAIN, "stdout", "", line))

    def set_health(self, healthy):
        self.healthy = healthy
        self.notify("health_changed", **vars(self.status().health))

    def exit_main(self, code):
        self.main_exit = MainExit(exit_code=code, detail=f"exited with {code}", time=self.clock.now())
        self.notify("main_exited", **vars(self.main_exit))

    def drain(self):
        self.draining = True
        self.drains += 1

    def cut_links(self):
        for link in list(self.links):
            link.abort("cut")

    def die(self):
        self.running = False
        self.cut_links()

    def status(self):
        problem = self.main_exit.detail if self.main_exit else "" if self.healthy else "refused"
        return GuestStatus(
            idle_seconds=0 if self.holds else self.clock.now() - self.last_activity,
            followers=self.followers,
            draining=self.draining,
            drains=self.drains,
            health=Health(healthy=not problem, detail=problem, time=self.clock.now()),
            main_exit=self.main_exit,
        )


class FakeGuest:
    """One link. Every call takes a millisecond."""

    def __init__(self, instance):
        self.instance, self.link, self.closed = instance, self, False
        self.instance_id = instance.name.instance_id
        instance.links.append(self)

    def abort(self, cause):
        if not self.closed:
            self.closed = True
            self.instance.links.remove(self)
            self.instance.announce()

    async def close(self):
        self.abort("closed")

    async def wait_closed(self):
        pass

    async def _until(self, condition):
        while not self.closed and (self.instance.frozen or not condition()):
            await self.instance.changed.wait()
        if self.closed:
            raise LinkLost("closed")

    async def _call(self, deadline, condition=lambda: True, phase="guest"):
        async with deadline.phase(phase):
            await asyncio.sleep(0.001)
            await self._until(lambda: self.instance.config is None or condition())
        if self.instance.config is None:
            raise GuestDraining
        return self.instance.status()

    async def write(self, text):
        await asyncio.sleep(0.001)
        await self._until(lambda: True)
        if self.instance.draining:
            raise GuestDraining
        self.instance.last_activity = self.instance.clock.now()
        self.instance.files.append(text)
        return list(self.instance.files)

    async def configure(self, config, deadline):
        async with deadline.phase("guest"):
            await asyncio.sleep(0.001)
            await self._until(lambda: True)
        if config.instance_id != (self.instance.config or config).instance_id:
            raise SandkeeperError(Reason.INSTANCE_CHANGED, "the guest belongs to another instance")
        self.instance.config = config
        return self.instance.status()

    async def wait_ready(self, deadline):
        instance = self.instance
        status = await self._call(
            deadline, lambda: instance.healthy or instance.main_exit or instance.graces, "health"
        )
        if ending := status.main_exit:
            metadata = {"exit_code": str(ending.exit_code)}
            raise SandkeeperError(Reason.START_FAILED, ending.detail, metadata=metadata)
        if status.draining and not status.health.healthy:
            raise GuestDraining
        return status

    async def status(self, deadline):
        return await self._call(deadline)

    async def check_health(self, deadline):
        return (await self._call(deadline, phase="health")).health

    async def drain(self, if_idle_for, deadline):
        status = await self._call(deadline)
        if if_idle_for is None or (not self.instance.holds and status.idle_seconds >= if_idle_for):
            self.instance.drain()
        return self.instance.status()

    async def undrain(self, deadline, *, seen=None):
        await self._call(deadline)
        if seen is None or seen.drains == self.instance.drains:
            self.instance.draining = False

    async def shutdown(self, grace, deadline):
        await self._call(deadline, phase="terminate")
        self.instance.drain()
        self.instance.graces.append(grace)
        self.instance.announce()
        return self.instance.status()

    async def save_shells(self, deadline):
        await self._call(deadline)

    async def pack_history(self, deadline):
        await self._call(deadline)
        return f"history of {self.instance_id}".encode()

    def _past(self, records, after):
        return [record for record in records if record.position > (after or 0)]

    async def read_outbox(self, after, deadline):
        await self._call(deadline)
        return self._past(self.instance.outbox, after)

    async def follow_outbox(self, after):
        while True:
            await self._until(lambda after=after: self._past(self.instance.outbox, after))
            yield (batch := self._past(self.instance.outbox, after))
            after = batch[-1].position

    async def acknowledge(self, position, deadline):
        await self._call(deadline)
        self.instance.outbox = self._past(self.instance.outbox, position)

    async def read_log(self, deadline, *, tail=MAX_LOG_TAIL, after=None):
        await self._call(deadline)
        return self._past(self.instance.log, after)[-tail:] if tail else []

    async def follow_log(self, deadline, *, after=None, follow=True):
        await self._call(deadline)
        while True:
            if batch := self._past(self.instance.log, after):
                yield batch
                after = batch[-1].position
            if not follow:
                return
            await self._until(lambda after=after: self._past(self.instance.log, after))


class FakeProvider(SandboxProvider):
    def __init__(self, clock, **capabilities):
        self.capabilities = Capabilities(**capabilities)
        self.clock = clock
        self.instances, self.kept, self.snapshots = {}, {}, {}
        self.always, self.once = {}, defaultdict(deque)
        """Faults by the name of the call."""
        self.calls = Counter()
        self.healthy_at_start = True
        self.lifetime = self.retention = None
        self._late = set()

    @property
    def running(self):
        return [instance for instance in self.instances.values() if instance.running]

    @property
    def empty(self):
        return not (self.running or self.kept or self.snapshots)

    async def _call(self, name, phase, deadline, effect):
        self.calls[name] += 1
        async with deadline.phase(phase):
            match self.once[name].popleft() if self.once[name] else self.always.get(name, Slow(0.002)):
                case Slow(seconds):
                    await asyncio.sleep(seconds)
                    return effect()
                case Failing(reason):
                    await asyncio.sleep(0.002)
                    raise ProviderError(reason, f"{name} failed")
                case Late(seconds):
                    task = asyncio.create_task(self._after(seconds, effect))
                    self._late.add(task)
                    await asyncio.wait([task])
                    if isinstance(task.result(), ProviderError):
                        raise task.result()
                    return task.result()

    async def _after(self, seconds, effect):
        await asyncio.sleep(seconds)
        try:
            return effect()
        except ProviderError as error:
            return error

    def _info(self, name):
        if (instance := self.instances.get(name.instance_id)) is None:
            return InstanceInfo(name, False)
        return InstanceInfo(
            name,
            instance.running,
            lifetime_end=instance.lifetime_end,
            out_of_memory=instance.out_of_memory,
            out_of_disk=instance.out_of_disk,
        )

    def _living(self, name):
        if not self._info(name).running:
            raise ProviderError(Reason.PROVIDER_FAILED, "the instance has ended")
        return self.instances[name.instance_id]

    def _start(self, request):
        name = request.instance
        if name.instance_id not in self.instances:
            source = self.kept if request.resume else self.snapshots | {None: []}
            files = source.get(name.sandbox_uid if request.resume else request.snapshot)
            if files is None:
                raise ProviderError(Reason.FILES_LOST, "the files are gone")
            files = files if request.resume else list(files)
            if self.capabilities.keeps_files:
                self.kept[name.sandbox_uid] = files
            earlier = [other for other in self.instances.values() if other.files is files]
            instance = self.instances[name.instance_id] = FakeInstance(self, name, files)
            instance.outbox = list(earlier[-1].outbox) if earlier else []
        return self._info(name)

    def _end(self, matches):
        for instance in self.running:
            if matches(instance.name):
                instance.die()

    async def prepare(self, spec, deadline, report):
        if spec.image:
            report(f"pulling {spec.image}")
            await self._call("prepare", "image", deadline, lambda: report("pulled"))

    async def start(self, request, deadline):
        return await self._call("start", "create", deadline, lambda: self._start(request))

    async def connect(self, instance, deadline):
        return await self._call("connect", "connect", deadline, lambda: FakeGuest(self._living(instance)))

    async def get_info(self, instance, deadline):
        return await self._call("get_info", "health", deadline, lambda: self._info(instance))

    async def stop(self, instance, deadline):
        await self._call("stop", "terminate", deadline, lambda: self._end(lambda name: name == instance))

    async def destroy(self, sandbox_uid, deadline):
        def destroy():
            self._end(lambda name: name.sandbox_uid == sandbox_uid)
            self.kept.pop(sandbox_uid, None)

        await self._call("destroy", "terminate", deadline, destroy)

    async def list(self, deadline):
        return await self._call(
            "list", "connect", deadline, lambda: [self._info(i.name) for i in self.running]
        )

    async def snapshot(self, instance, snapshot_uid, deadline):
        def snapshot():
            kept = self.kept.get(instance.sandbox_uid)
            self.snapshots[snapshot_uid] = [*(self._living(instance).files if kept is None else kept)]
            return ProviderSnapshot(snapshot_uid, self.retention and self.clock.now() + self.retention)

        return await self._call("snapshot", "snapshot", deadline, snapshot)

    async def delete_snapshot(self, snapshot_uid, reference, deadline):
        await self._call(
            "delete_snapshot", "terminate", deadline, lambda: self.snapshots.pop(snapshot_uid, None)
        )

    async def usage(self, instance, deadline):
        return Usage(processes=int(self._info(instance).running))

    async def boot_output(self, instance, deadline):
        return b"boot says hello\n"
