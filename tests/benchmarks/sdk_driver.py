"""Work through the Python SDK, as a program, so that the release's Python can run it too."""

import asyncio
import sys
import time
from contextlib import AsyncExitStack
from functools import partial

import sandkeeper

COMMANDS_IN_A_LIFE = 10


def local():
    """Prints the seconds from `Client.local()` to the first result. The SDK is imported before that."""
    private_client = sandkeeper.Client.local
    start = time.perf_counter()
    with private_client() as client, client.sandbox() as box:
        assert box.exec("echo hi").stdout == "hi\n"
        print(time.perf_counter() - start)


def lives(address):
    """For each line of input, goes through that many lives and answers with a line."""
    with sandkeeper.Client(address) as client:
        for line in sys.stdin:
            for _ in range(int(line)):
                with client.sandbox() as box:
                    for _ in range(COMMANDS_IN_A_LIFE):
                        assert box.exec("echo hi").stdout == "hi\n"
            print("done", flush=True)


def crowd(work, callers, address):
    """For each line of input, has the callers repeat the work for that many seconds, and prints the count."""

    async def command(box):
        assert (await box.exec("echo hi")).stdout == "hi\n"

    async def life(client):
        async with client.sandbox() as box:
            for _ in range(COMMANDS_IN_A_LIFE):
                await command(box)

    async def repeat(step, end):
        count = 0
        while time.monotonic() < end:
            await step()
            count += 1
        return count

    async def run():
        async with AsyncExitStack() as stack:
            steps = []
            for _ in range(int(callers)):
                client = await stack.enter_async_context(sandkeeper.AsyncClient(address))
                box = await stack.enter_async_context(client.sandbox()) if work == "command" else None
                steps.append(partial(command, box) if box else partial(life, client))
            while line := await asyncio.to_thread(sys.stdin.readline):
                end = time.monotonic() + float(line)
                print(sum(await asyncio.gather(*(repeat(step, end) for step in steps))), flush=True)

    asyncio.run(run())


if __name__ == "__main__":
    {"local": local, "lives": lives, "crowd": crowd}[sys.argv[1]](*sys.argv[2:])
