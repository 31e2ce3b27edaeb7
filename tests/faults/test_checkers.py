"""A checker that cannot fail proves nothing, so each is shown a small history with one thing wrong."""

import pytest
from grpc import StatusCode

from sandkeeper.v1.event_pb2 import LifecycleEvent
from sandkeeper.v1.sandbox_service_pb2 import (
    CreateSandboxResponse,
    ForkSandboxResponse,
    GetLogsResponse,
    ListSandboxesResponse,
    RestoreSandboxResponse,
)
from sandkeeper.v1.session_service_pb2 import ExecResponse
from sandkeeper.v1.volume_service_pb2 import CreateVolumeResponse
from tests.faults.checkers import violations, without_evidence
from tests.faults.checkers.servers import MOST_GROWTH_BYTES, MOST_LASTING_GROWTH_BYTES
from tests.faults.history import (
    AUDIT,
    CRASH_POSTGRES,
    END_INSTANCE,
    FORK_LABEL,
    KILL_LAUNCHER,
    KILL_SERVER,
    Call,
    Fault,
    History,
    MemoryUse,
    Reading,
    Rollback,
    digest_of,
)
from tests.harness.internet import TOKEN
from tests.harness.server import Failure

FILE = f"{digest_of('files/f', 10)}  files/f\n"
TIMED_OUT = Failure(StatusCode.DEADLINE_EXCEEDED)


def add_call(history, method, response=None, failure=None, budget=2, **request):
    began = 10 * len(history.calls)
    history.calls.append(Call(method, request, budget, began, began + budget, response, failure))
    return history.calls[-1]


def add_event(history, sandbox_id, event_type, reason="requested", at=None, labels=None, **data):
    event = LifecycleEvent(
        event_id=f"event-{len(history.journal)}",
        sandbox_id=sandbox_id,
        uid=f"uid-{sandbox_id}",
        event_type=event_type,
        reason=reason,
        labels=labels,
        data={"instance_id": f"instance-{sandbox_id}", **data},
    )
    history.journal.insert(len(history.journal) if at is None else at, event)
    history.watched = list(history.journal)
    history.delivered.add(event.event_id)


def first_event(history, event_type):
    return next(event for event in history.journal if event.event_type == event_type)


def drop_event(history, event_type):
    history.journal.remove(first_event(history, event_type))
    history.watched = list(history.journal)


def running(sandbox_id, instance=None):
    names = {"uid": f"uid-{sandbox_id}", "instance_id": instance or f"instance-{sandbox_id}"}
    return {"sandbox_id": sandbox_id, "state": "SANDBOX_STATE_RUNNING", **names}


def add_sandbox(history, sandbox_id, **spec):
    response = CreateSandboxResponse(sandbox=running(sandbox_id))
    add_call(history, "CreateSandbox", response, sandbox_id=sandbox_id, spec=spec)
    add_event(history, sandbox_id, "sandbox.created")
    add_event(history, sandbox_id, "sandbox.started")


def add_fork(history, source, *copies):
    response = ForkSandboxResponse(sandboxes=map(running, copies))
    add_call(history, "ForkSandbox", response, sandbox_id=source, fork_id="f", count=len(copies))
    for copy in copies:
        add_event(history, copy, "sandbox.created", labels={FORK_LABEL: "f"})
        add_event(history, copy, "sandbox.started")


def add_stray_copy(history):
    add_event(history, "stray", "sandbox.created", labels={FORK_LABEL: "f"})
    add_event(history, "stray", "sandbox.destroyed")


def add_rollback(history, sandbox_id):
    """It undoes the command `undone`."""
    rollback = Rollback(sandbox_id, "back", "saved", "changed", began=history.calls[-1].ended + 1)
    history.rollbacks.append(rollback)
    add_exec(history, sandbox_id, "echo undone >> runs", command_id="undone")
    rollback.looks.append((history.calls[-1].ended, "changed"))
    response = RestoreSandboxResponse(sandbox=running(sandbox_id, "restored"))
    rollback.ended = add_call(
        history, "RestoreSandbox", response, sandbox_id=sandbox_id, snapshot_id="back"
    ).ended
    rollback.looks.append((rollback.ended + 1, "saved"))
    add_event(history, sandbox_id, "sandbox.stopped")
    add_event(history, sandbox_id, "sandbox.restored", snapshot_id="back")
    add_event(history, sandbox_id, "sandbox.started", instance_id="restored")


def add_list_of_copies(history, *copies):
    response = ListSandboxesResponse(sandboxes=map(running, copies))
    add_call(history, "ListSandboxes", response, labels={FORK_LABEL: "f"})


def first_call(history, method):
    return next(call for call in history.calls if call.method == method)


