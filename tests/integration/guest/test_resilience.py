"""A real guest against the code that it runs, and against links that misbehave."""

import asyncio
import os
import re
import subprocess
import uuid
from pathlib import Path

import pytest

from sandkeeper_guest import frames
from sandkeeper_guest.protocol.op import Op
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, SandkeeperError
from sandkeeper_server.link.commands import CommandRequest, Commands
from sandkeeper_server.link.guest import Guest
from sandkeeper_server.link.replies import LinkLost
from sandkeeper_server.providers import guest_bundle
from tests.harness.bare_guest import PYTHON, BareGuest
from tests.harness.waiting import PATIENCE, eventually


def soon():
    return Deadline.after(PATIENCE)


async def outcome(bare):
    """The main command's output, once it has ended."""

    async def ended():
        return (await bare.guest.status(soon())).main_exit

    await eventually(ended)
    return [entry.line for entry in await bare.guest.read_log(soon()) if entry.source == "main"]


def running(directory, script, **options):
    return BareGuest(directory, main_command=("bash", "-c", script), **options)


async def run(bare, script):
    request = CommandRequest(command_id=uuid.uuid4().hex, script=script.encode())
    completion, stdout, _ = await Commands(bare.guest.link, soon()).execute(request)
    return completion.result.exit_code, stdout.decode()


async def test_no_signal_or_limit_reaches_the_guest_and_its_files_are_closed_to_its_own_user(tmp_path):
    script = """for signal in $(seq 64); do kill -$signal 1; done; kill -9 -1 2>/dev/null
                prlimit --pid 1 --nofile=1; cat /proc/1/environ; readlink -v /proc/1/fd/0"""
    async with running(tmp_path, script) as bare:
        errors = [line.rpartition(": ")[2] for line in await outcome(bare)]
        assert errors == ["Operation not permitted", "Permission denied", "Permission denied"]


async def test_a_guest_that_cannot_be_init_ignores_what_it_can(tmp_path):
    script = "for signal in HUP INT TERM QUIT USR1 TSTP SEGV RTMIN; do kill -$signal $PPID; done; echo $PPID"
    async with running(tmp_path, script, bwrap=()) as bare:
        assert await outcome(bare) == ["2"]


@pytest.mark.skipif(os.getuid() != 0, reason="making a PID namespace needs root")
async def test_a_guest_that_may_makes_itself_init(tmp_path):
    script = "kill -9 $PPID; echo $PPID $(cat /proc/1/comm)"
    async with running(tmp_path, script, users=True, bwrap=("--cap-add", "CAP_SYS_ADMIN")) as bare:
        assert await outcome(bare) == ["1 sandkeeper"]


async def test_orphans_are_reaped(tmp_path):
    script = "pid=$(sleep 0 >/dev/null & echo $!); while [ -e /proc/$pid ]; do sleep 0.02; done; echo reaped"
    async with running(tmp_path, script) as bare:
        assert await outcome(bare) == ["reaped"]


@pytest.mark.parametrize(
    "damage",
    [
        "rm -rf *",
        "rm -f *; mkfifo log outbox sandbox",
        "rm -f *; mkdir -p log/x outbox.new",
        "ln -sf /dev/zero log",
    ],
)
async def test_the_log_outlives_damage_to_the_guests_files(tmp_path, damage):
    script = f"[ -e done ] && exit; touch done; echo before; cd /var/lib/sandkeeper; {damage}; echo after"
    async with running(tmp_path, script) as bare:
        await outcome(bare)
        await bare.stop()
        await bare.start()
        assert await outcome(bare) == ["before", "after"]


async def test_the_log_and_outbox_work_on_a_full_disk(tmp_path):
    small = ("--as-pid-1", "--size", "8192", "--tmpfs", guest_bundle.STATE_DIRECTORY)
    async with running(tmp_path, "cat /dev/zero > /var/lib/sandkeeper/filler", bwrap=small) as bare:
        assert "No space left" in (await outcome(bare))[0]
        assert (await bare.guest.shutdown(0, soon())).draining
        assert len(await bare.guest.read_outbox(0, soon())) == 1


@pytest.mark.slow
async def test_a_flood_of_a_shells_reports_does_not_hold_the_guest(tmp_path):
    script = "exec 9>/run/sandkeeper/1/report; for _ in 1 2 3; do cat /dev/zero >&9 & done; sleep 0.2; exit"
    async with BareGuest(tmp_path) as bare:
        await run(bare, script)
        assert await run(bare, "echo alive") == (0, "alive\n")


