"""Local sandboxes from images, at each level of host."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sandkeeper.v1 import sandbox_service_pb2
from tests.conftest import scratch_directory
from tests.harness import docker_images, layers, ordinary_user, shell_cases
from tests.harness.needs import needs_program
from tests.harness.server import Backend, clean_environment, fails_with
from tests.harness.waiting import PATIENCE
from tests.integration.commands.test_shell import run
from tests.integration.local.conftest import LEVELS, capabilities_of, server_run_by

pytestmark = needs_program("busybox")


@functools.cache
def busybox():
    return layers.written_by(docker_images.write_busybox)


@pytest.fixture(scope="module", params=LEVELS)
def level(request):
    return request.param


@pytest.fixture(scope="module")
def server(level, bash_image):
    backend = Backend(bash_image.settings, bash_image.env)
    with scratch_directory() as directory, server_run_by(level, directory, backend=backend) as server:
        yield server.start()


def sh(box, script, **fields):
    return box.output(argv=["sh", "-c", script], **fields)


def snapshot(box):
    return box.call("CreateSnapshot").snapshot.snapshot_id


@pytest.mark.parametrize("has_image", [False, True], ids=["tools", "image"])
@pytest.mark.parametrize("level", LEVELS[1:] or LEVELS, indirect=True, scope="module")
def test_the_shell_has_none_of_the_reported_faults(server, bash_image, has_image):
    """Root's level has them in test_shell.py."""
    for steps in shell_cases.REPORTED.values():
        box = server.create(image=bash_image.reference if has_image else "")
        run(box, steps)
        box.destroy()


def test_an_images_settings_are_the_defaults_and_nothing_of_the_host_is_there(server, image_registry):
    config = {"Env": ["PATH=/bin", "A=b c"], "User": "app", "WorkingDir": "/home/app"}
    box = server.create(image=image_registry.publish(busybox(), config=config))

    seen = sh(box, "echo $A; pwd; id -un; touch mine; hostname -i; ls /usr/lib /.sandkeeper/python 2>&-; :")

    user = "app" if capabilities_of(server).users else "root"
    assert seen.splitlines() == ["b c", "/home/app", user, "127.0.0.1"]


def test_root_changes_an_images_files_for_its_own_sandbox_and_forks_alone(server, image_registry):
    image = image_registry.publish(busybox(), layers.layer(layers.file("data/old", b"old\n")))
    box = server.create(image=image)
    sh(box, "echo new >> /data/old; mv /data /moved; rm /bin/yes")
    box.call("StopSandbox")
    describe = "cat /moved/old /data/old 2>&-; ls /bin/yes 2>&-; :"

    assert sh(box, describe) == sh(server.create(snapshot_id=snapshot(box)), describe) == "old\nnew\n"
    assert sh(server.create(image=image), describe) == "old\n/bin/yes\n"


def test_an_image_cannot_redirect_the_sandboxs_mounts_or_files(server, image_registry):
    with scratch_directory() as outside:
        outside.chmod(0o777)
        links = [layers.symlink(name, str(outside)) for name in ("proc", "dev", "run", "sys", ".sandkeeper")]
        box = server.create(
            image=image_registry.publish(busybox(), layers.layer(*links, layers.symlink("etc", str(outside))))
        )

        assert sh(box, "cat /proc/1/comm /etc/hostname; ls /dev/null") == "sandkeeper\nsandbox\n/dev/null\n"
        assert os.listdir(outside) == []


def test_a_sandbox_and_its_snapshots_keep_their_digest_when_the_tag_moves(server, image_registry, level):
    def publish(version):
        tar = layers.layer(layers.file("version", version))
        return image_registry.publish(busybox(), tar, name=f"moving-{level}")

    image = publish(b"first")
    box, source = server.create(image=image), server.create(image=image)
    snapshot_id = snapshot(source)
    source.destroy()
    box.call("StopSandbox")
    publish(b"second")
    server.stop()
    for command in (["pull", image], ["prune"]):
        assert server.run("images", *command).returncode == 0
    server.start()

    assert sh(server.create(image=image), "cat /version") == "second"
    assert sh(box, "cat /version") == "first"
    box.destroy()
    fork = server.create(snapshot_id=snapshot_id)
    assert sh(fork, "cat /version") == "first"

    fork.destroy()
    server.sandboxes.DeleteSnapshot(sandbox_service_pb2.DeleteSnapshotRequest(snapshot_id=snapshot_id))
    untagged = [
        line.split() for line in server.run("images", "ls").stdout.splitlines() if line.startswith("- ")
    ]
    assert [holders for _, _, _, _, holders, *_ in untagged] == ["0"]


