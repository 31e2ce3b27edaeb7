import io
import os
import random
import tarfile

import pytest

from sandkeeper import Edit, FileChange, errors


def test_a_file_larger_than_a_message_goes_both_ways(box, tmp_path):
    data = random.Random(0).randbytes(5_000_001)
    (tmp_path / "up").write_bytes(data)
    (tmp_path / "up").chmod(0o755)
    sent, received = [], []
    box.files.upload(tmp_path / "up", "deep/tool", on_progress=sent.append)
    box.files.download("deep/tool", tmp_path / "new/down", on_progress=received.append)
    assert (tmp_path / "new/down").read_bytes() == data
    assert os.access(tmp_path / "new/down", os.X_OK)
    assert sent[-1] == received[-1] == len(data)
    assert box.files.read_bytes("deep/tool", offset=10, length=3) == data[10:13]
    assert box.files.read_bytes("deep/tool", length=0) == b""


@pytest.mark.parametrize("text", ["", "x" * 16384, "x" * 16385, "é" * 8193], ids=len)
def test_a_write_is_the_same_on_either_side_of_one_message(box, text):
    sent = []
    assert box.files.write("file", text, on_progress=sent.append).size == len(text.encode())
    assert box.files.read_text("file") == text
    assert sent == ([len(text.encode())] if text else [])


def test_files_are_written_listed_moved_and_removed(box):
    assert box.files.write("a/é.txt", "x\r\n", mode=0o600).mode == 0o600
    box.files.mkdir("a/sub")
    box.files.move("a/é.txt", "a/b.txt")
    assert [(entry.name, entry.type) for entry in box.files.list("a")] == [
        ("b.txt", "file"),
        ("sub", "directory"),
    ]
    assert box.files.read_text("a/b.txt") == "x\r\n"
    box.files.remove("a", recursive=True)
    assert not box.files.exists("a")


def test_file_errors_are_also_the_built_in_ones(box):
    with pytest.raises(FileNotFoundError, match="absent") as caught:
        box.files.read_text("absent")
    assert isinstance(caught.value, errors.NotFoundError)
    with pytest.raises(IsADirectoryError):
        box.files.write("/tmp", bytes(8_000_000))


def test_a_source_that_fails_changes_nothing(box):
    def broken():
        yield b"half"
        raise KeyError("source")

    box.files.write("report", "old")
    with pytest.raises(KeyError, match="source"):
        box.files.write("report", broken())
    assert box.files.read_text("report") == "old"


def test_a_directory_goes_both_ways_with_its_links_and_odd_names(box, tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    (tmp_path / "project/empty").mkdir(parents=True)
    (tmp_path / "project" / odd).write_text("latin")
    (tmp_path / "project/python").symlink_to("/usr/bin/python3")
    box.files.upload(tmp_path / "project", "copy")
    assert box.files.read_text(f"copy/{odd}") == "latin"
    box.files.download("copy", tmp_path / "back")
    assert sorted(os.listdir(tmp_path / "back")) == [odd, "empty", "python"]
    assert os.readlink(tmp_path / "back/python") == "/usr/bin/python3"
    with tarfile.open(fileobj=io.BytesIO(b"".join(box.files.download_archive("copy")))) as tar:
        assert sorted(tar.getnames()) == [odd, "empty", "python"]


def test_a_link_planted_by_one_download_does_not_lead_the_next_outside(box, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    box.exec(f"mkdir out; ln -s {outside} out/link").check()
    box.files.download("out", tmp_path / "target")
    box.exec("rm out/link; mkdir out/link; echo evil > out/link/file").check()
    box.files.download("out", tmp_path / "target")
    assert os.listdir(outside) == []
    assert (tmp_path / "target/link/file").read_text() == "evil\n"


@pytest.mark.parametrize("kind", [str, lambda path: path, lambda path: path.read_bytes().decode()])
def test_an_archive_may_be_given_by_its_path(box, tmp_path, kind):
    (tmp_path / "a").write_text("inside")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(tmp_path / "a", "a")
    assert box.files.upload_archive(kind(tmp_path / "a.tar"), "out") == 1
    assert box.files.read_text("out/a") == "inside"
    with pytest.raises(FileNotFoundError, match=r"absent\.tar"):
        box.files.upload_archive(str(tmp_path / "absent.tar"))


def test_read_only_directories_can_be_uploaded_again_and_stay_read_only(box):
    def upload(text, *more):
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
            for name, mode in (("cache", 0o555), ("cache/deep", 0o400)):
                directory = tarfile.TarInfo(name)
                directory.type, directory.mode = tarfile.DIRTYPE, mode
                tar.addfile(directory)
            for name in ("cache/a", "cache/deep/a", *more):
                file = tarfile.TarInfo(name)
                file.size, file.mode = len(text), 0o444
                tar.addfile(file, io.BytesIO(text))
        box.files.upload_archive(data.getvalue())

    upload(b"first")
    upload(b"second")
    assert box.files.read_text("cache/a") == "second"
    with pytest.raises(errors.NotDirectoryError):
        upload(b"third", "cache/a/below-a-file")
    assert [box.files.stat(name).mode for name in ("cache", "cache/deep")] == [0o555, 0o400]


def test_files_are_edited_searched_and_watched(box):
    box.files.write("tools/src/a.txt", "one two two")
    with box.files.watch("tools", recursive=True) as changes:
        assert box.files.edit("tools/src/a.txt", "one", "1").replacements == 1
        assert next(changes) == FileChange("/workspace/tools/src/a.txt", "created")
    assert box.files.edit("tools/src/a.txt", [Edit("two", "2", replace_all=True)]).file.size == 5
    with pytest.raises(errors.EditAmbiguousError):
        box.files.edit("tools/src/a.txt", "2", "")
    with pytest.raises(TypeError, match="new_text"):
        box.files.edit("tools/src/a.txt", "1")
    with pytest.raises(TypeError, match="must be an Edit, not tuple"):
        box.files.edit("tools/src/a.txt", [("1", "2")])
    assert [match.line for match in box.files.search("2$", "tools", exclude=".git").matches] == ["1 2 2"]
    assert [entry.name for entry in box.files.list("tools", depth=2)] == ["src", "a.txt"]
    assert [entry.name for entry in box.files.list("tools", depth=2, max_results=1)] == ["src"]
