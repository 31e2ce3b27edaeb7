"""Ports and ranges in an allowlist, a company's proxy, and the journal of what a sandbox contacted."""

import base64
import socket
from pathlib import Path

import pytest

import sandkeeper
from sandkeeper.v1 import sandbox_pb2
from sandkeeper_server.lifecycle.rules.contacts import MAX_CONTACTS
from tests.harness.internet import ADDRESS, TOKEN
from tests.harness.needs import needs_curl
from tests.harness.server import fails_with


def statuses(box, *urls):
    """Of the answer, or of the CONNECT if that was refused."""
    curl = "curl -so /dev/null -w '%{http_code} %{http_connect}\\n'"
    lines = box.exec("\n".join(f"{curl} {url}" for url in urls))
    return [int(answer) or int(connect) for answer, connect in map(str.split, lines.stdout.splitlines())]


def contacts(client, box):
    events = client.events(sandbox_id=box.id, event_types=["egress.connected", "egress.refused"])
    return [(e.event_type.removeprefix("egress."), e.data.host, e.data.port, e.reason) for e in events]


@needs_curl
def test_ports_and_ranges_are_enforced_and_each_outcome_is_journaled_once(client, internet):
    port = internet.plain_port
    with socket.socket() as closed, socket.socket() as private, socket.socket() as outside:
        closed.bind((ADDRESS, 0))
        private.bind(("127.0.0.9", port))  # Were a rule to fail, the proxy would find only these.
        outside.bind(("127.0.1.2", port))
        closed_port = closed.getsockname()[1]
        outcomes = [
            ("api.test", port, 200, ""),
            ("api.test", internet.port, 403, "not_allowed"),
            (ADDRESS, port, 200, ""),
            ("other.test", port, 403, "not_allowed"),  # A range does not allow the names that lead into it.
            ("127.0.0.9", port, 403, "private_address"),
            ("127.0.1.2", port, 403, "not_allowed"),
            (ADDRESS, closed_port, 502, "unreachable"),
            ("gone.invalid", port, 502, "unreachable"),
        ]
        box = client.create_sandbox(allowed_hosts=[f"API.test:{port}", "127.0.0.7/24", "*.invalid"])
        assert box.info.spec.network.allowed_hosts == (f"api.test:{port}", "127.0.0.0/24", "*.invalid")
        for _ in range(2):
            urls = [f"http://{host}:{port}/open" for host, port, *_ in outcomes]
            assert statuses(box, *urls) == [status for *_, status, _ in outcomes]
            box.stop()
    box.destroy()
    assert contacts(client, box) == [
        ("refused" if reason else "connected", host, port, reason) for host, port, _, reason in outcomes
    ]


@needs_curl
@pytest.mark.slow
def test_a_flood_of_refusals_ends_with_an_event_that_says_so_and_hides_no_connection(client, internet):
    with client.sandbox(allowed_hosts=["api.test"]) as box:
        box.exec(f"curl -s --parallel 'http://host[1-{MAX_CONTACTS + 50}].invalid'")
        assert statuses(box, f"http://api.test:{internet.plain_port}/open") == [200]
        reasons = [reason for *_, reason in contacts(client, box)]
    assert reasons == ["not_allowed"] * MAX_CONTACTS + ["limit_reached", ""]


@needs_curl
@pytest.mark.parametrize("scheme", ["http", pytest.param("https", marks=pytest.mark.slow)])
def test_everything_goes_through_the_companys_proxy(
    start_server, egress_settings, credentialed, internet, scheme
):
    port = internet.proxy_port if scheme == "http" else internet.secure_proxy_port
    resolves = scheme == "https"
    proxy = {"egress_proxy": f"{scheme}://me:p%40ss@localhost:{port}", "egress_proxy_resolves": resolves}
    server = start_server(**egress_settings, **proxy)
    internet.proxied.clear()
    with sandkeeper.Client(server.address, api_key="", ca_file="") as client:
        box = client.create_sandbox(**credentialed | {"allowed_hosts": None, "network": "public"})
        plain, other = f"other.test:{internet.plain_port}", f"other.test:{internet.port}"
        # Nothing opens the last one's TLS, so the sandbox itself must trust the company's authority.
        assert statuses(box, "$URL/hello", f"http://{plain}/open", f"https://{other}/open") == [200] * 3
        assert [head.split(" HTTP")[0] for head in internet.proxied] == [
            f"CONNECT {internet.host}",
            f"GET http://{plain}/open",
            f"CONNECT {other}",
        ]
        login = base64.b64encode(b"me:p@ss").decode()
        assert all(f"Proxy-Authorization: Basic {login}" in head for head in internet.proxied)
        assert TOKEN not in "".join(internet.proxied)

        assert statuses(box, f"https://{plain}") == [502]
        assert contacts(client, box)[-1][3] == "proxy_refused"
        assert statuses(box, "http://127.0.0.9", "https://127.0.0.9") == [403, 403]
        by_name = statuses(box, "http://private.test/open", "http://elsewhere.invalid/open")
        assert by_name == ([200, 200] if resolves else [403, 502])
        assert "p@ss" not in repr(box.logs()) + server.log()


@needs_curl
@pytest.mark.slow
def test_a_private_server_keeps_the_proxys_password_out_of_its_arguments(internet):
    proxy = f"http://me:{TOKEN}@127.0.0.1:{internet.proxy_port}"
    with (
        sandkeeper.LocalServer(egress_proxy=proxy, egress_allowed_networks=ADDRESS) as server,
        sandkeeper.Client(server.address, api_key="", ca_file="") as client,
    ):
        assert TOKEN not in Path(f"/proc/{server._process.pid}/cmdline").read_text()
        script = f"curl -fsS http://{ADDRESS}:{internet.plain_port}/open; env"
        assert TOKEN not in client.run_once(script, network="public").check().stdout
    assert base64.b64encode(f"me:{TOKEN}".encode()).decode() in internet.proxied[-1]


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ({"egress_proxy": f"socks5://me:{TOKEN}@localhost:1080"}, "expected a URL such as"),
        ({"egress_ca_file": __file__}, "has no certificate"),
    ],
)
@pytest.mark.slow
def test_a_bad_setting_stops_the_start(make_server, setting, problem):
    done = make_server(**setting).run()
    assert done.returncode
    assert problem in done.stderr
    assert TOKEN not in done.stderr


@pytest.mark.parametrize("provider", ["modal"])
def test_a_provider_that_the_proxy_does_not_serve_refuses_credentials_ports_and_ranges(server_of, provider):
    allowlist = {"mode": sandbox_pb2.NETWORK_MODE_ALLOWLIST}
    for spec in (
        {"network": allowlist | {"allowed_hosts": ["api.test:443"]}},
        {"network": allowlist | {"allowed_hosts": ["127.0.0.0/24"]}},
        {
            "network": {"mode": sandbox_pb2.NETWORK_MODE_PUBLIC},
            "credentials": [{"host": "a.test", "value": "x"}],
        },
    ):
        with fails_with("SPEC_UNSUPPORTED"):
            server_of(provider).create(**spec)
