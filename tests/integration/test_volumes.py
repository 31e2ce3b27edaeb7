"""VolumeService and mounts, through the SDK and the command line."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import sandkeeper
from sandkeeper import Mount, errors
from tests.harness.needs import require_users
from tests.harness.waiting import wait_for
from tests.integration.cli.conftest import cli as cli


def connect(server):
    return sandkeeper.Client(server.address, api_key="", ca_file="")


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


@pytest.mark.parametrize("provider", ["local", "docker"])
def test_forks_and_restores_keep_the_volume_as_it_is_now(server_of, provider):
    require_users(server_of(provider))
    with connect(server_of(provider)) as client:
        volume = client.volumes.create(provider=provider, labels={"test": "forks"})
        assert client.volumes.list(labels={"test": "forks"}) == [volume]
        with client.sandbox(mounts=[f"{volume.volume_id}:/data/./x/"], user="4321", workdir="/w") as box:
            assert box.info.spec.provider == provider
            assert box.info.spec.mounts == (Mount(volume_id=volume.volume_id, path="/data/x"),)
            box.exec("echo old | tee own >/data/x/shared").check()
            snapshot = box.create_snapshot()
            [fork] = box.fork()
            fork.exec("echo new | tee own >/data/x/shared").check()
            box.restore(snapshot.snapshot_id)
            assert box.exec("cat own /data/x/shared").stdout == "old\nnew\n"
        fork.stop()
        with pytest.raises(errors.VolumeInUseError) as caught:
            client.volumes.delete(volume.volume_id)
        assert caught.value.metadata["sandbox_id"] == fork.id
        fork.destroy()
        client.volumes.delete(volume.volume_id)
        client.delete_snapshot(snapshot.snapshot_id)

        events = client.events(labels={"test": "forks"})
        assert [(each.event_type, each.uid, each.data.volume_id) for each in events] == [
            (kind, volume.uid, volume.volume_id) for kind in ("volume.created", "volume.deleted")
        ]


def test_a_volume_that_is_missing_for_a_while_costs_the_sandbox_none_of_its_own_files(server, client):
    volume = client.volumes.create()
    [place] = server.data_dir.glob(f"local/volumes/*/{volume.uid}")
    with client.sandbox(mounts=[f"{volume.volume_id}:/data"]) as box:
        box.exec("echo kept >own").check()
        box.stop()
        (place / "files").rename(place / "away")
        with pytest.raises(errors.ProviderFailedError, match=f"volume '{volume.volume_id}'"):
            box.start()
        (place / "away").rename(place / "files")
        assert box.exec("cat own").stdout == "kept\n"


async def test_the_async_client_mounts_a_volume_for_one_command(server):
    async with sandkeeper.AsyncClient(server.address, api_key="", ca_file="") as client:
        name = (await client.volumes.create(size_bytes="64MiB")).volume_id
        await client.run_once("echo kept >/tmp/note", mounts=f"{name}:/tmp")
        async with client.sandbox(mounts=[Mount(volume_id=name, path="/workspace", read_only=True)]) as box:
            assert await box.files.read_text("note") == "kept\n"
            with pytest.raises(errors.FilePermissionDeniedError):
                await box.files.write("note", "changed")


def test_the_command_line_manages_and_mounts_volumes(cli):
    assert cli("volumes", "create", "notes", "--size", "32MiB", "-l", "test=cli") == "notes\n"
    assert "32.0MiB" in cli("volumes", "ls", "-l", "test=cli")
    assert json.loads(cli("volumes", "ls", "-l", "test=cli", "--json"))[0]["size_bytes"] == 32 << 20
    cli("create", "reader", "-v", "notes:/notes:RO")
    assert "notes:/notes:ro" in cli("get", "reader")
    assert "sandbox 'reader'" in cli("volumes", "rm", "notes", code=1)
    cli("rm", "reader")
    assert cli("volumes", "rm", "notes") == "notes\n"
    assert "begins with ./" in cli("create", "-v", "notes:/notes", code=1)
    assert "host_mount_roots" in cli("create", "-v", ".:/workspace", code=1)
    for wrong in ("notes", ":/notes", "notes:/notes:z"):
        assert "SOURCE:PATH" in cli("create", "-v", wrong, code=2)


def test_mounts_that_make_no_sense_are_refused_with_the_cause(client):
    reserved = (
        "/",
        "/proc/1",
        "//dev",
        "/run/x",
        "/.sandkeeper",
        "/var",
        "/var/lib/sandkeeper/x",
        "/etc",
        "/usr",
    )
    for mounts, cause in (
        *(([f"v:{path}"], "collides with") for path in reserved),
        (["v:data"], "absolute"),
        (["v:/a/../proc"], "absolute"),
        (["v:/a\nb"], "printable"),
        (["v:/" + "n" * 256], "255"),
        (["v:/a", "w:/a/"], "overlaps"),
        (["v:/a/b", "w:/a"], "overlaps"),
        (["/srv:/a:allow-full"], "only for a volume"),
        ([Mount(path="/a")], "exactly one"),
        ([Mount(volume_id="v", host_path="/srv", path="/a")], "exactly one"),
        ([Mount(host_path="srv", path="/a")], "absolute"),
        ([f"v:/{number}" for number in range(33)], "32"),
    ):
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            client.create_sandbox(mounts=mounts)
    for options in ({"size_bytes": -1}, {"size_bytes": 1 << 62}, {"provider": "none"}, {"volume_id": "../x"}):
        with pytest.raises(errors.InvalidArgumentError, match=next(iter(options))):
            client.volumes.create(**options)


@pytest.mark.slow
def test_a_delete_on_one_replica_and_a_create_on_another_never_both_succeed(start_server, postgres):
    shared = {"database_url": postgres.create_database(), "encryption_key": "k" * 32, "replica_lease": "3s"}
    host, other = start_server(**shared), start_server(**shared)

    def mount(name):
        with suppress(errors.VolumeNotFoundError):
            return here.create_sandbox(mounts=[f"{name}:/data"])

    def delete(name):
        with suppress(errors.VolumeInUseError):
            there.volumes.delete(name)
            return True

    with connect(host) as here, connect(other) as there, ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            name = here.volumes.create().volume_id
            mounting, deleting = pool.submit(mount, name), pool.submit(delete, name)
            box = mounting.result()
            assert bool(box) != bool(deleting.result())
            if box:
                box.destroy()
                assert delete(name)
    wait_for(lambda: not list(host.data_dir.glob("local/volumes/*/*")))


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "link"), [("docker", "a/b"), ("podman", "a")])
def test_a_container_is_stopped_for_its_volume_and_a_link_redirects_no_mount(server_of, engine, link):
    with connect(server_of(engine)) as client:
        name = client.volumes.create(provider="docker", size_bytes="16MiB").volume_id
        with client.sandbox(mounts=[f"{name}:/workspace/a/b"]) as box:
            box.exec("touch a/b/by-a-user", user="4321").check()
            box.spawn("head -c 30M /dev/zero >a/b/large")
            wait_for(lambda: box.refresh().state == "stopped")
            assert box.info.state_reason == "out_of_disk"
            with pytest.raises(errors.VolumeFullError):
                box.start()
            with client.sandbox(mounts=[f"{name}:/v:allow-full"]) as cleaner:
                cleaner.exec("rm /v/large").check()
            box.exec(f"mv a moved; mkdir -p $(dirname {link}); ln -s /etc {link}").check()
            box.stop()
            with pytest.raises(errors.SandkeeperError, match=f"/workspace/{link} is a link"):
                box.start()
        client.volumes.delete(name)
