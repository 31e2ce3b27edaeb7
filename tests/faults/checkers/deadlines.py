from tests.faults.history import KILL_SERVER

SHORTEST_JUDGED_BUDGET = 1
_LEAST_MARGIN = 0.1
"""How long before such a deadline the server means to answer."""


def calls_end_by_their_deadline(history):
    """The client's timer ends any call, so what counts is that the server answered before it."""
    missed = unanswered(history)
    # On a busy machine nearly every late call is put down to load. That must not hide an always late server.
    is_habit = _occasions(missed) > max(2, _occasions(answered_as_overdue(history)))
    for call in missed:
        if is_habit or not was_starved(history, call):
            yield f"the server did not answer in time: {call}"
    for operation in history.given_up:
        yield f"never completed: {operation}"


def _occasions(calls):
    """A burst's calls are late together, so each second counts once."""
    return len({int(call.ended) for call in calls})


def judged(history):
    return [call for call in history.calls if call.budget >= SHORTEST_JUDGED_BUDGET]


def answered_as_overdue(history):
    return [call for call in judged(history) if call.reason == "DEADLINE_EXCEEDED"]


def unanswered(history):
    """Calls that a server left to the client's timer, though it was up and had time to answer."""
    kills = history.faults_of(KILL_SERVER)

    def met_kill(call):
        own = (kill for kill in kills if kill.replica == call.replica)
        return any(kill.began <= call.ended and call.began <= kill.ended for kill in own)

    return [call for call in judged(history) if not call.answered and not met_kill(call)]


def was_starved(history, call):
    """Whether half the margin went on waiting for a core, as the call arrived or as its answer was due."""
    due = call.began + call.budget
    windows = ((call.began, call.began + _LEAST_MARGIN), (due - call.budget / 10, due))
    waited = sum(
        seconds
        for began, ended, seconds in history.starvation
        if any(began <= end and start <= ended for start, end in windows)
    )
    return waited > _LEAST_MARGIN / 2
