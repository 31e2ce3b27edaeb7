import signal

import pytest

from sandkeeper.v1 import command_pb2
from sandkeeper_guest.protocol import limits
from tests.harness.commands import (
    begin_exec,
    call,
    command_ids,
    events,
    follow,
    outcome,
    processes,
    record,
    result_of,
    start,
    wait_for_file,
)
from tests.harness.server import fails_with
from tests.harness.waiting import wait_for

LISTEN = "import socket; s = socket.create_server(('127.0.0.1', 8123))"


def write(box, command_id, data=b"", **fields):
    return call(box, "WriteStdin", command_id=command_id, data=data, **fields).next_offset


def test_a_script_starts_from_a_copy_of_the_shell(any_box):
    any_box.exec("v=1; a=(x y); f(){ echo f$v; }; alias l='echo l'; cd /tmp; (exit 5)")
    command_id = start(any_box, "echo $? ${a[1]} $E $PWD ${BASH_ENV-}\nf; l; v=2; cd /", env={"E": "e"})
    assert follow(any_box, command_id).finish().stdout == b"5 y e /tmp\nf1\nl\n"
    assert follow(any_box, start(any_box, "f")).finish().stdout == b"f1\n"
    assert any_box.output("echo $v $PWD") == "1 /tmp\n"


def test_a_script_runs_in_a_posix_environment(box):
    box.output("v=1")
    reader = follow(box, start(box, "shopt -qo posix && echo $v", env={"POSIXLY_CORRECT": "1"})).finish()
    assert reader.stdout == b"1\n"


def test_it_neither_waits_for_the_session_nor_holds_it_up(box):
    running = call(box, "StartCommand", "sleep 99").command
    assert (running.state, running.summary) == (command_pb2.COMMAND_STATE_RUNNING, "sleep 99")
    busy = begin_exec(box, "touch busy; sleep 98")
    wait_for_file(box, "busy")
    assert follow(box, start(box, "echo free")).finish().stdout == b"free\n"
    busy.cancel()


def test_a_long_script_runs_and_is_not_in_the_arguments(box):
    script = "# marker\n" * 120_000 + "grep -c marker /proc/$$/cmdline; nope"
    reader = follow(box, start(box, script)).finish()
    assert (reader.stdout, reader.stderr) == (b"0\n", b"bash: line 120001: nope: command not found\n")


def test_a_failure_to_start_is_in_the_answer(box):
    for command in ({"argv": ["nope"]}, {"script": "true", "cwd": "nope"}):
        result = call(box, "StartCommand", **command).command.result
        assert (outcome(result), "nope" in result.start_error) == ("FAILED_TO_START", True)


def test_the_same_id_starts_once_and_makes_one_event(box):
    for _ in range(2):
        start(box, "echo x >>f; exit 3", command_id="c")
    assert result_of(box, "c").exit_code == 3
    assert box.output("cat f") == "x\n"
    (event,) = wait_for(lambda: events(box, "command.finished"))
    assert (event.data.command_id, event.data.session_id, event.data.result.exit_code) == ("c", "default", 3)


def test_a_kill_reaches_a_detached_child_that_ignores_sigterm(box):
    child = f"{LISTEN}; import time; print('up', flush=True); time.sleep(99)"
    other = start(box, "sleep 771")
    command_id = start(box, f'setsid -f env -i --ignore-signal=TERM /usr/bin/python3 -c "{child}"; sleep 772')
    follow(box, command_id).until(b"up\n")
    result = call(box, "KillCommand", command_id=command_id).command.result
    assert (outcome(result), result.exit_code, result.signal) == ("CANCELLED", 137, signal.SIGKILL)
    assert [line for line in processes(box) if "sleep" in line] == ["sleep 771"]
    assert box.exec(argv=["/usr/bin/python3", "-c", LISTEN]).result.exit_code == 0
    assert not record(box, other).HasField("result")


def test_a_signal_is_the_commands_to_handle(box):
    box.output("cat >handler", stdin=b"trap 'echo got' USR1; echo up; while :; do read x; done")
    command_id = start(box, "sh handler", open_stdin=True)
    reader = follow(box, command_id).until(b"up\n")
    call(box, "KillCommand", command_id=command_id, signal=signal.SIGUSR1)
    reader.until(b"got\n")
    call(box, "KillCommand", command_id=command_id, signal=signal.SIGTERM)
    result = reader.finish().result
    assert (outcome(result), result.signal, result.exit_code) == ("SIGNALED", signal.SIGTERM, 143)
    with fails_with("INVALID_ARGUMENT"):
        call(box, "KillCommand", command_id=command_id, signal=65)


