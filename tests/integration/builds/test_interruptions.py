"""A build that does not finish leaves nothing but cache."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from sandkeeper import errors
from sandkeeper.v1 import build_pb2 as pb
from tests.harness.server import Backend, clean_environment, fails_with
from tests.harness.waiting import PATIENCE, wait_for

WAITING = "RUN echo first\nRUN echo waiting; until test -e /go; do sleep 0.02; done; echo went"


def attach(project):
    """Returns once the second step waits."""
    request = pb.BuildSnapshotRequest(dockerfile=(project.directory / "Dockerfile").read_text())
    stream = project.server.sandboxes.BuildSnapshot(request, timeout=2 * PATIENCE)
    next(response for response in stream if response.output == b"waiting\n")
    return stream


def let_it_go(project):
    [sandbox] = project.sandboxes()
    with suppress(errors.SandkeeperError):  # The step's end may overtake the answer.
        sandbox.files.write("/go", "")


@pytest.mark.slow
def test_a_repeat_attaches_and_a_build_that_nobody_follows_ends(own_project):
    project = own_project(claim_grace_period=4).write(WAITING)
    attach(project).cancel()
    wait_for(lambda: not project.sandboxes())
    assert project.client.list_snapshots() == []

    first = attach(project)
    [sandbox] = project.sandboxes()
    first.cancel()
    second = attach(project)
    assert [each.info.uid for each in project.sandboxes()] == [sandbox.info.uid]
    let_it_go(project)
    *rest, last = second
    assert b"".join(response.output for response in rest) == b"went\n"
    assert [each.snapshot_id for each in project.client.list_snapshots()] == [last.snapshot.snapshot_id]

    stream = attach(project.write(WAITING + " again"))
    project.sandboxes()[0].destroy()
    with fails_with("BUILD_FAILED"):
        list(stream)
    with pytest.raises(errors.BuildFailedError):
        project.write("RUN false").build()
    wait_for(lambda: not project.sandboxes())


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_the_sdk_goes_on_from_the_cache_when_the_server_comes_back(own_project, how):
    project, log = own_project(replica_lease=1.5, claim_grace_period=3).write(WAITING), []
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(project.build, on_output=log.append)
        wait_for(lambda: "waiting\n" in log)
        [orphan] = project.sandboxes()
        project.server.stop(how)
        project.server.start()
        wait_for(lambda: log.count("waiting\n") == 2)
        wait_for(lambda: orphan.info.uid not in [each.info.uid for each in project.sandboxes()])
        let_it_go(project)
        building.result(PATIENCE)
    assert log.count("first\n") == 1
    wait_for(lambda: not list(project.server.data_dir.glob("local/sandboxes/*")))


@pytest.mark.slow
def test_a_step_outlasts_its_sandboxs_lease_but_not_the_builds_timeout(own_project):
    project = own_project(replica_lease=1.5, claim_grace_period=3, build_timeout=15)
    project.write("RUN true").build()
    with pytest.raises(errors.BuildFailedError, match=r"line 4.*build_timeout.*\nawake"):
        project.write("RUN true\nRUN sleep 5.5; echo awake; sleep 99").build()
    wait_for(lambda: not project.sandboxes())


@pytest.mark.slow
def test_a_caller_that_stops_reading_does_not_keep_a_build_past_its_timeout(own_project):
    project = own_project(build_timeout=12)
    project.write("RUN true").build()
    stream = attach(project.write("RUN echo waiting; sleep 0.2; yes"))
    wait_for(lambda: not project.sandboxes())
    with fails_with("BUILD_FAILED"):
        list(stream)


@pytest.mark.slow
def test_a_timeout_before_the_first_step_is_a_failure_too(own_project):
    with pytest.raises(errors.BuildFailedError, match="build_timeout") as failure:
        own_project(build_timeout=0.001).write("RUN true").build()
    assert failure.value.line in (0, 1)


@pytest.mark.slow
def test_replicas_each_build_on_their_own_host(project_on, start_server, bash_image, postgres_url):
    backend = Backend(bash_image.settings, bash_image.env)
    one = project_on(start_server(backend, database_url=postgres_url))
    key = one.server.data_dir / "encryption.key"
    other = project_on(start_server(backend, database_url=postgres_url, encryption_key_file=key))
    one.write("RUN echo made > /made")
    for project in (one, other, one):
        assert project.output(project.build(snapshot_id="shared"), "cat /made") == "made\n"
    assert (len(other.steps_run), one.steps_run) == (1, [])


def test_the_command_line(project):
    def build(*arguments):
        command = [sys.executable, "-m", "sandkeeper", "build", project.directory, *arguments]
        env = clean_environment(SANDKEEPER_ADDRESS=project.server.address)
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)

    project.write("ARG CODE\nRUN printf '\\033[31mred\\033]0;title\\a'; exit $CODE")
    done = build("--id", "from-cli", "--build-arg", "CODE=0", "--network", "none")
    assert (done.returncode, done.stdout) == (0, "from-cli\n")
    assert "[2/2] RUN printf" in done.stderr
    assert done.stderr.endswith("\nred\\x1b]0;title\\x07\n")
    failed = build("--build-arg", "CODE=7", "--quiet")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "red" in failed.stderr.splitlines()[0]
    assert "line 4" in failed.stderr.splitlines()[1]
