"""The HTTP port of a real server, through curl, httpx, plain sockets and Connect's own clients."""

import io
import json
import random
import re
import shutil
import socket
import ssl
import struct
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import typescript
from tests.harness.needs import needs_curl
from tests.harness.programs import run
from tests.harness.server import clean_environment
from tests.harness.waiting import PATIENCE, wait_for
from tests.integration.http.conftest import ALLOWED_ORIGIN, http_address, reason_of
from tests.integration.test_grpcurl_cookbook import output_of

HERE = Path(__file__).parent
INFO = "/sandkeeper.v1.SandboxService/GetServerInfo"
CREATE = "/sandkeeper.v1.SandboxService/CreateSandbox"
EXEC = "/sandkeeper.v1.SessionService/Exec"
STREAM_EXEC = "/sandkeeper.v1.SessionService/StreamExec"
WATCH = "/sandkeeper.v1.SandboxService/WatchLifecycleEvents"
JSON, STREAM = {"Content-Type": "application/json"}, {"Content-Type": "application/connect+json"}


def enveloped(message):
    data = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(data)) + data


def messages_in(body):
    """The last is the end of the stream."""
    found, reader = [], io.BytesIO(body)
    while head := reader.read(5):
        flags, size = struct.unpack(">BI", head)
        found.append(json.loads(reader.read(size)))
    assert flags == 2
    return found


@contextmanager
def sent(server, head, body=b""):
    host, _, port = server.http_address.rpartition(":")
    with socket.create_connection((host, int(port)), PATIENCE) as connection:
        connection.sendall("\r\n".join([*head, "Host: localhost", "", ""]).encode() + body)
        yield connection


@needs_curl
def test_every_command_shows_what_the_page_says(server):
    page = (HERE.parents[2] / "docs/http.md").read_text().replace("127.0.0.1:50053", server.http_address)
    recipes = re.findall(r"^((?:curl|echo) (?:.*\\\n)*.*)\n# shows: (.*)", page, re.MULTILINE)
    assert len(recipes) == page.count("# shows")
    for command, shown in recipes:
        assert shown in output_of(command, no_proxy="*"), command


@needs_curl
@pytest.mark.parametrize("listen", ["127.0.0.1:0", "unix:{}/http.sock"])
def test_the_printed_call_works_with_tls_and_a_key_and_is_limited_and_traced(make_server, listen):
    server = make_server(key_rate_limit=0.001, key_rate_burst=1)
    server.run("certificate", "*.sandboxes.test", "--directory", server.directory)
    key = re.search(r"sandkeeper_\S+", server.run("keys", "create").stdout)[0]
    server.settings["tls_certificate_file"] = server.directory / "sandkeeper.crt"
    server.settings["tls_key_file"] = server.directory / "sandkeeper.key"
    server.settings["http_listen"] = listen.format(server.directory)
    hint = next(line for line in iter(server.start().process.stdout.readline, "") if " curl " in line).strip()
    traced = f"{hint} -i -H 'TraceParent: 00-{'ab' * 16}-{'cd' * 8}-01' -H 'Host: any.name'"

    assert "Linux" in output_of(hint, SANDKEEPER_API_KEY=key, no_proxy="*")
    assert "HTTP/1.1 401" in output_of(traced, SANDKEEPER_API_KEY="wrong", no_proxy="*")
    limited = output_of(traced, SANDKEEPER_API_KEY=key, no_proxy="*")
    assert re.search(r"HTTP/1.1 429.*Retry-After: \d+.*RATE_LIMITED.*RetryInfo", limited, re.DOTALL)
    assert "ab" * 16 in server.log()


def test_the_port_is_protected_as_the_grpc_port_is(make_server, server):
    assert "needs API keys and TLS" in make_server(http_listen="0.0.0.0:0").run().stderr
    assert (
        "in use; pick another with --http-listen" in make_server(http_listen=server.http_address).run().stderr
    )


def test_a_stream_has_output_keep_alives_and_an_end(http, box):
    request = {"sandboxId": box.id, "command": {"script": "echo one; until [ -e go-on ]; do sleep .05; done"}}
    body = b""
    with http.stream("POST", STREAM_EXEC, content=enveloped(request), headers=STREAM) as response:
        for piece in response.iter_raw():
            body += piece
            if b"keepAlive" in piece:
                box.output(argv=["touch", "go-on"])

    *_, result, end = [message for message in messages_in(body) if "keepAlive" not in message]
    assert (result["result"]["exitCode"], end) == (0, {})


