"""The engine finishes a request whose client was killed, perhaps after the next server has cleaned up."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandkeeper_server.providers.docker.names import DEPLOYMENT_LABEL, SANDBOX_LABEL, SNAPSHOT_LABEL
from tests.harness.docker_backend import BUSYBOX
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["docker", "podman"])
def test_a_container_and_a_snapshot_that_appear_late_are_removed_and_nothing_else(
    backend_of, start_server, kind
):
    engine = backend_of(kind).engine
    docker = engine.docker
    server = start_server(backend_of(kind), reconcile_interval=0.2)
    box = server.create(image=BUSYBOX)
    box.output(argv=["touch", "kept"])
    snapshot_id = box.call("CreateSnapshot").snapshot.snapshot_id
    box.call("StopSandbox")
    name = docker("ps", "--all", "--format={{.Names}}", f"--filter=label={SANDBOX_LABEL}={box.created.uid}")
    deployment, uid = name.split("-")[1], uuid.uuid4().hex
    image = f"sandkeeper-{deployment}-snapshot:{uid}"

    changes = f"LABEL {DEPLOYMENT_LABEL}={deployment}", f"LABEL {SNAPSHOT_LABEL}={uid}"
    engine.import_image(image, changes=changes)
    labels = f"--label={DEPLOYMENT_LABEL}={deployment}", f"--label={SANDBOX_LABEL}={uid}"
    docker("create", f"--name=sandkeeper-{deployment}-{uid}-{uid}", *labels, BUSYBOX, "true")

    wait_for(lambda: uid not in docker("ps", "--all", "--format={{.Names}}"))
    wait_for(lambda: not docker("image", "inspect", image, check=False))
    for each in (box, server.create(snapshot_id=snapshot_id)):
        assert each.output(argv=["ls", "kept"]) == "kept\n"
        each.destroy()


def test_replicas_on_one_engine_install_the_guest_in_turn(backend_of, make_server, postgres_url):
    shared = {"database_url": postgres_url, "encryption_key": "the same thirty-two characters on both"}
    replicas = [make_server(backend_of("docker"), **shared).start() for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        boxes = list(pool.map(lambda replica: replica.create(), replicas))
    assert [box.output("echo hi") for box in boxes] == ["hi\n"] * 2
    for box in boxes:
        box.destroy()
