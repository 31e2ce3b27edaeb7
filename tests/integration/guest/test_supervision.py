"""The main command, health, draining, the log and the outbox, on a real guest."""

import asyncio
import os
from contextlib import aclosing

import pytest

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.link.replies import GuestDraining
from sandkeeper_server.link.reports import LogSource, NoticeKind
from tests.harness.bare_guest import PYTHON, BareGuest
from tests.harness.waiting import PATIENCE, eventually

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="several users need root")


def soon():
    return Deadline.after(PATIENCE)


def bash(script):
    return ("bash", "-c", script)


async def logged(bare):
    return [entry.line for entry in await bare.guest.read_log(soon())]


async def until_logged(bare, line):
    async with aclosing(bare.guest.follow_log(soon())) as batches:
        async for batch in batches:
            if any(entry.line == line for entry in batch):
                return


async def notice(bare, kind, after=0):
    async with aclosing(bare.guest.follow_outbox(after)) as batches:
        async for batch in batches:
            for found in batch:
                if found.kind is kind:
                    return found
    return None


async def test_nothing_is_served_before_the_guest_is_configured(tmp_path):
    bare = BareGuest(tmp_path)
    try:
        with pytest.raises(GuestDraining):
            await (await bare.start(configure=False)).status(soon())
    finally:
        await bare.kill()


async def test_the_main_command_runs_once_in_a_clean_process(tmp_path):
    # Signals 32 and 33 are glibc's own: make leaves them ignored, and sigaction refuses to touch them.
    ignored = "echo ignored $((0x$(grep SigIgn /proc/self/status | cut -f2) & ~0x180000000))"
    script = f"echo $A $PWD $HOME; ls -m /proc/$$/fd; {ignored}; cat /proc/$$/oom_score_adj"
    async with BareGuest(
        tmp_path, main_command=bash(f"{script}; exit 3"), env={"A": "a"}, workdir="x/y"
    ) as bare:
        await bare.configure()
        assert (await notice(bare, NoticeKind.MAIN_EXITED)).data["exit_code"] == 3
        assert await logged(bare) == [
            "a /workspace/x/y /home/sandbox",
            "0, 1, 2",
            "ignored 0",
            "1000",
            "the main command exited with code 3",
        ]


@pytest.mark.parametrize(
    ("command", "exit_code", "cause"),
    [
        (("no-such-program",), 127, "no-such-program: No such file"),
        (("/etc/passwd",), 126, "Permission denied"),
        (bash("kill -9 $$"), 137, "signal 9"),
    ],
)
async def test_a_start_fails_with_how_the_main_command_ended(tmp_path, command, exit_code, cause):
    async with BareGuest(tmp_path, main_command=command, health_check={"tcp_port": 1}) as bare:
        with pytest.raises(SandkeeperError, match=cause) as caught:
            await bare.guest.wait_ready(soon())
        assert caught.value.reason is Reason.START_FAILED
        assert (await bare.guest.status(soon())).main_exit.exit_code == exit_code


@pytest.mark.parametrize(
    ("check", "failure"),
    [
        ({"http_path": "/o k"}, "status 404"),
        ({"command": bash("ls 'o k'")}, "exit code 2: ls: cannot access"),
    ],
)
async def test_health_follows_the_check_and_each_change_is_a_notice(tmp_path, check, failure):
    server = (PYTHON, "-m", "http.server", "--bind", "127.0.0.1", "8000")
    check = check | {"interval": 0.02, "timeout": PATIENCE, "failure_threshold": 2}
    async with BareGuest(tmp_path, main_command=server, port=8000, health_check=check) as bare:
        marker = bare.workspace / "o k"

        async def fails():
            return failure in (await bare.guest.status(soon())).health.detail

        await eventually(fails)
        marker.touch()
        assert (await bare.guest.wait_ready(soon())).health.healthy
        marker.unlink()
        assert not (await bare.guest.check_health(soon())).healthy
        down = await notice(bare, NoticeKind.HEALTH_CHANGED)
        marker.touch()
        up = await notice(bare, NoticeKind.HEALTH_CHANGED, down.position)
        assert (down.data["healthy"], up.data["healthy"]) == (False, True)


async def test_a_tcp_check_passes_once_the_port_listens(tmp_path):
    script = f"until [ -e go ]; do sleep 0.02; done; exec {PYTHON} -m http.server --bind 127.0.0.1 8000"
    async with BareGuest(tmp_path, main_command=bash(script), health_check={"tcp_port": 8000}) as bare:
        assert (await bare.guest.check_health(soon())).detail == "port 8000: Connection refused"
        (bare.workspace / "go").touch()
        assert (await bare.guest.wait_ready(soon())).health.healthy


async def test_a_check_that_hangs_fails_by_its_timeout(tmp_path):
    async with BareGuest(tmp_path, health_check={"command": ("sleep", "1000"), "timeout": 0.05}) as bare:
        assert "no answer within 0.05 s" in (await bare.guest.check_health(soon())).detail


async def test_only_an_idle_guest_drains_and_reading_is_not_activity(tmp_path):
    async with BareGuest(tmp_path) as bare:
        guest = bare.guest
        before = await guest.drain(1000, soon())
        await guest.append_log("hello", soon())
        async with aclosing(guest.follow_log(soon())) as batches:
            assert [(entry.source, entry.line) for entry in await anext(batches)] == [
                (LogSource.SERVICE, "hello")
            ]
            after = await guest.drain(0, soon())
        assert (before.draining, after.draining, after.followers) == (False, True, 1)
        assert after.idle_seconds - before.idle_seconds == pytest.approx(after.clock - before.clock, abs=0.5)
        await guest.undrain(soon())
        status = await guest.status(soon())
        assert (status.draining, status.followers) == (False, 0)


