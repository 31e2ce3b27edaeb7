"""The server's end of a link, against a guest that the test plays, and that often lies."""

import asyncio
import socket
import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandkeeper_guest import frames
from sandkeeper_guest.protocol.op import Op
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, Reason, SandkeeperError
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.link.link import Link
from sandkeeper_server.link.replies import GuestDraining, LinkLost, Message, Reply
from sandkeeper_server.link.stream import SocketStream

HELLO = frames.encode(frames.HELLO, 0, {"protocol": 1})


def soon():
    return Deadline.after(60)


def op(name):
    class Played(Op[None], name=name): ...

    return Played()


class PlayedGuest:
    async def start(self, greeting=HELLO):
        near, far = socket.socketpair()
        self.wire = await SocketStream.over(far)
        self._decoder, self._frames = frames.Decoder(frames.MAX_FRAME_TO_GUEST), []
        await self.wire.write(greeting)
        self.link = await Link.connect(await SocketStream.over(near), soon())
        assert (await self.hear()).kind == frames.HELLO
        return self

    async def say(self, *frame):
        with suppress(OSError):
            await self.wire.write(frames.encode(*frame))

    async def hear(self):
        while not self._frames:
            self._frames += self._decoder.feed(await self.wire.read())
        return self._frames.pop(0)

    async def refuse(self, **header):
        with self.link.open(op("op"), soon(), phase="exec") as stream:
            await self.say(frames.ERROR, (await self.hear()).stream, header)
            with pytest.raises(SandkeeperError) as caught:
                await stream.result()
        return caught.value

    async def close(self):
        await self.link.close()
        await self.wire.close()


@pytest.fixture
async def played():
    guest = await PlayedGuest().start()
    yield guest
    await guest.close()


@pytest.mark.parametrize(
    "greeting", [frames.encode(frames.HELLO, 0, {"protocol": 2}), b"HTTP/1.1 400 Bad\r\n"]
)
async def test_a_peer_that_speaks_something_else_is_refused(greeting):
    played = PlayedGuest()
    with pytest.raises(LinkLost, match="broke the protocol"):
        await played.start(greeting)
    await played.wire.close()


async def test_a_silent_guest_costs_the_deadline_and_gets_a_cancel(played):
    call = asyncio.create_task(played.link.call(op("op"), Deadline.after(1), phase="exec"))
    assert 0 < (await played.hear()).header()["budget"] <= 1
    with pytest.raises(DeadlineExceeded, match="exec"):
        await call
    assert (await played.hear()).kind == frames.CANCEL


async def test_a_request_that_is_closed_before_it_leaves_is_never_sent(played):
    played.link.open(op("abandoned"), soon()).close()
    with played.link.open(op("wanted"), soon()):
        assert (await played.hear()).header()["op"] == "wanted"


async def test_messages_come_before_the_failure_that_follows_them(played):
    with played.link.open(op("op"), soon()) as stream:
        await played.say(frames.MESSAGE, 1, None, b"partial")
        await played.wire.close()
        await played.link.wait_closed()
        assert (await stream.receive()).body == b"partial"
        with pytest.raises(LinkLost):
            await stream.receive()


async def test_an_unread_stream_holds_up_no_other(played):
    with played.link.open(op("slow"), soon()), played.link.open(op("quick"), soon()) as quick:
        await played.say(frames.MESSAGE, 1, None, bytes(frames.WINDOW))
        await played.say(frames.END, 2, {"answer": 42})
        assert (await quick.end()).header == {"answer": 42}


async def test_sending_stops_at_the_window_until_credit_comes(played):
    with played.link.open(op("op"), soon()) as stream:
        await stream.send(None, bytes(frames.WINDOW))
        blocked = asyncio.create_task(stream.send(None, b"more"))
        assert [(await played.hear()).kind for _ in range(2)] == [frames.OPEN, frames.MESSAGE]
        assert not blocked.done()
        await played.say(frames.CREDIT, 1, {"bytes": frames.WINDOW})
        assert (await played.hear()).body == b"more"


@pytest.mark.parametrize(
    "lies",
    [
        [(frames.MESSAGE, 1, None, bytes(frames.WINDOW))] * 2,
        [(frames.MESSAGE, 1)] * 5000,
        [(frames.CREDIT, 1, {"bytes": 1})],
        [(frames.CREDIT, 1, {"bytes": "all"})],
        [(frames.END, 1, None, bytes(frames.MAX_FRAME_FROM_GUEST))],
    ],
    ids=["past the window", "empty messages", "unearned credit", "malformed credit", "oversized"],
)
async def test_a_guest_that_breaks_the_rules_loses_its_link(played, lies):
    with played.link.open(op("op"), soon()):
        for lie in lies:
            await played.say(*lie)
        await played.link.wait_closed()
    with pytest.raises(LinkLost, match="broke the protocol"):
        played.link.open(op("op"), soon())


