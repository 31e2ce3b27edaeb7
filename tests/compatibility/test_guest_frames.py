"""A newer server must talk to the guests that an older one started."""

from pathlib import Path

import pytest

from tests.compatibility.conversation import Replay, converse

RELEASES = sorted((Path(__file__).parent / "fixtures").iterdir())


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
async def test_a_released_guest_is_understood_and_gets_what_it_expects(release):
    replay = Replay((release / "to-guest.frames").read_bytes(), (release / "from-guest.frames").read_bytes())
    await converse(replay, int(release.name))
    assert replay.requests.keys() == replay.expected.keys()
    for stream, expected in replay.expected.items():
        now, then = replay.requests[stream].header(), expected.header()
        assert (now["op"], replay.requests[stream].body) == (then["op"], expected.body)
        # An old guest ignores new arguments.
        assert (now["args"] or {}).items() >= (then["args"] or {}).items()
