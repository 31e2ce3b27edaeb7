"""The power test's checker accepts what a cut may do, and catches each thing that it must not."""

from dataclasses import replace

import pytest

from tests.hosts.power.checker import violations
from tests.hosts.power.history import Call, Event, Leftovers, Survey


def answered(verb, *names, **details):
    return Call(verb, names, answered=True, **details)


JOURNAL = (
    Event("1", "sandbox.created", "box", "a"),
    Event("2", "command.finished", "box", "b"),
    Event("3", "snapshot.created", "snap", "c"),
    Event("4", "sandbox.created", "old", "d"),
    Event("5", "volume.created", "volume", "e"),
)
WORK = (
    answered("create", "box", files={"image": "i"}),
    answered("write", "box", files={"synced": "s"}),
    answered("sync", "box"),
    answered("write", "box", files={"unsynced": "u"}),
    answered("snapshot", "snap", source="box"),
    answered("write", "box", files={"late": "l"}),
    answered("create", "old"),
    answered("remove", "old"),
    answered("volume", "volume"),
    JOURNAL[1],
)
SAVED = {"image": "i", "synced": "s", "unsynced": "u"}
WRITTEN = SAVED | {"late": "l"}


def survey(journal=JOURNAL, unusable=None, **changes):
    files = {"box": WRITTEN, "snap": SAVED, "volume": {}} | changes
    return Survey({name: each for name, each in files.items() if each is not None}, unusable or {}, journal)


@pytest.mark.parametrize(
    "rest",
    [
        [survey(), survey(), Leftovers(())],
        [survey(box={"image": "i", "synced": "s", "late": "torn"})],
        [Call("create", ("new",)), survey()],
        [Call("create", ("new",)), survey(new={})],
        [Call("remove", ("box",)), survey()],
        [Call("remove", ("box",)), survey(box=None)],
        [Call("sync", ("box",)), survey(box=SAVED)],
        [Call("fork", ("one", "two"), "box"), survey()],
        [Call("fork", ("one", "two"), "box"), survey(one=WRITTEN, two=WRITTEN)],
        [answered("sync", "box"), Call("restore", ("box",), "snap"), survey()],
        [answered("sync", "box"), Call("restore", ("box",), "snap"), survey(box=SAVED)],
    ],
)
def test_unsynced_writes_and_unanswered_calls_may_go_either_way(rest):
    assert violations([*WORK, *rest]) == []


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ([survey(box=None)], "box is gone"),
        ([survey(snap=None)], "snap is gone"),
        ([survey(volume=None)], "volume is gone"),
        ([survey(old={})], "old exists, and should not"),
        ([survey(), survey(old={})], "after cut 2: old exists"),
        ([survey(box=None, unusable={"box": "no secret"})], "box cannot be used: no secret"),
        ([survey(box=WRITTEN | {"synced": "torn"})], "box differs in synced"),
        ([survey(box=WRITTEN | {"image": "torn"})], "box differs in image"),
        ([survey(snap=SAVED | {"unsynced": "torn"})], "snap differs in unsynced"),
        ([survey(snap=WRITTEN)], "snap differs in late"),
        ([survey(), survey(box=SAVED)], "after cut 2: box differs in late"),
        ([Call("snapshot", ("new",), "box"), survey(new=SAVED)], "new differs in late"),
        ([Call("fork", ("one", "two"), "box"), survey(one=WRITTEN)], "only a part of the forks"),
        ([Call("restore", ("box",), "snap"), survey(box={})], "box differs in image, synced"),
        (
            [
                answered("restore", "box", source="snap"),
                survey((*JOURNAL, Event("6", "sandbox.restored", "box", "f"))),
            ],
            "box differs in late",
        ),
        ([survey(JOURNAL[:1] + JOURNAL[2:])], "command.finished of box is no longer at 2"),
        ([survey((JOURNAL[0], replace(JOURNAL[1], cursor="9"), *JOURNAL[2:]))], "no longer at 2"),
        ([survey((JOURNAL[0], replace(JOURNAL[1], digest="z"), *JOURNAL[2:]))], "no longer at 2"),
        ([survey(JOURNAL[:2] + JOURNAL[3:])], "snap lacks the event snapshot.created"),
        ([survey(), survey(JOURNAL[::-1])], "the journal does not begin as it did"),
        ([survey(), Leftovers(("layers/1",))], "layers/1 has leaked"),
    ],
)
def test_a_doctored_history_is_caught(rest, expected):
    [violation] = violations([*WORK, *rest])

    assert expected in violation
