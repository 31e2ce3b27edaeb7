import re
import shutil
import signal
import threading
from pathlib import Path

import pytest

import sandkeeper
from sandkeeper import errors
from sandkeeper.v1 import session_service_pb2 as pb
from sandkeeper_guest.protocol import limits
from tests.harness.docker_backend import GVISOR
from tests.harness.needs import needs_memory_limit, needs_users, strongest_user_of
from tests.harness.waiting import PATIENCE, wait_for


def shown(result):
    return [(output.kind, output.text) for output in result.outputs]


def value(runner, code):
    return runner.run_code(code).check().value.text


def give_the_hosts_python(box):
    """For an image that has none. Its libraries are those of the host's Debian, but for expat."""
    python = Path("/usr/bin/python3").resolve()
    box.files.upload(
        f"/usr/lib/{python.name}", f"/tmp/python/lib/{python.name}", exclude=["test", "config-*"]
    )
    box.files.write("/tmp/python/bin/python3", python.read_bytes(), mode=0o755)
    expat = next(Path("/usr/lib").glob("*/libexpat.so.1"))
    box.files.write(f"/tmp/python/lib/{expat.name}", expat.read_bytes())
    return {"PATH": "/tmp/python/bin:/usr/bin:/bin", "LD_LIBRARY_PATH": "/tmp/python/lib"}


def test_cells_run_on_every_provider(any_box):
    with sandkeeper.Client(any_box.server.address, api_key="", ca_file="") as client:
        box, env = client.get_sandbox(any_box.id), {}
        if not box.exec("command -v python3").ok:
            assert box.run_code("1").start_failure == "not_found"
            env = give_the_hosts_python(box)
        session = box.create_session(env=env)
        result = session.run_code("x = 6; print('a'); display(1)\n!echo b\nx * 7")
        assert shown(result) == [("stdout", "a\n"), ("display", "1"), ("stdout", "b\n"), ("value", "42")]
        assert session.run_code("!sleep 99", timeout=1).outcome == "timed_out"
        assert value(session, "x") == "6"
        box.stop()
        assert session.run_code("1").check().interpreter_restarted


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("runsc"), reason="gVisor is not installed (Debian's runsc)")
def test_cells_run_under_gvisor(backend_of, start_server):
    server = start_server(backend_of("docker"), docker_runtime=GVISOR)
    with sandkeeper.Client(server.address, api_key="", ca_file="") as client:
        box = client.get_sandbox(server.create().id)
        session = box.create_session(env=give_the_hosts_python(box), user="65534:65534", cwd="/tmp")
        mixed = "import os, sys\nfor _ in range(9): print(1); print(2, file=sys.stderr); display(3)"
        assert shown(session.run_code(mixed)) == [("stdout", "1\n"), ("stderr", "2\n"), ("display", "3")] * 9
        session.run_code("import subprocess; old = subprocess.Popen(['sleep', '98'])").check()
        late = session.run_code("new = subprocess.Popen(['setsid', 'sleep', '99'])\n!sleep 99", timeout=1)
        assert (late.outcome, late.error.name) == ("timed_out", "KeyboardInterrupt")
        assert value(session, "old.poll(), new.poll()") == "(None, -15)"
        assert session.run_code("!echo a >/dev/stdout").stdout == "a\n"
        ended = session.run_code("os._exit(7)")
        assert (ended.exit_code, ended.interpreter_restarted) == (7, True)
        assert value(session, "1") == "1"


@needs_users
def test_cells_need_no_bash(box):
    box.exec(["rm", "-f", "/bin/bash", "/usr/bin/bash"], user="root").check()
    assert shown(box.run_code("!echo a\n1")) == [("stdout", "a\n"), ("value", "1")]


def test_outputs_of_python_c_and_children_keep_their_order(session):
    code = """
import ctypes, os, sys
for _ in range(30):
    print("a", end=""); os.system("printf b"); ctypes.CDLL(None).printf(b"c")
    print("d", file=sys.stderr); print("e"); display(1); os.write(2, b"f"); display(2)
3"""
    round_ = [("stdout", "abc"), ("stderr", "d\n"), ("stdout", "e\n"), ("display", "1")]
    round_ += [("stderr", "f"), ("display", "2")]
    assert shown(session.run_code(code)) == [*round_ * 30, ("value", "3")]


def test_bytes_that_are_split_or_invalid_become_text(session):
    code = r"""
import os, time
os.write(1, "é".encode()[:1]); time.sleep(0.02); os.write(1, "é".encode()[1:] + b"\xff\xfe\xc3")
print(end=""); raise ValueError("\ud800")"""
    result = session.run_code(code)
    assert (result.stdout, result.error.value) == ("é\ufffd\ufffd\ufffd", "?")


