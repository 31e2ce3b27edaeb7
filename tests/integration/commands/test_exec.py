import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandkeeper.v1 import command_pb2
from sandkeeper_guest.protocol import limits
from tests.harness.commands import (
    begin_exec,
    call,
    command_ids,
    outcome,
    processes,
    record,
    request,
    result_of,
    start,
    wait_for_file,
)
from tests.harness.server import fails_with
from tests.harness.waiting import wait_for
from tests.integration.local.conftest import capabilities_of

BLOCK = "mkfifo gate; touch blocked; read x <gate"


@pytest.fixture
def small_box(server, memory_limit):
    box = server.create(resources={"memory_bytes": 64 << 20})
    yield box
    box.destroy()


def unblock(box):
    wait_for_file(box, "blocked")
    box.output(argv=["sh", "-c", "echo >gate"])


def test_parallel_execs_on_one_session_each_get_their_own_result(box):
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(lambda n: box.exec(f"echo o{n}; echo e{n} >&2; (exit {n})"), range(20)))
    results = [(r.stdout.text, r.stderr.text, r.result.exit_code) for r in responses]
    assert results == [(f"o{n}\n", f"e{n}\n", n) for n in range(20)]


def test_scripts_run_in_arrival_order_and_argv_runs_beside_them(box):
    futures = [begin_exec(box, BLOCK)]
    futures += [begin_exec(box, f"order+={n}", command_id=f"c{n}") for n in range(3)]
    assert record(box, "c0").state == command_pb2.COMMAND_STATE_QUEUED
    unblock(box)
    assert [future.result().result.exit_code for future in futures] == [0] * 4
    assert box.output("echo $order") == "012\n"


@pytest.mark.parametrize("command", [{"argv": ["cat"]}, {"script": "cat"}], ids=["argv", "script"])
def test_every_byte_value_comes_back_from_stdin(any_box, command):
    data = bytes(range(256)) * 1000
    stdout = any_box.exec(stdin=data, **command).stdout
    assert stdout.data == data
    assert stdout.text == data.decode(errors="replace")


def test_stdin_can_be_opened_by_name_after_its_writer_has_gone(any_box):
    assert any_box.output('sleep .1; echo "$(</dev/stdin)"; cat /dev/stdin', stdin=b"in") == "in\n"


def test_input_that_a_script_leaves_unread_reaches_no_other(box):
    assert box.output("read x; echo $x", stdin=b"a\n" + b"echo no\n" * 300_000) == "a\n"
    assert box.output("cat; echo end") == "end\n"
    assert box.output(argv=["true"], stdin=bytes(3 << 20)) == ""


def test_argv_is_never_parsed_and_has_the_sessions_initial_state(box):
    box.output("cd /tmp; export LATER=1")
    words = ["$HOME", "a b", "", "*", "'", "\n"]
    assert box.output(argv=["printf", "[%s]", *words]) == "".join(f"[{word}]" for word in words)
    assert box.output(argv=["sh", "-c", "pwd; echo ${LATER-unset}"]) == "/workspace\nunset\n"


@pytest.mark.parametrize(("size", "count"), [(64 << 10, 16), (4, 250_000)])
def test_an_argument_list_of_1_mib_runs(box, size, count):
    assert box.output(argv=["sh", "-c", "echo $#", "sh", *["x" * size] * count]) == f"{count}\n"


def test_output_is_truncated_from_one_byte_past_the_limit(box):
    exact, over = (box.exec(f"printf {text}", max_output_bytes=5).stdout for text in ("12345", "123456"))
    assert (exact.text, exact.total_bytes, exact.truncated) == ("12345", 5, False)
    assert (over.text, over.total_bytes, over.truncated) == ("23456", 6, True)


def test_a_cut_within_a_character_leaves_text(box):
    stdout = box.exec("printf €€", max_output_bytes=5).stdout
    assert (stdout.text, stdout.data, stdout.truncated) == ("€", b"", True)


def test_a_flood_on_stdout_does_not_push_out_stderr(box):
    response = box.exec("echo warning >&2; seq 1000000")
    assert response.stderr.text == "warning\n"
    assert (len(response.stdout.text), response.stdout.total_bytes) == (256 << 10, 6_888_896)
    assert response.stdout.text.endswith("999999\n1000000\n")


@pytest.mark.parametrize("byte", ["a", r"\377"])
def test_the_largest_output_fits_a_response(box, byte):
    flood = rf"head -c 3000000 /dev/zero | tr '\0' '{byte}'"
    response = box.exec(f"{flood}; {flood} >&2", max_output_bytes=limits.MAX_OUTPUT_BYTES)
    for output in (response.stdout, response.stderr):
        assert (output.total_bytes, output.truncated) == (3_000_000, True)
        assert len(output.text) == (2_000_000 if byte == "a" else 500_000)


