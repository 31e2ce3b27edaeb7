"""One checker for each promise. It reads a `History`, and yields a line for each violation."""

from tests.faults.checkers import branching, deadlines, events, servers, work

CHECKERS = (
    deadlines.calls_end_by_their_deadline,
    servers.nothing_leaks,
    events.no_event_is_lost,
    work.no_file_is_lost,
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