def test_a_deadline_ends_the_call_and_names_its_phase(http, box):
    request = {"sandboxId": box.id, "command": {"argv": ["sleep", "1000"]}}
    short = {"Connect-Timeout-Ms": "300"}

    unary = http.post(EXEC, json=request, headers=short)
    stream = http.post(STREAM_EXEC, content=enveloped(request), headers=STREAM | short)

    assert (unary.status_code, stream.status_code) == (504, 200)
    for error in unary.json(), messages_in(stream.content)[-1]["error"]:
        assert (error["code"], reason_of(error)) == ("deadline_exceeded", "DEADLINE_EXCEEDED")
        assert error["details"][0]["debug"]["metadata"]["phase"]


def test_a_client_that_leaves_cancels_its_command(server, box):
    body = json.dumps({"sandboxId": box.id, "command": {"argv": ["sleep", "4321"]}}).encode()
    head = [f"POST {EXEC} HTTP/1.1", "Content-Type: application/json", f"Content-Length: {len(body)}"]

    def is_running():
        return box.exec(argv=["pgrep", "-f", "^sleep 4321"]).result.exit_code == 0

    with sent(server, head, body):
        wait_for(is_running)
    wait_for(lambda: not is_running())


def test_a_stream_outlasts_an_unfinished_request_and_ends_when_the_server_stops(start_server):
    server = start_server(http_listen="127.0.0.1:0", keep_alive_interval=0.1, default_deadline=1)
    server.http_address = http_address(server)
    url = f"http://{server.http_address}{WATCH}"
    head = [f"POST {INFO} HTTP/1.1", "Content-Type: application/json", "Content-Length: 2"]
    with httpx.stream("POST", url, content=enveloped({}), headers=STREAM, trust_env=False) as response:
        with sent(server, head, b"{") as unfinished:
            assert unfinished.recv(100).startswith(b"HTTP/1.1 504 ")
        assert server.stop() == 0
        assert reason_of(messages_in(response.read())[-1]["error"]) == "SHUTTING_DOWN"


@pytest.mark.slow
def test_a_download_that_is_not_read_ends_by_the_default_deadline(start_server):
    server = start_server(http_listen="127.0.0.1:0", default_deadline=2)
    server.http_address, box = http_address(server), server.create()
    box.output("truncate -s 1G large")
    file, archive = (f"GET /v1/sandboxes/{box.id}/{kind}?path=large HTTP/1.1" for kind in ("file", "archive"))
    with sent(server, [file]), sent(server, [archive]):
        wait_for(lambda: "ReadFile: DEADLINE_EXCEEDED" in server.log())
        wait_for(lambda: "DownloadArchive: DEADLINE_EXCEEDED" in server.log())


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"{", "is not JSON"),
        (b"\xff{}", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (rb'{"\ud800": 1}', "has no field named"),
        (b'{"spec": {"restartPolicy": 1e999}}', "must be the name of one of its values"),
        (b'{"spec": {"network": {"mode": true}}}', "must be the name of one of its values"),
        (rb'{"spec": {"restartPolicy": "\ud800"}}', "must be the name of one of its values"),
        (b'{"spec": {"resources": {"cpus": true}}}', "must be a number"),
        (b'{"spec": {"resources": {"cpus": %s}}}' % (b"9" * 400), "too large"),
        (b"[]", "must be a JSON object"),
        (b'{"spec": {"netwrok": {}}}', "spec: has no field named 'netwrok'"),
        (b'{"spec": {"credentials": {"value": "hunter2"}}}', "spec.credentials: must be a JSON array"),
        (b'{"spec": {"network": ""}}', "spec.network: must be a JSON object"),
        (b'{"spec": {"env": {"A": ["hunter2"]}}}', "spec.env[]: must be a string"),
        (b'{"spec": {"env": "A=hunter2"}}', "spec.env: must be a JSON object"),
        (b'{"spec": {"idle_timeout": "10m"}}', "spec.idle_timeout: must be seconds"),
        (b'{"spec": {}, "spec": {}}', "has 'spec' twice"),
        (b'{"sandbox_id": "a", "sandboxId": "b"}', "sandbox_id: is given twice"),
        (b'{"spec": {"credentials": [%s0]}}' % (b"0," * 500_000), "more than 500,000 entries"),
        (b'{"sandbox_id": "\\ud800"}', "surrogate"),
        (b'{"sandbox_id": "%s"}' % (b"x" * (5 << 20)), "the limit is 4,194,304"),
        (b" " * (9 << 20), "the limit is 8,388,608"),
        (iter([b" " * (9 << 20)]), "more than 8,388,608"),
    ],
    ids=range(23),
)
def test_a_bad_request_is_refused_with_its_cause(http, body, said):
    response = http.post(CREATE, content=body, headers=JSON)

    assert response.status_code == 400
    assert said in response.json()["message"]
    assert "hunter2" not in response.text


