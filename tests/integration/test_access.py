"""TLS, API keys and tenants."""

from contextlib import closing

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

import sandkeeper
from sandkeeper.v1 import (
    event_pb2,
    file_service_pb2,
    sandbox_service_pb2,
    session_service_pb2,
    volume_service_pb2,
    webhook_service_pb2,
)
from tests.conftest import scratch_directory
from tests.harness.server import Server, fails_with, failure_of
from tests.harness.waiting import PATIENCE

METHODS = [
    method
    for module in (
        sandbox_service_pb2,
        session_service_pb2,
        file_service_pb2,
        volume_service_pb2,
        webhook_service_pb2,
    )
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
BY_NAME = {method.name: method for method in METHODS}
every_rpc = pytest.mark.parametrize("method", METHODS, ids=list(BY_NAME))

MARK = "alices"
# Enough for any request to pass validation, and to name each thing that Alice owns.
ALICES_THINGS = {
    "sandbox_id": MARK,
    "session_id": MARK,
    "command_id": MARK,
    "snapshot_id": MARK,
    "volume_id": MARK,
    "webhook_id": MARK,
    "command": {"script": "true"},
    "path": "file",
    "source": "file",
    "destination": "moved",
    "port": 80,
    "edits": [{"old_text": "a"}],
    "rows": 1,
    "columns": 1,
    "url": "http://127.0.0.1:9/",
    "from_beginning": True,
}


def message_with(descriptor, values):
    known = {name: value for name, value in values.items() if name in descriptor.fields_by_name}
    return GetMessageClass(descriptor)(**known)


def call(server, key, method, **values):
    """Any RPC. Of a stream of responses, the first."""
    path = f"/{method.containing_service.full_name}/{method.name}"
    codecs = (lambda message: message.SerializeToString(), GetMessageClass(method.output_type).FromString)
    options = {"timeout": PATIENCE, "metadata": [("authorization", f"Bearer {key}")] if key else []}
    if method.client_streaming:
        header = method.input_type.fields_by_name.get("header")
        first = {"header": message_with(header.message_type, values)} if header else {"data": bytes(1024)}
        requests = [message_with(method.input_type, part) for part in (first, {"commit": {}})]
        return server.channel.stream_unary(path, *codecs)(iter(requests), **options)
    request = message_with(method.input_type, values)
    if not method.server_streaming:
        return server.channel.unary_unary(path, *codecs)(request, **options)
    responses = server.channel.unary_stream(path, *codecs)(request, **options)
    first = next(responses)
    responses.cancel()
    return first


def make_key(server, *options):
    result = server.run("keys", "create", *options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.fixture(scope="module")
def shared():
    """A server with TLS, on which Alice has one of everything."""
    with scratch_directory() as directory:
        certificate, private_key = directory / "sandkeeper.crt", directory / "sandkeeper.key"
        server = Server(
            directory, webhook_allowed_networks="127.0.0.0/8", ephemeral=True, keep_alive_interval=1
        )
        assert server.run("certificate", "127.0.0.1", "--directory", directory).returncode == 0
        server.settings |= {"tls_certificate_file": certificate, "tls_key_file": private_key}
        server.alice = make_key(server, "--tenant", "alice")
        server.reader = make_key(server, "--tenant", "alice", "--role", "read-only")
        server.bob = make_key(server, "--tenant", "bob")
        with closing(server.start()):
            trust = grpc.ssl_channel_credentials(certificate.read_bytes())
            server.connect(grpc.secure_channel(server.address, trust))
            for name in (
                "CreateWebhook",
                "CreateSandbox",
                "CreateSession",
                "Exec",
                "WriteFile",
                "CreateSnapshot",
                "CreateVolume",
            ):
                call(server, server.alice, BY_NAME[name], **ALICES_THINGS, labels={"owner": MARK})
            yield server


@every_rpc
@pytest.mark.parametrize("key", [None, "sandkeeper_wrong"])
def test_every_rpc_refuses_a_missing_or_wrong_key(shared, method, key):
    with fails_with("UNAUTHENTICATED") as failure:
        call(shared, key, method, **ALICES_THINGS)
    assert failure.code == grpc.StatusCode.UNAUTHENTICATED


@every_rpc
def test_no_rpc_tells_another_tenants_things_from_things_that_never_were(shared, method):
    def answer(name):
        values = {field: name if value == MARK else value for field, value in ALICES_THINGS.items()}
        try:
            response = call(shared, shared.bob, method, **values)
        except grpc.RpcError as error:
            return failure_of(error).reason, failure_of(error).message.replace(name, "")
        assert "owner" not in str(response)
        for undo in {"CreateSandbox": ["DestroySandbox"], "CreateWebhook": ["DeleteWebhook"]}.get(
            method.name, []
        ):
            call(shared, shared.bob, BY_NAME[undo], **values)
        return "OK", ""

    if method.name == "CreateSandbox":
        # What Bob creates leaves a history of its own, which the other RPCs would find.
        call(shared, make_key(shared, "--tenant", "carol"), method, **ALICES_THINGS)
    else:
        assert answer(MARK) == answer("nobodys")
    for name in ("GetSandbox", "GetSession", "GetCommand", "StatFile"):
        call(shared, shared.alice, BY_NAME[name], **ALICES_THINGS)


def test_a_key_can_learn_whether_it_only_reads(shared):
    keys = (shared.reader, shared.alice)
    assert [call(shared, key, BY_NAME["GetServerInfo"]).read_only for key in keys] == [True, False]


@every_rpc
def test_a_read_only_key_only_reads(shared, method):
    reads = method.name.startswith(("Get", "List", "Watch", "Check", "Stat", "Read", "Download", "Search"))
    if reads or method.name in ("StreamLogs", "StreamCommand"):
        values = ALICES_THINGS | (
            {"path": "/usr/bin/env"} if method.name not in ("ListDirectory", "WatchFiles") else {"path": "."}
        )
        assert call(shared, shared.reader, method, **values | {"tail": 1}) is not None
    else:
        with fails_with("READ_ONLY_KEY"):
            call(shared, shared.reader, method, **ALICES_THINGS)


def test_another_tenants_cursor_and_snapshot_are_of_no_use(shared):
    cursor = call(shared, shared.alice, BY_NAME["ListLifecycleEvents"]).next_cursor
    for name in ("ListLifecycleEvents", "WatchLifecycleEvents"):
        with fails_with("INVALID_ARGUMENT"):
            call(shared, shared.bob, BY_NAME[name], cursor=cursor)
    with fails_with("SNAPSHOT_NOT_FOUND"):
        call(shared, shared.bob, BY_NAME["CreateSandbox"], spec={"snapshot_id": MARK})


def test_plain_text_is_not_answered(shared):
    with grpc.insecure_channel(shared.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/sandkeeper.v1.SandboxService/GetServerInfo")(b"", timeout=PATIENCE)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_keys_are_stored_only_as_hashes(shared):
    secret = shared.alice.rpartition("_")[2].encode()
    assert [
        path for path in shared.data_dir.glob("*") if path.is_file() and secret in path.read_bytes()
    ] == []


def test_keys_come_and_go_without_a_restart_and_take_their_streams_along(start_server):
    server = start_server()

    def watch(key=None):
        metadata = [("authorization", f"bearer {key}")] if key else []
        request = event_pb2.WatchLifecycleEventsRequest()
        stream = server.sandboxes.WatchLifecycleEvents(request, metadata=metadata, timeout=PATIENCE)
        next(stream)
        return stream

    anonymous = watch()
    key = make_key(server, "--name", "ci")
    with_key = watch(key)
    with fails_with("UNAUTHENTICATED"):
        list(anonymous)

    key_id, name, *_ = server.run("keys", "list").stdout.splitlines()[1].split()
    assert (name, server.run("keys", "revoke", key_id).returncode) == ("ci", 0)
    with fails_with("UNAUTHENTICATED"):
        list(with_key)
    for refused in (key, None):
        with fails_with("UNAUTHENTICATED"):
            watch(refused)


@pytest.mark.slow
def test_an_imported_key_replaces_its_namesake_and_a_revoked_one_never_returns(shared, tmp_path):
    def imported(text):
        (tmp_path / "key").write_text(text)
        return shared.run("keys", "import", tmp_path / "key", "--name", "chart", "--tenant", "imported")

    def call(key):
        request = sandbox_service_pb2.ListSandboxesRequest()
        shared.sandboxes.ListSandboxes(
            request, metadata=[("authorization", f"Bearer {key}")], timeout=PATIENCE
        )

    old, new = "o" * 32, "n" * 32
    assert "32 to 256" in imported("short").stderr
    assert [imported(text).returncode for text in (old, f"{new}\r\n")] == [0, 0]
    assert "stays so" in imported(old).stderr
    call(new)
    with fails_with("UNAUTHENTICATED"):
        call(old)


def test_listening_beyond_loopback_needs_keys_and_tls(make_server):
    server = make_server(listen="0.0.0.0:0")
    refusal = server.run().stderr
    assert all(
        step in refusal for step in ("keys create", "sandkeeper-server certificate", "--allow-insecure")
    )
    make_key(server)
    refusal = server.run().stderr
    assert ("keys create" in refusal, "sandkeeper-server certificate" in refusal) == (False, True)


def test_pem_files_are_read_as_windows_saves_them_and_a_damaged_one_is_named(shared, make_server, tmp_path):
    files = {name: tmp_path / name for name in ("tls_certificate_file", "tls_key_file")}
    for name, path in files.items():
        path.write_text(shared.settings[name].read_text(), "utf-8-sig", newline="\r\n")
    server = make_server(**files).start()
    with sandkeeper.Client(server.address, api_key="", ca_file=files["tls_certificate_file"]) as client:
        assert client.server_info().providers
    for name, path in files.items():
        (damaged := tmp_path / "damaged.pem").write_bytes(path.read_bytes().replace(b"\nM", b"\n"))
        assert f"{damaged} has no" in make_server(**files | {name: damaged}).run().stderr


def test_a_key_that_is_not_the_certificates_is_named(shared, make_server):
    server = make_server(tls_certificate_file=shared.settings["tls_certificate_file"])
    server.run("certificate", "localhost", "--directory", server.directory)
    result = server.run("--tls-key-file", server.directory / "sandkeeper.key")
    assert "are not a PEM certificate and its unencrypted key" in result.stderr
