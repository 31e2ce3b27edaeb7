"""Real programs reach a service that needs a credential, with no set-up and without having it."""

import importlib.metadata
import json
import subprocess
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import sandkeeper
from tests.harness.builds import write_context
from tests.harness.files import entry, tar
from tests.harness.internet import TOKEN
from tests.harness.needs import needs_curl

GIT = "git -c user.name=test -c user.email=test@example.com"
NODE = """
import { once } from 'events';
import http from 'http';
import https from 'https';
import net from 'net';
import { text } from 'stream/consumers';
const [secure, plain] = process.argv.slice(2);
const show = async (request) => console.log(await text((await once(request, 'response'))[0]));
console.log(await (await fetch(secure)).text());
await show(https.get(secure));
const agent = new https.Agent({ keepAlive: true });
await show(https.get(secure, { agent }));
await show(https.get(secure, { agent }));
await show(http.get(plain, { agent: false }));
const own = http.createServer((_, response) => response.end('own')).listen(0);
const { address, port } = own.address();
for (const host of ['localhost', address]) await show(http.get({ host, port, agent: new http.Agent() }));
const lookup = (_, { all }, done) => done(null, all ? [{ address: '127.0.0.1', family: 4 }] : '127.0.0.1', 4);
await show(http.get({ host: 'own.invalid', port, lookup, agent: new http.Agent() }));
own.close();
const raw = net.connect(new URL(plain).port, 'api.test');
raw.write('GET /open HTTP/1.0\\r\\n\\r\\n');
console.log((await text(raw)).split('\\r\\n').pop());
await show(https.get('https://refused.invalid')).catch((error) => console.log(error.message.match(/403/)[0]));
"""
JAVA = """
import java.net.URI;
import java.net.http.*;
import java.security.KeyStore;
import javax.net.ssl.*;
public class Get {
    public static void main(String[] arguments) throws Exception {
        URI uri = URI.create(arguments[0]);
        System.out.write(uri.toURL().openStream().readAllBytes());
        HttpRequest request = HttpRequest.newBuilder(uri).build();
        HttpClient client = HttpClient.newHttpClient();
        System.out.print(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        TrustManagerFactory trust = TrustManagerFactory.getInstance("PKIX");
        trust.init((KeyStore) null);
        System.out.println(((X509TrustManager) trust.getTrustManagers()[0]).getAcceptedIssuers().length > 50);
    }
}
"""


def output(box, script, **options):
    return box.exec(script, **options).check().stdout


def require(box, program):
    if box.exec(f"command -v {program}").exit_code:
        pytest.skip(f"{program} is not among the host's tools")


def with_requirements(names):
    found, pending = {}, list(names)
    while pending:
        distribution = importlib.metadata.distribution(pending.pop())
        if found.setdefault(distribution.name, distribution) is distribution:
            needs = map(Requirement, distribution.requires or ())
            pending += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found.values()


@pytest.fixture(scope="module")
def python(agent):
    """Runs code in the sandbox, with copies of some of the tests' own packages."""
    wanted = with_requirements(["requests", "httpx", "aiohttp", "anthropic"])
    files = {str(file): file.locate() for each in wanted for file in each.files}
    inside = (name for name in files if not name.startswith("..") and not name.endswith(".pyc"))
    agent.files.write("/tmp/lib.tar", tar(*(entry(name, files[name].read_bytes()) for name in inside)))
    output(agent, "mkdir /tmp/lib && tar -xf /tmp/lib.tar -C /tmp/lib")
    prelude = "import os; URL = os.environ['URL']\n"
    return lambda code: output(agent, ["python3", "-c", prelude + code], env={"PYTHONPATH": "/tmp/lib"})


@pytest.fixture(scope="session")
def repository(internet):
    subprocess.run(
        f"git init -qb main seed && cd seed && echo text >file && git add . && {GIT} commit -qm one && "
        "git clone -q --bare . ../repo.git",
        shell=True,
        cwd=internet.root,
        check=True,
    )
    return f"{internet.url}/repo.git"


@pytest.fixture
def programs():
    """An archive of the host's curl and git, with their libraries, for an image that has neither."""
    helper = subprocess.getoutput("/usr/bin/git --exec-path") + "/git-remote-https"
    paths = ["/usr/bin/curl", "/usr/bin/git", helper]
    linked = subprocess.check_output(["ldd", *paths], text=True).split()
    paths += {word for word in linked if word.startswith("/") and ".so" in word}
    return tar(*(entry(Path(path).name, Path(path).read_bytes(), mode=0o755) for path in paths))


