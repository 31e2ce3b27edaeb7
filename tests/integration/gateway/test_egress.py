"""Real programs in a sandbox, against a web server that the test runs on the host's loopback."""

import json
import socket
import ssl
import subprocess
import sys
import zipfile
from contextlib import closing

import pytest

from sandkeeper.v1 import sandbox_pb2
from sandkeeper_server.admin.certificate import make_certificate
from tests.conftest import scratch_directory
from tests.harness.files import Files, entry, tar
from tests.harness.needs import needs_curl, needs_program
from tests.harness.server import Server, fails_with
from tests.harness.site import Site

# Not 127.0.0.1, which the sandbox's no_proxy keeps for the sandbox itself.
HOST = "127.0.0.2"
PUBLIC = {"mode": sandbox_pb2.NETWORK_MODE_PUBLIC}
CURL_UNTRUSTED_CERTIFICATE = 60
WAYS = {"http": "", "connect": "--proxytunnel", "socks": '--proxy "${all_proxy/http/socks5h}"'}


def allowlist(*hosts):
    return {"mode": sandbox_pb2.NETWORK_MODE_ALLOWLIST, "allowed_hosts": hosts}


@pytest.fixture
def site(tmp_path):
    with Site(HOST, tmp_path) as site:
        yield site


@pytest.fixture
def secure_site(tmp_path):
    # Through a proxy, npm checks an address's certificate against the name localhost.
    make_certificate([HOST, "localhost"], tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "sandkeeper.crt", tmp_path / "sandkeeper.key")
    with Site(HOST, tmp_path, tls) as site:
        site.certificate = (tmp_path / "sandkeeper.crt").read_bytes()
        yield site


@pytest.fixture(scope="module")
def proxying():
    with (
        scratch_directory() as directory,
        closing(Server(directory, egress_allowed_networks=["127.0.0.0/30"])) as server,
    ):
        yield server.start()


def log_of(box):
    return "\n".join(entry.line for entry in box.call("GetLogs").entries)


def change_network(box, network):
    box.call("UpdateSandbox", network=network, update_mask={"paths": ["network"]})


@needs_curl
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_curl_sends_and_receives_large_bodies(proxying, site, way):
    box = proxying.create(network=PUBLIC)
    box.output("head -c 20M /dev/urandom >sent")
    box.output(f"curl -fsS {way} --data-binary @sent {site.url} -o got && cmp sent got")
    assert box.output(f"curl -fsS {way} {site.url}/hello {site.url}/hello") == "hello\nhello\n"


def test_git_clones_with_no_configuration(proxying, site):
    subprocess.run(
        "git init -q repo && cd repo && echo text >file && git add file && "
        "git -c user.name=test -c user.email=test@example.com commit -qm one && git update-server-info",
        shell=True,
        cwd=site.root,
        check=True,
    )
    box = proxying.create(network=allowlist(HOST))
    assert box.output(f"git clone -q {site.url}/repo/.git clone && cat clone/file") == "text\n"


