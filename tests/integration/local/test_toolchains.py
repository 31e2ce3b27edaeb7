"""Each language's first project, with a dependency from a registry that the test runs on loopback."""

import hashlib
import json
import os
import ssl
from contextlib import ExitStack
from pathlib import Path

import pytest

from sandkeeper_server.admin.certificate import make_certificate
from tests.conftest import scratch_directory
from tests.harness.files import Files, entry, tar
from tests.harness.needs import needs_curl
from tests.harness.site import Site
from tests.integration.local.conftest import server_run_by
from tests.integration.local.test_machine import WHEEL, WHEEL_NAME, archive, require

pytestmark = pytest.mark.slow

ADDRESS = "127.0.0.2"
# Java and Go never send a loopback address to a proxy. They take this for a name, and the server does not.
NAME = "0x7f000002"
PUBLIC = {"mode": "NETWORK_MODE_PUBLIC"}
LEVELS = ["root", "ranged", "ordinary-bubblewrap"] if os.geteuid() == 0 else ["ordinary"]
RESET_COLOUR = "\x1b[0m"  # Debian's Maven prints this wherever it runs.
RUSTUP = Path(os.environ.get("RUSTUP_HOME", "~/.rustup")).expanduser()


@pytest.fixture(scope="module")
def server_at():
    servers = {}
    with ExitStack() as stack:

        def get(level):
            if level not in servers:
                tools = ["/usr", "/bin", "/sbin", "/lib", "/lib64", *([RUSTUP] if level == LEVELS[0] else [])]
                settings = {"local_tool_directories": tools, "egress_allowed_networks": [ADDRESS]}
                directory = stack.enter_context(scratch_directory())
                servers[level] = stack.enter_context(server_run_by(level, directory, **settings)).start()
            return servers[level]

        yield get


@pytest.fixture
def box(server_at, request):
    box = server_at(getattr(request, "param", LEVELS[0])).create(network=PUBLIC)
    yield box
    box.destroy()


@pytest.fixture
def site(tmp_path):
    with Site(ADDRESS, tmp_path) as site:
        site.named_url = site.url.replace(ADDRESS, NAME)
        yield site


def publish(site, path, content):
    (site.root / path).parent.mkdir(parents=True, exist_ok=True)
    (site.root / path).write_bytes(content if isinstance(content, bytes) else content.encode())


def write(box, files):
    for path, text in files.items():
        Files(box).write(path, text.encode())


def quiet_output(box, script):
    done = box.exec(script)
    assert (done.result.exit_code, done.stderr.text.replace(RESET_COLOUR, "")) == (0, "")
    return done.stdout.text


def test_python(box, site):
    publish(site, f"greet/{WHEEL_NAME}", WHEEL)

    box.output(f"pip install --index-url {site.url} greet")

    assert box.output("python -c 'import greet; greet.main()'") == "hello\n"


def test_pipx(box, site):
    require(box, "pipx")
    publish(site, f"greet/{WHEEL_NAME}", WHEEL)
    # pipx first upgrades its own pip, from the same index.
    for wheel in Path("/usr/share/python-wheels").glob("*.whl"):
        publish(site, f"{wheel.name.partition('-')[0]}/{wheel.name}", wheel.read_bytes())

    assert box.output("pipx install greet >&2 && greet", env={"PIP_INDEX_URL": site.url}) == "hello\n"


@needs_curl
def test_c(box, site):
    publish(site, "greet.tar", tar(entry("greet.h", b'#define GREETING "hello"\n')))
    write(box, {"app.c": "#include <stdio.h>\n#include <greet.h>\nint main(void) { puts(GREETING); }\n"})

    script = f"curl -fsS {site.url}/greet.tar | tar x && make -s app CFLAGS=-I. && ./app"

    assert quiet_output(box, script) == "hello\n"


def test_go(box, site):
    require(box, "go")
    module = "module example.test/greet\n"
    source = {"go.mod": module, "greet.go": 'package greet\nconst Text = "hello"\n'}
    publish(site, "example.test/greet/@v/v1.0.0.info", '{"Version": "v1.0.0"}')
    publish(site, "example.test/greet/@v/v1.0.0.mod", module)
    zipped = archive({f"example.test/greet@v1.0.0/{name}": text for name, text in source.items()})
    publish(site, "example.test/greet/@v/v1.0.0.zip", zipped)
    write(
        box, {"main.go": 'package main\nimport "example.test/greet"\nfunc main() { println(greet.Text) }\n'}
    )
    script = "go mod init app && go get example.test/greet@v1.0.0 && go install && app 2>&1"

    assert box.output(script, env={"GOPROXY": site.named_url, "GOSUMDB": "off"}) == "hello\n"