@pytest.mark.parametrize("body", [b"", b"\xef\xbb\xbf{\r\n}\r\n", "{}\r\n".encode("utf-16")])
def test_a_request_as_an_editor_saves_it_is_read(http, body):
    assert http.post(
        INFO, content=body, headers={"content-type": "Application/JSON; charset=utf-8"}
    ).is_success


def test_bytes_are_base64_or_refused(http, box):
    def cat(stdin):
        return http.post(
            EXEC, json={"sandboxId": box.id, "command": {"script": "cat", "stdin": stdin}}
        ).json()

    for written in ("Pz8/Pg==", "Pz8_Pg", "Pz8/\r\nPg==\n", "Pz8/\nPg\n", "Pz8/\r\nPg"):
        assert cat(written)["stdout"]["text"] == "???>"
    for text in ("hello, world!!", "YQ==YQ=="):
        assert cat(text)["message"] == "command.stdin: is bytes, so it must be a string of base64"


def test_a_stream_that_is_refused_says_why_at_its_end(http):
    def error_of(body, headers):
        return messages_in(http.post(STREAM_EXEC, content=body, headers=STREAM | headers).content)[-1][
            "error"
        ]

    assert error_of(enveloped({}), {"Connect-Content-Encoding": "gzip"})["code"] == "unimplemented"
    assert "must be one message" in error_of(2 * enveloped({}), {})["message"]


def test_a_slow_sender_counts_towards_the_bytes_in_flight(server):
    head = [f"POST {INFO} HTTP/1.1", "Content-Type: application/json"]
    large = [*head, "Content-Length: 6000000", "Expect: 100-continue"]

    with sent(server, large) as slow:
        assert slow.recv(100).startswith(b"HTTP/1.1 100 ")
        for request, body, status in [
            (large, b"", b"429"),
            ([*head, "Transfer-Encoding: chunked"], b"8000\r\n" + b" " * 0x8000, b"429"),
            ([*head, "Transfer-Encoding: chunked"], b"2\r\n{}\r\n0\r\n\r\n", b"200"),
        ]:
            with sent(server, request, body) as other:
                assert other.recv(100).split()[1] == status
        slow.sendall(b" " * 6_000_000)
        assert slow.recv(100).startswith(b"HTTP/1.1 200 ")


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["script", "argv", "env", "timeout", "stdin", "[x]"]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


@settings(max_examples=100)
@given(command=_VALUES, noise=st.binary(max_size=12))
def test_no_request_is_an_internal_error(http, command, noise):
    request = json.dumps({"sandboxId": "none", "command": command})
    assert http.post(EXEC, content=request, headers=JSON).status_code in (400, 404)
    end = messages_in(http.post(STREAM_EXEC, content=noise, headers=STREAM).content)[-1]
    assert end["error"]["code"] == "invalid_argument"


