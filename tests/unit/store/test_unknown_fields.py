"""A rewrite keeps what a newer replica stored."""

import json
import zlib
from dataclasses import replace

import pytest
from sqlalchemy import select

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.spec import HealthCheck, Network, NetworkMode, SandboxSpec
from sandkeeper_server.store import sandboxes, saved_logs
from sandkeeper_server.store.records import Breaker, Failure, SandboxRecord, SavedFiles, StopOrder

RECORD = SandboxRecord(
    uid="1" * 32,
    tenant="t",
    sandbox_id="box",
    create_time=1,
    spec=SandboxSpec(env={"A": "1"}, health_check=HealthCheck(tcp_port=80)),
    labels={"a": "日本", "b": "2"},
    ports={80: "x"},
    stop=StopOrder(),
    failure=Failure("INTERNAL", "first"),
    base=SavedFiles("s", "r"),
)
OBJECTS = {
    "",
    "spec",
    "spec.resources",
    "spec.network",
    "spec.health_check",
    "stop",
    "failure",
    "breaker",
    "base",
}
FUTURE = {"list": [1, None, {"big": 2**63}], "text": "é"}


def objects_of(document):
    for path in OBJECTS:
        found = document
        for key in path.split(".") if path else ():
            found = found[key]
        yield path, found or {}


@pytest.mark.parametrize(
    ("changes", "gone"),
    [
        ({}, set()),
        ({"labels": {"b": "3"}, "ports": {}, "breaker": Breaker(1, 2), "stop": StopOrder(grace=1)}, set()),
        (
            {"spec": RECORD.spec.model_copy(update={"env": {}, "network": Network(mode=NetworkMode.PUBLIC)})},
            set(),
        ),
        ({"stop": None, "failure": None, "base": None}, {"stop", "failure", "base"}),
        ({"failure": Failure("INTERNAL", "second"), "base": SavedFiles("s2", "r2")}, {"failure", "base"}),
    ],
)
async def test_a_sandbox_keeps_them_in_every_object_that_is_not_replaced(database, changes, gone):
    def work(connection):
        def stored():
            return json.loads(connection.scalar(select(sandboxes.sandboxes.c.record)))

        sandboxes.write(connection, None, RECORD)
        document = stored()
        for _, found in objects_of(document):
            found["future"] = FUTURE
        del document["throwaway"]
        connection.execute(sandboxes.sandboxes.update().values(record=json.dumps(document)))
        for version in (1, 2):
            new = replace(RECORD, version=version, **changes)
            sandboxes.write(connection, sandboxes.get(connection, RECORD.uid), new)
            assert sandboxes.get(connection, RECORD.uid) == new
        return stored()

    document = await database.write(work, Deadline.after(120))
    assert {path for path, found in objects_of(document) if found.get("future") == FUTURE} == OBJECTS - gone


async def test_a_saved_log_keeps_them_with_their_entries_as_others_are_dropped(database):
    def work(connection):
        def stored():
            return json.loads(zlib.decompress(connection.scalar(select(saved_logs.saved_logs.c.entries))))

        saved_logs.add(connection, "uid", (), map(str, range(saved_logs.MAX_ENTRIES)), 1, 1.0)
        document = stored() | {"future": FUTURE}
        for entry in document["entries"]:
            entry["future"] = entry["line"]
        packed = zlib.compress(json.dumps(document).encode())
        connection.execute(saved_logs.saved_logs.update().values(entries=packed))
        saved_logs.add(connection, "uid", (), ["new"], 1, 2.0)
        return stored()

    document = await database.write(work, Deadline.after(120))
    assert document["future"] == FUTURE
    assert [entry.get("future") for entry in document["entries"]] == [
        *map(str, range(1, saved_logs.MAX_ENTRIES)),
        None,
    ]
