import asyncio

import anyio
import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

import sandkeeper
from sandkeeper.adapters.pydantic_ai import SandkeeperWorkspace

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def workspaces(client, labels):
    return SandkeeperWorkspace(client, labels=labels, secret_env={"TOKEN": "not-for-the-history"})


@pytest.fixture
def workspace(workspaces):
    return Workspace(workspaces.backend())


class TestPydanticAIsSuite(WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, workspaces):
        return workspaces.backend()

    @pytest.fixture
    def fresh_backend(self, workspaces):
        return workspaces.backend

    @pytest.fixture
    def attach_backend(self, workspaces):
        return workspaces.backend

    @pytest.fixture
    def destroy_environment(self, workspaces):
        return lambda backend: workspaces.destroy(backend.ref)


def run_the_prompt(messages, _):
    last = messages[-1].parts[-1]
    is_prompt = last.part_kind == "user-prompt"
    return ModelResponse(
        [ToolCallPart("shell", {"script": last.content}) if is_prompt else TextPart(last.content)]
    )


async def shell(ctx: RunContext, script: str) -> str:
    return (await ctx.workspace.run(script, shell=True)).stdout


async def test_a_saved_conversation_wakes_its_sandbox_and_renews_its_ttl(client, workspaces, labels):
    agent = Agent(FunctionModel(run_the_prompt), tools=[shell], capabilities=[workspaces])
    first = await agent.run("echo ${#TOKEN} | tee note")
    (box,) = await client.list_sandboxes(labels=labels)
    expiry = (await box.stop()).expire_time
    saved = first.all_messages_json()
    assert b"not-for-the-history" not in saved
    assert "not-for-the-history" not in repr(workspaces)

    second = await agent.run("cat note", message_history=ModelMessagesTypeAdapter.validate_json(saved))
    assert second.output == "19\n"
    assert (await box.refresh()).expire_time > expiry
    for _ in range(2):
        await workspaces.destroy(second.workspace.ref)
    assert await client.list_sandboxes(labels=labels) == []


async def test_a_run_that_does_not_use_its_workspace_makes_no_sandbox(client, workspaces, labels):
    result = await Agent("test", capabilities=[workspaces]).run("Hello.")
    assert await client.list_sandboxes(labels=labels) == []
    await workspaces.destroy(result.workspace.ref)


async def test_attaching_leaves_the_ttl_of_somebody_elses_sandbox(client, workspaces):
    async with client.sandbox(ttl=600) as box:
        expiry = box.info.expire_time
        await workspaces.backend(WorkspaceRef(provider="sandkeeper", id=box.id)).working_dir()
        assert (await box.refresh()).expire_time == expiry


async def test_a_create_that_is_cancelled_keeps_its_ref(client, workspaces, labels):
    by_asyncio, by_anyio = workspaces.backend(), workspaces.backend()
    task = asyncio.create_task(by_asyncio.working_dir())
    asyncio.get_running_loop().call_soon(task.cancel)
    await asyncio.wait([task])
    with anyio.move_on_after(0.001):
        await by_anyio.working_dir()
    assert task.cancelled()
    assert {box.id for box in await client.list_sandboxes(labels=labels)} == {
        by_asyncio.ref.id,
        by_anyio.ref.id,
    }


async def test_a_sandbox_that_cannot_start_is_unavailable_and_is_not_left(client, labels):
    never_healthy = {"main_command": "exit 1", "health_check": sandkeeper.HealthCheck(tcp_port=1)}
    with pytest.raises(WorkspaceUnavailableError):
        await SandkeeperWorkspace(client, labels=labels, **never_healthy).backend().working_dir()
    assert await client.list_sandboxes(labels=labels) == []


async def test_a_timeout_has_the_output_so_far(workspace):
    with pytest.raises(WorkspaceTimeoutError) as caught:
        await workspace.run("echo out; echo err >&2; sleep 600", shell=True, timeout=1)
    assert (caught.value.stdout, caught.value.stderr) == ("out\n", "err\n")


async def test_a_flood_of_output_kills_the_command(workspace):
    with pytest.raises(WorkspaceOutputLimitError) as caught:
        await workspace.run("echo $$; exec yes", shell=True)
    pid = caught.value.stdout.partition("\n")[0]
    assert (
        await workspace.run(["tail", "-s0.05", f"--pid={pid}", "-f", "/dev/null"], timeout=30)
    ).exit_code == 0


async def test_a_copy_keeps_modes_and_a_failed_one_leaves_nothing(workspace):
    await workspace.run("mkdir a; echo echo hi > a/-run; chmod +x a/-run", shell=True)
    await workspace.copy("a", "b")
    assert (await workspace.run("b/-run", shell=True)).stdout == "hi\n"
    await workspace.run("chmod 0 a/-run", shell=True)
    with pytest.raises(OSError, match="Permission denied"):
        await workspace.copy("a", "c")
    assert [entry.name for entry in await workspace.list_dir(".")] == ["a", "b"]


async def test_the_working_directory_cannot_be_removed_through_a_link(workspace):
    await workspace.run(["ln", "-s", "/", "root"])
    with pytest.raises(ValueError, match="working directory"):
        await workspace.remove("root/workspace")
    await workspace.remove("root")
    assert await workspace.list_dir(".") == []


async def test_realpath_agrees_with_pythons(workspace):
    await workspace.run("mkdir -p a/b; ln -s a/b near; ln -s //tmp/ far; ln -s near/../gone odd", shell=True)
    paths = [
        f"/workspace/{p}" for p in ("near/..", "far/x", "odd/y/../z", "./a//b/", "../../..", "gone/../near")
    ]
    script = "import os, sys; print(*map(os.path.realpath, sys.argv[1:]))"
    expected = (await workspace.run(["python3", "-c", script, *paths])).stdout.split()
    assert [await workspace.realpath(path) for path in paths] == expected


async def test_mistakes_are_refused_at_once(client, workspaces, workspace):
    with pytest.raises(TypeError, match="'imag'"):
        SandkeeperWorkspace(client, imag="debian")
    with pytest.raises(TypeError, match="AsyncClient"), sandkeeper.Client() as blocking:
        SandkeeperWorkspace(blocking)
    with pytest.raises(ValueError, match="'other'"):
        await workspaces.destroy(WorkspaceRef(provider="other", id="x"))
    with pytest.raises(ValueError, match="NUL"):
        await workspace.run(["echo", "\0"])
