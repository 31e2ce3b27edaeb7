"""The tutorial and the recipes run as a reader would run them, and print what they say that they print."""

import base64
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.harness import jupyter
from tests.harness.internet import ADDRESS, SERVER_WITH_NAMES, TOKEN, Internet

pytestmark = pytest.mark.slow


class ChatModel(BaseHTTPRequestHandler):
    """Mends the tutorial's project once it has been shown the test's failure."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, self.headers["Authorization"]) == ("/v1/chat/completions", "Bearer key")
        if len(request["messages"]) == 1:
            command = "python3 -m unittest"
        elif "190 != 180" in request["messages"][-1]["content"]:
            command = "sed -i 's|- percent|- price * percent // 100|' prices.py"
        else:
            command = "DONE\n"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": command}}]}).encode())

    def log_message(self, *_):
        pass


def test_the_tutorial(follow, server, tmp_path):
    with HTTPServer(("127.0.0.1", 0), ChatModel) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{model.server_port}/v1"
        printed = follow("tutorial.md", server, MODEL="m", MODEL_KEY="key", MODEL_URL=url, no_proxy="*")
        model.shutdown()
    assert printed.count("The tests pass.") == 2
    assert "// 100" in (tmp_path / "sandkeeper-tutorial/fixed_prices.py").read_text()


def test_a_private_repository(follow, start_server, tmp_path):
    login = "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
    (root := tmp_path / "internet").mkdir()
    commit = "git -C seed -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first"
    seed = f"git init -q seed && {commit} && git clone -q --bare seed repo.git"
    subprocess.run(seed, shell=True, cwd=root, check=True)
    with Internet(root, authorization=login) as internet:
        server = start_server(
            command=SERVER_WITH_NAMES, egress_allowed_networks=[ADDRESS], egress_ca_file=internet.ca_file
        )
        url = f"{internet.url}/repo.git"
        printed = follow("recipes/private-repository.md", server, REPOSITORY=url, GIT_TOKEN=TOKEN)
    assert "egress.connected api.test" in printed
    pushed = subprocess.check_output(["git", "show", "agent/notes:NOTES.md"], cwd=root / "repo.git")
    assert pushed == b"Looked at by an agent.\n"


def test_an_evaluation(follow, server_of):
    server = server_of("local_image")
    assert follow("recipes/evaluation.md", server, replace={"debian:12-slim": server.backend.spec["image"]})


def test_data_analysis(follow, start_server, tmp_path):
    """Its sandbox has the tests' own packages, and its allowlist leads nowhere."""
    options = f"allowed_hosts=['packages.invalid'], env={jupyter.ENV}"
    server = start_server(command=SERVER_WITH_NAMES, **jupyter.showing())
    follow("recipes/data-analysis.md", server, replace={"allowed_hosts=PYPI": options})
    assert (tmp_path / "sales.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("recipe", ["rollouts", "dev-server", "from-e2b-or-daytona"])
def test_a_recipe_that_needs_only_a_server(follow, server, recipe):
    assert follow(f"recipes/{recipe}.md", server)
