import errno
from dataclasses import dataclass

import pytest

from sandkeeper_server.clock import Clock
from sandkeeper_server.errors import Reason
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.local.pool import Pool
from sandkeeper_server.providers.local.pooled_guests import Kind
from tests.harness.waiting import eventually

DEFAULT, BROKEN = Kind(), Kind("tenant", "sha256:broken")


@dataclass
class Guest:
    is_handed_over: bool = False


@dataclass
class GuestsWithOneBrokenKind:
    error: Exception
    failures: int = 0
    launched: int = 0

    async def launch(self, kind):
        if kind == BROKEN:
            self.failures += 1
            raise self.error
        self.launched += 1
        return Guest()

    async def remove(self, guest):
        pass

    async def clear_all(self):
        pass


@pytest.mark.parametrize(
    ("error", "keeps_the_others"),
    [
        (OSError(errno.EIO, "cannot mount"), True),
        (ProviderError(Reason.SNAPSHOT_NOT_FOUND, "gone"), True),
        (OSError(errno.EAGAIN, "no more processes"), False),
    ],
)
async def test_a_kind_that_fails_to_launch_empties_the_pool_only_in_a_shortage(error, keeps_the_others):
    guests = GuestsWithOneBrokenKind(error)
    pool = Pool(1, DEFAULT, guests, Clock())
    pool.begin()
    try:
        await eventually(lambda: guests.launched)
        with pool.standing_back(), pool.offer(BROKEN) as offered:
            assert offered is None
        await eventually(lambda: guests.failures)

        with pool.offer(DEFAULT) as offered:
            assert (offered is not None) == keeps_the_others
    finally:
        await pool.close()
