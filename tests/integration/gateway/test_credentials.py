"""Where a credential goes, where it does not, and how it follows a sandbox through its life."""

import base64
import os
from contextlib import suppress
from pathlib import Path

import pytest
from typer.testing import CliRunner

import sandkeeper
from sandkeeper import Credential, errors
from sandkeeper.cli.app import app
from tests.harness.collector import Collector
from tests.harness.internet import ADDRESS, AUTHORIZATION, TOKEN
from tests.harness.needs import needs_curl
from tests.harness.waiting import PATIENCE, wait_for

# Sends each argument over one TLS connection, and prints each answer's status. A dash waits for a line.
CONVERSE = r"""
import http.client, os, sys
connection = http.client.HTTPSConnection("127.0.0.1", 61080)
connection.set_tunnel(os.environ["HOST"])
connection.connect()
for request in sys.argv[1:]:
    if request == "-":
        input()
        continue
    connection.sock.sendall(request.replace("HOST", os.environ["HOST"]).replace("|", "\r\n").encode())
    answer = http.client.HTTPResponse(connection.sock)
    answer.begin()
    answer.read()
    print(answer.status, flush=True)
"""
HELLO = "GET /hello HTTP/1.1|Host: HOST||"


def output(box, script, **options):
    return box.exec(script, **options).check().stdout


def converse(box, *requests):
    return output(box, ["python3", "-c", CONVERSE, *requests]).split()


def authority_key(box):
    return output(box, "openssl x509 -noout -pubkey -in $NODE_EXTRA_CA_CERTS")


def refusals(client, box):
    return {event.reason for event in client.events(sandbox_id=box.id, event_types=["egress.refused"])}


@needs_curl
@pytest.mark.parametrize("way", ["", "--http2", "--tls-max 1.2", '--proxy "${all_proxy/http/socks5h}"'])
def test_the_header_takes_the_place_of_the_sandboxs_own_on_each_request_of_a_connection(agent, internet, way):
    own = "-H 'authorization: one' -H 'AUTHORIZATION: two' -H 'Connection: authorization'"
    assert output(agent, f"curl -fsS {way} {own} $URL/hello $URL/hello") == "hello\nhello\n"
    assert internet.seen[-1].client_port == internet.seen[-2].client_port


@needs_curl
@pytest.mark.parametrize("framing", ["", "-H 'Transfer-Encoding: chunked'"])
def test_large_bodies_pass_both_ways(agent, internet, framing):
    (internet.root / "large").write_bytes(bytes(range(256)) * (1 << 17))
    send = f"curl -fsS {framing} --expect100-timeout 600 -T large $URL/digest"
    sent, arrived = output(agent, f"curl -fsSO $URL/large && sha256sum <large && {send}").split("  -\n")
    assert sent == arrived
    assert output(agent, "stat -c %s large") == f"{32 << 20}\n"


@needs_curl
def test_events_arrive_as_they_are_sent_and_stop_when_the_client_leaves(agent, internet):
    script = "curl -fsSN $URL/events | { read -r line; echo $line; curl -fsS $URL/release; cat; }"
    assert output(agent, script) == "data: first\ndata: second\n"
    assert output(agent, "exec 5< <(exec curl -sN $URL/events); head -n1 <&5; kill $!") == "data: first\n"
    assert internet.stream_ended.wait(PATIENCE)


@needs_curl
def test_no_other_host_port_or_scheme_gets_the_header(agent, client, internet):
    agent.files.write("real.pem", internet.ca_file.read_bytes())
    both = "cat real.pem $SSL_CERT_FILE >both.pem"
    for url in (f"https://other.test:{internet.port}", f"http://api.test:{internet.plain_port}"):
        assert output(agent, f"{both}; curl -sSL --cacert both.pem $URL/redirect?to={url}/hello") == "who?\n"
        assert [seen.headers.get("Authorization") for seen in internet.seen[-2:]] == [AUTHORIZATION, None]
    # Only the real certificate is trusted here, so TLS with other hosts is not opened.
    assert output(agent, f"curl -sS --cacert real.pem https://other.test:{internet.port}/open") == "open\n"

    host = f"api.test:{internet.plain_port}"
    with client.sandbox(network="public", credentials=[Credential(host, value=AUTHORIZATION)]) as box:
        script = f"curl -sS http://{host}/hello; curl -sS --proxytunnel http://{host}/hello"
        assert output(box, script) == "who?\nwho?\n"
        assert "TLS handshake failed" in output(box, f"curl -sS https://{host}/hello")


