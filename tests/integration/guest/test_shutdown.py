"""A stop waits for a shell only while that may save its state."""

import asyncio

import pytest

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.link.commands import CommandRequest, Commands
from sandkeeper_server.providers import guest_bundle
from tests.harness import bare_guest
from tests.harness.bare_guest import BareGuest
from tests.harness.waiting import PATIENCE, eventually


@pytest.fixture(autouse=True)
def endless_hook_patience(monkeypatch, tmp_path_factory):
    """A guest gives up on a shell after 5 s whatever the grace period. This one does so only by the grace."""
    sources = guest_bundle.sources()
    path, patience = "sandkeeper_guest/guest.py", b"_HOOK_PATIENCE = 5.0"
    assert patience in sources[path]
    sources[path] = sources[path].replace(patience, b"_HOOK_PATIENCE = 3600.0")
    monkeypatch.setattr(guest_bundle, "sources", lambda: sources)
    bundle = guest_bundle.build(tmp_path_factory.mktemp("bundle"))
    monkeypatch.setattr(bare_guest, "_bundle", lambda _: (None, bundle))


async def execute(bare, command_id, script):
    request = CommandRequest(command_id=command_id, script=script.encode())
    completion, stdout, _ = await Commands(bare.guest.link, Deadline.after(PATIENCE)).execute(request)
    return completion.result.outcome, stdout


async def test_a_stop_without_grace_does_not_wait_for_a_shell_that_is_starting(tmp_path):
    async with BareGuest(tmp_path, env={"BASH_ENV": "/workspace/slow"}) as bare:
        (bare.workspace / "slow").write_text("touch /workspace/starting; sleep 999")
        waiting = asyncio.create_task(execute(bare, "a", "true"))
        await eventually((bare.workspace / "starting").exists)
        await bare.guest.shutdown(0, Deadline.after(PATIENCE))
        assert await waiting == ("CANCELLED", b"")


async def test_a_stop_without_grace_gives_up_on_a_shell_that_is_stuck_in_its_report(tmp_path):
    stick = 'builtin() { [[ $1 = enable ]] && sleep 999; command builtin "$@"; }'
    async with BareGuest(tmp_path) as bare:
        await execute(bare, "a", "v=kept")
        assert await execute(bare, "b", stick) == ("EXITED", b"")
        await bare.guest.shutdown(0, Deadline.after(PATIENCE))
        await bare.kill()
        await bare.start()
        assert await execute(bare, "c", "echo $v") == ("EXITED", b"kept\n")


async def test_a_stop_without_grace_keeps_the_state_of_the_script_just_before_it(tmp_path):
    async with BareGuest(tmp_path) as bare:
        await execute(bare, "a", "printf -v large %200000s; cd /tmp")
        await bare.stop(grace=0)
        await bare.start()
        assert await execute(bare, "b", "echo ${#large} $PWD") == ("EXITED", b"200000 /tmp\n")
