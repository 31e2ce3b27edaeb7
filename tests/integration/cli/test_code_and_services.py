import subprocess
import sys

import sandkeeper
from tests.harness.server import clean_environment


def test_code_prints_outputs_saves_images_and_exits_as_the_cell_did(server, box, tmp_path):
    def code(*arguments, stdin=""):
        done = subprocess.run(
            [sys.executable, "-m", "sandkeeper", "code", box.id, *arguments],
            env=clean_environment(SANDKEEPER_ADDRESS=server.address),
            input=stdin,
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout, done.stderr

    cell = "x = 6; print('a'); display({'image/png': b'P', 'text/plain': 'image'}, raw=True); x * 7"
    assert code("--images", tmp_path, stdin=cell)[:2] == (0, "a\nimage\n42\n")
    assert [path.read_bytes() for path in tmp_path.glob("*.png")] == [b"P"]
    status, _, said = code("x / 0")
    assert (status, said.splitlines()[-1]) == (1, "ZeroDivisionError: division by zero")
    assert code("--timeout", "0.1", "while True: pass")[0] == 124


def test_a_service_is_started_and_waited_for(cli, box):
    service = cli("exec", box.id, "--service", "--", "python3", "-m", "http.server", 8000).strip()
    box.call("StopSandbox")
    cli("wait-for-port", box.id, 8000, "--path", "/", "--command", service)
    box.output("export LEFT=over")
    ended = cli("exec", box.id, "-d", "--clean-env", "-c", "echo said$LEFT.").strip()
    assert "said." in cli("wait-for-port", box.id, 8001, "--command", ended, code=1)
    assert "refused" in cli("wait-for-port", box.id, 8001, "--timeout", "3", code=1)


def test_a_wait_for_a_port_can_have_no_timeout(cli, box, monkeypatch):
    timeouts = []
    monkeypatch.setattr(
        sandkeeper.Sandbox, "wait_for_port", lambda *_, timeout, **__: timeouts.append(timeout)
    )
    cli("wait-for-port", box.id, 8000)
    cli("wait-for-port", box.id, 8000, "--timeout", "never")
    assert timeouts == [60, None]


def test_run_can_be_clean(cli, capfd):
    cli("run", "--clean-env", "--", "printenv", "PYTHONNOUSERSITE")
    assert capfd.readouterr().out == "1\n"
