"""The real lifecycle manager in a made-up world: virtual time, a store without threads, and fake providers.

Time jumps whenever every task is waiting, so `await asyncio.sleep(600)` is instant and exact.
"""

import asyncio
import functools
import inspect
import random
import selectors
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from sqlalchemy import StaticPool, create_engine, select

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.lifecycle.instances.egress import EgressService
from sandkeeper_server.lifecycle.manager import LifecycleManager
from sandkeeper_server.lifecycle.requests.views import NewSandbox
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.spec import SandboxSpec
from sandkeeper_server.store import sandboxes
from sandkeeper_server.store.notifications import Notifications, take_pending
from sandkeeper_server.store.schema import metadata
from sandkeeper_server.store.vault import Vault
from tests.harness.fake_provider import FakeProvider

TENANT = "tenant"
EPOCH = 1_000_000


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._virtual_time = 0.0
        loop = self

        class Jumping(selectors.SelectSelector):
            def select(self, timeout):
                assert timeout is not None, "every task waits for ever"
                loop._virtual_time += timeout
                return []

        super().__init__(Jumping())

    def time(self):
        return self._virtual_time

    def run_in_executor(self, executor, function, *arguments):
        done = self.create_future()
        done.set_result(function(*arguments))
        return done


class VirtualClock(Clock):
    def now(self):
        return EPOCH + asyncio.get_running_loop().time()


@functools.cache
def _engine():
    """One for all worlds, so that statements are compiled once."""
    engine = create_engine("sqlite://", poolclass=StaticPool)
    metadata.create_all(engine)
    return engine


class InlineDatabase:
    """A transaction takes a millisecond, and commits half way: its caller can leave on either side."""

    deployment = "0123456789abcdef"

    def __init__(self, shared):
        self.shared = shared
        self.notifications = Notifications()
        self.transactions = self.writes = 0
        self.failure = None
        self.now(
            lambda connection: [connection.execute(t.delete()) for t in reversed(metadata.sorted_tables)]
        )

    def now(self, work):
        with _engine().begin() as connection:
            take_pending(connection)
            result = work(connection)
            pending = take_pending(connection)
        self.notifications.deliver(pending)
        return result

    async def read(self, work, deadline):
        self.transactions += 1
        async with deadline.phase("store"):
            await asyncio.sleep(0.0005)
            if self.failure:
                raise self.failure
            result = self.now(work)
            await asyncio.sleep(0.0005)
            return result

    async def write(self, work, deadline):
        self.writes += 1
        return await self.read(work, deadline)


class Route:
    """One server's way to the database, which a test can cut or stall."""

    def __init__(self, database):
        self._database = database
        self.cut = False
        self.write_delay = 0
        self.deployment, self.shared = database.deployment, database.shared
        self.notifications = SimpleNamespace(listening=self._listening)

    def _listening(self, topic, listener):
        return self._database.notifications.listening(topic, lambda key: self.cut or listener(key))

    async def read(self, work, deadline):
        return await self._database.read(self._unless_cut(work), deadline)

    async def write(self, work, deadline):
        if self.write_delay:
            async with deadline.phase("store"):
                await asyncio.sleep(self.write_delay)
        return await self._database.write(self._unless_cut(work), deadline)

    def _unless_cut(self, work):
        def guarded(connection):
            if self.cut:
                raise SandkeeperError(Reason.STORE_UNAVAILABLE, "cut off")
            return work(connection)

        return guarded


