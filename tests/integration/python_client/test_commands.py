import hashlib
import io
import itertools
import random

import pytest

import sandkeeper
from sandkeeper import errors
from sandkeeper.aio import commands
from tests.harness.waiting import PATIENCE, wait_for

MIB = 1024 * 1024


def test_scripts_share_state_and_a_list_is_not_shell_text(box):
    box.exec("cd /tmp; greeting=hello")
    assert box.exec("echo $greeting from $PWD").stdout == "hello from /tmp\n"
    assert box.exec(["echo", "$greeting;"], env={"greeting": "no"}).stdout == "$greeting;\n"


@pytest.mark.parametrize("limit", [{}, {"max_output_bytes": 1000}], ids=["streamed", "unary"])
def test_a_failure_is_a_result_with_exact_bytes_until_it_is_checked(box, limit):
    result = box.exec(r"printf 'a\377'; echo oops >&2; (exit 3)", **limit)
    assert (result.stdout_bytes, result.stdout, result.stderr) == (b"a\xff", "a\ufffd", "oops\n")
    assert (result.outcome, result.exit_code, result.ok, result.truncated) == ("exited", 3, False, False)
    with pytest.raises(errors.CommandFailedError, match="exited with code 3: 'oops'") as caught:
        result.check()
    assert caught.value.result is result


@pytest.mark.parametrize("limit", [4, MIB])
def test_past_the_limit_the_end_of_the_output_is_kept(box, limit):
    result = box.exec("head -c 2000000 /dev/zero; echo end", max_output_bytes=limit)
    assert (len(result.stdout), result.stdout[-4:], result.truncated) == (limit, "end\n", True)


def test_input_and_output_pass_the_message_limit_together(box):
    data = random.Random(0).randbytes(9 * MIB)
    result = box.exec("cat; fed=yes", stdin=data)
    assert hashlib.sha256(result.stdout_bytes).digest() == hashlib.sha256(data).digest()
    assert box.exec("echo $fed").stdout == "yes\n"


def test_a_command_need_not_read_all_of_its_input(box):
    assert box.exec(["head", "-c", "3"], stdin=itertools.repeat(b"y" * 65536)).stdout == "yyy"


def test_input_that_fails_kills_the_command_rather_than_ending_early(box):
    def broken():
        yield b"half"
        raise KeyError("source")

    with pytest.raises(KeyError, match="source"):
        box.exec(["sh", "-c", "cat && touch complete"], stdin=broken())
    assert not box.files.exists("complete")


def test_a_timeout_keeps_the_output_so_far(box):
    result = box.exec("echo early; sleep 600", timeout=5)  # A busy host may delay the echo by seconds.
    assert (result.outcome, result.stdout) == ("timed_out", "early\n")


def test_a_deadline_kills_the_command_and_still_destroys_the_sandbox(client):
    with (
        pytest.raises(TimeoutError),
        sandkeeper.deadline(600),
        client.sandbox() as box,
        sandkeeper.deadline(0.5),
    ):
        box.exec("sleep 600")
    with pytest.raises(errors.SandboxNotFoundError):
        box.refresh()


def test_closing_a_stream_kills_its_command(box):
    with box.stream("echo ready; sleep 600") as output:
        assert next(output).text == "ready\n"
    assert box.get_command(output.command_id).wait().outcome == "cancelled"


def test_a_stopped_sandbox_is_woken_by_a_handle_that_did_not_know(client, box):
    box.exec("kept=yes")
    client.get_sandbox(box.id).stop()
    assert box.exec("echo $kept").stdout == "yes\n"
    box.stop()
    box.start()
    starts = [
        event.reason for event in client.events(sandbox_id=box.id) if event.event_type == "sandbox.started"
    ]
    assert starts == ["requested", "woken", "requested"]


def test_the_same_command_id_runs_once(box):
    for _ in range(2):
        assert box.exec("echo x >> count; wc -l < count", command_id="once").stdout == "1\n"


def test_a_background_command_takes_input_from_any_handle(box):
    command = box.spawn(["cat"], stdin=io.BytesIO(b"a"), open_stdin=True)
    box.get_command(command.id).write_stdin("b")
    command.write_stdin(b"c", close=True)
    assert command.wait().stdout == "abc"
    assert b"".join(piece.data for piece in command.stream(offset=1)) == b"bc"
    assert command.refresh().state == "finished"
    assert [found.id for found in box.list_commands()] == [command.id]


