"""A store with ten times as much history."""

import asyncio
import time
import uuid
from contextlib import ExitStack, contextmanager
from functools import partial

from sandkeeper.v1 import event_pb2, sandbox_service_pb2
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.spec import SandboxSpec
from sandkeeper_server.store import journal, sandboxes
from sandkeeper_server.store.database import Database
from sandkeeper_server.store.event_model import Event
from sandkeeper_server.store.records import SandboxRecord
from sandkeeper_server.store.settings import StoreSettings
from tests.benchmarks.measuring import Figure, Row, interleaved, percent_of_a_core, timed
from tests.conftest import scratch_directory
from tests.harness.server import Server

EVENTS_EACH = 10
RARE = 20
IDLE_SECONDS = 65
# "Does not grow", with room for noise and for a B-tree that is one level deeper.
LIMIT = 1.25


def history():
    with ExitStack() as stack:
        large, small = (stack.enter_context(server_with(count)) for count in (100_000, 10_000))
        calls = {
            "GetSandbox": ("GetSandbox", sandbox_service_pb2.GetSandboxRequest(sandbox_id="box-5000")),
            "A page of sandboxes": ("ListSandboxes", sandbox_service_pb2.ListSandboxesRequest()),
            "Sandboxes with a rare label": (
                "ListSandboxes",
                sandbox_service_pb2.ListSandboxesRequest(labels={"kind": "rare"}),
            ),
            "A page of events": ("ListLifecycleEvents", event_pb2.ListLifecycleEventsRequest()),
            "Events with a rare label": (
                "ListLifecycleEvents",
                event_pb2.ListLifecycleEventsRequest(labels={"kind": "rare"}),
            ),
        }
        for work, (method, request) in calls.items():
            stubs = [getattr(server.sandboxes, method) for server in (large, small)]
            assert all(stub(request).ByteSize() > 50 for stub in stubs)
            more, fewer = interleaved(100, *(partial(timed, stub, request) for stub in stubs))
            yield Row(f"{work}, large store", more, "a tenth of the store", fewer, LIMIT)
        loads = percent_of_a_core(IDLE_SECONDS, [large.process.pid], [small.process.pid])
        more, fewer = (Figure(load, unit="% of a core") for load in loads)
        yield Row("An idle server, large store", more, "a tenth of the store", fewer, LIMIT)


@contextmanager
def server_with(count):
    async def fill(data_dir):
        data_dir.mkdir()
        async with Database.open(StoreSettings(), data_dir) as database:
            await database.write(partial(_fill, count), Deadline.after(3600))

    with scratch_directory() as directory:
        server = Server(directory)
        asyncio.run(fill(server.data_dir))
        try:
            yield server.start()
        finally:
            server.stop()


def _fill(count, connection):
    """Rows go straight into the store, in bulk: through the API this would take hours."""
    now, spec, batch = time.time(), SandboxSpec(provider="local"), []
    for number in range(count):
        labels = {"kind": "common" if number % (count // RARE) else "rare"}
        names = {
            "tenant": "default",
            "sandbox_id": f"box-{number}",
            "uid": uuid.uuid4().hex,
            "labels": labels,
        }
        sandboxes.write(connection, None, SandboxRecord(**names, spec=spec, create_time=now))
        for position in range(number * EVENTS_EACH + 1, (number + 1) * EVENTS_EACH + 1):
            batch.append(
                Event(
                    **names,
                    event_type="sandbox.stopped",
                    time=now,
                    event_id=uuid.uuid4().hex,
                    position=position,
                )
            )
        if len(batch) >= 10_000:
            connection.execute(journal.events.insert(), [_event_row(event) for event in batch])
            connection.execute(
                journal.event_terms.insert(), [row for event in batch for row in journal._term_rows(event)]
            )
            batch.clear()
    connection.execute(
        journal.journals.insert(), {"tenant": "default", "head": count * EVENTS_EACH, "pruned": 0}
    )


def _event_row(event):
    return {column.name: getattr(event, column.name) for column in journal.events.columns} | {"data": {}}