class World:
    """`local` keeps files on its host. `cloud` is like Modal: any server reaches it, and files need saves."""

    def __init__(self, shared=False, **settings):
        self.settings = LifecycleSettings(**settings)
        self.clock = VirtualClock()
        self.database = InlineDatabase(shared)
        self.local = FakeProvider(self.clock)
        self.cloud = FakeProvider(
            self.clock, images=True, keeps_files=False, host_bound=False, proxied_egress=False
        )
        self.providers = {"local": self.local, "cloud": self.cloud}
        self.servers, self.routes = {}, {}
        self.egress_policies = []
        """Those that an egress proxy is serving at this moment."""
        self.egresses = []
        """All that a proxy has ever been given to serve."""
        self.egress_endings = asyncio.Queue()
        """An error that is put here ends a proxy."""
        self._stacks = {}
        self._directory = tempfile.TemporaryDirectory()

    @property
    def manager(self):
        return next(iter(self.servers.values()))

    async def start_server(self, name="a"):
        data_dir = Path(self._directory.name, name)
        data_dir.mkdir(exist_ok=True)
        stack = self._stacks[name] = AsyncExitStack()
        self.routes[name] = Route(self.database)
        self.servers[name] = await stack.enter_async_context(
            LifecycleManager.open(
                settings=self.settings,
                database=self.routes[name],
                vault=Vault("key"),
                providers=self.providers,
                clock=self.clock,
                data_dir=data_dir,
                address=f"{name}:50051",
                egress=EgressService(self._serve_egress),
            )
        )
        return self.servers[name]

    async def _serve_egress(self, guest, sandbox):
        self.egress_policies.append(sandbox.network)
        self.egresses.append(sandbox)
        try:
            raise await self.egress_endings.get()
        finally:
            self.egress_policies.remove(sandbox.network)

    async def kill_server(self, name="a"):
        """It writes nothing more, and does not give up its lease."""
        manager = self.servers.pop(name)
        with mock.patch.object(manager._replica, "leave", mock.AsyncMock()):
            await self._stacks.pop(name).aclose()

    async def restart_server(self, name="a", downtime=0):
        await self.kill_server(name)
        await asyncio.sleep(downtime)
        return await self.start_server(name)

    async def close(self):
        for name in list(self.servers):
            await self.kill_server(name)
        self._directory.cleanup()

    async def create(self, name="box", *, within=1000, no_wait=False, labels=None, secret_env=None, **spec):
        new = NewSandbox(
            sandbox_id=name, spec=SandboxSpec(**spec), labels=labels or {}, secret_env=secret_env or {}
        )
        return await self.manager.create(TENANT, new, Deadline.after(within), no_wait=no_wait)

    async def call(self, method, *arguments, name="box", within=1000, at=None, **options):
        """Any method of the manager that takes a tenant, a sandbox's id and a deadline."""
        function = functools.reduce(getattr, method.split("."), self.servers[at] if at else self.manager)
        return await function(TENANT, name, *arguments, Deadline.after(within), **options)

    async def write(self, text="x", *, name="box", within=1000, at=None, **options):
        """Stands for a command. Returns the sandbox's files, which are a list of all that was written."""
        manager = self.servers[at] if at else self.manager
        return await manager.access.with_guest(
            TENANT, name, Deadline.after(within), lambda guest: guest.write(text), **options
        )

    def record(self, name="box"):
        return self.database.now(lambda connection: sandboxes.find(connection, TENANT, name))

    def instance(self, name="box"):
        record = self.record(name)
        return self.providers[record.spec.provider].instances[record.instance_id]

    def rows(self, table):
        return self.database.now(lambda connection: connection.execute(select(metadata.tables[table])).all())

    def journal(self):
        return sorted(self.rows("events"), key=lambda event: event.position)

    def events(self, name="box"):
        """Such as `stopped idle`."""
        return [
            f"{event.event_type.removeprefix('sandbox.')} {event.reason}".strip()
            for event in self.journal()
            if event.sandbox_id == name
        ]


async def _already_a_guest(stream, instance_id, deadline):
    return stream


def fake_guests():
    """While this is entered, what a fake provider's `connect` returns is taken as the guest itself."""
    return mock.patch.object(Guest, "connect", _already_a_guest)


def simulated(test=None, **options):
    """Runs `async def test(world, ...)` with one server started. `options` are those of `World`."""
    if test is None:
        return functools.partial(simulated, **options)

    async def run(**arguments):
        world = World(**options)
        try:
            await world.start_server()
            await test(world, **arguments)
        finally:
            await world.close()

    def wrapper(**arguments):
        random.seed(0)
        with fake_guests(), asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(run(**arguments))

    signature = inspect.signature(test)
    wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return wrapper