def add_exec(history, sandbox_id, script, stdout="", on="", **request):
    response = ExecResponse(
        command_id=request.get("command_id", f"generated-{len(history.calls)}"),
        instance_id=on or f"instance-{sandbox_id}",
        result={"exit_code": 0},
        stdout={"text": stdout},
    )
    add_call(history, "Exec", response, sandbox_id=sandbox_id, command={"script": script}, **request)


def add_error(history, reason, sandbox_id="a"):
    add_call(history, "Exec", failure=Failure(reason=reason), sandbox_id=sandbox_id)


def add_shortage(history, message):
    return add_call(history, "Exec", failure=Failure(reason="CAPACITY", message=message))


def miss_snapshot(history, method, **request):
    return add_call(history, method, failure=Failure(reason="SNAPSHOT_NOT_FOUND"), **request)


def lose_event_at_destroy(history):
    """The journal admits it. Returns the destroy."""
    drop_event(history, "session.created")
    at = history.journal.index(first_event(history, "sandbox.destroyed"))
    add_event(history, "a", "sandbox.events_lost", "unreachable", at=at)
    return first_call(history, "DestroySandbox")


def add_server(history, growth_by_second):
    use = history.memory[len(history.memory)] = MemoryUse(began=0, first=100 << 20)
    for second, growth in ({0: 0} | growth_by_second).items():
        use.note(second, use.first + growth)


@pytest.fixture
def history():
    """A sandbox does a little of everything. `later` inherits only what came before its snapshot."""
    history = History(searches=[("a guest's memory", False)])
    add_server(history, {30: MOST_GROWTH_BYTES, 70: MOST_LASTING_GROWTH_BYTES, 130: MOST_GROWTH_BYTES})
    add_sandbox(history, "a")
    add_call(history, "WriteFile", sandbox_id="a", path="files/f", size=10)
    add_call(history, "StartCommand", sandbox_id="a", command_id="background")
    add_event(history, "a", "command.finished", command_id="background")
    add_call(history, "CreateSnapshot", sandbox_id="a", snapshot_id="s")
    add_event(history, "a", "snapshot.created", snapshot_id="s")
    add_exec(history, "a", "echo c >> runs", command_id="c")
    add_sandbox(history, "later", snapshot_id="s")
    add_fork(history, "a", "copy-1", "copy-2")
    add_call(history, "CreateSession", sandbox_id="a", session_id="shell")
    add_event(history, "a", "session.created", session_id="shell")
    add_exec(history, "a", "curl https://site")
    add_event(history, "a", "egress.connected")
    add_call(history, "CreateVolume", CreateVolumeResponse(volume={"uid": "uid-v"}))
    add_event(history, "v", "volume.created")
    add_event(history, "v", "volume.deleted")
    add_rollback(history, "a")
    history.readings.append(Reading.of("a stream", bytes(1000), bytes(1000)))
    add_exec(history, "copy-1", AUDIT, f"c\n=\n{FILE}")
    add_exec(history, "a", AUDIT, f"background\nc\n=\n{FILE}")
    add_exec(history, "later", AUDIT, f"=\n{FILE}")
    history.settled["a"] = history.calls[-1].ended
    for sandbox_id in ("a", "copy-1", "copy-2", "later"):
        add_call(history, "DestroySandbox", sandbox_id=sandbox_id)
        add_event(history, sandbox_id, "sandbox.destroyed")
    return history


def broken_promises(history):
    return [promise for promise, found in violations(history).items() if found]


def test_a_sound_history_breaks_no_promise(history):
    assert broken_promises(history) == []


