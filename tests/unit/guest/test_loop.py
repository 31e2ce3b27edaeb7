import os

import pytest

from sandkeeper_guest.runtime import loop


def test_a_cancelled_task_unwinds_and_leaves_the_future_to_other_waiters():
    async def main():
        shared, steps = loop.Future(), []

        async def wait():
            try:
                return await shared
            finally:
                await loop.sleep(0)
                steps.append("unwound")

        leaver, stayer = loop.spawn(wait()), loop.spawn(wait())
        await loop.sleep(0)
        leaver.cancel()
        with pytest.raises(loop.Cancelled):
            await leaver
        shared.resolve(7)
        return await stayer, steps

    assert loop.run(main()) == (7, ["unwound", "unwound"])


def test_an_outer_timeout_passes_through_an_inner_one():
    async def wait_in_vain():
        with loop.timeout(0):
            try:
                with loop.timeout(1000):
                    await loop.Future()
            except TimeoutError:
                return

    with pytest.raises(TimeoutError):
        loop.run(wait_in_vain())


def test_a_timeout_that_expires_with_its_outer_one_does_not_strike_later():
    async def main():
        with pytest.raises(TimeoutError), loop.timeout(0), loop.timeout(0):
            await loop.Future()
        await loop.sleep(0)
        return "went on"

    assert loop.run(main()) == "went on"


def test_a_writer_waits_for_its_reader():
    async def main():
        source, sink = os.pipe2(os.O_NONBLOCK)
        loop.spawn(loop.write(sink, bytes(1 << 20))).when_done(lambda: loop.close(sink))
        total = 0
        while data := await loop.read(source, 4096):
            total += len(data)
        loop.close(source)
        return total

    assert loop.run(main()) == 1 << 20


def test_cancelled_timers_do_not_pile_up_behind_a_live_one():
    live = loop.call_later(1000, print)
    for _ in range(10_000):
        loop.call_later(2000, print).cancel()
    live.cancel()
    assert len(loop._timers) < 200
