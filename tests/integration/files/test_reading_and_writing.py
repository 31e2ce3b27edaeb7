import hashlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from sandkeeper.v1 import file_service_pb2 as pb
from tests.harness.files import Files
from tests.harness.server import fails_with, failure_of
from tests.harness.waiting import PATIENCE, wait_for

# With no child process, which would come and go in the count.
COUNT_PROCESSES = "all=(/proc/[0-9]*); echo ${#all[@]}"


def test_files_come_back_byte_for_byte(any_box):
    files = Files(any_box)
    for size in (0, (128 << 10) + 1, (4 << 20) + 1, 50 << 20):
        content = random.Random(size).randbytes(size)
        assert files.write("deep/er/file", content).size == size
        assert files.read("deep/er/file") == content
    assert any_box.output("sha256sum <deep/er/file").split()[0] == hashlib.sha256(content).hexdigest()


def test_an_error_under_a_tilde_says_that_it_is_not_the_home(box):
    files = Files(box)
    assert files.write("~/x").path == "/workspace/~/x"
    for failing in (
        lambda: files.read("~/missing"),
        lambda: files.names("~/missing"),
        lambda: files.move("~/missing", "y"),
    ):
        with fails_with("FILE_NOT_FOUND") as failure:
            failing()
        assert "'~' is not expanded" in failure.message
    with fails_with("FILE_NOT_FOUND") as failure:
        files.read("a/~/missing")
    assert "expanded" not in failure.message
    for command in ({"script": "true", "cwd": "~/missing"}, {"argv": ["~/missing"]}):
        assert "'~' is not expanded" in box.exec(**command).result.start_error


def test_odd_names_are_written_listed_and_read_as_given(any_box):
    files = Files(any_box)
    names = ["日本🙂", "-rf", "a b%20#'", "new\nline", "$(touch x)", "*", "~", " ", "back\\slash", "é" * 127]
    for name in names:
        assert files.write(f"odd/{name}", name.encode()).name == name
    assert files.names("odd") == sorted(names)
    assert [files.read(f"odd/{name}").decode() for name in names] == names


def test_a_listed_name_that_is_not_utf8_can_be_used(box, files):
    box.output(r"printf latin >$'caf\xe9'; ln -s $'caf\xe9' link")
    listed, link = files.entries()
    assert listed.name == link.symlink_target == "caf\ufffdE9"
    assert files.read(listed.path) == b"latin"
    files.move(listed.name, "\ufffdFF")
    assert box.output(r"cat $'\xff'") == "latin"


def test_a_range_is_read(files):
    files.write("digits", b"0123456789")
    ranges = {(3, 4): b"3456", (8, 0): b"89", (8, 99): b"89", (10, 0): b"", (2**63 - 1, 2**63 - 1): b""}
    assert {r: files.read("digits", offset=r[0], length=r[1]) for r in ranges} == ranges


def test_relative_paths_begin_at_the_workdir_wherever_the_shell_is(server):
    box = server.create(workdir="/tmp")
    box.output("cd /")
    assert Files(box).write("./here").path == "/tmp/here"
    box.destroy()


def test_a_write_keeps_mode_symlinks_and_hard_links(box, files):
    box.output("echo old >script; chmod 750 script; ln -s script link; ln -s made/later dangling")
    box.output("echo a longer old text >one; ln one two")
    for path in ("link", "dangling", "one"):
        files.write(path, b"new")
    assert box.output("stat -c %a script; readlink link dangling; cat script made/later two") == (
        "750\nscript\nmade/later\nnewnewnew"
    )


def test_a_mode_is_exact_and_otherwise_644(files):
    assert files.write("plain").mode == 0o644
    assert files.write("open", mode=0o777).mode == 0o777
    assert files.write("plain", mode=0o400).mode == 0o400


def test_a_writable_file_in_a_read_only_directory_is_written(box, files):
    box.output("mkdir locked; echo a longer old text >locked/file; chmod 555 locked")
    files.write("locked/file", b"new")
    assert files.read("locked/file") == b"new"


def test_a_reader_that_has_the_old_file_open_never_sees_a_mix(box, files):
    box.output("echo old >file; exec 7<file")
    files.write("file", b"new\n")
    assert box.output("cat - file <&7") == "old\nnew\n"


def test_without_the_commit_nothing_changes(box, files):
    files.write("kept", b"old")
    for path in ("kept", "new/parents/file"):
        with fails_with("INVALID_ARGUMENT") as failure:
            files.write(path, bytes(1 << 20), commit=False)
        assert "commit" in failure.message
    assert box.output("ls -A; cat kept") == "kept\nold"


