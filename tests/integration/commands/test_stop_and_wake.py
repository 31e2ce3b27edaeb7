import os
import signal

from sandkeeper.v1 import sandbox_pb2
from sandkeeper_guest.protocol import limits
from tests.harness.commands import begin_exec, call, events, follow, outcome, record, start, wait_for_file
from tests.harness.server import fails_with
from tests.harness.waiting import wait_for


def is_stopped(box):
    return box.get().state == sandbox_pb2.SANDBOX_STATE_STOPPED


def test_sessions_shell_state_and_records_survive_a_stop(any_box):
    box = any_box
    call(box, "CreateSession", session_id="s", env={"E": "e", "GONE": "1"})
    script = "echo x >>/tmp/runs; v=1; f(){ echo f$v$E$GONE; }; alias l=f; unset GONE; cd /tmp; echo done"
    first = box.exec(script, session_id="s", command_id="c")
    for _ in range(2):
        box.call("StopSandbox")
        assert box.exec(script, session_id="s", command_id="c") == first
    assert box.output("l; cat runs", session_id="s") == "f1e\nx\n"


def test_a_record_keeps_the_end_of_a_long_output(box):
    box.output("seq 100000", command_id="c")
    box.call("StopSandbox")
    with fails_with("OFFSET_OUT_OF_RANGE") as failure:
        follow(box, "c").finish()
    tail = follow(box, "c", offset=int(failure.metadata["offset"])).finish().stdout
    assert (len(tail), tail[-7:]) == (limits.KEPT_OUTPUT_BYTES, b"100000\n")


def test_commands_at_a_stop_are_cancelled(box):
    background = start(box, "trap 'echo bye; exit 0' TERM; echo up; sleep 99 & wait")
    follow(box, background).until(b"up")
    running, queued = begin_exec(box, "v=1; touch up; sleep 99"), begin_exec(box, "touch no")
    wait_for_file(box, "up")
    box.call("StopSandbox")
    assert [outcome(future.result().result) for future in (running, queued)] == ["CANCELLED"] * 2
    reader = follow(box, background).finish()
    assert (reader.stdout, outcome(reader.result), reader.result.exit_code) == (
        b"up\nbye\n",
        "CANCELLED",
        143,
    )
    assert box.output("echo $v; ls") == "1\nup\n"


def test_a_command_at_a_crash_is_lost_and_not_run_again(box):
    script = "echo x >>runs; echo up; sleep 99"
    follow(box, start(box, script, command_id="c")).until(b"up")
    before = box.get()
    os.kill(before.pid, signal.SIGKILL)
    wait_for(lambda: (now := box.get()).state != before.state or now.instance_id != before.instance_id)
    box.call("StartSandbox")
    (event,) = wait_for(lambda: events(box, "command.finished"))
    assert outcome(event.data.result) == "LOST"
    start(box, script, command_id="c")
    result = record(box, "c").result
    assert (outcome(result), result.HasField("exit_code")) == ("LOST", False)
    assert box.output("cat runs") == "x\n"


def test_all_is_saved_again_if_a_script_deleted_it(one_id_box):
    box = one_id_box
    call(box, "CreateSession", session_id="s")
    box.output("v=1", session_id="s", command_id="c")
    wait_for_file(box, "/var/lib/sandkeeper/shells/s.state")
    box.output("rm -r /var/lib/sandkeeper/*")
    box.call("StopSandbox")
    assert record(box, "c").session_id == "s"
    assert box.output("echo $v", session_id="s") == "1\n"


def test_spoiled_files_do_not_keep_commands_from_running(one_id_box):
    box = one_id_box
    box.output("v=1")
    wait_for_file(box, "/var/lib/sandkeeper/shells/default.state")
    spoil = "cd /var/lib/sandkeeper; for f in commands sessions/*; do echo junk >$f; done"
    box.output(argv=["sh", "-c", spoil + r"; printf '\0exit\0\0\0\0\0' >shells/default.state"])
    os.kill(box.get().pid, signal.SIGKILL)
    wait_for(lambda: not box.get().healthy or box.get().instance_id != box.created.instance_id)
    response = box.exec("echo works")
    assert (response.stdout.text, response.result.shell_restarted) == ("works\n", True)


def test_secrets_are_current_and_never_saved(one_id_server):
    box = one_id_server.create(secret_env={"OLD": "sandbox-$ecret-1", "KEY": "line-one-1\nline-two-2"})
    copy = 'c1="x $OLD"; c2=($MINE); c3=$KEY; eval "f(){ echo $MINE; }"; plain=1; echo $OLD $MINE'
    assert box.output(copy, secret_env={"MINE": "command-secret"}) == "sandbox-$ecret-1 command-secret\n"
    box.call("UpdateSandbox", secret_env={"KEY": "new-secret"}, update_mask={"paths": ["secret_env"]})
    assert box.output("echo ${OLD-gone} $KEY $c2") == "gone new-secret command-secret\n"
    box.call("StopSandbox")
    search = ["grep", "-rlE", "ecret-[1]|line-tw[o]|command-secre[t]|new-secre[t]", "/var/lib/sandkeeper"]
    assert box.exec(argv=search).stdout.text == ""
    assert box.output("echo $KEY $plain $c1 $c2 $c3") == "new-secret 1\n"
    box.destroy()


def test_a_secret_is_not_saved_as_a_directory_a_start_error_or_the_start_of_a_cut_output(one_id_box):
    box = one_id_box
    secret = {"secret_env": {"S": "cut-here-command-secret"}}
    box.output(f"printf %s%{16 * 1024 - len('command-secret')}s $S; mkdir $S; cd $S", **secret)
    assert "[redacted]" in box.exec(argv=["cut-here-command-secret"], **secret).result.start_error
    box.call("StopSandbox")
    assert box.exec(argv=["grep", "-rl", "command-secre[t]", "/var/lib/sandkeeper"]).stdout.text == ""


def test_a_running_command_keeps_the_sandbox_awake_but_a_daemon_or_job_does_not(server):
    box = server.create(idle_timeout={"seconds": 1})
    box.output("sleep 99 &")
    daemon = start(box, "sleep 99", daemon=True)
    command_id = start(box, "sleep 2.5")
    wait_for(lambda: is_stopped(box))
    finished = record(box, command_id)
    assert (outcome(finished.result), outcome(record(box, daemon).result)) == ("EXITED", "CANCELLED")
    box.destroy()


def test_a_fork_has_none_of_its_sources_sessions(box):
    box.output("v=1", command_id="c")
    call(box, "CreateSession", session_id="s")
    snapshot_id = box.call("CreateSnapshot").snapshot.snapshot_id
    fork = box.server.create(snapshot_id=snapshot_id)
    assert fork.output("echo ${v-unset}", command_id="c") == "unset\n"
    assert len(call(fork, "ListSessions").sessions) == 1
    fork.destroy()