@needs_program("pip3")
def test_pip_installs_with_no_configuration(proxying, site):
    (site.root / "tiny").mkdir()
    with zipfile.ZipFile(site.root / "tiny/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('installed')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    box = proxying.create(network=allowlist(HOST))
    options = f"-q --disable-pip-version-check --index-url {site.url} --target ."
    assert box.output(f"python3 -m pip install {options} tiny && python3 -m tiny") == "installed\n"


@needs_curl
def test_tls_runs_from_end_to_end(proxying, secure_site):
    box = proxying.create(network=allowlist(HOST))
    assert box.exec(f"curl -fsS {secure_site.url}/hello").result.exit_code == CURL_UNTRUSTED_CERTIFICATE
    Files(box).write("site.crt", secure_site.certificate)
    for way in (WAYS["http"], WAYS["socks"]):
        assert box.output(f"curl -fsS --cacert site.crt {way} {secure_site.url}/hello") == "hello\n"


def test_npm_installs_over_tls_with_no_proxy_configuration(proxying, secure_site):
    box = proxying.create(network=allowlist(HOST))
    if box.exec("command -v npm").result.exit_code:
        pytest.skip("npm is not among the host's tools")
    package = {"name": "tiny", "version": "1.0.0"}
    (secure_site.root / "tiny.tgz").write_bytes(
        tar(
            entry("package/package.json", json.dumps(package).encode()),
            entry("package/index.js", b"installed"),
            compression="gz",
        )
    )
    release = package | {"dist": {"tarball": f"{secure_site.url}/tiny.tgz"}}
    (secure_site.root / "tiny").write_text(json.dumps({"name": "tiny", "versions": {"1.0.0": release}}))
    Files(box).write("site.crt", secure_site.certificate)
    options = (
        f"--fetch-retries 0 --no-audit --no-update-notifier --cafile site.crt --registry {secure_site.url}"
    )
    assert box.output(f"npm install {options} tiny >&2 && cat node_modules/tiny/index.js") == "installed"


def test_httpx_takes_the_proxy_variables_without_its_socks_extra(proxying, monkeypatch):
    httpx = pytest.importorskip("httpx")
    monkeypatch.setitem(sys.modules, "socksio", None)
    for line in proxying.create(network=PUBLIC).output("env | grep -i _proxy=").splitlines():
        monkeypatch.setenv(*line.split("=", 1))
    with httpx.Client() as client:
        assert client.trust_env


@needs_curl
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_loopback_is_refused_by_default_and_logged_with_its_name(server, tmp_path, way):
    box = server.create(network=PUBLIC)
    with Site("127.0.0.1", tmp_path) as site:
        for host in ("localhost", "[::ffff:127.0.0.1]"):
            assert box.exec(f"curl -f --noproxy '' {way} http://{host}:{site.server_port}").result.exit_code
    assert site.requests == 0
    assert f"refused localhost:{site.server_port}: it is a loopback" in log_of(box)
    box.destroy()


def test_a_docker_container_has_the_proxy_too(server_of):
    box = server_of("docker").create(network=allowlist("other.test"))
    answer = box.output(
        "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:};"
        "printf 'CONNECT localhost:1 HTTP/1.1\\r\\n\\r\\n' >&3; cat <&3"
    )
    assert answer.startswith("HTTP/1.1 403")
    box.destroy()


@needs_curl
def test_an_allowlist_goes_by_name_and_says_so(proxying, tmp_path):
    box = proxying.create(network=allowlist(" LocalHost. "))
    with Site("127.0.0.1", tmp_path) as site:
        assert box.output(f"curl -s --noproxy '' http://localhost:{site.server_port}/hello") == "hello\n"
        answer = box.output(f"curl -s --noproxy '' -w '%{{http_code}}' {site.url}/hello")
    assert answer.endswith("not in the sandbox's network.allowed_hosts\n403")
    assert site.requests == 1
    assert f"refused 127.0.0.1:{site.server_port}" in log_of(box)


def test_a_url_in_an_allowlist_is_refused(proxying):
    with fails_with("INVALID_ARGUMENT") as failure:
        proxying.create(network=allowlist("https://pypi.org/"))
    assert "no scheme" in failure.message


@needs_curl
def test_a_closed_port_is_a_502(proxying):
    box = proxying.create(network=PUBLIC)
    with socket.socket() as bound:
        bound.bind((HOST, 0))
        answer = box.output(f"curl -s -w '%{{http_code}}' http://{HOST}:{bound.getsockname()[1]}")
    assert answer.endswith("connection refused\n502")


@needs_curl
def test_the_policy_changes_on_a_running_sandbox(proxying, site):
    box = proxying.create()
    for network, reachable in [
        (None, False),
        (PUBLIC, True),
        (allowlist("other.test"), False),
        (allowlist(HOST), True),
        ({"mode": sandbox_pb2.NETWORK_MODE_NONE}, False),
    ]:
        if network:
            change_network(box, network)
        assert (box.exec(f"curl -f {site.url}/hello").result.exit_code == 0) is reachable, network


@needs_curl
def test_a_change_of_policy_closes_open_connections(proxying):
    box = proxying.create(network=PUBLIC)
    with socket.create_server((HOST, 0)) as listener:
        listener.settimeout(60)
        box.output(f"curl -s http://{HOST}:{listener.getsockname()[1]} &")
        with listener.accept()[0] as connection:
            connection.settimeout(60)
            assert connection.recv(4096).startswith(b"GET / ")
            change_network(box, allowlist("other.test"))
            assert connection.recv(1) == b""


@needs_curl
def test_more_connections_than_the_limit_take_turns(proxying, site):
    box = proxying.create(network=PUBLIC)
    answers = box.output(
        f"curl -fsS --parallel --parallel-immediate --parallel-max 300 '{site.url}/hello?[1-600]'"
    )
    assert answers.count("hello") == 600


@needs_curl
def test_the_network_is_back_after_a_wake_and_after_a_server_restart(proxying, site):
    box = proxying.create(network=PUBLIC)
    box.call("StopSandbox")
    assert box.output(f"curl -fsS {site.url}/hello") == "hello\n"
    proxying.kill()
    proxying.start()
    assert box.output(f"curl -fsS {site.url}/hello") == "hello\n"