def test_a_traceback_has_only_the_users_lines(session):
    session.run_code("open('/tmp/mine.py', 'w').write('import json\\ndef load(): json.loads(\"{\")')")
    session.run_code("import sys; sys.path.append('/tmp')\nimport mine\ndef f():\n    mine.load()")
    result = session.run_code("try:\n    f()\nexcept ValueError as e:\n    raise KeyError('k') from e")
    assert (result.outcome, result.exit_code, result.error.name) == ("exited", 1, "KeyError")
    lines = result.error.traceback.splitlines()
    files = [line.split('"')[1] for line in lines if line.startswith("  File")]
    assert files == ["<cell 3>", "<cell 2>", "/tmp/mine.py", "<cell 3>"]
    assert "    mine.load()" in lines
    with pytest.raises(errors.CodeFailedError, match="KeyError"):
        result.check()


def test_input_fails_at_once_and_sys_exit_is_only_an_error(session):
    assert session.run_code("x = 1; input('name? ')").error.name == "EOFError"
    assert session.run_code("import sys; sys.exit(3)").error.name == "SystemExit"
    assert value(session, "x") == "1"


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "import time; time.sleep(99)",
        "import asyncio; await asyncio.sleep(99)",
        "import os; os.system('sleep 99')",
        "!sleep 99",
        "while True: print('flood'); display(1)",
    ],
)
def test_a_timeout_interrupts_the_cell_and_its_processes_and_keeps_the_rest(session, code):
    session.run_code("import asyncio, subprocess; x = 1; old = subprocess.Popen(['sleep', '98'])").check()
    result = session.run_code(f"x = 2\n{code}\nx = 3", timeout=1)
    assert (result.outcome, result.error.name) == ("timed_out", "KeyboardInterrupt")
    assert not result.interpreter_restarted
    assert value(session, "await asyncio.sleep(0); x, old.poll()") == "(2, None)"
    assert not session.exec(["pgrep", "-fx", "sleep 99"]).ok


@pytest.mark.slow
def test_an_interpreter_that_will_not_be_interrupted_is_killed(session):
    session.run_code("x = 1")
    result = session.run_code("print('in'); sum(range(10**15))", timeout=1)
    assert (result.outcome, result.interpreter_restarted, result.stdout) == ("timed_out", True, "in\n")
    after = session.run_code("x")
    assert (after.error.name, after.interpreter_restarted) == ("NameError", False)


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("import ctypes; ctypes.string_at(0)", ("signaled", 139)),
        ("import os, time\nif not os.fork(): time.sleep(99)\nos._exit(7)", ("exited", 7)),
        ("exit()", ("exited", 0)),
    ],
)
def test_an_interpreter_that_dies_says_so_once(session, code, ending):
    result = session.run_code(f"print('last words')\n{code}")
    assert (result.outcome, result.exit_code, result.interpreter_restarted) == (*ending, True)
    assert result.stdout == "last words\n"
    assert not session.run_code("1").check().interpreter_restarted


def test_variables_lost_between_cells_are_reported_by_the_next(box):
    pid = value(box, "import os; os.getpid()")
    box.exec(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do :; done")
    assert box.run_code("1").check().interpreter_restarted
    box.stop()
    assert [box.run_code("1").check().interpreter_restarted for _ in range(2)] == [True, False]


def test_a_fork_says_that_it_lacks_its_sources_variables(box):
    box.run_code("x = 1")
    (fork,) = box.fork()
    result = fork.run_code("x")
    fork.destroy()
    assert (result.error.name, result.interpreter_restarted) == ("NameError", True)
    assert value(box, "x") == "1"


@needs_memory_limit
def test_running_out_of_memory_is_named(client):
    with client.sandbox(memory_bytes="128MiB") as box:
        result = box.run_code("kept = []\nwhile True: kept.append(b'x' * 10**7)", timeout=PATIENCE)
        assert (result.outcome, result.interpreter_restarted) == ("out_of_memory", True)
        assert value(box, "1") == "1"


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.stdout.close()",
        "import io, sys; sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "import os; os.close(1); os.close(2)",
        "import os; os.fork()",
        r"import os; os.write(5, b'junk\xff\xfdv\xfeodd\xff\xfd')",
        "def f(): f()\nf()",
        "class Bad(Exception):\n    def __str__(self): raise self\nraise Bad",
        "class Bad:\n    def __repr__(self): raise SystemExit\nBad()",
        "import os; os.chdir('/tmp'); open('textwrap.py', 'w').write('1/0')\n!true",
    ],
)
def test_a_careless_cell_does_not_spoil_the_next(session, code):
    assert session.run_code(f"x = 1\n{code}", timeout=PATIENCE).outcome == "exited"
    assert shown(session.run_code("print('a'); x")) == [("stdout", "a\n"), ("value", "1")]


