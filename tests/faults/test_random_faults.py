import pytest

from tests.conftest import scratch_directory
from tests.faults.checkers import violations
from tests.faults.checkers.deadlines import answered_as_overdue
from tests.faults.fault_run import Plan, run_with_faults


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_every_promise_holds_under_random_faults():
    with scratch_directory() as directory:
        history = run_with_faults(directory, Plan(seed=1, kills=4, operations=250))
    assert {promise: found for promise, found in violations(history).items() if found} == {}
    assert len({fault.kind for fault in history.faults}) >= 6
    assert history.settled
    assert history.readings
    assert answered_as_overdue(history)
