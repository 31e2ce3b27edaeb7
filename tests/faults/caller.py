"""Makes calls with random deadlines, repeats them as a careful user would, and records every attempt."""

import itertools
import time
from dataclasses import replace

import grpc

from tests.faults.history import KILL_SERVER, Call
from tests.faults.transports import METHODS, TRANSPORTS, CallFailed
from tests.harness.waiting import PATIENCE

_WORTH_REPEATING = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.CANCELLED,
}
_HASTY_ATTEMPTS = 3
_PATIENT_BUDGET = 30
_LONGEST_OPERATION = 5 * PATIENCE
_SHARE_OF_HTTP = 0.3


class GaveUp(Exception):
    pass


def is_final(call):
    return call.failure is None or not (call.failure.code in _WORTH_REPEATING or call.reason == "OVERLOADED")


class Caller:
    """A request is its fields by name. For an upload, `messages` are sent, and the fields only recorded."""

    def __init__(self, replicas, history, rng):
        self._replicas = replicas
        self._history = history
        self._rng = rng

    def at_one_replica(self):
        return Caller([self._rng.choice(self._replicas)], self._history, self._rng)

    def once(self, method, budget=None, messages=None, **request):
        """It follows a redirection to the sandbox's host. A stream's `response` is the list of what came."""
        budget = budget or self._random_budget()
        serving = [replica for replica in self._replicas if replica.serving.is_set()]
        call = self._send(self._rng.choice(serving or self._replicas), method, budget, messages, request)
        if call.reason == "SANDBOX_ELSEWHERE":
            [host] = (each for each in self._replicas if each.address == call.failure.metadata["address"])
            call = self._send(host, method, budget, messages, request)
        return call

    def insist(self, method, **request):
        """Returns the call that got a final answer, which may be an error."""
        for budget in self.budgets(f"{method} {_recorded(request)}"):
            if is_final(call := self.once(method, budget, **request)):
                return call
        raise AssertionError

    def budgets(self, purpose):
        """One for each attempt, with a growing pause between them. It raises `GaveUp` in the end.

        Its patience begins again at each kill, since a Pod's start can take longer than a server lives here.
        """
        began = time.monotonic()
        for attempt in itertools.count():
            since = max([began, *(kill.ended for kill in self._history.faults_of(KILL_SERVER))])
            if time.monotonic() > since + _LONGEST_OPERATION:
                raise GaveUp(purpose)
            yield self._random_budget() if attempt < _HASTY_ATTEMPTS else _PATIENT_BUDGET
            time.sleep(min(0.01 * attempt, 0.5))

    def _send(self, replica, name, budget, messages, request):
        """It waits until the server is up, since a refused connection tests nothing."""
        transport = "HTTP" if self._rng.random() < _SHARE_OF_HTTP else "gRPC"
        method, received, failure = METHODS[name], [], None
        replica.require_alive()
        began = time.monotonic()
        try:
            for message in TRANSPORTS[transport](replica.server, method, messages or [request], budget):
                received.append(message)
        except CallFailed as error:
            failure = error.failure
        response = None if failure or method.server_streaming else received[0]
        timing = budget, began, time.monotonic()
        call = Call(name, _recorded(request), *timing, response, failure, replica.number, transport)
        self._history.calls.append(call)
        return replace(call, response=received) if method.server_streaming else call

    def _random_budget(self):
        """Half are short enough to cut healthy work at any step. The rest run out only in a stall."""
        if self._rng.random() < 0.5:
            return 0.002 * 200 ** self._rng.random()
        return self._rng.uniform(1, 3)


def _recorded(request):
    return {name: value for name, value in request.items() if name not in ("data", "messages")}