def test_the_streams_can_be_reconfigured(session):
    code = "import sys; print('a'); sys.stdout.reconfigure(encoding='utf-8'); print('é')"
    assert session.run_code(code).check().stdout == "a\né\n"


def test_exit_flushes_the_files_that_are_open(session):
    session.run_code("file = open('/tmp/unflushed', 'w'); file.write('kept'); exit()")
    assert session.exec("cat /tmp/unflushed").stdout == "kept"


def test_a_bash_cell_may_be_long_and_is_not_matched_by_its_own_pkill(session):
    for padding in ("", "#" * 200_000):
        result = session.run_code(f"%%bash\n{padding}\npkill -f no-such-server; cat; echo alive; exit 3")
        assert (result.stdout, result.error.name) == ("alive\n", "CalledProcessError")
    assert session.run_code("%%bash --bg\necho ran").error.name == "UsageError"


def test_a_timed_cell_keeps_await_magics_and_its_line_numbers(session):
    result = session.run_code("\n%%time\nimport asyncio\n!echo a\nawait asyncio.sleep(0)\n1 / 0")
    assert re.fullmatch(r"a\nCPU times: .*\nWall time: [\d.]+ .?s\n", result.stdout)
    assert '"<cell 1>", line 6' in result.error.traceback


def test_multiprocessing_finds_a_cells_functions(session):
    session.run_code("def square(n):\n    display(n)\n    return n * n")
    result = session.run_code("import multiprocessing as m\nwith m.Pool(1) as p: r = p.map(square, [3])\nr")
    assert shown(result) == [("stdout", "3\n"), ("value", "[9]")]


@needs_users
def test_the_interpreter_is_the_sessions_python_with_its_directory_and_variables(shared_box):
    with shared_box.session(user="nobody") as session, shared_box.session() as other:
        made = "cd $(mktemp -d) && python3 -m venv --without-pip v && . v/bin/activate; export A=b; pwd"
        directory = session.exec(made).check().stdout.strip()
        asked = "import os, sys; sys.prefix, os.getcwd(), os.environ['A'], os.getuid()"
        assert value(session, asked) == repr((f"{directory}/v", directory, "b", 65534))
        other.exec("alias python='python3 -O'")
        assert value(other, "__debug__, 'sys' in dir()") == "(False, False)"


def test_without_a_python_nothing_runs_until_there_is_one(session):
    session.exec("kept=$PATH; PATH=/nowhere")
    assert session.run_code("1").start_failure == "not_found"
    session.exec("PATH=$kept")
    assert not session.run_code("1").check().interpreter_restarted


@pytest.mark.slow
def test_pip_installs_what_the_same_interpreter_can_then_import(box):
    code = r"""
import zipfile
with zipfile.ZipFile("tiny-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("tiny.py", "ANSWER = 42")
    wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
    wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    wheel.writestr("tiny-1.dist-info/RECORD", "")
%pip install -q --no-index tiny-1-py3-none-any.whl
import tiny; tiny.ANSWER"""
    assert value(box, code) == "42"
    box.exec("python3 -m venv v && . v/bin/activate").check()
    box.run_code("exit()")
    box.run_code("pip install -q --no-index tiny-1-py3-none-any.whl").check()
    assert value(box, "import tiny; tiny.__file__").startswith("'/workspace/v/")


def test_secrets_are_brought_up_to_date_and_stay_out_of_the_files(server, client):
    with client.sandbox(secret_env={"OLD": 'old"secret'}) as box:
        assert box.run_code("import os; print(os.environ['OLD'])").stdout == 'old"secret\n'
        box.update(secret_env={"NEW": "new-secret"})
        assert value(box, "os.getenv('OLD'), os.getenv('NEW')") == "(None, 'new-secret')"
        box.stop()
        search = ["grep", "-rlE", "(old|new).secret", "/var/lib/sandkeeper"]
        assert box.exec(search, user=strongest_user_of(server)).stdout == ""


def test_a_secret_that_is_printed_in_pieces_stays_out_of_the_files(server, client):
    with client.sandbox(secret_env={"KEY": "first-half/second-half"}) as box:
        box.run_code("import os, time; a, b = os.environ['KEY'].split('/')").check()
        for stream in (1, 2):
            code = f"os.write({stream}, a.encode()); time.sleep(0.05); os.write({stream}, f'/{{b}}'.encode())"
            box.run_code(code).check()
        box.stop()
        search = ["grep", "-rl", "second-hal[f]", "/var/lib/sandkeeper"]
        assert box.exec(search, user=strongest_user_of(server)).stdout == ""