def test_a_cancelled_write_is_never_seen_and_leaves_no_process(box, files):
    box.output("printf old > kept")
    before = box.output(COUNT_PROCESSES)
    sent, release = threading.Event(), threading.Event()

    def content():
        yield from [bytes(1 << 20)] * 32
        sent.set()
        release.wait(PATIENCE)

    call = files.send("WriteFile", {"path": "kept"}, content())
    assert sent.wait(PATIENCE)
    assert box.output("ls -A; cat kept") == "kept\nold"
    call.cancel()
    release.set()
    wait_for(lambda: box.output(COUNT_PROCESSES) == before)
    assert box.output("ls -A; cat kept") == "kept\nold"


def test_a_small_file_is_written_in_one_message(any_box):
    def write(*requests):
        return any_box.server.files.WriteFile(iter(requests), timeout=PATIENCE).file

    def whole(size):
        return pb.WriteFileRequest(whole={"header": header, "data": b"x" * size})

    header = {"sandbox_id": any_box.id, "path": "new/file", "mode": 0o600}
    for size in (0, 16 << 10):
        written = write(whole(size))
        assert (written.size, written.mode) == (size, 0o600)
    with fails_with("LIMIT_EXCEEDED"):
        write(whole((16 << 10) + 1))
    with fails_with("INVALID_ARGUMENT"):
        write(pb.WriteFileRequest(header=header), whole(1), pb.WriteFileRequest(commit={}))
    assert Files(any_box).read("new/file") == b"x" * (16 << 10)


def test_of_concurrent_writes_one_wins_whole(files):
    contents = [bytes([n]) * 300_000 for n in range(48)]
    with ThreadPoolExecutor(len(contents)) as pool:
        list(pool.map(lambda content: files.write("a/b/shared", content), contents))
    assert files.read("a/b/shared") in contents
    assert files.names("a/b") == ["shared"]


def test_each_failure_has_its_reason(box, files):
    box.output(
        "mkdir dir locked; touch file secret frozen; chmod 0 secret; chmod 444 frozen; chmod 555 locked;"
        "mkfifo fifo; ln -s loop loop"
    )
    for reason, operation, path in [
        ("FILE_NOT_FOUND", files.read, "missing"),
        ("FILE_NOT_FOUND", files.stat, "missing/file"),
        ("FILE_NOT_FOUND", files.names, "missing"),
        ("FILE_NOT_FOUND", files.remove, "missing"),
        ("FILE_NOT_FOUND", files.download, "missing"),
        ("IS_DIRECTORY", files.read, "dir"),
        ("IS_DIRECTORY", files.write, "dir"),
        ("IS_DIRECTORY", files.write, "missing/"),
        ("NOT_DIRECTORY", files.read, "file/below"),
        ("NOT_DIRECTORY", files.write, "file/below"),
        ("NOT_DIRECTORY", files.names, "file"),
        ("NOT_DIRECTORY", files.names, "fifo"),
        ("NOT_DIRECTORY", files.remove, "file/"),
        ("NOT_DIRECTORY", files.make_directory, "file/below"),
        ("FILE_EXISTS", files.make_directory, "file"),
        ("FILE_PERMISSION_DENIED", files.read, "secret"),
        ("FILE_PERMISSION_DENIED", files.write, "frozen"),
        ("FILE_PERMISSION_DENIED", files.write, "locked/new"),
        ("FILE_PERMISSION_DENIED", files.write, "/usr/bin/new"),
        ("NOT_REGULAR_FILE", files.read, "fifo"),
        ("NOT_REGULAR_FILE", files.write, "fifo"),
        ("NOT_REGULAR_FILE", files.download, "fifo"),
        ("NOT_REGULAR_FILE", files.read, "/dev/zero"),
        ("NOT_REGULAR_FILE", files.write, "/dev/null"),
        ("INVALID_PATH", files.read, "loop"),
        ("INVALID_PATH", files.write, "loop"),
        ("INVALID_PATH", files.write, "new/" + "x" * 256),
        ("INVALID_PATH", files.remove, "/"),
        ("INVALID_PATH", files.remove, "dir/.."),
    ]:
        with fails_with(reason) as failure:
            operation(path)
        assert path[:40].rstrip("/") in failure.message
    assert "new" not in files.names()


