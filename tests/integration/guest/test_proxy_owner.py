"""Only the link that last configured a guest carries its outgoing connections."""

import asyncio

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.link.commands import CommandRequest, Commands
from sandkeeper_server.link.tunnels import accept_connection
from tests.harness.bare_guest import PATIENCE, BareGuest
from tests.harness.refusals import refused

CONNECT = b"exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; echo hello >&3; cat <&3"


async def test_a_new_owner_ends_the_connections_that_the_old_one_carries(tmp_path):
    async with BareGuest(tmp_path, proxy=True) as bare, asyncio.timeout(PATIENCE):
        old, new = bare.guest, await bare.connect()
        commands = Commands(old.link, Deadline.after(PATIENCE))
        program = asyncio.create_task(commands.execute(CommandRequest(command_id="a", script=CONNECT)))
        tunnel = await accept_connection(old.link)
        assert await tunnel.read() == b"hello\n"
        await bare.configure()
        await old.status(Deadline.after(PATIENCE))
        assert not program.done()

        bare.guest = new
        await bare.configure()

        for attempt in (tunnel.read(), accept_connection(old.link)):
            with refused("INTERRUPTED"):
                await attempt
        assert (await program)[0].result.exit_code == 0
        await commands.start(CommandRequest(command_id="b", script=CONNECT))
        assert await (await accept_connection(new.link)).read() == b"hello\n"


async def test_a_burst_of_connections_waits_until_a_server_takes_them(tmp_path):
    burst = b"for n in {1..600}; do exec {fd}<>/dev/tcp/127.0.0.1/${http_proxy##*:}; echo $n >&$fd; done"
    async with BareGuest(tmp_path, proxy=True) as bare:
        request = CommandRequest(command_id="a", script=burst, timeout=PATIENCE / 4)
        completion, _, _ = await Commands(bare.guest.link, Deadline.after(PATIENCE)).execute(request)
        assert (completion.result.outcome, completion.result.exit_code) == ("EXITED", 0)
        assert await (await accept_connection(bare.guest.link)).read() == b"1\n"