def test_a_request_that_could_lead_elsewhere_never_reaches_the_host(agent, client, internet):
    before = len(internet.seen)
    for request, status in {
        "GET /hello HTTP/1.1|Host: other.test||": "421",
        "GET /hello HTTP/1.1|Host: api.test:1||": "421",
        "GET https://other.test/hello HTTP/1.1|Host: HOST||": "421",
        "GET https://HOST@other.test/hello HTTP/1.1|Host: HOST||": "421",
        "GET http://HOST/hello HTTP/1.1|Host: HOST||": "421",
        "GET @other.test/hello HTTP/1.1|Host: HOST||": "421",
        "GET /hello HTTP/1.1|Host: HOST|Host: other.test||": "400",
        "POST /hello HTTP/1.1|Host: HOST|Content-Length: 4|Transfer-Encoding: chunked||0||": "400",
        "POST /hello HTTP/1.1|Host: HOST|Content-Length: 0|Content-Length: 4||": "400",
        "POST /hello HTTP/1.1|Host: HOST|Transfer-Encoding: gzip, chunked||0||": "400",
        "PRI * HTTP/2.0||SM||": "400",
        "TRACE /hello HTTP/1.1|Host: HOST||": "403",
        "CONNECT other.test:443 HTTP/1.1|Host: HOST||": "403",
    }.items():
        assert converse(agent, request) == [status], request
    assert len(internet.seen) == before
    assert converse(agent, HELLO, "GET /hello HTTP/1.1|Host: other.test||") == ["200", "421"]
    assert refusals(client, agent) >= {"wrong_host", "malformed", "method_not_allowed"}


@needs_curl
def test_a_connection_ends_after_a_body_that_the_host_may_not_have_read(agent, internet):
    for request, is_kept in {
        "-X POST $URL/digest": True,
        "-X GET $URL/hello": False,
        "-X POST $URL/redirect?to=/": False,
    }.items():
        output(agent, f"curl -fsS -d 'POST /notes HTTP/1.1' {request} --next -fsS $URL/hello")
        assert (internet.seen[-1].client_port == internet.seen[-2].client_port) == is_kept, request


@needs_curl
def test_a_client_can_retry_when_the_host_closes_a_kept_connection(agent):
    assert output(agent, "curl -fsS $URL/hello $URL/fresh") == "hello\nfresh\n"


@needs_curl
def test_a_request_that_leaves_tls_to_the_proxy_gets_the_header_only_at_its_verified_host(agent, internet):
    def ask(host):
        request = f"-H 'Host: {internet.host}' --request-target https://{host}/hello"
        return output(agent, f"curl -sS {request} $https_proxy")

    assert ask(internet.host) == "hello\n"
    assert ask(f"other.test:{internet.port}") == "who?\n"
    before = len(internet.seen)
    assert "certificate is not trusted" in ask(f"impostor.test:{internet.port}")
    assert "TLS handshake failed" in ask(f"api.test:{internet.plain_port}")
    assert not any("Authorization" in seen.headers for seen in internet.seen[before:])


def test_a_client_that_has_finished_sending_still_gets_its_answer(agent):
    script = r"""
import os, socket
proxy = socket.create_connection(("127.0.0.1", 61080))
proxy.sendall(f"GET {os.environ['URL']}/hello HTTP/1.1\r\n\r\n".encode())
proxy.shutdown(socket.SHUT_WR)
print(proxy.makefile().read(), end="")
"""
    assert output(agent, ["python3", "-c", script]).endswith("\n\nhello\n")


@needs_curl
def test_a_url_that_is_not_encoded_is_refused_with_the_cause(agent):
    assert "percent-encode" in output(agent, "curl -sS --request-target '/hello?q=é' $URL")


def test_a_request_is_written_afresh_with_the_dialled_host(agent, internet):
    requests = [
        "GET https://HOST/hello HTTP/1.1|Host: API.test.|X-Forwarded-Host: other.test|Upgrade: h2c||",
        "POST /digest HTTP/1.1|Host: HOST|Transfer-Encoding: chunked||1|a|0|Host: other.test||",
        "GET /hello HTTP/1.0||",
    ]
    assert converse(agent, *requests) == ["200"] * 3
    for seen in internet.seen[-3:]:
        assert (seen.target[0], seen.headers["Host"]) == ("/", internet.host)
        assert not {"X-Forwarded-Host", "Upgrade"} & seen.headers.keys()


