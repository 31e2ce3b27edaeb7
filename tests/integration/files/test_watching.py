import pytest

from sandkeeper.v1 import file_service_pb2 as pb
from tests.harness.files import Files
from tests.harness.needs import needs_memory_limit
from tests.harness.server import fails_with

KINDS = {
    pb.FILE_CHANGE_KIND_CREATED: "+",
    pb.FILE_CHANGE_KIND_MODIFIED: "~",
    pb.FILE_CHANGE_KIND_REMOVED: "-",
}


@pytest.fixture
def watch(files):
    calls = []

    def begin(**fields):
        calls.append(files.call("WatchFiles", **fields))
        assert next(calls[-1]).HasField("ready")
        return map(spell, calls[-1])

    yield begin
    for call in calls:
        call.cancel()


def spell(response):
    if not response.HasField("change"):
        return response.WhichOneof("message")
    return KINDS[response.change.kind] + response.change.path.removeprefix("/workspace/")


def until(changes, last):
    return set(iter(changes.__next__, last))


def test_a_watch_follows_new_and_moved_directories(box, watch):
    deep, shallow = watch(recursive=True), watch()
    box.output("mkdir -p a/b/c; : >a/b/c/file; mkdir one")
    assert until(deep, "+one") == {"+a", "+a/b", "+a/b/c", "+a/b/c/file"}
    box.output("mkdir new; mv a new/z; mkdir two")
    assert until(deep, "+two") >= {"-a", "+new/z", "+new/z/b/c/file"}
    box.output("echo more >>new/z/b/c/file; mv new/z/b /tmp/away; touch /tmp/away/unseen; mkdir three")
    assert until(deep, "+three") == {"~new/z/b/c/file", "-new/z/b"}
    assert until(shallow, "+three") == {"+a", "+one", "+new", "-a", "+two"}


def test_an_atomic_write_shows_only_its_file(files, watch):
    files.write("file", b"old")
    changes = watch()
    files.edit("file", ("old", "new"))
    files.make_directory("end")
    assert until(changes, "+end") == {"+file"}


def test_a_watch_ends_with_its_directory_or_a_stop(box, files, watch):
    files.make_directory("brief")
    brief, lasting = watch(path="brief"), watch(path="/tmp")
    files.remove("brief")
    assert list(brief) == ["-brief"]
    box.call("StopSandbox")
    with fails_with("INTERRUPTED"):
        list(lasting)


@needs_memory_limit
def test_watches_are_limited_and_do_not_keep_a_sandbox_awake(server):
    box = server.create(resources={"memory_bytes": 32 << 20})
    try:
        watches = [Files(box).call("WatchFiles") for _ in range(2)]
        assert all(next(watch).HasField("ready") for watch in watches)
        with fails_with("SANDBOX_BUSY"):
            next(Files(box).call("WatchFiles"))
        box.call("UpdateSandbox", idle_timeout={"nanos": 100_000_000})
        with fails_with("INTERRUPTED"):
            list(watches[0])
    finally:
        box.destroy()


def test_only_a_directory_is_watched(files, watch):
    files.write("file")
    for path, reason in (("file", "NOT_DIRECTORY"), ("absent", "FILE_NOT_FOUND")):
        with fails_with(reason):
            watch(path=path)


def test_every_provider_watches_edits_searches_and_lists(any_box):
    files = Files(any_box)
    files.write("a/file", b"old\n")
    call = files.call("WatchFiles", recursive=True)
    assert next(call).HasField("ready")
    files.edit("a/file", ("old", "new"))
    assert spell(next(call)) == "+a/file"
    call.cancel()
    assert files.search(pattern="n.w") == [("a/file", 1, "new")]
    assert files.names(depth=2, page_size=1) == ["a", "file"]
