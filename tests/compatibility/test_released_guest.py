"""Today's server with the real guest of a release, which a sandbox keeps for as long as it runs."""

from tests.compatibility.conversation import converse
from tests.harness.bare_guest import BareGuest


async def test_a_released_guest_does_all_released_work(tmp_path):
    bare = BareGuest(tmp_path, release=1)
    try:
        await bare.start(configure=False)
        await converse(await bare.open_stream())
    finally:
        await bare.kill()