@needs_curl
def test_the_hosts_certificate_must_be_for_the_dialled_name(client, internet):
    hosts = f"impostor.test:{internet.port}", f"{ADDRESS}:{internet.port}"
    with client.sandbox(network="public", credentials=[Credential.bearer(h, TOKEN) for h in hosts]) as box:
        before = len(internet.seen)
        answer = output(box, f"curl -sS -w '%{{http_code}}' https://{hosts[0]}/hello")
        assert "certificate is not trusted" in answer
        assert answer.endswith("502")
        assert len(internet.seen) == before
        assert refusals(client, box) == {"bad_certificate"}
        assert output(box, f"curl -sS https://{hosts[1]}/hello") == "hello\n"


@needs_curl
def test_credentials_are_added_replaced_and_removed_while_the_sandbox_runs(client, credentialed, internet):
    with client.sandbox(**credentialed | {"credentials": None}) as box:
        output(box, "kept=yes")
        box.update(credentials=[Credential.bearer(internet.host, "stale")])
        assert output(box, "echo $kept; curl -sS $URL/hello") == "yes\nwho?\n"

        command = box.spawn(["python3", "-c", CONVERSE, HELLO, "-", HELLO], open_stdin=True)
        with command.stream() as chunks:
            assert next(iter(chunks)).text.startswith("401")
        box.update(credentials=credentialed["credentials"])
        command.write_stdin("\n")
        assert command.wait().stdout == "401\n200\n"
        assert internet.seen[-1].client_port == internet.seen[-2].client_port

        box.update(secret_env={"A": "b"})
        box.update(network="none")
        box.update(network="public")
        assert output(box, "echo $A; curl -sS $URL/hello") == "b\nhello\n"
        box.update(credentials=[])
        box.files.write("real.pem", internet.ca_file.read_bytes())
        assert output(box, "echo $A$SSL_CERT_FILE; curl -sS --cacert real.pem $URL/hello") == "b\nwho?\n"


@needs_curl
def test_a_wake_and_a_restore_keep_the_authority_and_a_fork_has_its_own(client, credentialed):
    with client.sandbox(**credentialed) as box:
        first, snapshot = authority_key(box), box.create_snapshot()
        (fork,) = box.fork()
        box.stop()
        box.restore(snapshot.snapshot_id)
        assert [output(each, "curl -sS $URL/hello") for each in (box, fork)] == ["hello\n"] * 2
        assert authority_key(box) == first != authority_key(fork)
        fork.destroy()
    search = "grep -rlsF -e ca-bundle.pem -e 'BEGIN CERT' /var/lib/sandkeeper /run /workspace ~; env"
    assert "ca-bundle" not in client.run_once(search, snapshot_id=snapshot.snapshot_id).stdout


def files_in(directory):
    """Each with its content. A running server and its guests may remove some meanwhile."""
    for parent, _, names in os.walk(directory):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                if path.is_file() and not path.is_symlink():
                    yield path, path.read_bytes()


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@needs_curl
@pytest.mark.slow
def test_the_value_is_nowhere_but_in_the_request_and_outlasts_the_server_and_its_key(
    collector, start_server, egress_settings, credentialed, internet
):
    server = start_server(**egress_settings, env=collector.env(), log_level="debug")
    with sandkeeper.Client(server.address, api_key="", ca_file="") as client:
        box = client.create_sandbox(**credentialed)
        assert output(box, "curl -fsS $URL/hello; cp $SSL_CERT_FILE trusted.pem") == "hello\n"
        assert server.run("rotate-encryption-key").returncode == 0
        assert output(box, "curl -fsS $URL/hello") == "hello\n"
        wait_for(lambda: b"CreateSandbox" in collector.everything())
        server.kill()
        server.start()
        assert output(box, "curl -fsS --cacert trusted.pem $URL/hello") == "hello\n"
        inside = output(box, "env; curl -sv $URL/hello 2>&1; cat /proc/*/environ /run/sandkeeper/*.pem; true")
        box.create_snapshot()
        assert box.info.spec.credentials == (Credential(internet.host, "Authorization", ""),)
        events = list(client.events(sandbox_id=box.id))
        assert [event.event_type for event in events].count("egress.connected") == 1
        assert TOKEN not in inside + repr([events, box.logs()]) + server.log()
        assert TOKEN.encode() not in collector.everything()
        assert "PRIVATE KEY" not in inside
    assert not [path for path, content in files_in(server.data_dir) if TOKEN.encode() in content]


