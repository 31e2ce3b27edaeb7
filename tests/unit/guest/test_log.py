import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandkeeper_guest.log import CAPACITY, Log
from sandkeeper_guest.runtime import loop
from sandkeeper_guest.storage import StateDirectory
from sandkeeper_server.link.reports import log_entries


class Reader:
    """Stands for the call of a server that reads the log."""

    def __init__(self):
        self.entries = []

    async def send(self, header, body=b""):
        self.after = header.after if header else self.after
        self.entries += log_entries(body, self.after)


def read(log, after=None, tail=None):
    reader = Reader()
    loop.run(log.send(reader, after, tail, follow=False))
    return reader.entries


def write(log, *chunks):
    writer = log.writer("main", "stdout")
    for chunk in chunks:
        writer.write(chunk)
    writer.close()
    log.save()


def lines(entries):
    return [entry.line for entry in entries]


@pytest.fixture
def state(tmp_path):
    return StateDirectory(str(tmp_path))


@given(st.lists(st.text("ab\n", max_size=8).map(str.encode), max_size=8), st.integers(0, 12))
def test_any_tail_and_any_cursor_give_the_right_lines(chunks, count):
    with tempfile.TemporaryDirectory() as directory:
        log = Log(StateDirectory(directory), 1)
        write(log, *chunks)
        whole = read(log)
        assert lines(whole) == b"".join(chunks).decode().splitlines()
        assert read(log, tail=count) == whole[max(0, len(whole) - count) :]
        for index, entry in enumerate(whole):
            assert read(log, after=entry.position) == whole[index + 1 :]


def test_a_very_long_line_arrives_in_pieces_of_whole_characters(state):
    log, line = Log(state, 1), "a" + "日本🙂" * 50_000
    write(log, line.encode())
    assert "".join(lines(read(log))) == line


def test_invalid_utf8_and_crlf_are_readable(state):
    log = Log(state, 1)
    write(log, b"a\xffb\r\nlast")
    assert lines(read(log)) == ["a\ufffdb", "last"]


@pytest.mark.parametrize("padding", [0, 65_530, 65_536, 131_068])
@pytest.mark.parametrize("cut", [1, 5, 10])
def test_a_secret_is_hidden_wherever_chunks_and_long_lines_are_cut(state, padding, cut):
    log, secret = Log(state, 1), b"s3cr3t-value"
    log.redactor.set_sandbox_secrets([secret.decode()])
    write(log, b"." * padding + secret[:cut], secret[cut:] + b"!")
    assert "".join(lines(read(log))) == "." * padding + "[redacted]!"


def test_multi_line_replaced_and_nested_secrets_are_hidden(state):
    log = Log(state, 1)
    log.redactor.set_sandbox_secrets(["old-token", ""])
    log.redactor.set_sandbox_secrets(["{\r\n  key-material\n}\n"])
    log.redactor.add(["old-token-extended"])
    write(log, b"old-token old-token-extended\n{\r\n  key-material\n}\n")
    assert lines(read(log)) == ["[redacted] [redacted]", "{", "  [redacted]", "}"]


def test_secrets_of_one_letter_do_not_break_the_log(state):
    log = Log(state, 1)
    log.redactor.set_sandbox_secrets("redact")
    write(log, b"ed" * 30_000 + b"\n")
    assert "".join(lines(read(log))) == "[redacted]" * 60_000


def test_a_flood_keeps_the_newest_lines_within_the_bound(state, tmp_path):
    log = Log(state, 1)
    for turn in range(40):
        write(log, b"%0999d\n" % turn * 300)
    assert (tmp_path / "log").stat().st_size <= 2 * CAPACITY
    kept = lines(read(Log(state, 2)))
    assert kept == lines(read(log))
    assert CAPACITY / 2 < 1000 * len(kept) <= CAPACITY
    assert int(kept[-1]) == 39


@pytest.mark.parametrize("damage", [b"\x03\0\0", b"\xff" * 50], ids=["torn", "garbage"])
def test_a_damaged_end_of_the_file_costs_no_earlier_or_later_line(state, tmp_path, damage):
    write(Log(state, 1), b"first\n")
    with (tmp_path / "log").open("ab") as file:
        file.write(damage)
    write(Log(state, 2), b"second\n")
    assert lines(read(Log(state, 3))) == ["first", "second"]
