"""Which steps run, and what the cache keeps."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandkeeper
from sandkeeper import errors
from tests.harness import docker_images, layers
from tests.harness.waiting import wait_for

RANDOM = "RUN head -c 12 /dev/urandom | base64 >> /random"


def test_only_what_follows_a_change_runs_again(any_project):
    steps = "RUN echo 1 > /log\nCOPY used /\nRUN cat /used >> /log\nRUN echo {} >> /log"
    project = any_project.write(steps.format("a"), {"used": "x\n", "unused": ""})
    first = project.build()
    assert len(project.steps_run) == 4

    os.utime(project.directory / "used", (1, 1))
    assert project.write("# moved\n" + steps.format("a"), {"unused": "changed"}).build() == first
    assert project.steps_run == []

    project.write(steps.format("b")).build()
    assert project.steps_run == ["RUN echo b >> /log"]
    built = project.write(steps.format("b"), {"used": "y\n"}).build()
    assert len(project.steps_run) == 3
    assert project.output(built, "cat /log") == "1\ny\nb\n"


def test_arguments_modes_and_stages_are_part_of_a_step(project):
    project.write(
        f"ARG V\nRUN echo $V > /v\nFROM {project.image}\nCOPY file /\nCOPY --from=0 /v /", {"file": ""}
    )
    project.build(build_args={"V": "1"})
    assert project.output(project.build(build_args={"V": "2"}), "cat /v") == "2\n"
    assert project.steps_run == ["RUN echo $V > /v", "COPY --from=0 /v /"]
    (project.directory / "file").chmod(0o700)
    assert project.output(project.build(build_args={"V": "2"}), "stat -c %a /file") == "700\n"


def test_no_cache_runs_every_step_and_later_builds_stand_on_that(project):
    before = project.write(f"{RANDOM}\nRUN cp /random /copy").build()
    old = project.output(before, "cat /copy")
    after = project.build(no_cache=True)
    assert (after.snapshot_id, len(project.steps_run)) == (before.snapshot_id, 2)
    new = project.output(after, "cat /copy")
    assert project.output(project.build(labels={"other": "id"}), "cat /copy") == new != old
    assert project.steps_run == []


def test_overlapping_builds_run_each_step_once(project):
    project.write(f"{RANDOM}\nRUN sleep 0.5; echo slept")

    def build(number):
        log = []
        labels = {"variant": str(number % 2)}
        return project.client.build(project.directory, labels=labels, on_output=log.append), "".join(log)

    with ThreadPoolExecutor(8) as pool:
        built, logs = zip(*pool.map(build, range(8)), strict=True)
    distinct = {snapshot.snapshot_id: snapshot for snapshot in built}
    assert len(distinct) == 2
    assert len({project.output(snapshot, "cat /random") for snapshot in distinct.values()}) == 1
    assert 1 <= sum("\nslept\n" in log for log in logs) <= 4


@pytest.mark.slow
def test_the_cache_has_a_budget_for_each_tenant_and_is_in_no_list_or_quota(own_project):
    project = own_project(build_cache_size="15MiB", tenant_max_snapshots=1)
    large = "".join(f"RUN head -c 6M /dev/urandom > /{name}\n" for name in "abc")
    built = project.write(large).build()
    assert project.client.list_snapshots() == [built] == [project.build()]
    with pytest.raises(errors.QuotaExceededError):
        project.build(labels={"another": "snapshot"})
    assert project.steps_run == []

    kept = project.server.data_dir / "local/snapshots"
    project.client.delete_snapshot(built.snapshot_id)
    wait_for(lambda: len(os.listdir(kept)) == 3)
    project.client.delete_snapshot(project.build().snapshot_id)
    assert project.steps_run == ["RUN head -c 6M /dev/urandom > /c"]

    key = project.server.run("keys", "create", "--tenant", "other").stdout.strip()
    with sandkeeper.Client(project.server.address, api_key=key) as project.client:
        wait_for(lambda: _accepts(project.client))
        project.build()
    assert len(project.steps_run) == 3

    project.server.stop()
    project.server.start("--ephemeral").stop()
    assert os.listdir(kept) == []


@pytest.mark.slow
def test_a_build_that_is_wholly_cached_counts_as_a_use_of_its_steps(own_project):
    project = own_project(build_cache_size="15MiB")
    large = "RUN head -c 6M /dev/urandom > /{}\n".format
    stages = f"{large('a')}FROM {project.image}\nCOPY --from=0 /bin/sh /copied\n"
    project.write(stages).build()
    project.write(large("b")).build()
    project.write(stages).build()
    project.write(large("c")).build()

    project.write(stages + "RUN true").build()
    assert project.steps_run == ["RUN true"]


def _accepts(client):
    try:
        return client.server_info()
    except errors.UnauthenticatedError:
        return None


@pytest.mark.slow
def test_a_newer_image_under_the_same_tag_is_built_on(own_project, image_registry):
    project, built = own_project(), []
    for version in (b"1", b"2"):
        tars = layers.written_by(docker_images.write_busybox), layers.layer(layers.file("version", version))
        project.image = image_registry.publish(*tars, name="moving")
        assert project.server.run("images", "pull", project.image).returncode == 0
        built.append(project.write("RUN cp /version /seen").build())
        assert project.output(built[-1], ["cat", "/seen"]) == version.decode()
    assert project.client.list_snapshots() == built[1:]