@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("POST", "/sandkeeper.v1.SandboxService/Nothing", JSON, 404),
        ("GET", INFO, {}, 405),
        ("HEAD", "/v1/sandboxes/none/file", {}, 405),
        ("POST", STREAM_EXEC, JSON, 415),
        ("POST", INFO, JSON | {"Content-Encoding": "br"}, 501),
        ("POST", INFO, JSON | {"Connect-Timeout-Ms": "5s"}, 400),
        ("POST", INFO, JSON | {"Connect-Protocol-Version": "2"}, 400),
        ("PUT", "/v1/sandboxes/none/file?path=a", {"Content-Range": "bytes 4-7/8"}, 400),
        ("PUT", "/v1/sandboxes/none/file?path=a", {"If-None-Match": "*"}, 400),
        ("PUT", "/v1/sandboxes/none/file?path=a", {"Content-Type": "multipart/form-data; boundary=b"}, 400),
        ("PUT", "/v1/build-contexts?path=a", {}, 400),
        ("GET", "/v1/sandboxes/none/archive?exclude", {}, 400),
        ("GET", "/v1/sandboxes/none/file?path=a", {}, 404),
        ("GET", "/v1/sandboxes/none/file?path=a&no_wake=true", {}, 404),
        ("GET", "/v1/sandboxes/none/archive?no_wake=perhaps", {}, 400),
        ("GET", "/v1/sandboxes/none/file?path=a&path=b", {}, 400),
        ("GET", "/v1/sandboxes/none/file?path=%ff", {}, 400),
        ("GET", f"/v1/sandboxes/none/file?path=a&offset={1 << 70}", {}, 400),
        ("PUT", "/v1/sandboxes/none/file?path=a&mode=999", {}, 400),
        ("PUT", "/v1/sandboxes/none/file?path=a&sandbox_id=b", {}, 400),
    ],
)
def test_a_request_of_the_wrong_form_has_its_status(http, method, path, headers, status):
    assert http.request(method, path, headers=headers).status_code == status


@pytest.mark.parametrize("size", [0, 12 << 20])
def test_a_file_goes_up_and_comes_back(http, box, size):
    data, url, path = (
        random.Random(1).randbytes(size),
        f"/v1/sandboxes/{box.id}/file",
        {"path": "a é+&?.html"},
    )

    written = http.put(url, params=path | {"mode": "0600"}, content=data).json()["file"]
    read = http.get(url, params=path)

    assert (written["name"], written["mode"], read.content == data) == (path["path"], 0o600, True)
    assert read.headers["Content-Type"] == "application/octet-stream"
    assert http.get(url, params=path | {"offset": 3, "length": 4}).content == data[3:7]


def test_an_archive_is_unpacked_and_is_a_build_context(http, box):
    box.output("mkdir packed && echo inside >packed/file")
    archive = http.get(f"/v1/sandboxes/{box.id}/archive?path=packed").content

    assert http.put(f"/v1/sandboxes/{box.id}/archive?path=unpacked", content=archive).is_success

    assert box.output("cat unpacked/file") == "inside\n"
    assert http.put("/v1/build-contexts", content=archive).json()["contextId"]


@pytest.mark.parametrize(
    ("framing", "body"),
    [
        ("Content-Length: 100", b"new"),
        ("Transfer-Encoding: chunked", b"3\r\nnew\r\n"),
        ("Transfer-Encoding: chunked", b"3\r\nnew\r\nnonsense\r\n"),
    ],
)
def test_an_upload_that_breaks_off_changes_nothing(server, box, framing, body):
    box.output("mkdir -p whole && printf old >whole/file")
    head = [f"PUT /v1/sandboxes/{box.id}/file?path=whole/file HTTP/1.1", framing, "Expect: 100-continue"]

    with sent(server, head) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 100 ")
        connection.sendall(body)
        connection.shutdown(socket.SHUT_WR)
        assert b" 200 " not in connection.recv(100)

    wait_for(lambda: box.output("ls -A whole; cat whole/file") == "file\nold")


@pytest.mark.parametrize("request_line", ["PUT /v1/sandboxes/{}/file?path=a", f"POST {INFO}"])
def test_a_malformed_chunk_is_refused_at_once(server, box, request_line):
    head = ["Transfer-Encoding: chunked", "Content-Type: application/json", "Expect: 100-continue"]
    with sent(server, [f"{request_line.format(box.id)} HTTP/1.1", *head]) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 100 ")
        connection.sendall(b"1\r\n{\r\nnonsense\r\n")
        assert b"its chunks are malformed" in connection.makefile("rb").read()


def test_a_request_may_follow_an_upload_without_waiting_for_its_answer(server, box):
    head = [f"PUT /v1/sandboxes/{box.id}/file?path=a HTTP/1.1", "Transfer-Encoding: chunked"]
    with sent(server, head, b"1\r\na\r\n0\r\n\r\nGET /healthz HTTP/1.0\r\n\r\n") as connection:
        assert re.findall(rb"HTTP/1.. (\d+)", connection.makefile("rb").read()) == [b"200", b"200"]


