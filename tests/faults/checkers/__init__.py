"""One checker for each promise. It reads a `History`, and yields a line for each violation."""

from tests.faults.checkers import branching, deadlines, events, servers, work

CHECKERS = (
    deadlines.calls_end_by_their_deadline,
    servers.nothing_leaks,
    events.no_event_is_lost,
    work.no_file_is_lost,
    work.no_snapshot_is_lost,
    work.no_command_runs_twice,
    work.what_is_read_is_right,
    branching.forks_are_whole_or_absent,
    branching.restores_are_whole_or_absent,
    servers.no_credential_is_revealed,
    servers.memory_is_bounded,
    servers.nothing_else_goes_wrong,
)


def violations(history):
    return {checker.__name__: list(checker(history)) for checker in CHECKERS}


def without_evidence(history):
    """The promises that the history never put to the test, so that their checkers could not have failed."""
    evidence = {
        deadlines.calls_end_by_their_deadline: deadlines.answered_as_overdue(history),
        events.no_event_is_lost: history.journal,
        work.no_file_is_lost: any(files for _, _, files in work.audits(history)),
        work.no_snapshot_is_lost: history.acknowledged("CreateSnapshot", "BuildSnapshot"),
        work.no_command_runs_twice: any(runs for _, runs, _ in work.audits(history)),
        work.what_is_read_is_right: history.readings,
        branching.forks_are_whole_or_absent: history.acknowledged("ForkSandbox"),
        branching.restores_are_whole_or_absent: any(rollback.looks for rollback in history.rollbacks),
        servers.no_credential_is_revealed: any("guest's memory" in place for place, _ in history.searches),
        servers.memory_is_bounded: history.memory,
    }
    return [checker.__name__ for checker, found in evidence.items() if not found]