DOCTORED = {
    "calls_end_by_their_deadline": {
        "left to the timer": lambda h: add_call(h, "Exec", failure=TIMED_OUT),
        "connection dropped": lambda h: add_call(h, "Exec", failure=Failure(StatusCode.UNAVAILABLE)),
        "never completed": lambda h: h.given_up.append("StopSandbox"),
    },
    "nothing_leaks": {"leftover": lambda h: h.leftovers.append("cgroup /sys/fs/cgroup/sandkeeper-1")},
    "no_event_is_lost": {
        "no start": lambda h: drop_event(h, "sandbox.started"),
        "no command": lambda h: drop_event(h, "command.finished"),
        "no snapshot": lambda h: drop_event(h, "snapshot.created"),
        "no destroy": lambda h: drop_event(h, "sandbox.destroyed"),
        "no session": lambda h: drop_event(h, "session.created"),
        "no restore": lambda h: drop_event(h, "sandbox.restored"),
        "no connection": lambda h: drop_event(h, "egress.connected"),
        "no volume": lambda h: drop_event(h, "volume.deleted"),
        "restored twice": lambda h: add_event(h, "a", "sandbox.restored", at=1, snapshot_id="back"),
        "said to be lost": lambda h: add_event(h, "a", "sandbox.events_lost", "files_lost", at=2),
        "given up by a destroy that met no fault": lose_event_at_destroy,
        "repeated": lambda h: add_event(h, "a", "command.finished", command_id="background"),
        "no stop between starts": lambda h: add_event(h, "a", "sandbox.started", at=2, instance_id="other"),
        "watcher out of order": lambda h: h.watched.reverse(),
        "watcher skipped": lambda h: h.watched.pop(1),
        "webhook skipped": lambda h: h.delivered.pop(),
    },
    "no_file_is_lost": {
        "file missing": lambda h: add_exec(h, "a", AUDIT, "c\n=\n"),
        "file damaged": lambda h: add_exec(h, "a", AUDIT, "c\n=\n0123  files/f\n"),
        "command's write missing": lambda h: add_exec(h, "a", AUDIT, f"=\n{FILE}"),
        "not inherited": lambda h: add_exec(h, "later", AUDIT, "=\n"),
        "not forked": lambda h: add_exec(h, "copy-2", AUDIT, f"=\n{FILE}"),
        "lost with no kill": lambda h: add_error(h, "FILES_LOST"),
        "destroyed unasked": lambda h: setattr(h.journal[-1], "reason", "deadline_exceeded"),
    },
    "no_snapshot_is_lost": {
        "for a create": lambda h: miss_snapshot(h, "CreateSandbox", spec={"snapshot_id": "s"}),
        "for a restore": lambda h: miss_snapshot(h, "RestoreSandbox", snapshot_id="s"),
    },
    "no_command_runs_twice": {
        "two traces": lambda h: add_exec(h, "a", AUDIT, f"c\nc\n=\n{FILE}"),
        "two instances": lambda h: add_exec(h, "a", "", command_id="c", on="other"),
        "wrong instance": lambda h: add_exec(h, "a", "", if_instance_id="earlier"),
    },
    "what_is_read_is_right": {
        "a gap": lambda h: h.readings.append(Reading.of("a stream", b"1\n2\n3\n", b"1\n3\n")),
        "one byte of many": lambda h: h.readings.append(Reading.of("a file", bytes(1000), bytes(999) + b"x")),
    },
    "forks_are_whole_or_absent": {
        "part of a set made": add_stray_copy,
        "part of a set answered": lambda h: first_call(h, "ForkSandbox").response.sandboxes.pop(),
        "part of a set stayed": lambda h: add_list_of_copies(h, "copy-1"),
    },
    "restores_are_whole_or_absent": {
        "a mix before the answer": lambda h: h.rollbacks[0].looks.append((0, "half of each")),
        "undone after the answer": lambda h: h.rollbacks[0].looks.append((1e6, "changed")),
    },
    "no_credential_is_revealed": {
        "in a sandbox": lambda h: h.searches.append(("a guest's memory", True)),
        "in the server's log": lambda h: setattr(h, "server_log", f"sent Bearer {TOKEN}"),
        "in a sandbox's log": lambda h: add_call(h, "GetLogs", GetLogsResponse(entries=[{"line": TOKEN}])),
        "in an event": lambda h: add_event(h, "a", "egress.refused", message=TOKEN),
        "in an error": lambda h: add_call(h, "Exec", failure=Failure(reason="LINK_LOST", message=TOKEN)),
    },
    "memory_is_bounded": {
        "took a whole burst": lambda h: add_server(h, {1: MOST_GROWTH_BYTES + 1, 2: 0}),
        "leaked slowly": lambda h: add_server(h, {second: second << 17 for second in range(1200)}),
    },
    "nothing_else_goes_wrong": {
        "internal error": lambda h: add_error(h, "INTERNAL"),
        "record lost": lambda h: add_error(h, "COMMAND_NOT_FOUND"),
        "full for no reason": lambda h: add_shortage(h, "the launcher did not answer"),
        "no node for no reason": lambda h: add_shortage(h, "1 node(s) had untolerated taint(s)"),
        "vanished": lambda h: add_error(h, "SANDBOX_NOT_FOUND", "never-destroyed"),
        "died unprovoked": lambda h: setattr(first_event(h, "sandbox.stopped"), "reason", "crashed"),
        "logged": lambda h: setattr(h, "server_log", '{"level": "error", "message": "oh"}'),
    },
}


@pytest.mark.parametrize(("promise", "flaw"), [(name, flaw) for name in DOCTORED for flaw in DOCTORED[name]])
def test_a_flaw_is_caught_by_its_own_checker_alone(history, promise, flaw):
    DOCTORED[promise][flaw](history)
    assert broken_promises(history) == [promise]


