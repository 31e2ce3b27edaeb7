"""What needs a sandbox built to order: several users, a tiny disk, a view of the guest's own process."""

import asyncio
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from sandkeeper_guest.files import channel
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.link.files import Files
from tests.harness.bare_guest import BareGuest
from tests.harness.files import entry, tar
from tests.harness.waiting import PATIENCE, eventually

as_root = pytest.mark.skipif(os.getuid() != 0, reason="a guest with several users needs root")


def files_of(bare, user=""):
    return Files(bare.guest.link, user, Deadline.after(2 * PATIENCE))


async def complete(opening, *chunks):
    with await opening as upload:
        for chunk in chunks:
            await upload.send(chunk)
        upload.commit()
        return await upload.result()


async def write(files, path, content, mode=None):
    return await complete(files.write(path, mode), content)


async def read(files, path):
    with await files.read(path, 0, None) as download:
        return b"".join([chunk async for chunk in download])


async def reason_of(call):
    with pytest.raises(SandkeeperError) as failure:
        await call
    return failure.value.reason.name


def workers_of(bare):
    return [int(pid) for pid in Path(f"/proc/{bare.pid}/task/{bare.pid}/children").read_text().split()]


def memory_kib(pid, field):
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0])


@as_root
async def test_a_call_has_its_users_rights_and_a_write_keeps_the_owner(tmp_path):
    async with BareGuest(tmp_path, users=True, user="sandbox") as bare:
        default, other, root = (files_of(bare, user) for user in ("", "other", "root"))
        assert (await write(default, "private", b"1", 0o600)).uid == 1000
        assert await reason_of(read(other, "private")) == "FILE_PERMISSION_DENIED"
        assert await reason_of(write(other, "private", b"2")) == "FILE_PERMISSION_DENIED"
        by_root = await write(root, "private", b"3")
        assert (by_root.uid, by_root.gid, by_root.mode & 0o777) == (1000, 1000, 0o600)

        await write(default, "/tmp/shared", b"old and long", 0o666)
        assert await reason_of(write(other, "/tmp/shared", b"no", 0o777)) == "FILE_PERMISSION_DENIED"
        assert await read(default, "/tmp/shared") == b"old and long"
        assert (await write(other, "/tmp/shared", b"new")).uid == 1000
        assert await read(default, "/tmp/shared") == b"new"

        await complete(other.unpack("made"), tar(entry("file", uid=0)))
        assert [(await root.stat(path, follow=False)).uid for path in ("made", "made/file")] == [1001, 1001]
        assert await reason_of(read(files_of(bare, "nobody-here"), "private")) == "USER_NOT_FOUND"


@as_root
async def test_not_even_root_reads_the_guests_memory(tmp_path):
    async with BareGuest(tmp_path, users=True, secret_env={"TOKEN": "secret"}) as bare:
        for path in ("/proc/self/mem", "/proc/1/mem", "/proc/self/root/proc/thread-self/mem"):
            assert await reason_of(read(files_of(bare), path)) == "FILE_PERMISSION_DENIED"
        descriptors = await files_of(bare).list("/proc/self/fd", "", 100)
        assert not [entry for entry in descriptors.entries if "sandkeeper" in entry.symlink_target]


async def test_another_user_is_refused_where_there_is_only_one(tmp_path):
    async with BareGuest(tmp_path) as bare:
        assert await reason_of(files_of(bare, "root").stat("", follow=False)) == "USER_UNSUPPORTED"


async def test_a_mounted_file_and_extended_attributes_survive_a_write(tmp_path):
    (tmp_path / "hosts").write_text("old and long")
    async with BareGuest(
        tmp_path, bwrap=("--as-pid-1", "--bind", str(tmp_path / "hosts"), "/tmp/hosts")
    ) as bare:
        await write(files_of(bare), "/tmp/hosts", b"new")
        await write(files_of(bare), "marked", b"old")
        os.setxattr(bare.workspace / "marked", "user.mark", b"kept")
        await write(files_of(bare), "marked", b"new")
    assert (tmp_path / "hosts").read_text() == "new"
    assert os.getxattr(bare.workspace / "marked", "user.mark") == b"kept"


async def test_a_full_disk_is_reported_and_corrupts_nothing(tmp_path):
    async with BareGuest(tmp_path, bwrap=("--as-pid-1", "--size", str(1 << 20), "--tmpfs", "/small")) as bare:
        files = files_of(bare)
        linked = entry("linked", b"old"), entry("link", type=b"1", linkname="linked")
        await complete(files.unpack("/small"), tar(entry("plain", b"old"), *linked))
        await write(files, "large", bytes(2 << 20))
        for attempt in (
            write(files, "/small/plain", bytes(2 << 20)),
            write(files, "/small/linked", bytes(600 << 10)),
            complete(files.unpack("/small"), tar(entry("plain", bytes(2 << 20)), compression="gz")),
            files.move("large", "/small/plain", overwrite=True),
        ):
            assert await reason_of(attempt) == "DISK_FULL"
        page = await files.list("/small", "", 100)
        assert [await read(files, entry.path) for entry in page.entries] == [b"old"] * 3
        assert (await files.stat("large", follow=False)).size == 2 << 20


