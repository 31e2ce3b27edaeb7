"""A checker that cannot fail proves nothing, so each is shown a small history with one thing wrong."""

import pytest
from grpc import StatusCode

from sandkeeper.v1.event_pb2 import LifecycleEvent
from sandkeeper.v1.sandbox_service_pb2 import CreateSandboxResponse, RunOnceResponse
from sandkeeper.v1.session_service_pb2 import ExecResponse
from tests.faults.checkers import violations
from tests.faults.history import AUDIT, Call, Fault, History, digest_of
from tests.faults.injector import KILL_MODAL_INSTANCE, KILL_SERVER
from tests.harness.server import Failure

FILE = f"{digest_of('files/f', 10)}  files/f\n"
TIMED_OUT = Failure(StatusCode.DEADLINE_EXCEEDED)


def add_call(history, method, response=None, failure=None, budget=2, **request):
    began = 10 * len(history.calls)
    history.calls.append(Call(method, request, budget, began, began + budget, response, failure))
    return history.calls[-1]


def add_event(history, sandbox_id, event_type, reason="requested", at=None, **data):
    event = LifecycleEvent(
        event_id=f"event-{len(history.journal)}",
        sandbox_id=sandbox_id,
        uid=f"uid-{sandbox_id}",
        event_type=event_type,
        reason=reason,
        data={"instance_id": f"instance-{sandbox_id}", **data},
    )
    history.journal.insert(len(history.journal) if at is None else at, event)
    history.watched = list(history.journal)
    history.delivered.add(event.event_id)


def drop_event(history, event_type):
    history.journal.remove(next(event for event in history.journal if event.event_type == event_type))
    history.watched = list(history.journal)


def add_sandbox(history, sandbox_id, **spec):
    names = {"uid": f"uid-{sandbox_id}", "instance_id": f"instance-{sandbox_id}"}
    response = CreateSandboxResponse(sandbox={"state": "SANDBOX_STATE_RUNNING", **names})
    add_call(history, "CreateSandbox", response, sandbox_id=sandbox_id, spec=spec)
    add_event(history, sandbox_id, "sandbox.created")
    add_event(history, sandbox_id, "sandbox.started")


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


@pytest.fixture
def history():
    """A sandbox runs two commands and gets a file; its fork inherits only what came before the snapshot."""
    history = History()
    add_sandbox(history, "a")
    add_call(history, "WriteFile", sandbox_id="a", path="files/f", size=10)
    add_call(history, "StartCommand", sandbox_id="a", command_id="background")
    add_event(history, "a", "command.finished", command_id="background")
    add_call(history, "CreateSnapshot", sandbox_id="a", snapshot_id="s")
    add_event(history, "a", "snapshot.created", snapshot_id="s")
    add_exec(history, "a", "echo c >> runs", command_id="c")
    add_sandbox(history, "fork", snapshot_id="s")
    add_exec(history, "a", AUDIT, f"background\nc\n=\n{FILE}")
    add_exec(history, "fork", AUDIT, f"=\n{FILE}")
    history.settled["a"] = history.calls[-1].ended
    for sandbox_id in ("a", "fork"):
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
        "not inherited": lambda h: add_exec(h, "fork", AUDIT, "=\n"),
        "lost with no kill": lambda h: add_error(h, "FILES_LOST"),
        "destroyed unasked": lambda h: setattr(h.journal[-1], "reason", "deadline_exceeded"),
    },
    "no_command_runs_twice": {
        "two traces": lambda h: add_exec(h, "a", AUDIT, f"c\nc\n=\n{FILE}"),
        "two instances": lambda h: add_exec(h, "a", "", command_id="c", on="other"),
        "wrong instance": lambda h: add_exec(h, "a", "", if_instance_id="earlier"),
        "RunOnce": lambda h: add_call(
            h, "RunOnce", RunOnceResponse(result={"exit_code": 0}, stdout={"text": "once\nonce\n"})
        ),
    },
    "nothing_else_goes_wrong": {
        "internal error": lambda h: add_error(h, "INTERNAL"),
        "vanished": lambda h: add_error(h, "SANDBOX_NOT_FOUND", "never-destroyed"),
        "died unprovoked": lambda h: add_event(h, "a", "sandbox.stopped", "crashed", at=2),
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
    history.faults.append(Fault(KILL_SERVER, call.began + 1, call.began + 3))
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


def test_a_killed_modal_instance_may_take_its_files_with_it(history):
    history.faults.append(Fault(KILL_MODAL_INSTANCE, 0, 0, "instance-a"))
    add_error(history, "FILES_LOST")
    assert broken_promises(history) == []