@pytest.mark.slow
def test_a_full_port_closes_idle_connections_and_refuses_the_tenant_that_filled_it(make_server):
    server = make_server(http_listen="127.0.0.1:0", http_max_connections=16)
    server.run("certificate", "127.0.0.1", "--directory", server.directory)
    server.settings["tls_certificate_file"] = certificate = server.directory / "sandkeeper.crt"
    server.settings["tls_key_file"] = server.directory / "sandkeeper.key"
    alice, bob = (
        {"Authorization": f"Bearer {server.run('keys', 'create', '--tenant', tenant).stdout.strip()}"}
        for tenant in ("alice", "bob")
    )
    address = http_address(server.start())
    host, _, port = address.rpartition(":")
    trust = ssl.create_default_context(cafile=certificate)
    with ExitStack() as stack:
        http = stack.enter_context(httpx.Client(base_url=f"https://{address}", verify=trust, trust_env=False))
        watch = {"content": enveloped({}), "headers": STREAM | alice, "timeout": PATIENCE}
        watches = [stack.enter_context(http.stream("POST", WATCH, **watch)) for _ in range(16)]
        silent = [
            stack.enter_context(socket.create_connection((host, int(port)), PATIENCE)) for _ in range(130)
        ]
        assert silent[0].recv(1) == silent[1].recv(1) == b""

        refused = http.post(INFO, json={}, headers=alice)
        assert (refused.status_code, reason_of(refused.json())) == (429, "OVERLOADED")
        assert http.post(INFO, json={}, headers=bob).status_code == http.get("/healthz").status_code == 200
        watches[0].close()
        wait_for(lambda: http.post(INFO, json={}, headers=alice).status_code == 200)

        assert server.stop() == 0
        assert reason_of(messages_in(watches[1].read())[-1]["error"]) == "SHUTTING_DOWN"
    assert "Traceback" not in server.log()


def test_a_key_that_is_not_text_is_refused_as_any_wrong_key(http):
    assert http.post(INFO, json={}, headers={"Authorization": b"Bearer \xff"}).status_code == 401


def test_a_refused_upload_is_not_asked_for(server):
    head = ["PUT /v1/sandboxes/none/file?path=a HTTP/1.1", "Content-Length: 100", "Expect: 100-continue"]
    with sent(server, head) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 404 ")


def test_a_download_that_fails_does_not_look_whole(server, http):
    box = server.create()
    box.output("truncate -s 1G large")
    with http.stream("GET", f"/v1/sandboxes/{box.id}/file?path=large") as response:
        box.destroy()
        with pytest.raises(httpx.TransportError):
            response.read()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": f"{ALLOWED_ORIGIN}.example.net"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "rebound.example.com:50053"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({"Origin": ALLOWED_ORIGIN, "Sec-Fetch-Site": "cross-site"}, 200),
        ({"Host": "LocalHost:1"}, 200),
        ({"Host": "[::1]:50053"}, 200),
        ({"Host": "sandkeeper.test"}, 200),
    ],
)
def test_a_web_page_gets_in_only_if_it_is_allowed(http, headers, status):
    assert http.post(INFO, content=b"{}", headers=JSON | headers).status_code == status


def test_only_an_allowed_origin_passes_the_preflight(http):
    allowed = http.options(EXEC, headers={"Origin": ALLOWED_ORIGIN})
    other = http.options(EXEC, headers={"Origin": "https://other.example.com"})

    assert allowed.headers["Access-Control-Allow-Origin"] == ALLOWED_ORIGIN
    assert "Connect-Timeout-Ms" in allowed.headers["Access-Control-Allow-Headers"]
    assert not [name for name in other.headers if name.startswith("access-control")]


@pytest.mark.slow
def test_connect_go_calls_it(server, box, tmp_path):
    if not shutil.which("go"):
        pytest.skip("this needs Go")
    offline = clean_environment(GOPROXY="off", no_proxy="*")
    run("go", "build", "-buildvcs=false", "-o", tmp_path / "call", cwd=HERE / "connect_go", env=offline)

    said = run(tmp_path / "call", server.url, box.id, env=offline)

    assert said == 2 * "6\nhéllo\nnot_found FILE_NOT_FOUND\nnot_found SANDBOX_NOT_FOUND\n"


@pytest.mark.slow
def test_connect_web_calls_it(server, box):
    said = run("node", shutil.copy(HERE / "connect_web.mjs", typescript.project()), server.url, box.id)

    assert said == 2 * "héllo 3\n3\nSANDBOX_NOT_FOUND\n"