@needs_curl
async def test_a_retried_create_must_have_the_same_values(connected_server, credentialed, internet):
    async with sandkeeper.AsyncClient(connected_server.address, api_key="", ca_file="") as client:
        box = await client.create_sandbox("retried", **credentialed)
        other = [Credential.bearer(internet.host, "other")]
        with pytest.raises(errors.SandboxExistsError):
            await client.create_sandbox("retried", **credentialed | {"credentials": other})
        await box.update(credentials=other)
        assert (await client.create_sandbox("retried", **credentialed)).info.uid == box.info.uid
        await box.destroy()
        assert (await client.run_once("curl -sS $URL/hello", **credentialed)).stdout == "hello\n"


@pytest.mark.parametrize(
    ("credentials", "problem"),
    [
        ([Credential(f"https://me:{TOKEN}@api.test/", value="x")], "expected one host"),
        ([Credential("*.test", value=TOKEN)], "expected one host"),
        ([Credential("api.test", f"Authorization: {TOKEN}", "x")], "name alone"),
        ([Credential("api.test", "content-LENGTH", TOKEN)], "frames or routes"),
        ([Credential("api.test")], "is required"),
        ([Credential("api.test", value="Bearer \n")], "no token"),
        ([Credential("api.test", value=f"{TOKEN}\r\nHost: other.test")], "one line"),
        ([Credential("api.test", value=TOKEN * 2000)], "the limit is"),
        (
            [Credential("api.test", "a", TOKEN), Credential("API.test:443", "A", TOKEN)],
            "same host and header",
        ),
        ([Credential("api.test", f"h{number}", TOKEN) for number in range(65)], "the limit is 64"),
        ([Credential("api.test:8443", value=TOKEN)], "does not allow api.test:8443"),
    ],
)
def test_a_bad_credential_is_refused_without_being_quoted(client, credentials, problem):
    with pytest.raises(errors.SandkeeperError, match=problem) as caught:
        client.create_sandbox(allowed_hosts=["api.test:443"], credentials=credentials)
    assert TOKEN not in str(caught.value)


def test_a_missing_token_or_an_ambiguous_login_is_refused_before_it_is_encoded():
    for token in (None, "", " \n"):
        with pytest.raises(ValueError, match="token"):
            Credential.bearer("api.test", token)
    for user, password in (("me", None), (None, "word"), ("m:e", "word")):
        with pytest.raises(ValueError, match="user"):
            Credential.basic("api.test", user, password)
    assert Credential.basic("api.test", "key\n", "").value == "Basic a2V5Og=="


@needs_curl
def test_the_command_line_reads_values_from_its_environment(connected_server, internet, capfd):
    def cli(*arguments, code=0):
        env = {"SANDKEEPER_ADDRESS": connected_server.address, "TOKEN": f"{TOKEN}\r\n", "UNSET": None}
        result = CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output + capfd.readouterr().out

    host, curl = internet.host, ("--", "curl", "-sS", f"{internet.url}/hello")
    capfd.readouterr()
    box = cli("create", "--allow-host", host, "--credential", f"{host}=Authorization: Bearer $TOKEN").strip()
    assert cli("exec", box, *curl) == "hello\n"
    assert f"{host} (Authorization)" in cli("get", box)
    assert f"egress.connected host=api.test port={internet.port}" in cli("events", box)

    cli("update", box, "--credential", f"{host}=Authorization: Basic me:${{TOKEN}}\r\n")
    cli("exec", box, *curl)
    login = base64.b64encode(f"me:{TOKEN}".encode()).decode()
    assert internet.seen[-1].headers["Authorization"] == f"Basic {login}"
    assert "'UNSET' is not set" in cli("update", box, "--credential", f"{host}=A: $UNSET", code=2)
    assert TOKEN not in cli("update", box, "--credential", f"{host}={TOKEN}", code=2)
    cli("update", box, "--no-credentials")
    assert "Credentials" not in cli("get", box)
    cli("rm", box)
