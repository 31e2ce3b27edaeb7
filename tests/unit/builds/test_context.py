import asyncio
import io
import os
import stat
import tarfile
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandkeeper_guest.building import sources
from sandkeeper_guest.files.failures import FileFailure
from sandkeeper_server.builds.context import Context
from sandkeeper_server.builds.contexts import Contexts
from sandkeeper_server.builds.settings import BuildSettings
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.tasks import OwnedTasks
from tests.harness.layers import COSTLY_TARS
from tests.harness.refusals import refused
from tests.harness.waiting import PATIENCE, eventually


def tar(*entries):
    """Each is a name, and then content or the attributes of its header."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, what in entries:
            entry, content = tarfile.TarInfo(name), what if isinstance(what, bytes) else b""
            for attribute, value in ({"size": len(content)} if what is content else what).items():
                setattr(entry, attribute, value)
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": target}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("context") / "tar"

    def read(data):
        file.write_bytes(data)
        return Context.read(file)

    return read


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"not a tar" * 100,
        tar(("file", b"x" * 2000))[:1024],
        tar(("file", b"x"))[:1024],
        tar(("../up", b"")),
        tar(("/absolute", b"")),
        tar((".", b"")),
        tar(("link", link("/etc")), ("link/below", b"")),
        tar(("hard", link("../../etc/passwd", tarfile.LNKTYPE))),
        tar(("hard", link("later", tarfile.LNKTYPE))),
        tar(("device", {"type": tarfile.CHRTYPE})),
        tar(("both/file", b""), ("both", b"")),
        tar(("long" * 2000, b"")),
    ],
    ids=range(13),
)
def test_a_malformed_archive_is_refused(read, data):
    with refused("INVALID_ARCHIVE"):
        read(data)


@given(st.lists(st.tuples(st.integers(0, 2047), st.integers(0, 255)), max_size=4), st.booleans())
def test_a_damaged_archive_is_read_or_refused(read, changes, mend_checksums):
    data = bytearray(tar(("é" * 60, b"x"), ("b", link("c"))))
    for place, byte in changes:
        data[place] = byte
        if mend_checksums:
            start = place // 512 * 512
            data[start + 148 : start + 156] = b"%06o\0 " % tarfile.calc_chksums(data[start : start + 512])[0]
    try:
        assert len(read(bytes(data)).digest()) == 64
    except SandkeeperError as error:
        reason = error.reason.name
    else:
        reason = "INVALID_ARCHIVE"
    assert reason == "INVALID_ARCHIVE"


PATHS = st.lists(st.sampled_from(["a", "b", "l", "m", "..", ".", "", "etc", "*"]), min_size=1, max_size=5)


@given(PATHS, PATHS, PATHS)
def test_no_source_leads_out_of_the_context(read, first, second, source):
    entries = ("a/b", b"1"), ("l", link("/".join(first) or "/")), ("a/m", link("/".join(second) or "/"))
    context = read(tar(*entries))
    try:
        selected = list(sources.select(context, ["/".join(source)]))
    except FileFailure:
        selected = []
    assert {path for _, path in selected} <= {"", "/a", "/a/b", "/l", "/a/m"}
    assert all(context.kind(path) != stat.S_IFLNK for name, path in selected if name.count("/") == 1)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("*", ".c [x] a1 ab"), ("a?", "a1 ab"), ("a[^0-9]", "ab"), (r"\[x]*", "[x]"), ("z*", ""), ("*/*", "")],
)
def test_patterns_are_gos(read, pattern, names):
    context = read(tar(*((name, b"") for name in ("a1", "ab", ".c", "[x]"))))
    assert [path[1:] for _, path in sources.select(context, [pattern])] == names.split()


async def test_contexts_are_named_by_content_kept_apart_by_tenant_and_bounded(tmp_path):
    tasks = OwnedTasks()
    contexts = Contexts(tmp_path / "held", BuildSettings(build_context_max_size=10240), tasks)

    async def upload(content, **header):
        async def pieces():
            yield tar(("file", content), ("directory", {"type": tarfile.DIRTYPE} | header))

        return await contexts.upload("tenant", pieces())

    first = await upload(b"1")
    assert await upload(b"1", mtime=5, uid=6) == first != await upload(b"1", mode=0o700)
    with refused("BUILD_CONTEXT_NOT_FOUND"), contexts.using("other", first):
        pass
    with refused("LIMIT_EXCEEDED"):
        await upload(bytes(10240))
    with contexts.using("tenant", first):
        second, *_ = [await upload(b"%d" % number) for number in range(2, 8)]
    with (
        contexts.using("tenant", first),
        refused("BUILD_CONTEXT_NOT_FOUND"),
        contexts.using("tenant", second),
    ):
        pass
    await tasks.close()
    await contexts.close()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", COSTLY_TARS)
def test_headers_that_would_cost_without_bound_are_refused(read, name):
    with pytest.raises(SandkeeperError, match="the context is refused"):
        read(COSTLY_TARS[name])


async def test_an_upload_that_is_cancelled_while_its_file_is_being_made_leaves_none(tmp_path, monkeypatch):
    tasks, touch = OwnedTasks(), Path.touch
    contexts = Contexts(tmp_path / "held", BuildSettings(), tasks)
    begun, cancelled, made = threading.Event(), threading.Event(), threading.Event()

    def touch_late(*arguments):
        begun.set()
        cancelled.wait(PATIENCE)
        touch(*arguments)
        made.set()

    monkeypatch.setattr(Path, "touch", touch_late)
    upload = asyncio.create_task(contexts.upload("tenant", data=None))
    await eventually(begun.is_set)

    upload.cancel()
    await asyncio.wait([upload])
    await eventually(lambda: not tasks)
    cancelled.set()

    await eventually(made.is_set)
    await eventually(lambda: not os.listdir(tmp_path / "held"))
