"""An exchange with each kind of op: held with a real guest once, and with its recording ever after."""

import asyncio
from collections import defaultdict
from dataclasses import replace

from sandkeeper_guest import frames
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.link import cells
from sandkeeper_server.link.commands import CommandRequest, Commands, Sessions
from sandkeeper_server.link.files import Files, Query
from sandkeeper_server.link.guest import Guest, GuestConfig
from sandkeeper_server.spec import SandboxSpec
from tests.harness.waiting import PATIENCE

INSTANCE_ID = "1" * 32


async def converse(stream, release):
    """It has the ops that the guest of the set numbered `release` knows."""
    deadline = Deadline.after(PATIENCE)
    guest = await Guest.connect(stream, INSTANCE_ID, deadline)
    try:
        config = GuestConfig(
            sandbox_uid="2" * 32,
            instance_id=INSTANCE_ID,
            generation=1,
            spec=SandboxSpec(env={"A": "1"}),
            secret_env={},
            proxy=False,
            users=False,
        )
        await guest.configure(config, deadline)
        assert (await guest.wait_ready(deadline)).health.healthy
        await _commands(guest, deadline)
        await _files(Files(guest.link, "", deadline))
        assert "out 1" in [entry.line for entry in await guest.read_log(deadline)]
        notices = await guest.read_outbox(0, deadline)
        assert [notice.kind for notice in notices] == [
            "session_created",
            "command_finished",
            "session_deleted",
        ]
        await guest.acknowledge(notices[-1].position, deadline)
        if release >= 2:
            await _commands_of_the_second_release(guest, deadline)
            await _files_of_the_second_release(Files(guest.link, "", deadline))
        assert (await guest.check_health(deadline)).healthy
        assert (await guest.drain(None, deadline)).draining
        await guest.undrain(deadline)
        assert not (await guest.status(deadline)).draining
        assert (await guest.shutdown(1, deadline)).main_exit is None
    finally:
        await guest.close()


async def _commands(guest, deadline):
    sessions, commands = Sessions(guest.link, deadline), Commands(guest.link, deadline)
    assert (await sessions.create("work", "/tmp", {}, "")).cwd == "/tmp"
    script = CommandRequest(command_id="a", script=b"echo out $A; echo err >&2; (exit 3)")
    completion, stdout, stderr = await commands.execute(script)
    assert (completion.result.exit_code, stdout, stderr) == (3, b"out 1\n", b"err\n")
    with await commands.stream_execute(CommandRequest(command_id="b", argv=("echo", "hi")), 0) as output:
        assert [chunk.data async for chunk in output] == [b"hi\n"]
    await commands.start(CommandRequest(command_id="c", session_id="work", argv=("cat",), open_stdin=True))
    assert await commands.write_stdin("c", b"\xff", 0, True) == 1
    with await commands.stream("c", 0) as output:
        assert [chunk.data async for chunk in output] == [b"\xff"]
        assert (await output.result()).outcome == "EXITED"
    assert [record.id for record in (await commands.page("", 0, 10))[0]] == ["a", "b", "c"]
    assert (await commands.kill("c", 0)).result.exit_code == 0
    await sessions.delete("work")
    assert [record.id for record in (await sessions.page("", 10))[0]] == ["default"]


async def _files(files):
    with await files.write("dir/file", 0o600) as upload:
        await upload.send(b"bytes")
        upload.commit()
        assert (await upload.result()).size == 5
    with await files.read("dir/file", 1, None) as download:
        assert [chunk async for chunk in download] == [b"ytes"]
    assert (await files.move("dir/file", "dir/moved", overwrite=False)).path == "/workspace/dir/moved"
    await files.remove("dir", recursive=True)
    (refusal,) = await asyncio.gather(files.stat("dir", follow=False), return_exceptions=True)
    assert isinstance(refusal, SandkeeperError)
    assert refusal.reason.name == "FILE_NOT_FOUND"


async def _commands_of_the_second_release(guest, deadline):
    commands = Commands(guest.link, deadline)
    await commands.execute(CommandRequest(command_id="d", script=b"v=1"))
    own = CommandRequest(command_id="e", script=b"echo $v; v=2", own_shell=True)
    assert (await commands.execute(own))[1] == b"1\n"
    clean = CommandRequest(command_id="f", script=b"echo ${v-unset}", clean_env=True)
    with await commands.stream_execute(clean, 0, hold_back=True) as output:
        assert [chunk.data async for chunk in output] == [b"unset\n"]
    with await commands.stream("f", 0, passive=True) as output:
        assert [chunk.data async for chunk in output] == [b"unset\n"]
    with await commands.run_cell(CommandRequest(command_id="g", script=b"6 * 7"), 0) as output:
        assert [each.forms async for each, _ in cells.outputs(output, 0)] == [{"text/plain": b"42"}]
    site = ("python3", "-m", "http.server", "--bind", "127.0.0.1", "8000")
    assert (await commands.start(CommandRequest(command_id="h", argv=site, service=True))).service
    await commands.wait_for_port(8000, "", "h")
    await commands.kill("h", 0)
    await guest.save_shells(deadline)
    assert await guest.pack_history(deadline)


async def _files_of_the_second_release(files):
    assert (await files.write_whole("dir/file", None, b"one\n")).size == 4
    assert (await files.edit("dir/file", "edit", [("one", "two", False)]))[1] == 1
    query = Query(glob="", exclude=[], pattern="two", literal=True, ignore_case=False, limit=9)
    assert [match[1:] for match in (await files.search("dir", query)).matches] == [(1, "two")]
    listing = await replace(files, passive=True).list("", "", 9, depth=2)
    assert [entry.path for entry in listing.entries] == ["/workspace/dir", "/workspace/dir/file"]


class Recorder:
    def __init__(self, stream):
        self.sent = self.received = b""
        self._stream = stream
        self.close = stream.close

    async def read(self):
        self.received += (data := await self._stream.read())
        return data

    async def write(self, data):
        self.sent += data
        await self._stream.write(data)


class Replay:
    """Answers each request as the recorded guest did. `requests` and `expected` are by stream."""

    def __init__(self, sent, received):
        self.requests = {}
        self.expected = {frame.stream: frame for frame in _decoded(sent) if frame.kind == frames.OPEN}
        self._answers = defaultdict(list)
        for frame in _decoded(received):
            self._answers[frame.stream].append(frame)
        self._decoder = frames.Decoder(frames.MAX_FRAME_TO_GUEST)
        self._outgoing = asyncio.Queue()

    async def read(self):
        return await self._outgoing.get()

    async def write(self, data):
        for request in self._decoder.feed(data):
            if request.kind == frames.OPEN:
                self.requests[request.stream] = request
            for frame in self._answers.pop(request.stream, ()):
                self._outgoing.put_nowait(frames.encode(frame.kind, frame.stream, frame.header(), frame.body))

    async def close(self):
        pass


def _decoded(data):
    return frames.Decoder(frames.MAX_FRAME_TO_GUEST).feed(data)