async def test_unknown_kinds_and_streams_are_ignored(played):
    with played.link.open(op("op"), soon()) as stream:
        for frame in ((99, 1), (frames.END, 7), (frames.OPEN, 1), (frames.END, 1, None, b"done")):
            await played.say(*frame)
        assert (await stream.end()).body == b"done"


async def test_a_guest_may_give_only_reasons_about_its_own_sandbox(played):
    assert (await played.refuse(reason="FILE_NOT_FOUND")).reason is Reason.FILE_NOT_FOUND
    assert isinstance(await played.refuse(reason="DRAINING"), GuestDraining)
    assert (await played.refuse(reason="DEADLINE_EXCEEDED")).phase == "exec"
    for reason in ("UNAUTHENTICATED", "SANDBOX_NOT_FOUND", "FILES_LOST", "__class__", ["list"], None):
        assert (await played.refuse(reason=reason)).reason is Reason.INTERNAL


async def test_an_error_from_a_guest_is_short_and_printable(played):
    error = await played.refuse(
        reason="INVALID_PATH",
        message="\x1b[2J\udcff" + "🙂" * 9000,
        metadata={str(n): "\n" * 900 for n in range(99)},
    )
    text = error.message + "".join(error.metadata.values())
    assert text.isprintable()
    assert len(text.encode()) < 2000


@pytest.mark.parametrize("header", [{}, {"name": "\udcff", "size": 1}, {"name": "", "size": float("inf")}])
def test_a_reply_that_protobuf_could_not_hold_is_refused(header):
    class Entry(Reply):
        name: str
        size: float

    with pytest.raises(LinkLost, match="malformed Entry"):
        Message(header, b"").parse(Entry)


_values = st.none() | st.integers() | st.text(max_size=4) | st.lists(st.none(), max_size=1)
_keys = st.sampled_from(["reason", "message", "metadata", "bytes", "after", "position", "health"])
_frames = st.builds(frames.encode, st.integers(1, 8), st.integers(1, 3), st.dictionaries(_keys, _values))
_nested = st.builds(
    frames.encode, st.just(frames.MESSAGE), st.integers(1, 3), st.none(), _frames | st.binary()
)


@settings(max_examples=200)
@given(st.lists(_frames | _nested | st.binary(), max_size=8))
def test_whatever_a_guest_sends_every_call_ends_with_an_answer_or_a_known_error(pieces):
    async def converse():
        played = await PlayedGuest().start()
        guest = Guest(played.link, "instance")
        calls = asyncio.gather(
            guest.status(soon()), guest.read_log(soon()), guest.read_outbox(0, soon()), return_exceptions=True
        )
        for _ in range(3):
            await played.hear()
        await played.wire.write(b"".join(pieces))
        await played.wire.close()
        outcomes = await calls
        await played.close()
        return outcomes

    assert all(isinstance(outcome, SandkeeperError | list) for outcome in asyncio.run(converse()))


_STATUS = (
    b'{"idle_seconds":1.5,"busy":false,"followers":0,"draining":false,"outbox_position":1099511627777,'
    b'"health":{"healthy":false,"detail":"gone","time":2.0},"clock":9.0,'
    b'"main_exit":{"exit_code":137,"signal":9,"detail":"gone","time":2.0}}'
)
_LOG_RECORD = b'{"source":"main","stream":"stdout","command_id":"","time":2.0,"position":1099511627780}'
_NOTICE = (
    b'{"kind":"session_created","time":2.0,"trace_id":"","instance_id":"i","data":{"session_id":"s"},'
    b'"position":1099511627777}'
)


async def test_what_the_first_guests_say_is_still_understood(played):
    def frame(kind, stream, header=b"", body=b""):
        return struct.pack(">BIII", kind, stream, len(header), len(body)) + header + body

    guest = Guest(played.link, "i")
    calls = asyncio.gather(guest.status(soon()), guest.read_log(soon()), guest.read_outbox(0, soon()))
    assert [(await played.hear()).header()["op"] for _ in range(3)] == [
        "guest.status",
        "log.read",
        "outbox.read",
    ]
    log = frame(3, 2, b'{"after":0}') + frame(3, 2, body=frame(3, 0, _LOG_RECORD, b"a\nb\n")) + frame(4, 2)
    await played.wire.write(frame(4, 1, _STATUS) + log + frame(3, 3, body=frame(3, 0, _NOTICE)) + frame(4, 3))
    status, entries, [notice] = await calls
    assert (status.idle_seconds, status.main_exit.signal) == (1.5, 9)
    assert [(entry.position, entry.line) for entry in entries] == [(1 << 40 | 2, "a"), (1 << 40 | 4, "b")]
    assert (notice.kind, notice.data) == ("session_created", {"session_id": "s"})
