import io
import os
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandkeeper.archives.packing import pack
from sandkeeper.archives.staging import StagedFile
from sandkeeper.archives.unpacking import unpack
from sandkeeper.errors import InvalidArchiveError
from tests.harness.layers import COSTLY_TARS


def archive(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, kind, link in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.mode = kind, link, 0o4755
            info.size = 4 if info.isreg() else 0
            tar.addfile(info, io.BytesIO(b"evil"))
    return io.BytesIO(buffer.getvalue())


def describe(directory):
    def contents(path):
        return os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()

    paths = [Path(parent, name) for parent, folders, files in os.walk(directory) for name in folders + files]
    return {
        str(path.relative_to(directory)): (
            contents(path),
            path.lstat().st_mode & 0o7700,
            path.lstat().st_nlink,
        )
        for path in paths
    }


def test_a_directory_survives_packing_and_unpacking(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    (source / "empty").mkdir(parents=True)
    target.mkdir()
    (source / ("long" * 60)).write_bytes(os.urandom(700_001))
    (source / os.fsdecode(b"caf\xe9")).touch(0o700)
    (source / "python").symlink_to("/usr/bin/python3")
    unpack(io.BytesIO(b"".join(pack(source))), target)
    assert describe(target) == describe(source)


NAMES = st.sampled_from(
    ["a", "b", "a/b", "a/victim", "b/victim", "a/new", "../outside/victim", "OUTSIDE/new", "."]
)
LINKS = st.sampled_from(
    ["OUTSIDE", "OUTSIDE/victim", "../outside", "../outside/victim", "a", "a/victim", ".."]
)
KINDS = st.sampled_from([tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE])


@given(st.lists(st.tuples(NAMES, KINDS, LINKS), max_size=4), st.sampled_from(["OUTSIDE", "OUTSIDE/victim"]))
def test_no_archive_changes_anything_outside_its_target(members, planted):
    with tempfile.TemporaryDirectory() as scratch:
        outside, target = Path(scratch, "outside"), Path(scratch, "target")
        outside.mkdir()
        target.mkdir()
        (outside / "victim").write_text("mine")
        (target / "a").symlink_to(planted.replace("OUTSIDE", str(outside)))
        before = describe(outside)
        placed = [
            (name.replace("OUTSIDE", str(outside)), kind, link.replace("OUTSIDE", str(outside)))
            for name, kind, link in members
        ]
        with suppress(InvalidArchiveError, OSError):
            unpack(archive(*placed), target)
        assert describe(outside) == before
        assert sorted(os.listdir(scratch)) == ["outside", "target"]


def test_an_entry_below_a_symlink_is_refused_by_name(tmp_path):
    with pytest.raises(InvalidArchiveError, match="link/file"):
        unpack(archive(("link", tarfile.SYMTYPE, "."), ("link/file", tarfile.REGTYPE, "")), tmp_path)


@pytest.mark.parametrize("name", COSTLY_TARS)
def test_headers_that_would_cost_without_bound_are_refused(tmp_path, name):
    (tmp_path / "download").write_bytes(COSTLY_TARS[name])
    with (tmp_path / "download").open("rb") as file, pytest.raises(InvalidArchiveError, match="malformed"):
        unpack(file, tmp_path)


@pytest.mark.parametrize("damaged", [b"x" * 512, b"x" * 100], ids=["garbled", "cut short"])
def test_a_damaged_header_is_not_taken_for_the_end(tmp_path, damaged):
    with pytest.raises(InvalidArchiveError, match=r"malformed.*at byte 512"):
        unpack(io.BytesIO(tarfile.TarInfo("first").tobuf() + damaged), tmp_path)


def test_set_id_bits_and_devices_are_dropped(tmp_path):
    unpack(archive(("tool", tarfile.REGTYPE, ""), ("disk", tarfile.BLKTYPE, "")), tmp_path)
    assert describe(tmp_path) == {"tool": (b"evil", 0o700, 1)}


def test_a_download_that_breaks_leaves_the_old_file(tmp_path):
    (tmp_path / "report").write_text("old")
    staged = StagedFile(tmp_path / "report", 0o644)
    staged.open()
    staged.file.write(b"half")
    staged.close()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"report": "old"}
