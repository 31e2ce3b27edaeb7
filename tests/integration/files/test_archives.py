import io
import random
import tarfile

import pytest

from tests.harness.files import Files, directory, entry, hard_link, symlink, tar
from tests.harness.layers import COSTLY_TARS
from tests.harness.server import fails_with

DESCRIBE = (
    "find . -mindepth 1 -printf '%p %y %m %l %Ts\\n' | sort; find . -type f | sort | xargs -d '\\n' cat"
)


def test_a_downloaded_tree_uploads_to_the_same_tree(any_box):
    files = Files(any_box)
    any_box.output(
        r"mkdir -p from/{empty,frozen}; cd from; echo x >run; chmod 755 run; ln -s /usr/bin/env link;"
        r"echo y >frozen/$'\xff日本'; chmod 555 frozen; mkfifo fifo; touch -h -d @1000000000 *; cd .."
    )
    assert files.upload("to", files.download("from")) == 6
    assert any_box.output(DESCRIBE, cwd="to") == any_box.output(DESCRIBE, cwd="from")


def test_archives_pass_to_and_from_gnu_tar(box, files):
    box.output("mkdir from out; cd from; echo x >$(printf 'n%.0s' {1..200}); echo y >a; ln a b; cd ..")
    box.output("truncate -s 100k from/sparse; tar -C from -Sczf made.tgz .")
    files.upload("to", files.read("made.tgz"))
    files.write("got.tar", files.download("to"))
    assert box.output("tar -C out -xf got.tar && diff -r from out && stat -c %h to/a") == "2\n"


def test_a_single_file_is_downloaded_under_its_name(files):
    files.write("dir/file", b"content")
    with tarfile.open(fileobj=io.BytesIO(files.download("dir/file"))) as archive:
        assert [(m.name, archive.extractfile(m).read()) for m in archive] == [("file", b"content")]


def test_a_compressed_archive_is_unpacked(any_box):
    for compression in ("gz", "bz2", "xz"):
        Files(any_box).upload("", tar(entry("file", compression.encode()), compression=compression))
        assert Files(any_box).read("file") == compression.encode()


def test_an_upload_merges_and_drops_special_bits(box, files):
    box.output("mkdir -p to/real; chmod 700 to; echo old | tee to/kept to/replaced; ln -s real to/link")
    files.upload("to", tar(directory("."), entry("replaced", b"new", mode=0o4755), entry("link/file", b"!")))
    assert box.output("cd to; stat -c %a . replaced; cat kept replaced real/file") == "700\n755\nold\nnew!"


def test_no_entry_writes_outside_the_target(box, files):
    box.output("mkdir outside to; echo safe >outside/file; ln -s ../outside to/planted")
    for entries in [
        [entry("../outside/file", b"evil")],
        [entry("a/../../outside/file", b"evil")],
        [entry("/workspace/outside/file", b"evil")],
        [entry("planted/file", b"evil")],
        [directory("planted/new")],
        [directory("planted", mode=0)],
        [symlink("absolute", "/workspace/outside"), entry("absolute/file", b"evil")],
        [symlink("here", "."), symlink("up", "here/.."), entry("up/outside/file", b"evil")],
        [symlink("dangling", "../outside/new"), entry("dangling/file", b"evil")],
        [hard_link("hard", "../outside/file")],
        [hard_link("hard", "/workspace/outside/file")],
        [hard_link("hard", "planted/file")],
        [entry("device", type=tarfile.CHRTYPE)],
    ]:
        with fails_with("INVALID_ARCHIVE"):
            files.upload("to", tar(*entries))
    link = symlink("link", "../outside/file")
    files.upload("to", tar(link, hard_link("hard", "link"), entry("link", b"a"), entry("hard", b"b")))
    assert box.output("ls -A outside; stat -c %h outside/file; cat outside/file to/{link,hard}") == (
        "file\n1\nsafe\nab"
    )


def test_a_malformed_or_unfinished_upload_changes_nothing(files):
    first, second = entry("first", b"1"), entry("second", random.Random(0).randbytes(5000))
    whole, zipped = tar(first, second), tar(first, second, compression="gz")
    for broken in [
        b"",
        b"this is no archive" * 100,
        whole[:1024],
        whole[:1100],
        whole[:3000],
        whole[:1024] + b"x" * 512 + whole[1536:],
        zipped[:-20],
        zipped[:-8] + bytes(8),
        tar(first, entry("../second")),
        tar(first, entry("d/" * 2048 + "second")),
        tar(first, entry("second", pax_headers={"comment": "x" * (2 << 20)})),
        tar(first, entry("second", pax_headers={"mtime": "nan"})),
        *COSTLY_TARS.values(),
    ]:
        with fails_with("INVALID_ARCHIVE"):
            files.upload("to", broken)
    with fails_with("INVALID_ARGUMENT"):
        files.upload("to", whole, commit=False)
    assert files.names() == []


@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_a_sparse_file_keeps_its_holes(box, files, form):
    box.output("printf a >holes; truncate -s 8M holes; printf b >>holes; truncate -s 16M holes")
    box.output(f"tar --sparse --format={form} -cf holes.tar holes")
    files.upload("to", files.read("holes.tar"))
    assert int(box.output("cmp holes to/holes && du -k to/holes").split()[0]) < 1024


def test_a_file_never_replaces_a_directory_or_the_reverse(files):
    files.write("dir/file", b"kept")
    with fails_with("IS_DIRECTORY"):
        files.upload("", tar(entry("dir")))
    with fails_with("NOT_DIRECTORY"):
        files.upload("", tar(directory("dir/file")))
    with fails_with("NOT_DIRECTORY"):
        files.upload("dir/file", tar(entry("any")))
    assert (files.names(), files.read("dir/file")) == (["dir"], b"kept")


def test_a_download_fails_rather_than_leave_out_an_unreadable_file(box, files):
    box.output("touch secret; chmod 0 secret")
    with fails_with("FILE_PERMISSION_DENIED") as failure:
        files.download("")
    assert "/workspace/secret" in failure.message
