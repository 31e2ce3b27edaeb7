import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from sandkeeper_server.api.in_flight import BytesInFlight, ReadingTurns
from sandkeeper_server.errors import SandkeeperError

MIB = 1 << 20


async def test_a_tenant_that_fills_the_server_holds_up_only_itself():
    in_flight = BytesInFlight(4 * MIB, 4 * MIB)

    async def upload():
        for _ in range(3):
            yield SimpleNamespace(data=bytes(MIB))

    with in_flight.admit("greedy", "a", 4 * MIB):
        with pytest.raises(SandkeeperError, match="max_bytes_in_flight"), in_flight.admit("greedy", "b", MIB):
            pass
        assert len([message async for message in in_flight.paced("other", upload())]) == 3
        with (
            in_flight.admit("other", "a", MIB),
            pytest.raises(SandkeeperError, match="max_bytes_in_flight"),
            in_flight.admit("other", "b", MIB),
        ):
            pass


@pytest.mark.parametrize(
    ("stalled", "count", "next_one"),
    [(("slow", ""), 100, ("other", "")), (("one", "a"), 100, ("one", "b")), (("one", ""), 8, ("one", ""))],
)
async def test_stalled_senders_do_not_hold_up_other_callers(stalled, count, next_one):
    turns = ReadingTurns()
    waiting = [asyncio.create_task(turns.read(*stalled, asyncio.Event().wait)) for _ in range(count)]
    reading = asyncio.create_task(turns.read(*next_one, mock.AsyncMock(return_value=b"request")))
    await asyncio.sleep(0)
    assert reading.result() == b"request"
    for task in waiting:
        task.cancel()