def test_git_clones_and_pushes(agent, internet, repository):
    # More than git's buffer, so the push is chunked.
    push = f"head -c 3M /dev/urandom >big && git add . && {GIT} commit -qm two && git push -q"
    pushed = output(agent, f"git clone -q {repository} && (cd repo && cat file && {push} && git rev-parse @)")
    head = subprocess.check_output(["git", "rev-parse", "main"], cwd=internet.root / "repo.git", text=True)
    assert pushed == f"text\n{head}"


@pytest.mark.slow
def test_pip_installs(agent, internet):
    (internet.root / "simple/tiny").mkdir(parents=True)
    with zipfile.ZipFile(internet.root / "simple/tiny/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('installed')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    options = "-q --disable-pip-version-check --index-url $URL/simple --target ."
    assert output(agent, f"python3 -m pip install {options} tiny && python3 -m tiny") == "installed\n"


@pytest.mark.slow
def test_npm_installs(agent, internet):
    require(agent, "npm")
    package = {"name": "small", "version": "1.0.0"}
    files = (
        entry("package/package.json", json.dumps(package).encode()),
        entry("package/index.js", b"installed"),
    )
    (internet.root / "small.tgz").write_bytes(tar(*files, compression="gz"))
    release = package | {"dist": {"tarball": f"{internet.url}/small.tgz"}}
    (internet.root / "small").write_text(json.dumps({"name": "small", "versions": {"1.0.0": release}}))
    options = "--fetch-retries 0 --no-audit --no-update-notifier --registry $URL"
    assert output(agent, f"npm install {options} small >&2 && cat node_modules/small/index.js") == "installed"


def test_wget_and_apt_fetch_and_keep_their_own_settings(agent):
    require(agent, "wget")
    require(agent, "apt-get")
    apt = "/usr/lib/apt/apt-helper -qq download-file $URL/hello /tmp/by-apt >&2 && cat /tmp/by-apt"
    assert output(agent, f"wget -qO- $URL/hello && {apt}") == "hello\nhello\n"
    if agent.info.spec.sudo:
        output(agent, "echo 'header = X-Own: kept' | sudo tee /etc/wgetrc")
        assert "X-Own: kept" in output(agent, "wget -d -O/dev/null $URL/hello 2>&1")
        output(agent, "sudo chmod 600 /etc/wgetrc")
        assert "X-Own" not in output(agent, "cat $SYSTEM_WGETRC; wget -qO- $URL/hello")


def test_node_fetches_and_so_do_its_modules_agents_and_sockets(agent, internet):
    require(agent, "node")
    agent.files.write("get.mjs", NODE)
    said = output(agent, f"node get.mjs $URL/hello http://api.test:{internet.plain_port}/open")
    assert said.split() == [*["hello"] * 4, "open", *["own"] * 3, "open", "403"]
    assert internet.seen[-3].client_port == internet.seen[-4].client_port


@pytest.mark.slow
def test_each_jdk_fetches_and_still_trusts_its_own_authorities(agent):
    require(agent, "javac")
    agent.files.write("Get.java", JAVA)
    output(agent, "javac --release 11 Get.java")
    with_password = "java -Djavax.net.ssl.trustStorePassword=changeit"
    assert "-Dhttps.proxyPort" in output(agent, "echo $JAVA_TOOL_OPTIONS")  # For a JDK that is not found.
    for java in (*output(agent, "realpath /usr/lib/jvm/*/bin/java | sort -u").split(), with_password):
        assert output(agent, f"{java} Get $URL/hello") == "hello\nhello\ntrue\n", java


@pytest.mark.slow
def test_pythons_clients_fetch(python):
    code = """
import httpx, requests, ssl, urllib.request
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
print(urllib.request.urlopen(URL + "/hello", context=strict).read().decode(), end="")
print(requests.get(URL + "/hello").text + httpx.get(URL + "/hello").text, end="")
# It reads the answer only once it has sent everything, which the service does not wait for.
print(requests.post(URL + "/open", data=bytes(30 << 20)).text, end="")
"""
    assert python(code) == "hello\n" * 3 + "open\n"


@pytest.mark.slow
def test_a_websocket_carries_messages_both_ways(python):
    code = """
import aiohttp, asyncio
async def main():
    async with aiohttp.ClientSession(trust_env=True) as session:
        async with session.ws_connect(URL + "/socket") as socket:
            for message in (b"one", os.urandom(2 << 20), b"three"):
                await socket.send_bytes(message)
                assert await socket.receive_bytes() == message
    print(socket.close_code)
asyncio.run(main())
"""
    assert python(code) == "1000\n"


@pytest.mark.slow
def test_anthropics_sdk_streams_a_message_with_a_placeholder_for_its_key(
    agent, python, internet, credentialed
):
    code = """
import anthropic
client = anthropic.Anthropic(base_url=URL, api_key="placeholder", max_retries=0)
with client.messages.stream(model="m", max_tokens=9, messages=[{"role": "user", "content": "Hi"}]) as stream:
    print(*stream.text_stream)
"""
    usual = credentialed["credentials"]
    agent.update(credentials=[*usual, sandkeeper.Credential(internet.host, "x-api-key", TOKEN)])
    try:
        assert python(code) == "Hel lo\n"
    finally:
        agent.update(credentials=usual)
    assert internet.seen[-1].headers.getall("X-Api-Key") == [TOKEN]


@needs_curl
def test_root_sudo_a_clean_environment_and_cells_trust_the_authority(agent):
    assert output(agent, "curl -fsS $URL/hello", clean_env=True) == "hello\n"
    cell = "import os, urllib.request; print(urllib.request.urlopen(os.environ['URL'] + '/hello').status)"
    assert agent.run_code(cell).stdout == "200\n"
    if agent.info.spec.sudo:
        assert output(agent, "sudo curl -fsS $URL/hello") == "hello\n"
        assert output(agent, "curl -fsS $URL/hello", user="nobody", cwd="/") == "hello\n"
        output(agent, "sudo sh -c 'rm $SSL_CERT_FILE'")
        assert output(agent, "curl -fsS $URL/hello") == "hello\n"


@needs_curl
def test_a_bundle_that_the_spec_names_is_added_to(client, credentialed, internet):
    own = {"CURL_CA_BUNDLE": "/workspace/own.pem"}
    with client.sandbox(**credentialed | {"env": credentialed["env"] | own}) as box:
        box.files.write("own.pem", internet.ca_file.read_bytes())
        assert output(box, f"curl -fsS $URL/hello https://other.test:{internet.port}/open") == "hello\nopen\n"
        assert output(box, "grep -c BEGIN $CURL_CA_BUNDLE") == "2\n"
        box.update(credentials=[])
        assert output(box, "echo $CURL_CA_BUNDLE") == "/workspace/own.pem\n"


@needs_curl
@pytest.mark.slow
@pytest.mark.parametrize("provider", ["local_image", "docker"])
def test_an_image_with_no_bundle_trusts_the_authority_and_the_public_ones(
    provider,
    backend_of,
    start_server,
    egress_settings,
    credentialed,
    internet,
    programs,
    repository,
    tmp_path,
):
    backend = backend_of(provider)
    server = start_server(backend, **egress_settings, egress_proxy=f"127.0.0.1:{internet.proxy_port}")
    with sandkeeper.Client(server.address, api_key="", ca_file="") as client:
        box = client.create_sandbox(**backend.spec, **credentialed)
        output(box, "! test -e /etc/ssl/certs/ca-certificates.crt")
        box.files.write("/tmp/programs.tar", programs)
        output(box, "mkdir /tmp/bin && tar -xf /tmp/programs.tar -C /tmp/bin")
        script = (
            f"/tmp/bin/curl -fsS $URL/hello && /tmp/bin/git clone -q {repository} /tmp/r && cat /tmp/r/file"
        )
        env = {"LD_LIBRARY_PATH": "/tmp/bin", "GIT_EXEC_PATH": "/tmp/bin"}
        assert output(box, script, user="app", env=env) == "hello\ntext\n"
        assert int(output(box, "grep -c BEGIN $REQUESTS_CA_BUNDLE")) > 50
        snapshot = box.create_snapshot()
        found = client.run_once("ls /run/sandkeeper; env", snapshot_id=snapshot.snapshot_id).check().stdout
        assert "ca-bundle" not in found

        # A build has no credentials, but its steps trust the company's proxy, and leave no trace of that.
        image = backend.spec.get("image") or backend.settings["docker_default_image"]
        write_context(tmp_path, f"FROM {image}\nRUN cat $NODE_EXTRA_CA_CERTS >/seen")
        built = client.build(tmp_path, provider=backend.spec["provider"])
        seen = client.run_once("cat /seen; echo -n $SSL_CERT_FILE", snapshot_id=built.snapshot_id).stdout
        assert seen == internet.ca_file.read_text()