def test_rust(box, site):
    require(box, "cargo")
    crate = tar(
        entry("greet-1.0.0/Cargo.toml", b'[package]\nname = "greet"\nversion = "1.0.0"\n'),
        entry("greet-1.0.0/src/lib.rs", b'pub const TEXT: &str = "hello";'),
        compression="gz",
    )
    release = {"name": "greet", "vers": "1.0.0", "deps": [], "features": {}}
    publish(site, "config.json", json.dumps({"dl": f"{site.url}/crates"}))
    publish(site, "gr/ee/greet", json.dumps(release | {"cksum": hashlib.sha256(crate).hexdigest()}))
    publish(site, "crates/greet/1.0.0/download", crate)
    box.output('cargo new app && cd app && echo \'greet = { version = "1", registry = "own" }\' >>Cargo.toml')
    write(box, {"app/src/main.rs": 'fn main() { println!("{}", greet::TEXT); }'})
    env = {"CARGO_REGISTRIES_OWN_INDEX": f"sparse+{site.url}/"}

    assert box.output("cargo install --debug --path . && app", env=env) == "hello\n"


def test_maven(box, site):
    require(box, "mvn")
    parent = "<groupId>own</groupId><artifactId>parent</artifactId><version>1</version>"
    project = "<project><modelVersion>4.0.0</modelVersion>{}</project>".format
    publish(site, "own/parent/1/parent-1.pom", project(f"{parent}<packaging>pom</packaging>"))
    mirror = f"<mirror><id>own</id><mirrorOf>*</mirrorOf><url>{site.named_url}</url></mirror>"
    write(box, {"pom.xml": project(f"<parent>{parent}</parent><artifactId>app</artifactId>")})
    write(box, {"/home/sandbox/.m2/settings.xml": f"<settings><mirrors>{mirror}</mirrors></settings>"})

    assert "BUILD SUCCESS" in quiet_output(box, "mvn --batch-mode validate")


JAVA_CLIENT = """
import java.net.*;
import java.net.http.*;
public class Get {
    public static void main(String[] urls) throws Exception {
        URI uri = URI.create(urls[0]);
        System.out.print(new String(uri.toURL().openStream().readAllBytes()));
        HttpRequest request = HttpRequest.newBuilder(uri).build();
        HttpClient client = HttpClient.newHttpClient();
        System.out.print(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        ProxySelector selector = ProxySelector.getDefault();
        for (String host : "example.test sandbox localhost 0.0.0.0 127.8.9.10 [::1]".split(" "))
            System.out.println(selector.select(URI.create("https://" + host)).get(0).type());
    }
}
"""


@pytest.mark.parametrize("box", LEVELS, indirect=True)
def test_every_jdk_uses_the_proxy_and_says_nothing_of_it(box, site):
    require(box, "javac")
    write(box, {"Get.java": JAVA_CLIENT})
    box.output("javac --release 11 Get.java")

    for java in box.output("readlink -f /usr/lib/jvm/*/bin/java | sort -u").split():
        said = quiet_output(box, f"{java} Get {site.named_url}/hello")
        assert said.split() == ["hello", "hello", "HTTP", *["DIRECT"] * 5]


@pytest.mark.parametrize("provider", ["local", "local_image", "docker"])
def test_the_proxys_files_follow_what_the_last_command_did(server_of, provider):
    if provider != "docker" and os.geteuid():
        pytest.skip("it needs root in the sandbox")
    box, settings = server_of(provider).create(network=PUBLIC), "/usr/lib/jvm/later/conf/net.properties"

    box.output(f"install -D -m 644 /dev/null {settings} && rm ${{NODE_OPTIONS#*=}}", user="root")

    assert "https.proxyPort=61080" in box.output(f"cat {settings}")
    assert "Socket.prototype.connect" in box.output("cat ${NODE_OPTIONS#*=}")
    assert {"sandbox", "127.0.0.0/8"} <= set(box.output("echo -n $no_proxy").split(","))
    box.destroy()


NODE_CLIENT = """
import http from 'http';
const [plain, secure] = process.argv.slice(2);
const show = async (...request) => console.log((await (await fetch(...request)).text()).trim());
await show(`${plain}/hello`);
await show(`${secure}/hello`);
await show(secure, { method: 'POST', body: 'posted' });
await show(new Request(plain, { method: 'POST', body: 'request' }));
const own = http.createServer((_, response) => response.end('own')).listen(8123);
for (const host of ['localhost', '0.0.0.0', 'sandbox']) await show(`http://${host}:8123`);
own.close();
await fetch('http://127.0.0.3:8123').catch(() => console.log('refused'));
"""


def test_nodes_fetch_uses_the_proxy_and_says_nothing_of_it(box, site):
    require(box, "node")
    make_certificate([ADDRESS], site.root)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(site.root / "sandkeeper.crt", site.root / "sandkeeper.key")
    write(box, {"get.mjs": NODE_CLIENT, "site.crt": (site.root / "sandkeeper.crt").read_text()})

    with Site(ADDRESS, site.root, tls) as secure:
        said = quiet_output(box, f"NODE_EXTRA_CA_CERTS=site.crt node get.mjs {site.url} {secure.url}")
        untrusted = box.exec(f"node get.mjs {site.url} {secure.url}")

    assert said.split() == ["hello", "hello", "posted", "request", "own", "own", "own", "refused"]
    assert "self-signed certificate" in untrusted.stderr.text


def test_a_specs_own_options_are_left_alone(server_at):
    box = server_at(LEVELS[0]).create(network=PUBLIC, env={"NODE_OPTIONS": "--own", "MAVEN_OPTS": "-Xown"})

    assert box.output("echo $NODE_OPTIONS $MAVEN_OPTS") == "--own -Xown\n"
