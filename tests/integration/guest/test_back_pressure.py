import asyncio
import os

import pytest

from sandkeeper_guest.protocol.limits import MAX_PENDING_NOTICES
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded
from sandkeeper_server.link.commands import CommandRequest, Commands, Sessions
from sandkeeper_server.link.tunnels import connect_to_port
from tests.harness.bare_guest import PYTHON, BareGuest
from tests.harness.waiting import PATIENCE

ECHO = """
import socket
connection = socket.create_server(("127.0.0.1", 8000)).accept()[0]
while data := connection.recv(1 << 16):
    connection.sendall(data)
"""


async def test_work_waits_while_its_notice_cannot_be_kept(tmp_path):
    async with BareGuest(tmp_path) as bare:
        guest, deadline = bare.guest, Deadline.after(PATIENCE)
        sessions = Sessions(guest.link, deadline)
        for _ in range(MAX_PENDING_NOTICES // 2):
            await sessions.create("s", "", {}, "")
            await sessions.delete("s")
        true = CommandRequest(command_id="c", argv=("true",))
        with pytest.raises(DeadlineExceeded):
            await Sessions(guest.link, Deadline.after(0.1)).create("late", "", {}, "")
        with pytest.raises(DeadlineExceeded):
            await Commands(guest.link, Deadline.after(0.1)).start(true)
        assert (await Commands(guest.link, deadline).execute(true))[0].result.exit_code == 0

        waiting = asyncio.ensure_future(sessions.create("waited", "", {}, ""))
        notices = await guest.read_outbox(0, deadline)
        assert (len(notices), waiting.done()) == (MAX_PENDING_NOTICES, False)
        await guest.acknowledge(notices[-1].position, deadline)
        await waiting
        assert [notice.data for notice in await guest.read_outbox(0, deadline)] == [{"session_id": "waited"}]
        assert (bare.state / "outbox").stat().st_size < 1024


async def test_a_tunnel_carries_everything_through_the_window_of_a_small_sandbox(tmp_path):
    bare = BareGuest(tmp_path, main_command=(PYTHON, "-c", ECHO), port=8000)
    bare._options["memory_bytes"] = 32 << 20
    async with bare:
        tunnel = await connect_to_port(bare.guest.link, 8000, Deadline.after(PATIENCE), keep_awake=False)
        sent, pieces = os.urandom(2 << 20), []
        writing = asyncio.ensure_future(tunnel.write(sent))
        while sum(map(len, pieces)) < len(sent):
            pieces.append(await tunnel.read())
        await writing
        assert b"".join(pieces) == sent
        assert max(map(len, pieces)) <= 8 << 10
