import errno
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandkeeper_guest.commands.spool import STDOUT, Ring, Space, Spool

writes = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 40_000)), max_size=25)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return str(tmp_path_factory.mktemp("spools"))


def fill(spool, writes):
    """Returns each byte, and its stream, by offset."""
    data, streams = b"", b""
    for stream, size in writes:
        chunk = (bytes(range(251)) * 170)[len(data) % 251 :][:size]
        spool.append(stream, chunk)
        data, streams = data + chunk, streams + bytes([stream]) * size
    return data, streams


def assert_whole_from_first_offset(spool, data, streams):
    first = offset = spool.first_offset()
    while offset < len(data):
        stream, chunk = spool.read(offset, 30_000)
        end = offset + len(chunk)
        assert (chunk, {stream}) == (data[offset:end], set(streams[offset:end]))
        offset = end
    assert first == 0 or spool.read(first - 1, 1) is None


@given(writes, st.integers(16, 150_000))
def test_a_spool_has_the_end_of_each_stream_in_order(directory, writes, capacity):
    spool = Spool(capacity, directory)
    data, streams = fill(spool, writes)
    assert_whole_from_first_offset(spool, data, streams)
    for number, ring in enumerate(spool.streams):
        written = bytes(byte for byte, stream in zip(data, streams, strict=True) if stream == number)
        assert ring.tail(capacity) == written[-capacity:]
    spool.close()
    assert os.listdir(directory) == []


@given(writes, st.integers(0, 50_000))
def test_a_saved_spool_keeps_its_offsets(writes, size):
    spool = Spool(1 << 20, None)
    data, streams = fill(spool, writes)
    loaded = Spool.load(*spool.save(size))
    assert loaded.total == len(data)
    assert loaded.streams[STDOUT].tail(size) == spool.streams[STDOUT].tail(size)
    assert_whole_from_first_offset(loaded, data, streams)


def test_a_ring_goes_on_in_memory_when_the_disk_fills(directory, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    ring = Ring(1 << 30, directory)
    ring.append(b"a" * 100_000)
    monkeypatch.setattr(os, "pwrite", full)
    ring.append(b"b")
    assert ring.read(0, ring.total) == b"a" * 100_000 + b"b"
    ring.append(bytes(10 << 20))
    assert ring.total - ring.first == 4 << 20


def test_rings_stop_growing_when_their_shared_space_is_used_up(tmp_path):
    mib, space = 1 << 20, Space(6 << 20)
    first, second = (Ring(64 * mib, str(tmp_path), space=space) for _ in range(2))
    for ring in (first, second):
        for n in range(9):
            ring.append(bytes([n]) * mib)
    assert first.tail(64 * mib) == b"".join(bytes([n]) * mib for n in range(3, 9))
    assert second.tail(64 * mib) == b"".join(bytes([n]) * mib for n in range(5, 9))
    first.close()
    second.close()
    assert space.free == 6 * mib
