"""A guest that is killed at any step leaves a file's change and its notice, or neither."""

import contextlib
import itertools
import os

import pytest

from sandkeeper_guest import frames
from sandkeeper_guest.outbox import Outbox
from sandkeeper_guest.storage import StateDirectory


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(steps):
    """A step is a system call that changes what a later instance reads."""
    left = itertools.count(steps, -1)

    def mortal(call):
        def step(*arguments):
            if next(left) <= 0:
                raise Killed
            return call(*arguments)

        return step

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("replace", "unlink", "write"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        yield


def saved_kinds(state):
    saved = frames.Decoder(1 << 20).feed(state.read("outbox", 1 << 20))
    return [frame.header()["kind"] for frame in saved if frame.kind == frames.MESSAGE]


@pytest.mark.parametrize("steps_of_recovery", [0, 1, 2])
def test_each_change_has_exactly_one_notice(tmp_path, steps_of_recovery):
    histories = set()
    for steps in range(9):
        state = StateDirectory(str(tmp_path / str(steps)))
        state.claim("uid")
        outbox = Outbox(state, "first", 1)
        with killed_after(steps):
            outbox.change_file("sessions/s", b"{}", "made", "", session_id="s")
            outbox.change_file("sessions/s", None, "removed", "", session_id="s")
        with killed_after(steps_of_recovery):
            Outbox(state, "second", 2)
        Outbox(state, "third", 3)
        histories.add((state.has("sessions/s"), *saved_kinds(state)))
        assert not state.has("notice-intent")
    assert histories == {(False,), (True, "made"), (False, "made", "removed")}


@pytest.mark.parametrize(
    "spoiled", [b"{", b"7", b"[1]", b'["x",false,0,"k","",3]', b'["\\u0000",true,0,"","",{}]']
)
def test_a_spoiled_intent_is_dropped(tmp_path, spoiled):
    state = StateDirectory(str(tmp_path))
    state.write("notice-intent", spoiled)
    Outbox(state, "first", 1)
    assert (state.has("notice-intent"), saved_kinds(state)) == (False, [])
