"""Today's server with the real guest of a release, which a sandbox keeps for as long as it runs."""

from dataclasses import replace

import pytest

from sandkeeper_guest.protocol import FEATURES, commands, files, supervision, tunnels
from sandkeeper_guest.protocol.op import Op
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.link.commands import CommandRequest, Commands
from sandkeeper_server.link.files import Files
from sandkeeper_server.link.guest import GuestConfig
from sandkeeper_server.link.tunnels import connect_to_port
from sandkeeper_server.spec import SandboxSpec
from tests.compatibility.conversation import converse
from tests.harness.bare_guest import BareGuest
from tests.harness.refusals import refused
from tests.harness.released_guest import SAVED_GUESTS, released_guest_sources
from tests.harness.waiting import PATIENCE


def soon():
    return Deadline.after(PATIENCE)


@pytest.mark.parametrize("release", SAVED_GUESTS)
async def test_a_released_guest_holds_the_recorded_conversation(tmp_path, release):
    bare = BareGuest(tmp_path, release=release)
    try:
        await bare.start(configure=False)
        await converse(await bare.open_stream(), release)
    finally:
        await bare.kill()


async def test_a_released_guest_has_archives_terminals_and_tunnels(tmp_path):
    async with BareGuest(tmp_path, release=1) as bare:
        link = bare.guest.link
        its_files, its_commands = Files(link, "", soon()), Commands(link, soon())
        await its_files.make_directory("a/b", None)
        with await its_files.pack("a") as download, await its_files.unpack("copy") as upload:
            async for chunk in download:
                await upload.send(chunk)
            upload.commit()
            assert await upload.result() == 1
        assert [entry.path for entry in (await its_files.list("copy", "", 9)).entries] == [
            "/workspace/copy/b"
        ]

        await its_commands.start(CommandRequest(command_id="t", script=b"read; stty size", terminal=(9, 9)))
        await its_commands.resize_terminal("t", (30, 100))
        await its_commands.write_stdin("t", b"\n", None, False)
        with await its_commands.stream("t", 0) as output:
            assert b"30 100" in b"".join([chunk.data async for chunk in output])
        assert (await its_commands.get("t")).result.exit_code == 0

        with refused("PORT_NOT_LISTENING"):
            await connect_to_port(link, 8000, soon(), keep_awake=False)


async def test_an_op_that_a_released_guest_lacks_is_refused(tmp_path):
    class Future(Op[None], name="command.future"): ...

    async with BareGuest(tmp_path, release=1) as bare:
        with refused("GUEST_OUTDATED", match="stop the sandbox and start it again"):
            await bare.guest.link.call(Future(), soon())


async def test_an_argument_that_a_released_guest_would_ignore_is_refused_until_a_stop_and_start(tmp_path):
    request = CommandRequest(command_id="new", script=b"echo $v | tee ran", own_shell=True)
    async with BareGuest(tmp_path, release=1) as bare:
        before = Commands(bare.guest.link, soon())
        await before.execute(replace(request, command_id="old", script=b"v=kept", own_shell=False))
        with refused("GUEST_OUTDATED", match="stop the sandbox and start it again"):
            await before.execute(request)
        assert not (bare.workspace / "ran").exists()
        await bare.stop()
        bare.release = None
        after = Commands((await bare.start()).link, soon())
        assert (await after.execute(request))[1] == b"kept\n"
        assert (await after.get("old")).result.exit_code == 0


async def test_a_released_guest_runs_no_clean_command_service_or_cell(tmp_path):
    plain = CommandRequest(command_id="new", script=b"touch ran")
    clean = replace(plain, clean_env=True)
    async with BareGuest(tmp_path, release=1) as bare:
        its = Commands(bare.guest.link, soon())
        for attempt in (
            its.execute(clean),
            its.stream_execute(clean, 0),
            its.start(clean),
            its.start(replace(plain, service=True)),
            its.run_cell(plain, 0),
            its.wait_for_port(8000, "", ""),
        ):
            with refused("GUEST_OUTDATED"):
                await attempt
        assert await its.page("", 0, 9) == ([], 0)


def test_every_op_and_argument_that_the_first_release_lacks_is_a_feature():
    released = b"".join(released_guest_sources().values()).decode()
    added = set()
    for module in (commands, files, supervision, tunnels):
        for op in vars(module).values():
            if isinstance(op, type) and getattr(op, "op_name", ""):
                arguments = {name for base in op.__mro__ for name in vars(base).get("__annotations__", ())}
                if f'"{op.op_name}"' not in released:
                    added.add(op.op_name)
                else:
                    new = (name for name in arguments - {"op_name"} if f'"{name}"' not in released)
                    added.update(f"{op.op_name}:{name}" for name in new)
    assert added
    assert added <= set(FEATURES)


async def test_a_status_has_the_fields_that_a_released_server_requires(tmp_path):
    required = {"idle_seconds", "busy", "followers", "draining", "health", "main_exit", "outbox_position"}
    async with BareGuest(tmp_path) as bare:
        with bare.guest.link.open(supervision.GetStatus(), soon()) as stream:
            assert required <= (await stream.end()).header.keys()


async def test_a_released_guest_is_not_left_to_ignore_sudo(tmp_path):
    async with BareGuest(tmp_path, release=1) as bare:
        config = GuestConfig(sandbox_uid="u", instance_id="i", generation=1, spec=SandboxSpec(sudo=True))
        with refused("GUEST_OUTDATED"):
            await bare.guest.configure(config, soon())


async def test_a_released_guest_keeps_its_proxy_when_the_operator_adds_an_authority(tmp_path):
    async with BareGuest(tmp_path, release=1) as bare:
        await bare.configure(proxy=True, authorities="a certificate")
        assert not bare.guest.takes_authorities
        request = CommandRequest(command_id="c", script=b"echo $https_proxy $SSL_CERT_FILE")
        assert (await Commands(bare.guest.link, soon()).execute(request))[1] == b"http://127.0.0.1:61080\n"
