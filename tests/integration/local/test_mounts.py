"""Volumes and the host's directories, at each level of host."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import sandkeeper
from sandkeeper import errors
from sandkeeper_guest.launcher import shares
from tests.conftest import scratch_directory
from tests.harness import ordinary_user
from tests.harness.observing import read_each
from tests.harness.server import Backend, clean_environment, fails_with
from tests.harness.waiting import PATIENCE, wait_for
from tests.integration.local.conftest import LEVELS, capabilities_of, server_run_by

STRANGER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to give files away and to mount")

PRIVILEGED_FILES = """
import ctypes, os, stat

libc = ctypes.CDLL(None)
open("plain", "w").close()
how = (ctypes.c_uint64 * 3)(os.O_CREAT | os.O_WRONLY, 0o4755, 0)
for attempt in (
    lambda: os.chmod("plain", 0o4755),
    lambda: os.fchmod(os.open("plain", os.O_RDONLY), 0o2755),
    lambda: os.open("opened", os.O_CREAT | os.O_WRONLY, 0o6755),
    lambda: os.mknod("node", stat.S_IFREG | 0o4755),
    lambda: os.mknod("whiteout", stat.S_IFCHR | 0o600, 0),
    lambda: os.setxattr("plain", "security.capability", bytes([1, 0, 0, 2, 128]) + bytes(15)),
):
    try:
        attempt()
        print("allowed")
    except PermissionError:
        pass
print(libc.syscall(437, -100, b"second", how, 24), libc.renameat2(-100, b"plain", -100, b"moved", 4))
os.mkfifo("fifo")
"""


@pytest.fixture
def client(host_server):
    with sandkeeper.Client(host_server.address, api_key="", ca_file="") as client:
        yield client


def owner_at(level):
    """A host's uid whose directories sandboxes of this level can write."""
    if os.geteuid() != 0:
        return os.geteuid()
    by_level = {"root": STRANGER, "root-bubblewrap": 65531, "ranged": ordinary_user.UID_WITH_RANGE}
    return by_level.get(level, ordinary_user.UID)


def directory_of(uid, parent):
    """Private to its owner, with one private file."""
    directory = Path(tempfile.mkdtemp(dir=parent))
    (directory / "given").write_text("from the host\n")
    (directory / "given").chmod(0o600)
    for path in (directory, directory / "given"):
        os.chown(path, uid, uid if os.geteuid() == 0 else -1)
    return directory


@pytest.fixture
def project(user, host_server):
    return directory_of(owner_at(user), host_server.mountable)


def refused(server, path, why, **mount):
    with fails_with("HOST_PATH_REFUSED") as failure:
        server.create("refused", mounts=[{"host_path": str(path), "path": "/in", **mount}])
    assert why in failure.message


def test_users_share_a_volume_and_none_can_change_a_read_only_one(client, strongest_user):
    name = client.volumes.create().volume_id
    with (
        client.sandbox(mounts=[f"{name}:/home/sandbox/.cache/pip"]) as writer,
        client.sandbox(mounts=[f"{name}:/in:ro", f"{name}:/out"], user=strongest_user and "4321") as other,
    ):
        writer.exec("echo one >~/.cache/pip/first; touch ~/.cache/beside").check()
        other.exec("cp /in/first /out/second").check()
        assert writer.files.read_text("/home/sandbox/.cache/pip/second") == "one\n"
        for change in ("touch /in/new", "rm /in/first", "chmod 0 /in/first"):
            assert "Read-only" in other.exec(change, user=strongest_user).stderr
        assert other.exec("mount -o remount,rw /in || umount /in", user=strongest_user).exit_code
    client.volumes.delete(name)


def test_a_volume_past_its_size_stops_its_writers_and_can_be_emptied(client, host_server):
    volume = client.volumes.create(size_bytes="16MiB")
    name = volume.volume_id
    with client.sandbox(mounts=[f"{name}:/v"]) as box, client.sandbox(mounts=[f"{name}:/v:ro"]) as reader:
        box.spawn("head -c 40M /dev/zero >/v/large")
        wait_for(lambda: box.refresh().state == "stopped")
        assert box.info.state_reason == "out_of_disk"
        assert any(f"volume '{name}'" in entry.line for entry in box.logs())
        assert reader.refresh().state == "running"
        with pytest.raises(errors.VolumeFullError, match=f"{name}:/full:allow-full"):
            box.exec("true")
        with client.sandbox(mounts=[f"{name}:/v:allow-full"]) as cleaner:
            cleaner.exec("rm /v/large").check()
        assert box.exec("ls /v").check().stdout == ""
    client.volumes.delete(name)
    local = host_server.data_dir / "local"
    wait_for(lambda: not [*local.glob(f"volumes/*/{volume.uid}"), *local.glob(f"trash/{volume.uid}")])