def test_killing_an_exec_answers_its_caller_and_keeps_the_shell(box):
    running = begin_exec(box, "v=1; touch up; sleep 99; touch no", command_id="running")
    queued = begin_exec(box, "touch no", command_id="queued")
    wait_for_file(box, "up")
    for command_id, future in (("queued", queued), ("running", running)):
        call(box, "KillCommand", command_id=command_id)
        result = future.result().result
        assert (outcome(result), result.shell_restarted) == ("CANCELLED", False)
    assert box.output("echo $v; ls") == "1\nup\n"


def test_killing_a_finished_command_ends_its_jobs_and_keeps_its_result(box):
    box.output("sleep 771 &")
    box.output("v=1; sleep 772 &", command_id="c")
    wait_for(lambda: "sleep 772" in processes(box))
    assert outcome(call(box, "KillCommand", command_id="c").command.result) == "EXITED"
    assert [line for line in processes(box) if "sleep" in line] == ["sleep 771"]
    assert not box.exec("echo $v").result.shell_restarted


def test_a_write_with_an_offset_is_safe_to_repeat(box):
    command_id = start(box, argv=["cat"], stdin=b"first ", open_stdin=True)
    assert write(box, command_id, b"abc", offset=0) == 3
    assert write(box, command_id, b"abc", offset=0) == 3
    assert write(box, command_id, b"bcde", offset=1) == 5
    with fails_with("OFFSET_OUT_OF_RANGE") as failure:
        write(box, command_id, b"gap", offset=6)
    assert failure.metadata["offset"] == "5"
    assert write(box, command_id, b"f", close=True) == 6
    assert follow(box, command_id).finish().stdout == b"first abcdef"
    assert write(box, command_id, b"f", offset=5, close=True) == 6
    with fails_with("STDIN_CLOSED"):
        write(box, command_id, b"g")


def test_a_write_after_a_stop_is_told_that_the_input_has_ended(box):
    command_id = start(box, argv=["cat"], open_stdin=True)
    assert write(box, command_id, b"abc", offset=0) == 3
    box.call("StopSandbox")
    with fails_with("STDIN_CLOSED"):
        write(box, command_id, b"def", offset=3)


@pytest.mark.slow
def test_a_write_that_timed_out_can_be_resumed(start_server):
    """The deadline is the server's, because a client's own timer can come before the answer."""
    box = start_server(default_deadline=2.5).create()
    data = bytes(range(251)) * 4000
    command_id = start(box, "mkfifo gate; touch up; read x <gate; cat", open_stdin=True)
    with fails_with("DEADLINE_EXCEEDED"):
        write(box, command_id, data, offset=0, deadline=None)
    wait_for_file(box, "up")
    box.output("echo >gate")
    assert write(box, command_id, data, offset=0, close=True) == len(data)
    assert follow(box, command_id).finish().stdout == data


def test_a_write_to_a_command_that_does_not_read_is_refused(box):
    for command_id in (start(box, "sleep 99"), start(box, "exec sleep 99 <&-", open_stdin=True)):
        with fails_with("STDIN_CLOSED"):
            write(box, command_id, bytes(1 << 20))


def test_commands_are_listed_oldest_first_by_page_and_session(box):
    call(box, "CreateSession", session_id="other")
    start(box, "sleep 99", command_id="a")
    box.output(":", command_id="b", session_id="other")
    box.output(":", command_id="c")
    first = call(box, "ListCommands", page_size=2)
    second = call(box, "ListCommands", page_size=2, page_token=first.next_page_token)
    assert [command.command_id for command in (*first.commands, *second.commands)] == ["a", "b", "c"]
    assert second.next_page_token == ""
    assert command_ids(box, session_id="other") == ["b"]
    with fails_with("INVALID_ARGUMENT"):
        call(box, "ListCommands", page_token="c.x")


def test_the_oldest_records_make_way_but_not_those_of_running_commands(box):
    start(box, "sleep 99", command_id="running")
    for number in range(limits.KEPT_COMMANDS + 1):
        box.exec(f"echo {number}", command_id=f"c{number}")
    with fails_with("COMMAND_NOT_FOUND"):
        record(box, "c0")
    assert follow(box, "c1").finish().stdout == b"1\n"
    assert record(box, "running").state == command_pb2.COMMAND_STATE_RUNNING