def test_a_missing_image_is_named_and_leaves_nothing(server, image_registry):
    with fails_with("IMAGE_NOT_FOUND") as failure:
        server.create("missing", image=f"{image_registry.address}/absent")

    assert "absent" in failure.message


def test_a_private_server_runs_an_image_with_no_daemon_and_removes_it(level, bash_image):
    pythons = {
        "root": (sys.executable,),
        "ranged": ordinary_user.PYTHON_WITH_RANGE,
        "ordinary": ordinary_user.PYTHON,
    }
    python = pythons[level if os.geteuid() == 0 else "root"]
    options = ["--local", "--provider", "local", "--image", bash_image.reference]
    with scratch_directory() as temporary:
        temporary.chmod(0o1777)

        done = subprocess.run(
            [*python, "-m", "sandkeeper", "run", *options, "--", "cat", "/etc/layer"],
            env=clean_environment(**bash_image.env, TMPDIR=str(temporary)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
        )

        assert (done.returncode, done.stdout) == (0, "second\n"), done.stderr
        assert os.listdir(temporary) == []


def test_each_level_has_images_and_overlays_and_all_but_the_last_have_users(server, level):
    can = capabilities_of(server)

    assert (can.images, can.copy_on_write_forks, can.users) == (True, True, level != "ordinary")


def test_with_root_off_an_image_has_one_id_and_keeps_it_once_root_is_on(start_server, image_registry):
    server = start_server(Backend(image_registry.settings, image_registry.env), local_root=False)
    box = server.create(image=image_registry.publish(busybox()))
    script = (
        "echo $(id -u) >> /etc/mine; cat /etc/mine; grep CapEff /proc/self/status; wc -l < /proc/self/uid_map"
    )
    assert sh(box, script).split() == ["0", "CapEff:", "0" * 16, "1"]
    box.call("StopSandbox")

    server.stop()
    server.settings["local_root"] = True
    server.start()

    assert sh(box, script).split() == ["0", "0", "CapEff:", "0" * 16, "1"]


@pytest.mark.skipif(os.geteuid() != 0, reason="Debian's bubblewrap mounts no overlays")
def test_a_root_server_that_has_only_bubblewrap_still_shares_files_between_forks(start_server):
    assert capabilities_of(start_server(local_launcher="bubblewrap")).copy_on_write_forks


def test_a_host_that_has_only_bubblewrap_says_why_it_has_no_images(start_server):
    with fails_with("SPEC_UNSUPPORTED") as failure:
        start_server(local_launcher="bubblewrap").create(image="debian")

    assert "local_launcher" in failure.message


@pytest.mark.skipif(os.geteuid() != 0, reason="the test users need root")
@pytest.mark.timeout(400)
@pytest.mark.parametrize("python", [ordinary_user.PYTHON_WITH_RANGE, ordinary_user.PYTHON], ids=LEVELS[1:])
def test_the_contract_suite_passes_as_an_ordinary_user(python):
    suite = Path(__file__).parents[2] / "contract/test_provider.py"
    with scratch_directory() as temporary:
        temporary.chmod(0o1777)
        options = [
            "-q",
            "--everything",
            "-k",
            "local",
            "--no-skips",
            "-p",
            "no:cacheprovider",
            f"--basetemp={temporary}/pytest",
        ]

        done = subprocess.run(
            [*python, "-B", "-m", "pytest", suite, *options], capture_output=True, text=True
        )

    assert done.returncode == 0, done.stdout[-5000:]


def test_an_images_jdk_and_apt_are_set_up_for_the_sandbox(server, image_registry):
    files = layers.layer(
        layers.file("opt/jdk/bin/java", b""),
        layers.file("opt/jdk/conf/net.properties", b"own=1"),
        layers.file("etc/apt/apt.conf.d/own", b""),
    )
    image = image_registry.publish(busybox(), files, config={"Env": ["PATH=/opt/jdk/bin:/bin"]})
    box = server.create(image=image, network={"mode": "NETWORK_MODE_PUBLIC"})

    assert {"own=1", "https.proxyPort=61080"} <= set(sh(box, "cat /opt/jdk/conf/net.properties").split())
    assert ("Sandbox::User" in sh(box, "cat /etc/apt/apt.conf.d/*")) != capabilities_of(server).users