def test_a_link_in_the_sandboxs_files_does_not_redirect_a_mount(client, project):
    with client.sandbox(mounts=[f"{project}:/workspace/a/b:ro"]) as box:
        box.exec("mv a moved; ln -s /tmp a; mkdir /tmp/b").check()
        box.stop()
        assert box.exec("ls /tmp/b; cat a/b/given").check().stdout == "from the host\n"
    with pytest.raises(errors.InvalidArgumentError, match="among the host's tools"):
        client.create_sandbox(mounts=[f"{project}:/bin/more"])


def test_what_is_written_on_the_host_is_the_owners_and_has_no_privileges(client, project, user):
    with client.sandbox(mounts=[f"{project}:/workspace"], workdir="/workspace/sub") as box:
        assert box.exec("cd ..; cat given; echo more >>given").check().stdout == "from the host\n"
        box.files.write("/workspace/sub/uploaded", "text")
        assert box.exec(["python3", "-c", PRIVILEGED_FILES]).check().stdout == "-1 -1\n"
        assert box.info.spec.sudo == (user == "root")
        assert box.exec("sudo touch by-root || sudo chown 0 given || sudo chmod u+s given").exit_code
        refusal = errors.FilePermissionDeniedError if user == "root" else errors.UserUnsupportedError
        with pytest.raises(refusal, match="user"):
            box.files.as_user("root").write("by-root", "text")
        box.stop()
        box.exec("touch woken").check()

    found = {path.name: path.lstat() for path in project.rglob("*")}
    assert found.keys() == {"given", "sub", "uploaded", "plain", "fifo", "woken"}
    assert {(each.st_uid, each.st_gid) for each in found.values()} == {
        (owner_at(user), project.stat().st_gid)
    }
    assert not any(each.st_mode & (stat.S_ISUID | stat.S_ISGID) for each in found.values())
    assert (project / "given").read_text() == "from the host\nmore\n"


def test_a_read_only_directory_holds_against_root_and_leads_nowhere_else(client, project, strongest_user):
    (project / "up").symlink_to(project.parent)
    with client.sandbox(mounts=[f"{project}:/in:ro"]) as box:
        assert "Read-only" in box.exec("touch /in/given", user=strongest_user).stderr
        assert box.exec("cat /in/given; ls /in/up/ || echo nowhere").stdout == "from the host\nnowhere\n"
        if os.geteuid() == 0:
            assert not any(read_each(f"/proc/{box.info.pid}/fd", project.samefile))


def test_only_directories_under_the_roots_are_mounted_and_never_the_servers_own(host_server, project):
    with scratch_directory() as outside:
        (project.parent / f"{project.name}.link").symlink_to(outside)
        for path in (outside, outside / "missing", f"{project}.link", f"{project}/../../{outside.name}"):
            refused(host_server, path, "host_mount_roots")
    refused(host_server, project / "missing", "No such file")
    refused(host_server, project / "given", "is not a directory")
    for path in (host_server.directory, host_server.data_dir, host_server.data_dir / "local/sandboxes"):
        refused(host_server, path, "data directory", read_only=True)


def test_each_wake_judges_the_directory_again(client, project):
    with client.sandbox(mounts=[f"{project}:/in"]) as box, scratch_directory() as outside:
        box.stop()
        kept = project.rename(f"{project}.kept")
        project.symlink_to(outside)
        with pytest.raises(errors.HostPathRefusedError, match="host_mount_roots"):
            box.start()
        project.unlink()
        kept.rename(project)
        (project / "given").chmod(0o4755)
        with pytest.raises(errors.HostPathRefusedError, match="'given', which is set-id"):
            box.start()
        (project / "given").chmod(0o644)
        assert box.exec("cat /in/given").stdout == "from the host\n"


def test_the_launcher_takes_only_the_directory_that_was_judged(tmp_path):
    (judged := tmp_path / "judged").mkdir()
    found = judged.stat()
    share = {"source": str(judged), "device": found.st_dev, "inode": found.st_ino, "target": "/in"}
    os.close(shares.open_source(share))
    judged.rename(tmp_path / "moved")
    judged.symlink_to("moved")
    with pytest.raises(PermissionError, match="was replaced"):
        shares.open_source(share)
    judged.unlink()
    judged.mkdir()
    with pytest.raises(PermissionError, match="was replaced"):
        shares.open_source(share)


