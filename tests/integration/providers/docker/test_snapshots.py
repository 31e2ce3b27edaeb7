"""A sandbox needs its snapshot's image for as long as it has a container."""

from contextlib import suppress

import pytest

from sandkeeper_server.providers.docker.names import SANDBOX_LABEL, SNAPSHOT_LABEL
from tests.harness.churn import send
from tests.harness.docker_backend import BUSYBOX
from tests.harness.waiting import PATIENCE, wait_for

pytestmark = pytest.mark.slow


def stopped_copy(server, engine):
    """Returns it, the id of its snapshot, and that snapshot's image."""
    source = server.create(image=BUSYBOX)
    source.output(argv=["touch", "kept"])
    snapshot_id = source.call("CreateSnapshot").snapshot.snapshot_id
    copy = server.create(snapshot_id=snapshot_id)
    source.destroy()
    copy.call("StopSandbox")
    container = engine.docker("ps", "--all", "--quiet", f"--filter=label={SANDBOX_LABEL}={copy.created.uid}")
    return copy, snapshot_id, engine.docker("inspect", "--format={{.Image}}", container.strip()).strip()


@pytest.mark.parametrize("kind", ["docker", "podman"])
def test_a_stopped_sandbox_can_be_copied_after_its_snapshot_is_deleted(backend_of, start_server, kind):
    engine, server = backend_of(kind).engine, start_server(backend_of(kind))

    def images():
        return set(engine.docker("images", "--all", "--quiet", f"--filter=label={SNAPSHOT_LABEL}").split())

    def leaves_no_image():
        # Podman fails to list its images while one is being removed.
        with suppress(AssertionError):
            return images() <= before

    before = images()
    copy, snapshot_id, image = stopped_copy(server, engine)
    send(server, "DeleteSnapshot", PATIENCE, snapshot_id=snapshot_id)
    wait_for(
        lambda: "-snapshot:" not in engine.docker("inspect", "--format={{.RepoTags}}", image, check=False)
    )

    second_id = copy.call("CreateSnapshot").snapshot.snapshot_id
    second = server.create(snapshot_id=second_id)

    assert second.output(argv=["ls", "kept"]) == "kept\n"
    copy.destroy()
    send(server, "DeleteSnapshot", PATIENCE, snapshot_id=second_id)
    second.destroy()
    wait_for(leaves_no_image)


def test_a_sandbox_wakes_after_a_restart_though_its_image_is_gone(backend_of, start_server):
    """The first release removed a deleted snapshot's image from under stopped containers."""
    engine, server = backend_of("docker").engine, start_server(backend_of("docker"))
    copy, _, image = stopped_copy(server, engine)
    engine.docker("rmi", "--force", image)

    server.kill()
    server.start()

    assert copy.output(argv=["ls", "kept"]) == "kept\n"
    copy.destroy()