def test_a_call_may_go_unanswered_if_its_budget_is_tiny_or_the_server_is_killed(history):
    add_call(history, "Exec", failure=TIMED_OUT, budget=0.01)
    call = add_call(history, "Exec", failure=TIMED_OUT)
    history.faults.append(Fault(KILL_SERVER, call.began + 1, call.began + 3, replica=0))
    assert broken_promises(history) == []


def test_the_death_of_one_replica_does_not_excuse_the_other(history):
    call = add_call(history, "Exec", failure=TIMED_OUT)
    history.faults.append(Fault(KILL_SERVER, call.began + 1, call.began + 3, replica=1))
    assert broken_promises(history) == ["calls_end_by_their_deadline"]


def test_copies_may_be_seen_while_the_server_removes_them(history):
    add_list_of_copies(history, "copy-1")
    add_list_of_copies(history)
    assert broken_promises(history) == []


def test_a_wait_for_a_core_excuses_a_late_answer_only_if_it_came_when_it_mattered(history):
    call = add_call(history, "Exec", failure=TIMED_OUT)
    history.starvation.append((call.began + 0.5, call.began + 1, 0.5))
    assert broken_promises(history) == ["calls_end_by_their_deadline"]
    history.starvation.append((call.ended - 0.2, call.ended, 0.2))
    assert broken_promises(history) == []


def test_no_wait_for_a_core_excuses_a_server_that_is_late_more_often_than_not(history):
    for _ in range(3):
        call = add_call(history, "Exec", failure=TIMED_OUT)
        history.starvation.append((call.began, call.ended, 1))
    assert broken_promises(history) == ["calls_end_by_their_deadline"]
    for _ in range(3):
        add_error(history, "DEADLINE_EXCEEDED")
    assert broken_promises(history) == []


def test_an_ended_instance_may_take_its_files_with_it(history):
    history.faults.append(Fault(END_INSTANCE, 0, 0, "instance-a"))
    add_error(history, "FILES_LOST")
    assert broken_promises(history) == []


def test_a_build_may_fail_only_if_a_fault_met_its_sandbox(history):
    add_event(history, "build-1", "sandbox.created")
    add_event(history, "build-1", "sandbox.destroyed", "finished")
    call = add_call(history, "BuildSnapshot", failure=Failure(reason="BUILD_FAILED"))
    history.faults.append(Fault(END_INSTANCE, call.began, call.began, "instance-a"))
    assert broken_promises(history) == ["nothing_else_goes_wrong"]
    history.faults.append(Fault(END_INSTANCE, call.began, call.began, "instance-build-1"))
    assert broken_promises(history) == []


def test_a_start_may_run_out_while_a_launcher_is_replaced(history):
    call = add_shortage(history, "the launcher did not answer")
    history.faults.append(Fault(KILL_LAUNCHER, 0, 1))
    assert broken_promises(history) == ["nothing_else_goes_wrong"]
    history.faults.append(Fault(KILL_LAUNCHER, call.began, call.began))
    assert broken_promises(history) == []


def test_a_server_has_a_second_to_undo_a_create_once_it_has_its_database(history):
    call = add_call(history, "CreateSandbox", failure=Failure(reason="DEADLINE_EXCEEDED"))
    history.faults = [
        Fault(KILL_SERVER, call.ended, call.ended + 2, replica=1),
        Fault(KILL_SERVER, call.ended + 5, call.ended + 7, replica=0),
    ]
    assert not history.killed_before_next_commit(call)
    history.faults.append(Fault(CRASH_POSTGRES, call.ended, call.ended + 6))
    assert history.killed_before_next_commit(call)


def test_a_destroy_may_give_up_events_only_if_a_fault_met_it_or_its_sandbox(history):
    destroy = lose_event_at_destroy(history)
    history.faults = [Fault("stall engine", 0, 1), Fault("stall guest", 0, destroy.ended, "instance-later")]
    assert broken_promises(history) == ["no_event_is_lost"]
    for fault in (Fault("stall engine", 0, destroy.ended), Fault("stall guest", 0, 1, "instance-a")):
        history.faults = [fault]
        assert broken_promises(history) == []


def test_a_snapshot_may_be_missing_once_its_deletion_has_begun(history):
    add_call(history, "DeleteSnapshot", failure=TIMED_OUT, budget=0.01, snapshot_id="s")
    miss_snapshot(history, "CreateSandbox", spec={"snapshot_id": "s"})
    miss_snapshot(history, "DeleteSnapshot", snapshot_id="s")
    assert broken_promises(history) == []


def test_a_promise_that_was_never_put_to_the_test_is_named(history):
    add_error(history, "DEADLINE_EXCEEDED")
    assert without_evidence(history) == []
    history.searches, history.rollbacks = [("the database", False)], []
    assert without_evidence(history) == ["restores_are_whole_or_absent", "no_credential_is_revealed"]
