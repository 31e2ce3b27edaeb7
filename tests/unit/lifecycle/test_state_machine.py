"""Random calls, faults, crashes and waits on two replicas. Every commit is checked as it is written."""

import asyncio
import random
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from itertools import pairwise
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.lifecycle.requests.views import NewSandbox
from sandkeeper_server.lifecycle.rules.states import TRANSITIONS
from sandkeeper_server.spec import SandboxSpec
from sandkeeper_server.store import sandboxes
from sandkeeper_server.store.records import State
from tests.harness.fake_provider import FLAKY, NEVER, Failing, Late, Slow
from tests.harness.simulation import TENANT, VirtualLoop, World, fake_guests

EVENT_OF = {(before, after): event for (before, _), (after, event) in TRANSITIONS.items()}
PROVIDER_OF = {"near": "local", "far": "cloud"}

names = st.sampled_from(list(PROVIDER_OF))
servers = st.sampled_from("aab")
budgets = st.sampled_from([0.003, 0.008, 1, 40])
pauses = st.sampled_from([0, 0.001, 0.004, 0.01, 1, 8])


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        random.seed(0)
        self.stack = ExitStack()
        self.stack.enter_context(fake_guests())
        self.write_row = sandboxes.write
        self.stack.enter_context(mock.patch.object(sandboxes, "write", self.observe_commit))
        self.run = self.stack.enter_context(asyncio.Runner(loop_factory=VirtualLoop)).run
        self.calls, self.illegal = [], []
        self.expected_events = defaultdict(list)
        self.acknowledged = defaultdict(set)
        self.world = World(
            shared=True,
            start_timeout=15,
            terminate_timeout=5,
            snapshot_timeout=15,
            idle_timeout=20,
            replica_lease=24,
            reconcile_interval=20,
        )
        self.run(self.world.start_server("a"))
        self.run(self.world.start_server("b"))

    def observe_commit(self, connection, old, new):
        if old is None or new is None:
            self.expected_events[(old or new).uid].append("sandbox.destroyed" if old else "sandbox.created")
        elif old.state is not new.state:
            if (old.state, new.state) not in EVENT_OF:
                self.illegal.append((old.state, new.state))
            elif event := EVENT_OF[old.state, new.state]:
                self.expected_events[new.uid].append(event)
            if new.state is State.STARTING and new.reason == "files_lost":
                self.acknowledged[new.uid].clear()
        self.write_row(connection, old, new)

    def begin(self, call, budget, pause):
        """Calls overlap. Each must end by its deadline, with an answer or a public error."""

        async def bounded():
            began = self.world.clock.now()
            try:
                await call(Deadline.after(budget))
            except SandkeeperError as error:
                if error.reason is Reason.INTERNAL:
                    raise
            assert self.world.clock.now() <= began + budget + 1e-6

        async def go():
            self.calls.append(asyncio.create_task(bounded()))
            await asyncio.sleep(pause)

        self.run(go())

    @initialize(pause=pauses, restarts=st.booleans())
    def create_both(self, pause, restarts):
        for name in PROVIDER_OF:
            self.create(name, "a", 40, pause, False, restarts)

    @rule(name=names, at=servers, budget=budgets, pause=pauses, no_wait=st.booleans(), restarts=st.booleans())
    def create(self, name, at, budget, pause, no_wait, restarts):
        spec = SandboxSpec(provider=PROVIDER_OF[name], restart_policy="always" if restarts else "never")
        new, manager = NewSandbox(sandbox_id=name, spec=spec), self.world.servers[at]
        self.begin(lambda deadline: manager.create(TENANT, new, deadline, no_wait=no_wait), budget, pause)

    @rule(name=names, at=servers, budget=budgets, pause=pauses)
    def command(self, name, at, budget, pause):
        manager, text = self.world.servers[at], len(self.calls)

        async def work(deadline, guest):
            uid = guest.instance.name.sandbox_uid
            before = set(self.acknowledged[uid])
            async with deadline.phase("exec"):
                files = await guest.write(text)
            assert len(files) == len(set(files)), "a command ran twice"
            assert before <= set(files), "acknowledged files are missing"
            self.acknowledged[uid].add(text)

        self.begin(
            lambda deadline: manager.access.with_guest(
                TENANT, name, deadline, lambda guest: work(deadline, guest)
            ),
            budget,
            pause,
        )

    @rule(
        name=names,
        at=servers,
        budget=budgets,
        pause=pauses,
        method=st.sampled_from(["start", "stop", "stop", "destroy", "warm", "roll_back", "snapshot"]),
    )
    def control(self, name, at, budget, pause, method):
        manager = self.world.servers[at]
        call, options = {
            "warm": (manager.start, {"no_wait": True}),
            "roll_back": (manager.start, {"allow_rollback": True}),
            "snapshot": (manager.snapshots.create, {}),
        }.get(method) or (getattr(manager, method), {})
        self.begin(lambda deadline: call(TENANT, name, deadline, **options), budget, pause)

    @rule(
        name=names,
        call=st.sampled_from(["start", "start", "connect", "stop", "destroy", "snapshot", "get_info"]),
        fault=st.sampled_from([Slow(4), NEVER, FLAKY, Failing(), Late(4), Late(25)]),
        times=st.sampled_from([1, 4]),
    )
    def inject(self, name, call, fault, times):
        if isinstance(fault, Late) and (name, call) == ("near", "start"):
            fault = Slow(
                fault.seconds
            )  # Only a remote provider can act on a create after its caller has gone.
        if isinstance(fault, Late) and call == "snapshot":
            fault = Late(4)  # These providers list no snapshots, so a late one is found only in its budget.
        self.world.providers[PROVIDER_OF[name]].once[call].extend([fault] * times)

    @rule(name=names, mishap=st.sampled_from(["die", "cut_links", "exit", "sicken"]), pause=pauses)
    def disturb(self, name, mishap, pause):
        async def happen():
            for instance in self.world.providers[PROVIDER_OF[name]].running:
                if mishap in ("die", "cut_links"):
                    getattr(instance, mishap)()
                elif instance.config and mishap == "exit":
                    instance.exit_main(1)
                elif instance.config:
                    instance.set_health(not instance.healthy)
            await asyncio.sleep(pause)

        self.run(happen())

    @rule(at=servers, downtime=st.sampled_from([0, 0, 35]))
    def crash(self, at, downtime):
        self.run(self.world.restart_server(at, downtime))

    @rule(seconds=st.sampled_from([0.002, 6, 25]))
    def wait(self, seconds):
        self.run(asyncio.sleep(seconds))

    @invariant()
    def at_most_one_instance_of_a_sandbox_does_work(self):
        """One that lands late may exist for a moment, but it is never configured."""
        running = [*self.world.local.running, *self.world.cloud.running]
        working = Counter(instance.name.sandbox_uid for instance in running if instance.config)
        assert max(working.values(), default=0) <= 1

    @invariant()
    def transitions_are_legal_and_calls_keep_their_promises(self):
        assert not self.illegal
        for call in self.calls:
            if call.done():
                call.result()

    def teardown(self):
        with self.stack:
            try:
                self.run(self.settle())
            finally:
                self.run(self.world.close())

    async def settle(self):
        world = self.world
        for provider in world.providers.values():
            provider.once.clear()
        await asyncio.sleep(75)
        await asyncio.gather(*self.calls)
        records = [record for name in PROVIDER_OF if (record := world.record(name))]
        running = {instance.name.instance_id for instance in (*world.local.running, *world.cloud.running)}
        assert running <= {record.instance_id for record in records if record.state.active}

        for manager in world.servers.values():
            for name in PROVIDER_OF:
                with suppress(SandkeeperError):
                    await manager.destroy(TENANT, name, Deadline.after(1))
        for snapshot in (await world.manager.snapshots.list(TENANT, Deadline.after(1))).items:
            await world.manager.snapshots.delete(TENANT, snapshot.snapshot_id, Deadline.after(1))
        await asyncio.sleep(45)
        assert world.local.empty
        assert world.cloud.empty
        assert not world.rows("cleanups")

        events = defaultdict(list)
        for event in world.journal():
            if event.event_type.startswith("sandbox.") and event.event_type != "sandbox.events_lost":
                events[event.uid].append(event.event_type)
        assert events == self.expected_events
        for loss, following in pairwise(world.journal()):
            if loss.event_type == "sandbox.events_lost":
                assert loss.reason != "dropped"
                if loss.reason == "unreachable":
                    assert (following.uid, following.event_type) == (loss.uid, "sandbox.destroyed")


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(max_examples=40, stateful_step_count=30)
