"""The TypeScript SDK, installed outside the checkout, against a real server with a key."""

import json
import re
import shutil
import socket
import subprocess
import threading
from concurrent.futures import Future
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from sandkeeper_server.errors import Reason
from tests.conftest import scratch_directory
from tests.harness import typescript
from tests.harness.programs import CLIENTS, environment_with_server_on_path, run
from tests.harness.receiver import Receiver
from tests.harness.server import Backend, Server, clean_environment
from tests.harness.waiting import PATIENCE, wait_for
from tests.integration.http.conftest import http_address

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

FOR_AGENTS = ("ai", "zod", "@types/node")
PAGES = ("typescript", "ai-sdk")
EDGE_RESULT = [
    "3145728 -\nhéllo",
    "created",
    True,
    "DEADLINE_EXCEEDED",
    "saving to a local path needs Node; here, use readBytes, stream or downloadArchive",
]


class PageServer(ThreadingHTTPServer):
    """Serves a page that runs `script`, and takes its report."""

    script = ""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n")
            self.wfile.write(f"<script type=module>{self.server.script}</script>".encode())

        def do_POST(self):
            self.server.report.set_result(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.origin, self.report = f"http://127.0.0.1:{self.server_port}", Future()


@pytest.fixture(scope="module")
def page():
    with PageServer() as page:
        threading.Thread(target=page.serve_forever).start()
        yield page
        page.shutdown()


@pytest.fixture(scope="module")
def server(backend_of, page):
    typescript.package()
    images = backend_of("local_image")
    with scratch_directory() as directory, scratch_directory() as shared, ExitStack() as stack:
        server = Server(
            directory,
            Backend(images.settings, images.env),
            http_listen="127.0.0.1:0",
            http_allowed_origins=page.origin,
            host_mount_roots=shared,
            webhook_allowed_networks="127.0.0.0/8",
        )
        server.key = server.run("keys", "create").stdout.strip()
        stack.callback(server.start("--ephemeral").stop)
        server.url, server.image, server.shared = (
            f"http://{http_address(server)}",
            images.spec["image"],
            shared,
        )
        yield server


@pytest.fixture(params=["grpc", "fetch"])
def options(request, server):
    where = {"address": f"http://{server.address}"} if request.param == "grpc" else {"httpUrl": server.url}
    return json.dumps(where | {"apiKey": server.key})


def test_the_suite_passes(server, options):
    node, *program = typescript.program("test/suite/index.ts", *FOR_AGENTS)
    with Receiver() as receiver, socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        absent = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        env = clean_environment(CLIENT_OPTIONS=options, IMAGE=server.image, HOOK=receiver.url, ABSENT=absent)
        report = run("timeout", "120", node, "--test-reporter=spec", *program, cwd=server.shared, env=env)
    assert int(re.search(r"pass (\d+)", report)[1]) > 40, report


def write_examples(page):
    """Saves the page's examples as one program. Returns the lines that their comments say it prints."""
    blocks = re.findall(r"```ts\n(.*?)```", (CLIENTS.parent / f"docs/{page}.md").read_text(), re.DOTALL)
    source = "".join(blocks)
    (typescript.project(*FOR_AGENTS) / f"{page}.ts").write_text(source)
    return re.findall(r"(?:console\.log|stdout\.write)\(.*; // (.*)", source)


@pytest.mark.parametrize("name", PAGES)
def test_the_examples_print_what_their_page_says(server, name, tmp_path):
    promised = write_examples(name)
    *_, built = command = typescript.program(f"{name}.ts", *FOR_AGENTS)
    built.write_text(built.read_text().replace("http://127.0.0.1:50053", server.url))
    env = environment_with_server_on_path(SANDKEEPER_ADDRESS=server.address, SANDKEEPER_API_KEY=server.key)

    printed = iter(run(*command, cwd=tmp_path, env=env).splitlines())

    assert promised
    assert [line for line in promised if line not in printed] == []


def test_a_private_server_ends_with_a_script_that_does_not_close_it():
    script = """
        import { Client } from "sandkeeper";
        await Client.local({ no_such_setting: 1 }).catch((error) => console.log(error.name));
        console.log((await (await Client.local()).createSandbox()).info.pid);"""
    with scratch_directory() as temporary:
        env = environment_with_server_on_path(TMPDIR=str(temporary))
        error, pid = run(
            "node", "--input-type=module", "-e", script, cwd=typescript.project(), env=env
        ).split()
        wait_for(lambda: not Path("/proc", pid).exists() and not list(temporary.glob("sandkeeper-*")))
    assert error == "LocalServerError"


def run_script(server, script):
    """It has a `client` of the server's HTTP port."""
    options = json.dumps({"httpUrl": server.url, "apiKey": server.key})
    source = f'import {{ Client }} from "sandkeeper"; const client = new Client({options}); {script}'
    node = ("timeout", "60", "node", "--expose-gc", "--input-type=module", "-e", source)
    return run(*node, cwd=typescript.project(), env=clean_environment())


def test_a_call_outlasts_the_time_that_nodes_fetch_gives_an_answer_to_begin(server):
    script = """
        await client.serverInfo();
        const usual = Symbol.for("undici.globalDispatcher.1");
        globalThis[usual] = new globalThis[usual].constructor({ headersTimeout: 1 });
        console.log((await client.runOnce(["sleep", "1.5"])).outcome);"""
    assert run_script(server, script) == "exited\n"


def test_a_watch_ends_by_a_signal_that_nothing_else_refers_to(server):
    script = """
        setTimeout(() => gc(), 100);
        for await (const event of client.watchEvents({}, { signal: AbortSignal.timeout(300) }));
        console.log("ended");"""
    assert run_script(server, script) == "ended\n"


def test_leaving_a_stream_kills_its_command_after_a_garbage_collection_too(server):
    script = """
        const box = await client.sandbox();
        const output = box.stream("echo up; sleep 999");
        await output.next();
        await new Promise(setImmediate).then(() => gc());
        await output.close();
        console.log((await (await box.getCommand(output.commandId)).wait()).outcome);
        await box.destroy();"""
    assert run_script(server, script) == "cancelled\n"


def test_a_private_server_opens_no_http_port(server):
    script = """await Client.local({ http_listen: "127.0.0.1:0" }).catch(({ name }) => console.log(name));"""
    assert run_script(server, script) == "TypeError\n"


def test_fetch_uses_tls_with_a_private_authority(make_server):
    server = make_server(http_listen="127.0.0.1:0")
    server.run("certificate", "127.0.0.1", "--directory", server.directory)
    certificate, key = server.directory / "sandkeeper.crt", server.directory / "sandkeeper.key"
    server.settings |= {"tls_certificate_file": certificate, "tls_key_file": key}
    script = f"""
        import {{ Client }} from "sandkeeper";
        const client = new Client({{ httpUrl: "https://{http_address(server.start())}" }});
        console.log(await client.listSandboxes().catch((error) => error.name));"""
    call = ("node", "--input-type=module", "-e", script)
    for extra, said in ({}, "ConnectionFailedError\n"), ({"NODE_EXTRA_CA_CERTS": str(certificate)}, "[]\n"):
        assert run(*call, cwd=typescript.project(), env=clean_environment(**extra)) == said


def type_check(project, *arguments):
    run(typescript.TOOLS / "tsc", "--noEmit", "--strict", "--target", "es2022", *arguments, cwd=project)


def test_a_node_project_compiles_against_the_packed_types():
    for page in PAGES:
        write_examples(page)
    programs = ("test/suite/index.ts", "test/scenario.ts", *(f"{page}.ts" for page in PAGES))
    type_check(typescript.project(*FOR_AGENTS), "--module", "nodenext", "--skipLibCheck", *programs)


def test_a_web_project_compiles_without_the_types_of_node_or_of_ai():
    bundler = ("--module", "esnext", "--moduleResolution", "bundler", "--skipDefaultLibCheck")
    type_check(typescript.project(), *bundler, "test/edge.ts", "test/types.ts")


def bundle(entry, *flags):
    """For these platforms, an import of a Node module is an error."""
    (source := typescript.project() / "entry.js").write_text(
        f'import {{ job }} from "./test/edge.ts"; {entry}'
    )
    return run(typescript.TOOLS / "esbuild", source, "--bundle", "--minify", "--target=es2022", *flags)


def test_a_bundle_runs_in_an_edge_runtime(server, tmp_path):
    call = f"console.log(JSON.stringify(await job({server.url!r}, {server.key!r})))"
    worker = bundle(f"export default {{ async test() {{ {call} }} }}", "--platform=neutral")
    (tmp_path / "worker.js").write_text(worker)
    (tmp_path / "config.capnp").write_text("""
        using Workerd = import "/workerd/workerd.capnp";
        const config :Workerd.Config = (services = [
          (name = "job", worker = (
            modules = [(name = "worker.js", esModule = embed "worker.js")],
            compatibilityDate = "2025-01-01")),
          (name = "internet", network = (allow = ["127.0.0.1/32"])),
        ]);""")

    said = run(typescript.TOOLS / "workerd", "test", "config.capnp", cwd=tmp_path)

    assert json.loads(said) == EDGE_RESULT


def test_a_bundle_runs_in_a_browser(server, page, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("this needs Chromium")
    report = '(said) => fetch("/", { method: "POST", body: JSON.stringify(said) })'
    page.script = bundle(
        f"job({server.url!r}, {server.key!r}).catch(String).then({report})", "--platform=browser"
    )
    only_loopback = ("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    flags = ("--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}")
    with subprocess.Popen(["chromium", *flags, *only_loopback, page.origin]) as browser:
        try:
            assert page.report.result(PATIENCE) == EDGE_RESULT
        finally:
            browser.terminate()


def test_each_reason_has_a_class_under_its_status_code():
    script = """
        import * as sdk from "sandkeeper";
        const lineage = (kind) => kind === Error ? [] : [kind.name, ...lineage(Object.getPrototypeOf(kind))];
        const kinds = Object.values(sdk).filter((kind) => kind.reason);
        console.log(JSON.stringify(Object.fromEntries(kinds.map((kind) => [kind.reason, lineage(kind)]))));"""
    lineages = json.loads(run("node", "--input-type=module", "-e", script, cwd=typescript.project()))

    def class_for(name):
        return f"{name.title().replace('_', '')}Error"

    assert lineages.keys() == Reason.__members__.keys()
    for reason in Reason:
        assert lineages[reason.name][0] == class_for(reason.name)
        assert {class_for(reason.code.name), "SandkeeperError"} <= {*lineages[reason.name]}