@needs_root
def test_a_directory_whose_owner_cannot_be_written_as_is_refused(host_server, client, user, project):
    strangers = directory_of(STRANGER + 1, host_server.mountable)
    strangers.chmod(0o777)
    if user == "root":
        with client.sandbox(mounts=[f"{strangers}:/a", f"{project}:/b"], user="4321") as box:
            box.exec("touch /a/new /b/new").check()
        assert [(each / "new").stat().st_uid for each in (strangers, project)] == [STRANGER + 1, STRANGER]
        return
    refused(host_server, strangers, f"belongs to uid {STRANGER + 1}")
    if capabilities_of(host_server).users:
        with pytest.raises(errors.SpecUnsupportedError, match="only one user"):
            client.create_sandbox(mounts=[f"{project}:/in"], sudo=True)
        with client.sandbox() as box:
            snapshot_id = box.create_snapshot().snapshot_id
        with pytest.raises(errors.HostPathRefusedError, match="made with root and users"):
            client.run_once("true", mounts=[f"{project}:/in"], snapshot_id=snapshot_id)


@needs_root
@pytest.mark.parametrize("user", ["root"], indirect=True, scope="session")
@pytest.mark.parametrize("default_user", [None, "root"])
def test_the_owners_files_are_writable_whatever_their_group(client, project, default_user):
    (project / "sub").mkdir()
    os.chown(project / "sub", STRANGER, STRANGER)
    os.chown(project, -1, 100)
    with client.sandbox(mounts=[f"{project}:/workspace"], user=default_user) as box:
        box.files.write("given", "one\n")
        box.exec("echo two >>given && cp given sub/copy").check()
        assert box.exec(f"chgrp 5 sub/copy || chgrp {STRANGER} sub/copy").exit_code
    found = [(project / name).stat() for name in ("given", "sub/copy")]
    assert [(each.st_uid, each.st_gid) for each in found] == [(STRANGER, STRANGER), (STRANGER, 100)]
    assert (project / "sub/copy").read_text() == "one\ntwo\n"


@needs_root
@pytest.mark.parametrize("user", ["ordinary"], indirect=True, scope="session")
def test_a_directory_that_only_the_server_cannot_look_into_is_refused(client, project, user):
    closed = directory_of(STRANGER, project)
    for mode in (0o700, 0o744):
        closed.chmod(mode)
        client.run_once("true", mounts=[f"{project}:/in"]).check()
    for owner, mode in ((STRANGER, 0o711), (owner_at(user), 0o000), (owner_at(user), 0o400)):
        os.chown(closed, owner, -1)
        closed.chmod(mode)
        with pytest.raises(errors.HostPathRefusedError, match="cannot be checked for set-id files"):
            client.run_once("true", mounts=[f"{project}:/in"])


@needs_root
@pytest.mark.parametrize("user", ["root"], indirect=True, scope="session")
def test_a_mount_beneath_a_directory_is_refused_or_stays_out_of_sight(host_server, client, project):
    (project / "inner").mkdir()
    with client.sandbox(mounts=[f"{project}:/in:ro"]) as box:
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", project / "inner"], check=True)
        try:
            (project / "inner/later").touch()
            assert box.exec("ls /in/inner").check().stdout == ""
            refused(host_server, project, "mounted in it, at 'inner'")
        finally:
            subprocess.run(["umount", project / "inner"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS[:2])  # With such a mount, a user with a range has one id too.
def test_an_image_writes_as_the_owner(level, bash_image):
    backend = Backend(bash_image.settings, bash_image.env, {"image": bash_image.reference})
    with (
        scratch_directory() as directory,
        scratch_directory() as root,
        server_run_by(level, directory, backend, host_mount_roots=root) as server,
    ):
        project = directory_of(owner_at(level), root)
        box = server.start().create(mounts=[{"host_path": str(project), "path": "/src"}])
        box.output("cp /src/given /src/copy")
        assert (project / "copy").stat().st_uid == owner_at(level)


@pytest.mark.parametrize("level", LEVELS)
def test_a_private_server_works_on_its_users_own_files(level):
    pythons = {"ranged": ordinary_user.PYTHON_WITH_RANGE, "ordinary": ordinary_user.PYTHON}
    python = pythons[level] if level in pythons and os.geteuid() == 0 else [sys.executable]
    owner = 0 if level == "root" else owner_at(level)
    with scratch_directory() as directory:
        project = directory_of(owner, directory)
        program = f"import os, sandkeeper.cli.app as cli; os.chdir({str(project)!r}); cli.main()"
        done = subprocess.run(
            [*python, "-c", program, "run", "--local", "-v", ".:/workspace", "--", "cp", "given", "copy"],
            env=clean_environment(),
            input="",
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        assert (project / "copy").stat().st_uid == owner
