from sandkeeper.v1.event_pb2 import ListLifecycleEventsRequest
from tests.harness.modal_backend import backend_for
from tests.harness.waiting import PATIENCE, wait_for


def test_a_restarted_server_adopts_a_sandbox_and_saves_it_before_its_lifetime_ends(modal, start_server):
    server = start_server(backend_for(modal))
    box = server.create(secret_env={"KEY": "private-value"})
    box.output("echo kept > file; note=remembered; touch /run/same-instance")

    server.kill()
    server.start()
    assert box.output("test -e /run/same-instance && echo $note") == "remembered\n"
    assert len(modal.created()) == 1

    # The next instance has a short life, and is saved half-way through it.
    box.call("StopSandbox")
    server.stop()
    server.settings["modal_lifetime"] = 16
    server.start()
    box.output("echo later >> file")
    wait_for(lambda: not modal.running())

    assert box.output("cat file; echo $note ${#KEY}") == "kept\nlater\nremembered 13\n"
    request = ListLifecycleEventsRequest(sandbox_id=box.id, event_types=["sandbox.stopped"])
    assert len(server.sandboxes.ListLifecycleEvents(request, timeout=PATIENCE).events) == 2
    stored = [sandbox.definition.SerializeToString() for sandbox in modal.created()]
    for image in list(modal.images.by_id.values()):
        stored += [path.read_bytes() for path in image.root.rglob("*") if path.is_file()]
    assert not any(b"private-value" in data for data in stored)


def test_a_destroyed_sandbox_leaves_none_of_its_saved_files_at_modal(modal, start_server):
    box = start_server(backend_for(modal)).create()
    built = set(modal.images.by_id)
    for _ in range(2):
        box.call("StopSandbox")
        box.call("StartSandbox")
    box.destroy()
    wait_for(lambda: set(modal.images.by_id) == built)
