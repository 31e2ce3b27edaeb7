import math

import pytest

from sandkeeper_server.lifecycle.rules import decisions
from sandkeeper_server.lifecycle.rules.decisions import EndIdle, Spawn, Timer, Wait, Warn
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.spec import IdleAction, RestartPolicy, SandboxSpec
from sandkeeper_server.store.records import Breaker, Files, SandboxRecord, SavedFiles, State

SETTINGS = LifecycleSettings()
SAVED = SavedFiles("uid", "reference", expire_time=1000)
OPEN = Breaker(3, last_failure_time=900)


def record(spec=None, **fields):
    return SandboxRecord(
        uid="uid", tenant="t", sandbox_id="box", create_time=0, spec=SandboxSpec(**spec or {}), **fields
    )


@pytest.mark.parametrize(
    ("failures", "now", "expected"),
    [(2, 1000, None), (3, 1000, Wait(300)), (4, 1299.5, Wait(0.5)), (3, 1300, None)],
)
def test_the_breaker_is_open_from_three_failures_until_exactly_five_minutes_later(failures, now, expected):
    assert decisions.decide_breaker(Breaker(failures, 1000), SETTINGS, now) == expected


@pytest.mark.parametrize(("now", "failures"), [(1299.5, 4), (1300, 1)])
def test_failures_are_forgotten_when_the_breaker_resets(now, failures):
    assert decisions.count_failure(Breaker(3, 1000), SETTINGS, now) == Breaker(failures, now)


@pytest.mark.parametrize(
    ("fields", "now", "expected", "with_rollback"),
    [
        ({"state": State.RUNNING, "breaker": OPEN}, 999, Spawn.USE, Spawn.USE),
        ({"state": State.UNHEALTHY}, 999, Spawn.USE, Spawn.USE),
        ({"state": State.STARTING, "breaker": OPEN}, 999, Spawn.JOIN, Spawn.JOIN),
        ({"state": State.STOPPING}, 999, Spawn.AFTER_STOP, Spawn.AFTER_STOP),
        ({"state": State.FAILED}, 999, Spawn.START, Spawn.START),
        ({"files": Files.PROVIDER}, 999, Spawn.START, Spawn.START),
        ({"base": SAVED}, 999.5, Spawn.START, Spawn.START),
        ({"base": SAVED}, 1000, Spawn.FILES_LOST, Spawn.ROLL_BACK),
        ({"files": Files.LOST, "base": SAVED}, 999, Spawn.FILES_LOST, Spawn.ROLL_BACK),
        ({"files": Files.LOST, "breaker": OPEN}, 1000, Spawn.FILES_LOST, Wait(200)),
        ({"files": Files.PROVIDER, "breaker": OPEN}, 1000, Wait(200), Wait(200)),
    ],
)
def test_a_spawn_never_doubles_an_instance_or_hands_out_older_files_unasked(
    fields, now, expected, with_rollback
):
    assert decisions.decide_spawn(record(**fields), SETTINGS, now) == expected
    assert decisions.decide_spawn(record(**fields), SETTINGS, now, allow_rollback=True) == with_rollback


@pytest.mark.parametrize(("now", "expected"), [(100, Wait(120)), (219.5, Wait(0.5)), (220, None)])
def test_the_watchdog_fires_at_exactly_two_minutes(now, expected):
    assert decisions.decide_watchdog(100, SETTINGS, now) == expected


def test_restarts_back_off_up_to_thirty_seconds():
    delays = [decisions.restart_delay(streak, SETTINGS) for streak in (0, 1, 4, 5, 10**6)]
    assert delays == [1, 2, 16, 30, 30]


def test_each_restart_policy_covers_its_endings():
    assert [[decisions.restarts(policy, failed=f) for f in (False, True)] for policy in RestartPolicy] == [
        [False, False],
        [False, True],
        [True, True],
    ]


STOP = EndIdle(IdleAction.STOP, 600)


@pytest.mark.parametrize(
    ("spec", "idle_for", "watched", "warned", "expected"),
    [
        ({}, 599.5, False, False, Wait(0.5)),
        ({}, 600, False, False, STOP),
        ({}, 599.5, True, False, Wait(0.5)),
        ({}, 600, True, False, Warn(300)),
        ({}, 899.5, True, True, Wait(0.5)),
        ({}, 700, False, True, Wait(200)),
        ({}, 900, True, True, STOP),
        ({}, 900, True, False, STOP),
        ({"idle_timeout": 0}, 10**9, False, False, Wait(math.inf)),
        ({"idle_timeout": 5, "idle_action": "destroy"}, 5, False, False, EndIdle(IdleAction.DESTROY, 5)),
    ],
)
def test_idleness_ends_a_sandbox_after_one_extension_at_most(spec, idle_for, watched, warned, expected):
    decision = decisions.decide_inactivity(
        record(spec), SETTINGS, idle_for=idle_for, watched=watched, warned=warned
    )
    assert decision == expected


def test_a_heartbeat_is_stale_only_when_strictly_older_than_ninety_seconds():
    assert not decisions.heartbeat_stale(10, SETTINGS, 100)
    assert decisions.heartbeat_stale(10, SETTINGS, 100.001)


@pytest.mark.parametrize(
    ("policy", "silent", "unhealthy_for", "expected"),
    [
        ("on_failure", False, 29.5, Wait(0.5)),
        ("on_failure", False, 30, None),
        ("always", True, 30, None),
        ("never", False, 10**9, Wait(math.inf)),
        ("never", True, 599.5, Wait(0.5)),
        ("never", True, 600, None),
    ],
)
def test_an_unhealthy_sandbox_is_stopped_by_its_policy(policy, silent, unhealthy_for, expected):
    sick = record({"restart_policy": policy})
    assert decisions.decide_unhealthy(sick, SETTINGS, unhealthy_for=unhealthy_for, silent=silent) == expected


@pytest.mark.parametrize(
    ("end", "now", "expected"),
    [(None, 10**9, Wait()), (3600, 2699.5, Wait(0.5)), (3600, 2700, None), (60, 29, Wait(1)), (60, 30, None)],
)
def test_files_are_saved_before_the_lifetime_ends(end, now, expected):
    assert decisions.decide_lifetime(record(lifetime_end=end), SETTINGS, now) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"expire_time": 100.5, "claims": {"a": 100.5}, "restart_time": 100.5}, None),
        ({"expire_time": 100, "claims": {"a": 1}, "restart_time": 1}, Timer.EXPIRE),
        ({"claims": {"a": 100}, "restart_time": 1}, Timer.ABANDON),
        ({"claims": {"a": 1, "b": 101}}, None),
        ({"restart_time": 100}, Timer.RESTART),
    ],
)
def test_timers_fire_at_exactly_their_time_and_destruction_comes_first(fields, expected):
    assert decisions.decide_timer(record(**fields), 100) is expected