@pytest.mark.parametrize("bwrap", [("--as-pid-1",), ()], ids=["init", "subreaper"])
async def test_a_shutdown_warns_every_process_and_then_kills_it(tmp_path, bwrap):
    script = """(setsid bash -c 'trap "echo warned" TERM; echo ready; while :; do sleep 9 & wait; done' &)
                exec sleep 1000"""
    async with BareGuest(tmp_path, main_command=bash(script), bwrap=bwrap) as bare:
        await until_logged(bare, "ready")
        status = await bare.guest.shutdown(4, soon())
        assert status.main_exit is None
        assert await logged(bare) == ["ready", "warned"]
        await bare.guest.undrain(soon())

        async def runs_again():
            return await logged(bare) == ["ready", "warned", "ready"]

        await eventually(runs_again)


async def test_the_log_and_unacknowledged_notices_span_instances_but_not_forks(tmp_path):
    async with BareGuest(tmp_path, main_command=bash("printf unfinished")) as bare:
        first = await notice(bare, NoticeKind.MAIN_EXITED)
        cursor = (await bare.guest.read_log(soon()))[0].position
        await bare.kill()

        await bare.start()
        second = await notice(bare, NoticeKind.MAIN_EXITED, first.position)
        assert await bare.guest.read_outbox(0, soon()) == [first, second]
        assert first.instance_id != second.instance_id == bare.instance_id
        ended = "the main command exited with code 0"
        rest = await bare.guest.read_log(soon(), after=cursor)
        assert [entry.line for entry in rest] == [ended, "unfinished", ended]
        await bare.guest.acknowledge(first.position, soon())
        await bare.stop()

        await bare.start()
        assert (await bare.guest.read_outbox(0, soon()))[0] == second
        await bare.stop()

        bare.sandbox_uid = "f" * 32
        await bare.start()
        assert (await notice(bare, NoticeKind.MAIN_EXITED)).instance_id == bare.instance_id
        assert await logged(bare) == ["unfinished", ended]


async def test_a_line_that_stays_unfinished_reaches_followers(tmp_path):
    async with BareGuest(tmp_path, main_command=bash("printf 'Password: '; sleep 1000")) as bare:
        await until_logged(bare, "Password: ")
        assert (await bare.guest.status(soon())).main_exit is None


async def test_a_flood_stalls_neither_the_heartbeat_nor_a_follower_that_fell_behind(tmp_path):
    script = "echo first; until [ -e go ]; do sleep 0.02; done; yes $(printf %01000d 0)"
    async with BareGuest(tmp_path, main_command=bash(script)) as bare:
        async with aclosing(bare.guest.follow_log(soon())) as batches:
            [first] = await anext(batches)
            (bare.workspace / "go").touch()

            async def far_ahead():
                return (await bare.guest.read_log(soon(), tail=1))[0].position > first.position + (20 << 20)

            await eventually(far_ahead)
            assert all(await asyncio.gather(*(bare.guest.status(soon()) for _ in range(20))))
            while (await anext(batches))[0].source is not LogSource.SERVICE:
                pass
        with pytest.raises(SandkeeperError) as caught:
            await anext(bare.guest.follow_log(soon(), after=first.position))
        assert caught.value.reason is Reason.CURSOR_EXPIRED


async def test_secrets_and_the_proxy_reach_processes_and_secrets_stay_out_of_files(tmp_path):
    script = 'echo "$TOKEN ${#TOKEN} $HTTPS_PROXY"; : < /dev/tcp/127.0.0.1/61080'
    async with BareGuest(
        tmp_path, main_command=bash(script), secret_env={"TOKEN": "hunter2"}, proxy=True
    ) as bare:
        assert (await notice(bare, NoticeKind.MAIN_EXITED)).data["exit_code"] == 0
        assert (await logged(bare))[0] == "[redacted] 7 http://127.0.0.1:61080"
        await bare.stop()
    assert not [path for path in bare.state.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@needs_root
@pytest.mark.parametrize(
    ("user", "identity"),
    [
        ("sandbox", "1000 1000 2000"),
        ("1001", "1001 1001 2000"),
        ("other:shared", "1001 2000"),
        ("77:88", "77 88"),
    ],
)
async def test_users_are_named_as_in_a_dockerfile(tmp_path, user, identity):
    command = bash("touch mine && echo $(id -u) $(id -G) > /dev/stdout")
    async with BareGuest(tmp_path, users=True, user=user, workdir="new", main_command=command) as bare:
        await notice(bare, NoticeKind.MAIN_EXITED)
        assert (await logged(bare))[0] == identity


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"user": "root"}, Reason.USER_UNSUPPORTED),
        pytest.param({"user": "nobody-here", "users": True}, Reason.USER_NOT_FOUND, marks=needs_root),
        ({"workdir": "/usr/elsewhere"}, Reason.INVALID_ARGUMENT),
    ],
)
async def test_a_spec_that_does_not_fit_the_sandbox_is_refused(tmp_path, options, reason):
    with pytest.raises(SandkeeperError) as caught:
        await BareGuest(tmp_path, **options).__aenter__()
    assert caught.value.reason is reason
