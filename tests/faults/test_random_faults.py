import pytest

from tests.conftest import scratch_directory
from tests.faults.checkers import answered_as_overdue, violations
from tests.faults.fault_run import run_with_faults


@pytest.mark.timeout(900)
def test_every_promise_holds_under_random_faults():
    with scratch_directory() as directory:
        history = run_with_faults(directory, seed=1, kills=6, operations=500)
    assert {promise: found for promise, found in violations(history).items() if found} == {}
    assert len({fault.kind for fault in history.faults}) >= 6
    assert history.settled
    assert answered_as_overdue(history)