async def test_a_stalled_transfer_is_activity_and_holds_up_nothing_else(tmp_path):
    async with BareGuest(tmp_path) as bare:
        files = files_of(bare)
        await write(files, "large", bytes(8 << 20))
        with ExitStack() as stalled:
            for _ in range(32):
                stalled.enter_context(await files.read("large", 0, None))
            waiting = asyncio.create_task(read(files, "large"))
            assert (await write(files, "small", b"x")).size == 1
            assert (await bare.guest.status(Deadline.after(PATIENCE))).idle_seconds == 0
            assert not waiting.done()
        assert len(await waiting) == 8 << 20
        await eventually(lambda: not workers_of(bare))
        assert (await bare.guest.status(Deadline.after(PATIENCE))).idle_seconds > 0


async def test_a_killed_worker_fails_its_call_and_leaves_nothing(tmp_path):
    async with BareGuest(tmp_path) as bare:
        with await files_of(bare).write("file", None) as upload:
            await upload.send(bytes(4 << 20))
            (worker,) = workers_of(bare)
            os.kill(worker, signal.SIGKILL)
            assert await reason_of(upload.result()) == "FILE_OPERATION_FAILED"
        assert list(bare.workspace.iterdir()) == []


async def test_small_calls_share_a_worker_that_holds_nothing_between_them(tmp_path):
    async with BareGuest(tmp_path) as bare:
        files = files_of(bare)
        await files.write_whole("file", None, b"one")
        (worker,) = workers_of(bare)
        await write(files, "other", b"two")
        await files.edit("file", "e", [("one", "three", False)])
        assert await reason_of(read(files, "missing")) == "FILE_NOT_FOUND"
        assert [entry.size for entry in (await files.list("", "", 9)).entries] == [5, 3]
        assert await read(files, "file") == b"three"
        assert workers_of(bare) == [worker]
        if os.getuid() == 0:
            # After its answer it opens one more file, to measure its memory.
            await eventually(lambda: sorted(os.listdir(f"/proc/{worker}/fd")) == ["0", "1", "2", "3"], 5)


@pytest.mark.slow
async def test_a_worker_that_has_grown_is_not_kept(tmp_path):
    async with BareGuest(tmp_path) as bare:
        files = files_of(bare)
        await files.write_whole("file", None, b"")
        (worker,) = workers_of(bare)
        for number in range(20_000):
            os.link(bare.workspace / "file", bare.workspace / str(number))

        assert len((await files.list("", "", 10_000)).entries) > 1000
        assert (await files.stat("file", follow=False)).size == 0

        assert worker not in workers_of(bare)


@pytest.mark.slow
async def test_a_worker_that_nobody_needs_ends(tmp_path):
    async with BareGuest(tmp_path) as bare:
        await files_of(bare).stat("", follow=False)
        await eventually(lambda: not workers_of(bare))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
async def test_the_next_call_does_not_notice_a_signal_to_a_resting_worker(tmp_path, number):
    async with BareGuest(tmp_path) as bare:
        files = files_of(bare)
        await files.stat("", follow=False)
        for turn in range(20):
            # The guest is held, so that it reads the call before it hears of the worker's end.
            os.kill(bare.pid, signal.SIGSTOP)
            call = asyncio.create_task(files.write_whole(str(turn), None, b"x" * turn))
            await eventually(lambda: not bare.guest.link._unsent and bare.guest.link._streams)
            os.kill(workers_of(bare)[-1], number)
            os.kill(bare.pid, signal.SIGCONT)
            assert (await call).size == turn
        assert len((await files.list("", "", 99)).entries) == 20


async def test_what_a_failed_write_left_unread_is_never_taken_for_a_call(tmp_path):
    async with BareGuest(tmp_path) as bare:
        files = files_of(bare)
        await files.write_whole("kept", None, b"")
        order = channel.message(channel.ORDER, b'["file.remove",{"path":"kept","recursive":false}]')
        assert await reason_of(files.write_whole("kept/below", None, order)) == "NOT_DIRECTORY"
        assert (await files.stat("kept", follow=False)).size == 0


@as_root
async def test_a_resting_worker_does_not_keep_a_group_that_its_user_has_lost(tmp_path):
    async with BareGuest(tmp_path, users=True, user="sandbox") as bare:
        (bare.workspace / "secret").write_text("x")
        os.chown(bare.workspace / "secret", 0, 2000)
        (bare.workspace / "secret").chmod(0o640)
        assert await read(files_of(bare, "other"), "secret") == b"x"
        assert await reason_of(read(files_of(bare, "other:other"), "secret")) == "FILE_PERMISSION_DENIED"


async def test_a_released_guest_takes_a_whole_write_as_a_stream(tmp_path):
    async with BareGuest(tmp_path, release=1) as bare:
        assert (await files_of(bare).write_whole("file", 0o600, b"small")).mode & 0o777 == 0o600
        assert await read(files_of(bare), "file") == b"small"


async def test_memory_is_flat_during_a_transfer_and_given_back_after_it(tmp_path):
    async with BareGuest(tmp_path) as bare:
        files = files_of(bare)
        await files.stat("", follow=False)
        before = memory_kib(bare.pid, "RssAnon")
        await complete(files.write("large", None), *[bytes(1 << 20)] * 256)
        with await files.pack("") as download:
            size = 0
            async for chunk in download:
                if size < 128 << 20 <= size + len(chunk):
                    assert memory_kib(workers_of(bare)[-1], "VmHWM") < 32 << 10
                size += len(chunk)
        await files.remove("large", recursive=False)
        assert size > 256 << 20
        assert memory_kib(bare.pid, "VmHWM") < 32 << 10
        await eventually(lambda: memory_kib(bare.pid, "RssAnon") - before < 512)
