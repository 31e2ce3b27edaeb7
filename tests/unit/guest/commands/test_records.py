import errno
import os

import pytest

from sandkeeper_guest.commands.records import Records
from sandkeeper_guest.protocol.limits import KEPT_COMMANDS
from sandkeeper_guest.storage import StateDirectory


@pytest.fixture
def storage(tmp_path):
    storage = StateDirectory(str(tmp_path))
    storage.claim("uid")
    return storage


def record(number):
    return {"id": f"c{number}", "number": number, "session_id": "default", "result": {}}


def test_the_file_stays_bounded_and_keeps_the_last_records(storage, tmp_path):
    records, count = Records(storage), 10 * KEPT_COMMANDS
    for number in range(count):
        records.put(record(number), b"%d" % number)
        records.trim({"c0"}, 1)
    assert (tmp_path / "commands").stat().st_size < 500_000
    records.save()
    loaded = Records(storage)
    assert list(loaded.entries) == ["c0", *(f"c{n}" for n in range(count - KEPT_COMMANDS, count))]
    assert loaded.get("c9500") == (record(9500), b"9500")


def test_a_torn_last_entry_costs_only_itself(storage, tmp_path):
    records = Records(storage)
    records.put(record(1))
    records.put(record(2), bytes(1000))
    os.truncate(tmp_path / "commands", (tmp_path / "commands").stat().st_size - 10)
    Records(storage).put(record(3))
    assert list(Records(storage).entries) == ["c1", "c3"]


def test_a_record_that_the_disk_refused_is_served_and_saved_later(storage, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    records = Records(storage)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        records.put(record(1), b"out")
    assert records.get("c1") == (record(1), b"out")
    records.save()
    assert Records(storage).get("c1") == (record(1), b"out")


def test_what_a_full_disk_took_of_an_entry_costs_no_other(storage, monkeypatch):
    records, write = Records(storage), os.pwrite
    records.put(record(1))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", lambda fd, data, position: write(fd, data[:500], position))
        records.put(record(2), b"x" * 1000)
    records.put(record(3))
    assert list(Records(storage).entries) == ["c1", "c3"]