@pytest.mark.parametrize(
    ("field", "attempt"),
    [
        ("path", lambda files: files.read("")),
        ("path", lambda files: files.remove("", recursive=True)),
        ("path", lambda files: files.stat("a\0b")),
        ("offset", lambda files: files.read("file", offset=-1)),
        ("header.mode", lambda files: files.write("file", mode=0o10000)),
        ("page_token", lambda files: files.call("ListDirectory", page_token="not a token")),
        ("header", lambda files: files.stub.WriteFile(iter([pb.WriteFileRequest(data=b"x")]))),
        ("header", lambda files: files.stub.WriteFile(iter([]))),
    ],
)
def test_a_malformed_request_names_its_field(files, field, attempt):
    with fails_with("INVALID_ARGUMENT") as failure:
        attempt(files)
    assert failure.metadata["field"] == field


def test_a_refused_write_ends_while_the_caller_still_sends(files):
    with fails_with("FILE_PERMISSION_DENIED"):
        files.write("/usr/endless", iter(lambda: bytes(1 << 16), None))


def test_proc_files_are_read_but_not_the_guests_own(any_box):
    files = Files(any_box)
    assert files.read("/proc/meminfo").startswith(b"MemTotal:")
    any_box.output("ln -s /proc/self/environ innocent")
    for path in ("/proc/self/mem", "/proc/self/maps", "/proc/thread-self/environ", "innocent"):
        with fails_with("FILE_PERMISSION_DENIED"):
            files.read(path)
    with fails_with("FILE_PERMISSION_DENIED"):
        files.write("/proc/self/mem", b"x")


def test_a_processs_environment_and_memory_are_not_files_to_read(box, files):
    pid = int(box.output("echo $$"))
    assert files.read(f"/proc/{pid}/comm") == b"bash\n"
    for path in ("environ", "mem", f"task/{pid}/environ"):
        with fails_with("FILE_PERMISSION_DENIED"):
            files.read(f"/proc/{pid}/{path}")


def test_a_write_through_the_parent_of_a_missing_directory_changes_nothing(files):
    files.write("kept", b"old", mode=0o444)
    with fails_with("FILE_NOT_FOUND"):
        files.write("missing/../kept", b"new")
    assert (files.names(), files.read("kept")) == (["kept"], b"old")


def test_a_file_call_wakes_a_stopped_sandbox(box, files):
    files.write("kept", b"still here")
    box.call("StopSandbox")
    assert files.read("kept") == b"still here"


def test_a_download_that_is_cancelled_leaves_no_process(box, files):
    box.output("truncate -s 1G large")
    before = box.output(COUNT_PROCESSES)
    download = files.call("ReadFile", path="large")
    assert next(download).data
    assert box.output(COUNT_PROCESSES) != before
    download.cancel()
    wait_for(lambda: box.output(COUNT_PROCESSES) == before)


def test_a_stop_fails_a_download_rather_than_cut_it_short(box, files):
    box.output("truncate -s 1G large")
    download = files.call("ReadFile", path="large")
    assert next(download).data
    box.call("StopSandbox")
    with pytest.raises(grpc.RpcError) as caught:
        list(download)
    assert failure_of(caught.value).reason in ("INTERRUPTED", "LINK_LOST")


def test_an_upload_that_is_out_of_time_on_arrival_puts_no_warning_in_the_log(start_server):
    """The warning would come from the garbage collector, so this server runs it before it ends."""
    main = "import atexit, gc; atexit.register(gc.collect); from sandkeeper_server.__main__ import run; run()"
    server = start_server(command=(sys.executable, "-c", main), default_deadline="0.000000001")
    with fails_with("DEADLINE_EXCEEDED"):
        server.files.WriteFile(iter([pb.WriteFileRequest(header={"sandbox_id": "box", "path": "file"})]))
    server.stop()
    assert "never awaited" not in server.log()


def test_a_call_does_not_notice_that_the_last_calls_process_was_killed(any_box):
    files = Files(any_box)
    files.write("file", b"content")
    kill_workers = """
        for process in /proc/[0-9]*; do
            if [ $process != /proc/$PPID ] && cmp -s $process/cmdline /proc/$PPID/cmdline; then
                kill -%s ${process#/proc/} && echo found
            fi
        done"""
    for name in ("KILL", "STOP", "TERM"):
        assert any_box.output(argv=["sh", "-c", kill_workers % name]) == "found\n"
        assert files.read("file") == b"content"