def test_waiting_for_a_command_that_outgrew_its_spool_returns_the_end(client, box):
    size = client.server_info().limits.spool_bytes + 4 * MIB
    command = box.spawn(f"head -c {size} /dev/zero; echo end")
    wait_for(lambda: command.refresh().result)
    with pytest.raises(errors.OffsetOutOfRangeError):
        next(command.stream())
    result = command.wait()
    assert (result.ok, result.truncated, result.stdout[-4:]) == (True, True, "end\n")


def test_a_terminal_can_be_resized_and_its_command_killed(box):
    command = box.spawn("read; stty size; sleep 600", terminal=(10, 20))
    command.resize(30, 100)
    command.write_stdin("\n")
    assert any("30 100" in seen for seen in itertools.accumulate(piece.text for piece in command.stream()))
    assert command.kill().result.outcome == "cancelled"


def test_a_session_is_apart_and_ends_with_its_block(box):
    with box.session(cwd="/tmp", env={"WHO": "build"}) as session:
        assert box.get_session(session.id).exec("echo $WHO $PWD").stdout == "build /tmp\n"
        assert box.exec("echo $WHO").stdout == "\n"
        assert {found.id for found in box.list_sessions()} == {"default", session.id}
    with pytest.raises(errors.SessionNotFoundError):
        session.exec("true")


def test_run_once_can_be_clean(client):
    files = {"rc": "echo planted"}
    options = {"files": files, "env": {"BASH_ENV": "/workspace/rc"}}
    assert "planted" in client.run_once("bash -c :", **options).stdout
    assert client.run_once("bash -c :", clean_env=True, **options).check().stdout == ""


def test_run_once_takes_files_and_input(client):
    assert client.run_once("cat in/a -", files={"in/a": "one "}, stdin="two").stdout == "one two"


def test_an_empty_script_does_nothing(client, box):
    results = [box.exec(""), box.spawn("").wait(), client.run_once("")]
    assert [(result.exit_code, result.stdout, result.stderr) for result in results] == [(0, "", "")] * 3


def test_the_output_limit_may_be_text(client, box):
    script, limit = "yes | head -c 5000", {"max_output_bytes": "1KiB"}
    results = [box.exec(script, **limit), box.spawn(script).wait(**limit), client.run_once(script, **limit)]
    assert [len(result.stdout) for result in results] == [1024] * 3


def test_check_says_why_a_command_did_not_start(box):
    with pytest.raises(errors.CommandFailedError, match="did not start: cwd '/absent': No such file"):
        box.exec("true", cwd="/absent").check()


def test_wrong_arguments_name_the_class_that_was_called(client, box):
    with pytest.raises(TypeError, match=r"^Sandbox\.exec\(\) missing"):
        box.exec()
    with pytest.raises(TypeError, match=r"^Client\.sandbox\(\) takes"):
        client.sandbox(1, 2, 3)


# Each write waits until the one before has been read, so the order does not depend on timing.
TAKING_TURNS = r"""
import fcntl, os, termios
for fd, data in [(1, b"one \xe2\x82"), (2, b"two "), (1, b"\xac three "), (2, b"four")]:
    os.write(fd, data)
    while any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4))):
        pass
"""


def test_output_has_both_streams_in_order_however_the_command_is_run(client, box):
    argv = ["python3", "-c", TAKING_TURNS]
    results = (
        box.exec(argv),
        box.exec(argv, max_output_bytes=99),
        box.spawn(argv).wait(),
        client.run_once(argv),
    )
    assert [result.output for result in results] == ["one two € three four"] * 4
    cut = box.exec(argv, max_output_bytes=6), box.spawn(argv).wait(max_output_bytes=6)
    assert [result.output for result in cut] == ["o three four"] * 2
    assert box.exec("echo alone >&2", max_output_bytes=99).output == "alone\n"


def test_a_wait_that_times_out_kills_nothing(box, monkeypatch):
    monkeypatch.setattr(commands, "_LAST_LOOK_SECONDS", PATIENCE)
    job = box.spawn(["cat"], open_stdin=True)
    with pytest.raises(TimeoutError, match=r"still running after 0\.05 s"):
        job.wait(timeout=0.05)
    with pytest.raises(ValueError, match="timeout must be finite"):
        job.wait(timeout=float("nan"))
    job.write_stdin("late", close=True)
    assert job.wait(timeout=60).stdout == job.wait(timeout=0).stdout == "late"


@pytest.mark.slow
def test_an_error_that_quotes_a_sandbox_cannot_act_on_a_terminal(box):
    with pytest.raises(errors.CodeFailedError) as raised:
        box.run_code("raise Exception(chr(27) + '[2J' + chr(0x9b) + chr(13))").check()
    assert str(raised.value).endswith("\nException: \\x1b[2J\\x9b\\r\n")
    assert raised.value.message.endswith("\nException: \x1b[2J\x9b\r\n")