def test_a_repeated_cell_runs_once_and_after_a_stop_has_the_end_of_its_output(box):
    code = "for n in range(5000): display(n)\nopen('runs', 'a').write('x')"
    first = box.run_code(code, command_id="c")
    assert box.run_code(code, command_id="c") == first
    box.stop()
    again = box.run_code(code, command_id="c")
    assert again.truncated
    assert again.outputs == first.outputs[-len(again.outputs) :]
    assert box.files.read_text("runs") == "x"
    with pytest.raises(errors.CommandExistsError):
        box.exec(code, command_id="c")
    with pytest.raises(errors.InvalidArgumentError, match="is a cell"):
        box.get_command("c").wait()


def test_a_flood_of_text_pushes_out_no_display_or_value(session):
    result = session.run_code("display(1); print('é' * 3_000_000 + 'end'); 2", max_output_bytes=1001)
    assert [output.kind for output in result.outputs] == ["display", "stdout", "value"]
    assert (result.truncated, result.stdout.lstrip("é")) == (True, "end\n")


def test_a_form_that_is_too_large_is_left_out_with_a_note(session):
    code = "class Big:\n    def _repr_png_(self): return b'\\x89' * %d\n"
    code += "    def __repr__(self): return 'big'\nBig()"
    assert session.run_code(code % 1_900_000).images == [b"\x89" * 1_900_000]
    result = session.run_code(code % 3_000_000)
    assert (result.value.data, "were left out" in result.stderr) == ({"text/plain": b"big"}, True)
    assert value(session, "'x' * 9_000_000").endswith("x [...]")


def test_a_stream_yields_early_and_closing_it_interrupts_the_cell(session):
    with session.stream_code("import time; x = 1; display('up'); time.sleep(99)") as outputs:
        assert next(outputs).text == "'up'"
        assert session.exec("echo the shell is free").ok
    assert value(session, "x") == "1"


@pytest.mark.slow
def test_a_slow_reader_slows_the_cell_and_loses_nothing(session):
    code = "for n in range(80): display(str(n).ljust(10**6))\nopen('/tmp/flood-done', 'w').close()"
    with session.stream_code(code) as outputs:
        first = next(outputs)
        assert not session.exec("sleep 0.5; test -e /tmp/flood-done").ok
        assert [int(output.text.strip("' ")) for output in (first, *outputs)] == list(range(80))
    assert outputs.result.ok


def test_a_stream_resumes_at_an_offset(server, shared_box):
    def outputs(offset):
        request = pb.StreamCodeRequest(
            sandbox_id=shared_box.id, command_id="resumed", code="display(1, 2); 3", offset=offset
        )
        return [each for each in server.sessions.StreamCode(request) if each.HasField("output")]

    first, *rest = outputs(0)
    assert outputs(first.next_offset) == outputs(first.next_offset - 1) == rest
    assert len(rest) == 2


def test_kill_command_interrupts_and_deleting_the_session_ends_the_interpreter(box):
    session = box.create_session()
    pid = value(session, "import os, time; os.getpid()")
    for number in (None, signal.SIGINT):
        with session.stream_code("print('up'); time.sleep(99)") as outputs:
            next(outputs)
            box.get_command(outputs.command_id).kill(number)
            assert list(outputs)[-1].error.name == "KeyboardInterrupt"
        box.get_command(outputs.command_id).kill()
    assert value(session, "os.getpid()") == pid
    session.delete()
    wait_for(lambda: not box.exec(["test", "-e", f"/proc/{pid}"]).ok)


def test_cells_from_many_callers_run_one_at_a_time(session):
    session.run_code("import time; n = 0")
    code = "seen = n; time.sleep(0.005); n = seen + 1"
    callers = [threading.Thread(target=session.run_code, args=(code,)) for _ in range(20)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert value(session, "n") == "20"


def test_bad_requests_are_refused(session):
    with pytest.raises(errors.InvalidArgumentError, match="NUL"):
        session.run_code("\0")
    with pytest.raises(errors.LimitExceededError, match="code"):
        session.run_code("#" * (limits.MAX_SCRIPT_BYTES + 1))
    with pytest.raises(errors.LimitExceededError, match="max_output_bytes"):
        session.run_code("1", max_output_bytes=limits.MAX_OUTPUT_BYTES + 1)
    assert session.run_code("").check().outputs == ()


@pytest.mark.slow
def test_a_cell_and_its_variables_outlive_the_server(start_server):
    server = start_server()
    with sandkeeper.Client(server.address, api_key="", ca_file="") as client, client.sandbox() as box:
        code = "import os, time\ndisplay(1)\nwhile not os.path.exists('go'): time.sleep(0.01)\nx = 2; x"
        with box.stream_code(code) as outputs:
            assert next(outputs).text == "1"
            server.kill()
            server.start()
            box.files.write("go", "")
            assert [output.text for output in outputs] == ["2"]
        assert value(box, "x") == "2"