def test_env_and_cwd_hold_for_one_command(box):
    home = box.output("A=old; declare -i N=1; mkdir -p d/e; cd d; echo $HOME")
    env = {"A": "it's $(new)\n", "B": "b", "N": "a[$(touch no)]", "HOME": "/x"}
    assert (
        box.output("sh -c 'echo \"$A$B\"'; pwd; cd /; w=2", env=env, cwd="e")
        == "it's $(new)\nb\n/workspace/d/e\n"
    )
    check = "echo $A ${B-unset} $((N+=1)) $w $PWD $OLDPWD; find .. -name no; printenv A; echo $HOME"
    assert box.output(check) == f"old unset 2 2 /workspace/d /workspace\n{home}"
    assert box.exec("w=3; exit", env=env, cwd="e").result.shell_restarted
    assert box.output(check) == f"old unset 3 3 /workspace/d /workspace\n{home}"


def test_cwd_ends_with_its_command_though_the_shells_directory_is_gone(box):
    initial = box.output("pwd; mkdir gone; cd gone; rmdir ../gone")
    assert box.output("pwd", cwd="/usr") == "/usr\n"
    assert box.output("pwd") == initial


def test_env_that_the_shell_refuses_runs_nothing(box):
    box.output("readonly R=1")
    result = box.exec("touch ran", env={"R": "2"}).result
    assert (outcome(result), "read-only" in result.start_error) == ("FAILED_TO_START", True)
    assert box.output("ls") == ""


@pytest.mark.parametrize(
    "command", [{"argv": ["touch", "/workspace/ran"]}, {"script": "touch /workspace/ran"}]
)
@pytest.mark.parametrize(("cwd", "cause"), [("missing", "No such file"), ("/dev/null", "Not a directory")])
def test_a_bad_cwd_runs_nothing(box, command, cwd, cause):
    result = box.exec(cwd=cwd, **command).result
    assert (outcome(result), result.exit_code) == ("FAILED_TO_START", 1)
    assert result.start_failure == command_pb2.START_FAILURE_BAD_CWD
    assert cwd in result.start_error
    assert cause in result.start_error
    assert box.output("ls; pwd") == "/workspace\n"


def test_a_program_that_cannot_start_says_why(box):
    box.output(r"touch plain; printf '#!/bin/sh\r\n' >crlf; chmod +x crlf")
    for argv, code, kind, cause in [
        (["no-such-program"], 127, "NOT_FOUND", "not found"),
        (["./crlf"], 127, "NOT_FOUND", "interpreter"),
        (["./plain"], 126, "NOT_EXECUTABLE", "not executable"),
        (["echo", "x" * 200_000], 126, "OTHER", "128 KiB"),
    ]:
        result = box.exec(argv=argv).result
        assert (outcome(result), result.exit_code) == ("FAILED_TO_START", code)
        assert cause in result.start_error
        assert command_pb2.StartFailure.Name(result.start_failure) == f"START_FAILURE_{kind}"


def test_a_signal_is_told_apart_from_an_exit_code(box):
    killed, exited = (box.exec(argv=["sh", "-c", text]).result for text in ("kill -9 $$", "exit 137"))
    assert (outcome(killed), killed.exit_code, killed.signal) == ("SIGNALED", 137, 9)
    assert (outcome(exited), exited.exit_code, exited.signal) == ("EXITED", 137, 0)


def test_a_timeout_is_never_a_success(box):
    response = box.exec(argv=["sh", "-c", "trap 'exit 0' TERM; echo part; sleep 99 & wait"], timeout=1)
    assert (outcome(response.result), response.result.exit_code) == ("TIMED_OUT", 143)
    assert response.stdout.text == "part\n"


def test_a_timeout_does_not_count_the_queue(box):
    ahead = begin_exec(box, "sleep 1.5")
    assert outcome(box.exec("true", timeout=1).result) == "EXITED"
    assert outcome(ahead.result().result) == "EXITED"


def test_timeouts_at_the_very_end_of_commands_harm_no_later_one(box):
    box.output("v=1")
    for step in range(30):
        assert outcome(box.exec("sleep .005", timeout=0.001 + step / 2000).result) in ("EXITED", "TIMED_OUT")
        assert box.output("echo $v") == "1\n"


def test_running_out_of_memory_ends_only_the_command(small_box):
    box = small_box
    box.output("v=1")
    assert outcome(box.exec("head -c 1G /dev/zero | tail").result) == "OUT_OF_MEMORY"
    assert outcome(box.exec("echo $v; false").result) == "EXITED"
    assert box.output("echo $v") == "1\n"


def test_the_same_id_runs_once(box):
    script = "echo x >>f; seq 30000"
    first, again = (
        box.exec(script, command_id="c", secret_env={"S": secret}) for secret in ("one-secret", "another")
    )
    assert first == again
    assert box.output("cat f") == "x\n"
    with fails_with("COMMAND_EXISTS"):
        box.exec(script, command_id="c", stdin=b"other")
    with fails_with("COMMAND_EXISTS"):
        start(box, script, command_id="c")


