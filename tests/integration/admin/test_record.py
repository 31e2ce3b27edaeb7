"""Who did what, the operator's view across tenants, and each key's rate."""

import json
import sqlite3
from contextlib import closing

import pytest

import sandkeeper
from sandkeeper.errors import RateLimitedError
from sandkeeper_server.store import keys
from sandkeeper_server.store.backends import SqliteBackend
from tests.harness.server import fails_with
from tests.harness.waiting import wait_for


def clients(server, *tenants, **options):
    """A client with a new key for each of the tenants. It has the key's id as `key_id`."""
    made, backend = [], SqliteBackend(server.data_dir)
    with backend.writer.connect() as connection:
        for tenant in tenants:
            key, secret = keys.create(connection, name="", tenant=tenant, role=keys.Role.FULL, now=0)
            made.append(sandkeeper.Client(server.address, api_key=secret, **options))
            made[-1].key_id = key.key_id
    backend.dispose()
    return made


def test_each_event_names_the_key_that_caused_it(start_server):
    ann, bob = clients(start_server(ephemeral=True), "team", "team")
    with ann, bob:
        anns = ann.create_sandbox(sandbox_id="box")
        bobs = bob.get_sandbox("box")
        bobs.create_session("shell")
        bobs.spawn("true").wait()
        anns.get_session("shell").delete()
        anns.stop()  # This collects Bob's events, if they were still in the sandbox.
        bobs.exec("true")
        anns.create_snapshot("saved")
        bobs.restore("saved")
        (fork,) = bobs.fork()
        assert (bobs.refresh().created_by, fork.refresh().created_by) == (ann.key_id, bob.key_id)
        anns.update(idle_timeout=1)
        wait_for(lambda: anns.refresh().state == "stopped")
        bobs.destroy()
        ann.volumes.create("data")

        names = {ann.key_id: "ann", bob.key_id: "bob", "": "nobody"}
        assert [(it.event_type, names[it.actor]) for it in ann.events(sandbox_id="box")] == [
            ("sandbox.created", "ann"),
            ("sandbox.started", "ann"),
            ("session.created", "bob"),
            ("command.finished", "bob"),
            ("session.deleted", "ann"),
            ("sandbox.stopped", "ann"),
            ("sandbox.started", "bob"),
            ("snapshot.created", "ann"),
            ("sandbox.stopped", "bob"),
            ("sandbox.restored", "bob"),
            ("sandbox.started", "bob"),
            ("sandbox.stopped", "nobody"),
            ("sandbox.destroyed", "bob"),
        ]
        assert {len(event.trace_id) for event in ann.events()} == {32}
        assert [event.actor for event in ann.events(event_types=["volume.created"])] == [ann.key_id]


def test_the_operator_lists_and_destroys_across_tenants(start_server, run):
    server = start_server()
    ann, bob = clients(server, "a", "b")
    with ann, bob:
        ann.create_sandbox(sandbox_id="same", labels={"job": "1"})
        bob.create_sandbox(sandbox_id="same")
        bob.create_sandbox(sandbox_id="other", labels={"job": "1"}).stop()
        listed = json.loads(run(server, "sandboxes", "list", "--json", "--label", "job=1"))
        assert [(it["tenant"], it["sandbox_id"], it["state"], it["created_by"]) for it in listed] == [
            ("a", "same", "running", ann.key_id),
            ("b", "other", "stopped", bob.key_id),
        ]
        assert "give either --all" in run(server, "sandboxes", "destroy", fails=True)
        assert "a and b each have a 'same'" in run(server, "sandboxes", "destroy", "same", fails=True)

        assert run(server, "sandboxes", "destroy", "--created-by", "typo") == "No sandbox matches.\n"

        assert run(server, "sandboxes", "destroy", "--created-by", ann.key_id) == "Destroyed a/same\n"
        last = list(ann.events())[-1]
        assert (last.event_type, last.reason, last.actor) == ("sandbox.destroyed", "operator", "")
        assert len(list(bob.list_sandboxes())) == 2

        server.stop()
        assert "the order is stored" in run(server, "sandboxes", "destroy", "--all", fails=True)
        server.start()
        wait_for(lambda: not list(bob.list_sandboxes()))
    with closing(sqlite3.connect(server.data_dir / "sandkeeper.db")) as database:
        wait_for(lambda: not database.execute("SELECT * FROM cleanups WHERE NOT confirmed").fetchall())


def test_a_key_that_calls_too_often_is_told_when_to_come_back(start_server):
    server = start_server(key_rate_limit=0.001, key_rate_burst=2, ephemeral=True)
    server.create().get()
    with fails_with("RATE_LIMITED") as failure:
        server.create()
    assert failure.code.name == "RESOURCE_EXHAUSTED"
    assert 900 < failure.retry_after <= 1001
    for client in clients(server, "a", "a", retry_for=0):
        with client:
            assert list(client.list_sandboxes()) == list(client.list_sandboxes()) == []
            with pytest.raises(RateLimitedError):
                list(client.list_sandboxes())


def test_the_sdk_waits_for_its_turn_and_runs_each_call_once(start_server):
    server = start_server(key_rate_limit=2, key_rate_burst=1, ephemeral=True)
    with sandkeeper.Client(server.address) as client, client.sandbox() as box:
        box.files.write("lines", "")
        for _ in range(3):
            box.exec("cat >>lines", stdin="line\n")
        box.files.move("lines", "moved")
        assert box.files.read_bytes("moved") == b"line\n" * 3
    assert "RATE_LIMITED" in server.log()