@pytest.mark.slow
@pytest.mark.parametrize("digits", [11, 5000])
async def test_a_forged_status_spoils_no_record(tmp_path, digits):
    async with BareGuest(tmp_path) as bare:
        assert (await run(bare, f"__sandkeeper_status={'9' * digits}"))[0] == 255
        assert await run(bare, "echo $?") == (0, "255\n")


@pytest.mark.slow
async def test_a_health_check_may_print_anything(tmp_path):
    check = {"command": ("bash", "-c", r"printf 'a\0b\377'; false")}
    async with BareGuest(tmp_path, health_check=check) as bare:
        health = await bare.guest.check_health(soon())
        assert health.detail == "the command: exit code 1: a\ufffdb\ufffd"


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["touch a", "ln -s nowhere a", "mkdir -m 500 a", "mkdir a; touch a/b"])
async def test_a_sandbox_wakes_whatever_has_become_of_its_workdir(tmp_path, damage):
    async with BareGuest(tmp_path, workdir="a/b") as bare:
        assert await run(bare, f"cd /workspace && rm -r a && {damage}") == (0, "")
        await bare.stop()
        await bare.start()
        assert await run(bare, "rm -r a && echo mended") == (0, "mended\n")


@pytest.mark.slow
@pytest.mark.skipif(os.getuid() != 0, reason="several users need root")
@pytest.mark.parametrize(("target", "owner"), [("/etc", ""), ("/tmp", "sandbox\n")])
async def test_a_users_link_gets_it_a_workdir_only_where_it_could_make_one(tmp_path, target, owner):
    async with BareGuest(tmp_path, users=True, user="sandbox", workdir="a/b") as bare:
        assert await run(bare, f"cd /workspace && mv a old && ln -s {target} a") == (0, "")
        await bare.stop()
        await bare.start()
        assert (await run(bare, f"stat -c %U {target}/b"))[1] == owner


async def test_links_share_one_guest_and_fail_apart(tmp_path):
    async with BareGuest(tmp_path) as bare:
        doomed, garbled = await bare.connect(), await bare.open_stream()
        follower = asyncio.ensure_future(anext(doomed.follow_outbox(0)))
        await doomed.append_log("from the second link", soon())
        await doomed.close()
        with pytest.raises(LinkLost):
            await follower
        await garbled.write(frames.encode(frames.OPEN, 1, {"not": "a request"}))
        while await garbled.read():
            pass
        await garbled.close()
        assert [entry.line for entry in await bare.guest.read_log(soon())] == ["from the second link"]


async def test_an_op_that_the_guest_lacks_says_what_to_do(tmp_path):
    class Future(Op[None], name="future.op"): ...

    async with BareGuest(tmp_path) as bare:
        with pytest.raises(SandkeeperError, match="an older server started this sandbox"):
            await bare.guest.link.call(Future(), soon())


async def test_a_request_that_arrives_after_its_deadline_never_starts(tmp_path):
    async with BareGuest(tmp_path) as bare:
        stream, released = await bare.open_stream(), asyncio.Event()
        guest = await Guest.connect(stream, bare.instance_id, soon())
        asked_at = asyncio.get_running_loop().time()
        await guest.status(soon())
        uncertainty = asyncio.get_running_loop().time() - asked_at
        write = stream.write

        async def held_up(data):
            await released.wait()
            await write(data)
            # Or the CANCEL that follows might get there in time.
            await asyncio.Event().wait()

        stream.write = held_up
        with pytest.raises(DeadlineExceeded):
            await guest.append_log("too late", Deadline.after(0.05))
        await asyncio.sleep(uncertainty + 0.05)
        released.set()
        for _ in range(3):
            assert await bare.guest.read_log(soon()) == []
        await guest.close()


def test_an_idle_guest_has_loaded_only_what_it_cannot_do_without(tmp_path):
    bundle = guest_bundle.build(tmp_path)
    script = (
        f"import sys; sys.path.insert(0, {str(bundle)!r}); import sandkeeper_guest.boot; print(*sys.modules)"
    )
    loaded = subprocess.check_output([PYTHON, "-I", "-S", "-c", script], text=True).split()
    assert not {"typing", "re", "enum", "collections", "json", "socket", "signal", "ctypes"} & set(loaded)


async def test_a_flood_leaves_the_guests_memory_bounded(tmp_path):
    async with running(tmp_path, "yes | head -c 300M") as bare:
        await outcome(bare)
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{bare.pid}/status").read_text())
        assert int(peak[1]) < 32 << 10