def test_a_command_is_killed_when_its_last_caller_leaves(box):
    script = f"setsid sleep 771 & {BLOCK}; touch no"
    first = begin_exec(box, script, command_id="c")
    second = call(box, "StreamExec", script, command_id="c")
    next(second)
    wait_for_file(box, "blocked")
    first.cancel()
    assert record(box, "c").state == command_pb2.COMMAND_STATE_RUNNING
    second.cancel()
    assert outcome(result_of(box, "c")) == "CANCELLED"
    assert "sleep 771" not in processes(box)
    assert box.output("ls") == "blocked\ngate\n"


def test_a_queued_command_whose_deadline_passes_never_starts(box):
    blocker = begin_exec(box, BLOCK)
    with fails_with("DEADLINE_EXCEEDED") as failure:
        call(box, "Exec", "touch no", command_id="late", deadline=2.5)
    assert failure.metadata["phase"] == "queueing"
    assert outcome(result_of(box, "late")) == "CANCELLED"
    with fails_with("DEADLINE_EXCEEDED") as failure:
        list(call(box, "StreamExec", "touch no", command_id="streamed", deadline=2.5))
    assert failure.metadata["phase"] == "queueing"
    assert outcome(result_of(box, "streamed")) == "CANCELLED"
    unblock(box)
    blocker.result()
    assert box.output("ls") == "blocked\ngate\n"


def test_a_shell_that_was_killed_while_idle_is_replaced(box):
    pid = box.output("v=1; echo $$").strip()
    box.output(":")
    box.output(argv=["sh", "-c", f"kill -9 {pid}"])
    response = box.exec("echo $v")
    assert (response.stdout.text, response.result.shell_restarted) == ("1\n", True)


def test_later_output_of_a_job_goes_to_the_log(box):
    assert (
        box.output("mkfifo p; (read x <p; echo late; touch wrote) & echo early", command_id="c") == "early\n"
    )
    assert box.output("echo >p; wait; ls wrote") == "wrote\n"

    def lines():
        return [entry.line for entry in box.call("GetLogs").entries if entry.command_id == "c"]

    wait_for(lambda: lines() == ["early", "late"])


def test_a_full_queue_is_refused(box):
    futures = [begin_exec(box, BLOCK)]
    wait_for_file(box, "blocked")
    futures += [
        box.server.sessions.Exec.future(request(box, "Exec", ":")) for _ in range(limits.MAX_QUEUED_COMMANDS)
    ]
    wait_for(lambda: _queued(box) == limits.MAX_QUEUED_COMMANDS)
    with fails_with("TOO_MANY_COMMANDS") as failure:
        box.exec(":")
    assert failure.retry_after
    unblock(box)
    assert {future.result().result.exit_code for future in futures} == {0}


def _queued(box):
    commands = call(box, "ListCommands", page_size=1000).commands
    return sum(command.state == command_pb2.COMMAND_STATE_QUEUED for command in commands)


def test_a_script_that_fills_the_working_files_can_be_undone(small_box):
    box = small_box
    assert "No space" in box.exec("cat /dev/zero >/run/fill").stderr.text
    assert box.output("rm /run/fill; echo freed") == "freed\n"


def test_a_secret_reaches_its_command_and_no_argument_or_working_file(box):
    secret = "hunter2-" + "x" * 8
    places = "/proc/[0-9]*/cmdline $(find /run -type f)"
    look = f"printf %s $S | sha256sum; cat {places} 2>/dev/null | grep -acf <(echo $S) || :"
    digest = hashlib.sha256(secret.encode()).hexdigest()
    assert box.output(look, secret_env={"S": secret}) == f"{digest}  -\n0\n"
    assert box.output("echo ${S-unset}") == "unset\n"


def test_bad_requests_name_their_field(box):
    for field, reason, fields in [
        ("command", "INVALID_ARGUMENT", {}),
        ("command", "INVALID_ARGUMENT", {"script": ":", "argv": ["true"]}),
        ("command.script", "INVALID_ARGUMENT", {"script": "a\0b"}),
        ("command.script", "LIMIT_EXCEEDED", {"script": ":" * (limits.MAX_SCRIPT_BYTES + 1)}),
        ("command.argv", "INVALID_ARGUMENT", {"argv": ["echo", "\0"]}),
        ("command.env", "INVALID_ARGUMENT", {"script": ":", "env": {"a;b": ""}}),
        ("command.timeout", "INVALID_ARGUMENT", {"script": ":", "timeout": -1}),
        ("command_id", "INVALID_ARGUMENT", {"script": ":", "command_id": "../x"}),
        ("max_output_bytes", "LIMIT_EXCEEDED", {"script": ":", "max_output_bytes": 1 << 30}),
    ]:
        with fails_with(reason) as failure:
            call(box, "Exec", **fields)
        assert failure.metadata["field"] == field
    with fails_with("SESSION_NOT_FOUND"):
        box.exec(":", session_id="none")
    with fails_with("USER_NOT_FOUND" if capabilities_of(box.server).users else "USER_UNSUPPORTED"):
        box.exec(":", user="nobody-here")
    with fails_with("INSTANCE_CHANGED"):
        call(box, "Exec", ":", if_instance_id="0" * 32)
    assert command_ids(box) == []
