import http.client
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest

import sandkeeper
from sandkeeper import errors


def test_the_block_destroys_its_sandbox_on_an_exception(client, labels):
    with pytest.raises(KeyError), client.sandbox(labels=labels):
        raise KeyError(*client.list_sandboxes(labels=labels))
    assert client.list_sandboxes(labels=labels) == []


def test_a_block_whose_sandbox_fails_to_start_leaves_nothing(client, labels):
    check = sandkeeper.HealthCheck(tcp_port=1)
    with (
        pytest.raises(errors.StartFailedError),
        client.sandbox(labels=labels, main_command="exit 3", health_check=check),
    ):
        pass
    assert client.list_sandboxes(labels=labels) == []


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True])
def test_a_block_whose_start_refuses_an_argument_leaves_nothing(client, labels, named):
    sandbox_id = labels["test"] if named else None
    with (
        pytest.raises(errors.InvalidArgumentError, match="did not start"),
        client.sandbox(sandbox_id, labels=labels, workdir="/proc/absent/directory"),
    ):
        pass
    assert client.list_sandboxes(labels=labels) == []


@pytest.mark.slow
def test_a_block_that_is_refused_spares_a_failed_sandbox_with_its_id(client, labels):
    with pytest.raises(errors.InvalidArgumentError):
        client.create_sandbox(labels["test"], labels=labels, workdir="/proc/absent/directory")
    for options in ({"cpus": -1}, {"env": {"OTHER": "request"}}):
        with pytest.raises(errors.SandkeeperError), client.sandbox(labels["test"], **options):
            pass
    assert client.destroy_sandboxes(labels=labels) == [labels["test"]]


def test_a_block_never_destroys_a_sandbox_that_is_not_its_own(client, box):
    with pytest.raises(errors.SandboxExistsError), client.sandbox(box.id, env={"OTHER": "request"}):
        pass
    box.destroy()
    with client.sandbox(box.id) as successor:
        box.destroy()
        assert successor.refresh().state == "running"


def test_a_sandbox_is_updated_stopped_and_started(client, box, labels):
    info = box.update(
        labels=labels, ttl=timedelta(hours=1), secret_env={"TOKEN": "t"}, allowed_hosts=["a.test"]
    )
    assert info.spec.network == sandkeeper.Network("allowlist", ("a.test",))
    assert timedelta(minutes=50) < info.expire_time - datetime.now(UTC) <= timedelta(hours=1)
    assert box.exec("echo $TOKEN").stdout == "t\n"
    assert box.usage().processes > 0
    assert box.stop().state == "stopped"
    assert not box.check_health().healthy
    assert [found.id for found in client.list_sandboxes(labels=labels, states=["stopped"])] == [box.id]
    assert box.start().state == "running"
    assert box.update(ttl=None).expire_time is None
    assert box.info.labels == labels


def test_a_snapshot_forks(client, box):
    box.files.write("state", "saved")
    snapshot = box.create_snapshot()
    assert client.list_snapshots(sandbox_id=box.id) == [snapshot]
    with client.sandbox(snapshot_id=snapshot.snapshot_id) as fork:
        client.delete_snapshot(snapshot.snapshot_id)
        assert fork.files.read_text("state") == "saved"


def test_a_port_gets_a_url(client):
    serve = ["python3", "-m", "http.server", "8000", "--bind", "127.0.0.1"]
    with client.sandbox(main_command=serve, health_check=sandkeeper.HealthCheck(tcp_port=8000)) as box:
        url = urlsplit(box.expose_port(8000))

        def status():
            connection = http.client.HTTPConnection("127.0.0.1", url.port)
            connection.request("GET", "/", headers={"Host": url.netloc})
            return connection.getresponse().status

        assert status() == 200
        box.unexpose_port(8000)
        assert status() == 404


def test_logs_are_followed_and_read(client):
    with client.sandbox(main_command="echo first; echo second >&2; sleep 600") as box:
        with box.stream_logs(tail=None) as entries:
            second = next(entry for entry in entries if entry.line == "second")
        assert (second.source, second.stream) == ("main_command", "stderr")
        assert second in box.logs()
        assert second not in box.stream_logs(cursor=second.cursor, follow=False)


def test_a_watch_sees_what_follows_the_call_and_history_agrees(client, labels):
    with client.watch_events(labels=labels) as watch:
        with client.sandbox(labels=labels):
            pass
        seen = [next(watch)]
        while seen[-1].event_type != "sandbox.destroyed":
            seen.append(next(watch))
    assert seen[0].event_type == "sandbox.created"
    assert list(client.events(labels=labels)) == seen
    assert list(client.events(labels=labels, newest_first=True, limit=1)) == seen[-1:]
    assert list(client.events(labels=labels, cursor=watch.cursor)) == []


def test_sudo_takes_a_bool_and_is_returned_resolved(client):
    [local] = (provider for provider in client.server_info().providers if provider.name == "local")
    with client.sandbox() as default, client.sandbox(sudo=False) as without:
        assert (default.info.spec.sudo, without.info.spec.sudo) == (local.capabilities.sudo, False)
    with pytest.raises(TypeError, match="sudo"):
        client.create_sandbox(sudo="false")


def test_destroying_by_label_takes_only_those_with_every_label(client):
    both = {"batch": "destroy-by-label", "part": "a"}
    with client.sandbox(labels=both) as first, client.sandbox(labels=both | {"part": "b"}) as second:
        with pytest.raises(ValueError, match="every sandbox"):
            client.destroy_sandboxes(labels={})
        assert client.destroy_sandboxes(labels=both) == [first.id]
        assert [box.id for box in client.list_sandboxes(labels={"batch": both["batch"]})] == [second.id]
