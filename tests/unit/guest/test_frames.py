from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandkeeper_guest import frames

LIMIT = 4096
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
messages = st.tuples(
    st.integers(0, 255),
    st.integers(0, 2**32 - 1),
    st.dictionaries(st.text(), json_values, max_size=3),
    st.binary(),
)


def decode(data, cuts=(), limit=LIMIT):
    decoder, edges = frames.Decoder(limit), [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [frame for start, end in pairwise(edges) for frame in decoder.feed(data[start:end])]


@pytest.mark.parametrize(
    ("parts", "golden"),
    [
        ((frames.HELLO, 0, {"protocol": 1}), b'\x01\0\0\0\0\0\0\0\x0e\0\0\0\0{"protocol":1}'),
        ((frames.OPEN, 1, {"op": "é"}, b"in"), b'\x02\0\0\0\x01\0\0\0\x0f\0\0\0\x02{"op":"\\u00e9"}in'),
        ((frames.MESSAGE, 258, None, b"\xff"), b"\x03\0\0\x01\x02\0\0\0\0\0\0\0\x01\xff"),
        ((frames.END, 1), b"\x04\0\0\0\x01\0\0\0\0\0\0\0\0"),
        ((frames.ERROR, 1, {"reason": "X"}), b'\x05\0\0\0\x01\0\0\0\x0e\0\0\0\0{"reason":"X"}'),
        ((frames.CANCEL, 1), b"\x06\0\0\0\x01\0\0\0\0\0\0\0\0"),
        ((frames.CREDIT, 1, {"bytes": 9}), b'\x07\0\0\0\x01\0\0\0\x0b\0\0\0\0{"bytes":9}'),
    ],
)
def test_frames_keep_their_bytes(parts, golden):
    assert frames.encode(*parts) == golden


@given(st.lists(messages, max_size=4), st.lists(st.integers(0), max_size=6))
def test_frames_survive_any_cutting_of_the_stream(sent, cuts):
    received = decode(b"".join(frames.encode(*message) for message in sent), cuts, limit=1 << 20)
    assert [(frame.kind, frame.stream, frame.header(), frame.body) for frame in received] == sent


@given(
    st.lists(st.binary(max_size=40) | st.sampled_from([b"\0" * 3, b"\0" * 7, b"{}"])),
    st.lists(st.integers(0)),
)
def test_arbitrary_bytes_give_frames_or_a_protocol_error(pieces, cuts):
    data = b"".join(pieces)
    try:
        received = decode(data, cuts)
        assert all(isinstance(frame.header(), dict) for frame in received)
    except frames.ProtocolError:
        return
    assert sum(frame.size for frame in received) <= len(data)


def test_an_oversized_frame_is_refused_from_its_prefix_alone():
    with pytest.raises(frames.ProtocolError, match="over the limit"):
        decode(frames.encode(frames.MESSAGE, 1, None, bytes(LIMIT))[: frames.PREFIX_BYTES])


@pytest.mark.parametrize(
    "header",
    [
        b"[" * 200_000,
        b'{"a":' * 200_000,
        b"[]",
        b"{}x",
        b'{"a":NaN}',
        b'"\xff"',
        b'{"a":%s}' % (b"1" * 10_000),
    ],
    ids=["deep list", "deep object", "list", "trailing", "nan", "not utf-8", "huge number"],
)
def test_a_bad_header_is_a_protocol_error(header):
    with pytest.raises(frames.ProtocolError):
        frames.Frame(frames.MESSAGE, 1, header, b"").header()


@given(st.lists(st.integers(0, 2 * frames.WINDOW) | st.none(), max_size=30))
def test_a_sender_within_its_credit_is_never_refused_and_never_starved(steps):
    sender, receiver, unread = frames.Flow(), frames.Flow(), []

    def take():
        if credit := receiver.taken(unread.pop(0)):
            sender.credited(*decode(credit))

    for size in steps:
        if size is None and unread:
            take()
        elif size is not None and sender.may_send:
            data = frames.encode(frames.MESSAGE, 1, None, bytes(size))
            sender.sent(data)
            unread += decode(data, limit=len(data))
            receiver.received(unread[-1])
        assert sum(frame.size for frame in unread[:-1]) < frames.WINDOW
    while unread:
        take()
    assert sender.may_send


def test_a_narrow_receive_window_does_not_hold_back_sending():
    """A released server knows nothing of it, and returns credit only after a quarter of the usual window."""
    flow = frames.Flow()
    flow.receive_window = 8192
    flow.sent(bytes(frames.WINDOW // 4))
    assert flow.may_send
