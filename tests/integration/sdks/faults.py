"""The moments at which the rows of `test_retries.py` strike, and the faults that they strike with.

Each takes the `Scene`. A moment starts the jobs, and returns once they have come that far. Each fails unless
it has really happened, so that no row passes by missing its fault.
"""

import signal
from contextlib import contextmanager

from sandkeeper.v1 import session_service_pb2
from tests.harness.relay import Way
from tests.harness.waiting import PATIENCE, wait_for
from tests.integration.sdks.works import ANSWER_MARK, REQUEST_MARK

SANDBOX_BYTES_IN_FLIGHT = 4 << 20


class Scene:
    """One row's server, relay and works."""

    def __init__(self, server, relay, driver, works, jobs):
        self.server, self.relay, self.works = server, relay, works
        self._driver, self._jobs = driver, jobs
        self.answers = []

    @property
    def work(self):
        (work,) = self.works
        return work

    def start(self):
        self._log_start = len(self.server.log())
        self.answers = [self._driver.start(job | {"address": self.relay.address}) for job in self._jobs]

    def reach(self, condition):
        """Waits for something that must come while every job still runs."""

        def is_reached():
            ended = [answer.result() for answer in self.answers if answer.done()]
            assert not ended, f"the job ended before its fault: {ended}"
            return condition()

        wait_for(is_reached)

    def has_refused(self, reason):
        return reason in self.server.log()[self._log_start :]

    def let_jobs_end(self):
        return [answer.result(PATIENCE) for answer in self.answers]


# Moments


def _start_until(scene, mark, *, found_in, ways):
    scene.relay.drop_from(mark.encode(), found_in=found_in, ways=ways)
    scene.start()
    scene.reach(lambda: scene.relay.found_mark)


def in_request(scene):
    """The server has the request only up to its mark."""
    _start_until(scene, REQUEST_MARK, found_in=Way.REQUESTS, ways=set(Way))


def before_answer(scene):
    """The request with the mark has taken effect, and the client has heard nothing of it."""
    _start_until(scene, REQUEST_MARK, found_in=Way.REQUESTS, ways={Way.ANSWERS})
    scene.reach(scene.work.has_arrived)


def in_answer(scene):
    """The client has the answer only up to its mark."""
    _start_until(scene, ANSWER_MARK, found_in=Way.ANSWERS, ways=set(Way))


def after_a_part(scene):
    """As `in_answer`, once the caller has some of it. A break may discard what the client has yet to read."""
    in_answer(scene)
    scene.reach(scene.work.received)


def in_final_answer(scene):
    """As `in_answer`, for a call that answers only when its command has ended."""
    scene.work.go_on()
    in_answer(scene)


def while_idle(scene):
    """Each client has received something, and its stream waits for more."""
    scene.start()
    scene.reach(lambda: all(work.received() for work in scene.works))


def before_result(scene):
    """The client has all the output. The command has ended, and the client has not heard of that."""
    scene.start()
    scene.work.print_the_rest()
    scene.reach(lambda: scene.work.received() == scene.work.expected())
    scene.relay.drop(Way.ANSWERS)
    scene.work.go_on()
    scene.reach(scene.work.has_ended)


def sandbox_full(scene):
    """Input that nobody reads fills the sandbox's share of the server before the job starts."""
    scene.sleeper = scene.work.box.spawn(["sleep", "999"], open_stdin=True)
    request = session_service_pb2.WriteStdinRequest(
        sandbox_id=scene.work.box.id, command_id=scene.sleeper.id, data=bytes(SANDBOX_BYTES_IN_FLIGHT - 1000)
    )
    # When one of the two has been refused, the other has the room.
    scene.writes = [scene.server.sessions.WriteStdin.future(request) for _ in range(2)]
    wait_for(lambda: any(write.done() for write in scene.writes) and "OVERLOADED" in scene.server.log())
    scene.start()


def from_the_start(scene):
    scene.work.go_on()
    scene.start()


# Faults


def cut(scene):
    """The connection breaks, and both ends know it."""
    assert scene.relay.cut(server_notices=True)


def cut_unnoticed(scene):
    """The connection breaks and only the client knows it, as when a router has forgotten it."""
    assert scene.relay.cut(server_notices=False)


@contextmanager
def _outage(scene, how):
    scene.relay.refusing = True
    how(scene)
    yield
    scene.relay.refusing = False


def cut_until_killed(scene):
    """The server takes the broken connection for a caller that left, and kills its command."""
    with _outage(scene, cut):
        scene.reach(scene.work.has_ended)


def cut_for_good(scene):
    with _outage(scene, cut):
        scene.let_jobs_end()


def sandbox_restarts(scene):
    with _outage(scene, cut_unnoticed):
        before = scene.work.box.info.instance_id
        scene.work.box.stop(grace_period=0.1)
        assert scene.work.box.start().instance_id != before


def server_is_killed(scene):
    scene.server.stop(signal.SIGKILL)
    scene.server.start()


def server_is_stopped(scene):
    assert scene.server.stop(signal.SIGTERM) == 0
    scene.server.start()


def overloaded_for_a_while(scene):
    scene.reach(lambda: scene.has_refused("OVERLOADED"))
    scene.sleeper.kill()


def overloaded_for_good(scene):
    scene.let_jobs_end()
    wait_for(lambda: scene.has_refused("OVERLOADED"))


def rate_limited(scene):
    """The row runs on a server that allows a few calls a second, and no burst."""
    scene.let_jobs_end()
    wait_for(lambda: scene.has_refused("RATE_LIMITED"))
