import asyncio
import http.client
import io
import json
import tarfile
from pathlib import Path
from uuid import uuid4

import pytest
from agents import RunConfig, Runner, RunState, function_tool
from agents.sandbox import (
    LocalSnapshotSpec,
    Manifest,
    SandboxAgent,
    SandboxPathGrant,
    SandboxRunConfig,
    errors,
)
from agents.sandbox.entries import File, LocalFile
from agents.sandbox.manifest import Environment
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

import sandkeeper
from sandkeeper.adapters.openai_agents import SandkeeperSandboxClient

PATCH = "*** Begin Patch\n*** Update File: add.py\n@@\n-print(2 - 3)\n+print(2 + 3)\n*** End Patch\n"
DONE = [assistant_message("Done.")]


@pytest.fixture
def left(client, labels):
    return lambda: client.list_sandboxes(labels=labels)


@pytest.fixture
def make(client, labels):
    return lambda **options: SandkeeperSandboxClient(client, labels=labels, **options)


@pytest.fixture
async def session(make):
    async with await make(exposed_ports=[8000]).create() as session:
        yield session


def shell(script, **arguments):
    return [function_call("exec_command", {"cmd": script, **arguments}, call_id=uuid4().hex)]


def config(sandboxes, directory):
    sandbox = SandboxRunConfig(client=sandboxes, snapshot=LocalSnapshotSpec(base_path=directory))
    return RunConfig(sandbox=sandbox, tracing_disabled=True)


def last_output(result):
    outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    return outputs[-1].partition("Output:\n")[2]


@function_tool(needs_approval=True)
def review() -> str:
    return "Approved."


@pytest.mark.parametrize("keep", [False, True])
async def test_an_agent_edits_a_file_waits_for_approval_resumes_and_runs_it(make, left, tmp_path, keep):
    steps = [
        [ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", input=PATCH, call_id="edit")],
        shell("echo kept > ~/outside"),
        [function_call("review", {}, call_id="review")],
        shell("python3 add.py; echo ${#TOKEN} $MODE; cat ~/outside 2>/dev/null"),
        DONE,
    ]
    manifest = Manifest(
        entries={"add.py": File(content=b"print(2 - 3)\n")}, environment=Environment(value={"MODE": "test"})
    )
    agent = SandboxAgent(name="Coder", model=ScriptedModel(steps), tools=[review], default_manifest=manifest)

    def new_config():
        return config(make(keep=keep, secret_env={"TOKEN": "not-for-the-state"}), tmp_path)

    paused = await Runner.run(agent, "Fix add.py.", run_config=new_config())
    saved = json.dumps(paused.to_state().to_json())
    assert "not-for-the-state" not in saved
    assert [box.info.state for box in await left()] == ["stopped"] * keep

    state = await RunState.from_json(agent, json.loads(saved))
    state.approve(*state.get_interruptions())
    finished = await Runner.run(agent, state, run_config=new_config())
    assert last_output(finished) == "5\n17 test\n" + "kept\n" * keep
    assert [(box.info.state, bool(box.info.expire_time)) for box in await left()] == [
        ("stopped", True)
    ] * keep


async def test_an_agent_runs_as_a_user_of_its_own(make, tmp_path):
    agent = SandboxAgent(name="Coder", model=ScriptedModel([shell("id -un"), DONE]), run_as="coder")
    result = await Runner.run(agent, "Who are you?", run_config=config(make(sudo=False), tmp_path))
    assert last_output(result) == "coder\n"


async def test_a_cancelled_run_leaves_no_sandbox(make, left, tmp_path):
    agent = SandboxAgent(name="Coder", model=ScriptedModel([shell("sleep 600", yield_time_ms=30_000)]))
    run = asyncio.create_task(Runner.run(agent, "Wait.", run_config=config(make(), tmp_path)))
    async with asyncio.timeout(30):
        while not (boxes := [box for box in await left() if box.info.state == "running"]):
            pass
        while not any("sleep 600" in command.info.summary for command in await boxes[0].list_commands()):
            pass
    run.cancel()
    await asyncio.wait([run])
    assert run.cancelled()
    assert await left() == []


@pytest.mark.parametrize("keep", [False, True])
async def test_a_start_that_fails_leaves_no_sandbox(make, left, keep):
    manifest = Manifest(entries={"a": LocalFile(src=Path("no-such-file"))})
    with pytest.raises(errors.SandboxError):
        await (await make(keep=keep).create(manifest=manifest)).start()
    with pytest.raises(errors.WorkspaceStartError, match="nowhere") as caught:
        await (await make(keep=keep, provider="nowhere").create()).start()
    assert caught.value.retryable is False
    assert await left() == []


async def test_a_session_that_was_never_closed_is_found_again(make, left):
    sandboxes = make()
    abandoned = await sandboxes.create(manifest=Manifest(root="/srv/my app"))
    await abandoned.start()
    await abandoned.exec("pwd > where")
    state = sandboxes.deserialize_session_state(sandboxes.serialize_session_state(abandoned.state))
    async with await sandboxes.resume(state) as resumed:
        assert (await resumed.read(Path("where"))).read() == b"/srv/my app\n"
    assert await left() == []


async def test_a_state_cannot_take_over_another_sandbox(make, client):
    async with client.sandbox() as other:
        state = (await make().create()).state.model_copy(update={"sandbox_id": other.id})
        async with await make().resume(state) as session:
            assert session.state.sandbox_id != other.id
        assert (await other.refresh()).state == "running"


async def test_a_snapshot_keeps_bytes_modes_and_links_but_nothing_ephemeral(make, tmp_path):
    manifest = Manifest(entries={"conf/token": File(content=b"short-lived", ephemeral=True)})
    async with await make().create(
        manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path)
    ) as first:
        await first.write(Path("it's/$(a) b"), io.BytesIO(bytes(range(256))))
        await first.exec("chmod 750 it*/*; ln -s /usr/bin/python3 python; mkfifo pipe")
    with tarfile.open(next(tmp_path.glob("*.tar"))) as saved:
        assert sorted(saved.getnames()) == ["conf", "it's", "it's/$(a) b", "python"]
    async with await make().resume(first.state) as second:
        assert (await second.read(Path("it's/$(a) b"))).read() == bytes(range(256))
        assert await second.read_bounded(Path("it's/$(a) b"), max_bytes=2) == b"\0\1"
        shown = await second.exec("stat -c %a it*/*; readlink python; cat conf/token")
        assert shown.stdout == b"750\n/usr/bin/python3\nshort-lived"


@pytest.mark.parametrize("mounted", ["/workspace", "/workspace/a/shared"])
async def test_a_restore_does_not_roll_back_a_volume(make, client, tmp_path, mounted):
    volume = await client.volumes.create(uuid4().hex, size_bytes="64M")
    mounts = [f"{volume.volume_id}:{mounted}"]
    async with await make(mounts=mounts).create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
        await first.exec(f"echo own > own; echo old > {mounted}/changed")
    await client.run_once(f"cd {mounted}; echo new > changed; echo added > added", mounts=mounts)
    async with await make(mounts=mounts).resume(first.state) as second:
        assert (
            await second.exec(f"cat own {mounted}/changed {mounted}/added")
        ).stdout == b"own\nnew\nadded\n"
    await second.aclose()
    await client.volumes.delete(volume.volume_id)


async def test_a_manifests_variables_reach_each_kind_of_command(make):
    variables = {"PATH": "/opt/tools:/usr/bin:/bin", "STAGE": "development"}
    async with await make().create(manifest=Manifest(environment=Environment(value=variables))) as session:
        argv, expected = ("printenv", *variables), b"/opt/tools:/usr/bin:/bin\ndevelopment\n"
        assert (await session.exec(*argv, shell=False)).stdout == expected
        assert (await session.pty_exec_start(*argv, shell=False)).output == expected


async def test_a_terminal_takes_input_and_ctrl_c(session):
    update = await session.pty_exec_start("read word; echo got $word; sleep 600", tty=True, yield_time_s=0)
    seen, typed = b"", "é\n"
    async with asyncio.timeout(30):
        while "got é".encode() not in seen:
            more = await session.pty_write_stdin(session_id=update.process_id, chars=typed)
            seen, typed = seen + more.output, "\n"
    ended = await session.pty_write_stdin(session_id=update.process_id, chars="\x03", yield_time_s=30)
    assert (ended.process_id, ended.exit_code) == (None, 130)
    with pytest.raises(errors.PtySessionNotFoundError):
        await session.pty_write_stdin(session_id=update.process_id, chars="")


async def test_a_long_command_is_read_in_turns_with_no_character_split(session):
    script = r"printf 'one \303'; until [ -e go ]; do sleep 0.05; done; printf '\251 two'; exit 4"
    first = await session.pty_exec_start(script, yield_time_s=0)
    with pytest.raises(RuntimeError, match="stdin is not available"):
        await session.pty_write_stdin(session_id=first.process_id, chars="x")
    await session.write(Path("go"), io.BytesIO())
    second = await session.pty_write_stdin(session_id=first.process_id, chars="", yield_time_s=30)
    assert ((first.output + second.output).decode(), second.exit_code) == ("one é two", 4)


async def test_a_flood_of_output_is_cut_to_its_end(session):
    update = await session.pty_exec_start("head -c 80000000 /dev/zero; echo end", yield_time_s=30)
    assert update.output == b"[Earlier output was dropped.]\n" + bytes(1024 * 1024 - 4) + b"end\n"


async def test_the_model_is_told_of_a_command_that_cannot_run(session):
    assert b"NUL" in (await session.pty_exec_start("echo \0")).output
    update = await session.pty_exec_start("true", shell=["no-such-shell", "-c"])
    assert (update.exit_code, b"no-such-shell" in update.output) == (127, True)


async def test_stopping_the_session_kills_its_commands(session, client):
    await session.pty_exec_start("sleep 600", yield_time_s=0)
    await session.stop()
    commands = await (await client.get_sandbox(session.state.sandbox_id)).list_commands()
    assert [c.info.result.outcome for c in commands if "sleep 600" in c.info.summary] == ["cancelled"]


async def test_a_port_has_a_url(session, client):
    await session.pty_exec_start("echo hello > index.html; python3 -m http.server 8000", yield_time_s=0)
    await (await client.get_sandbox(session.state.sandbox_id)).wait_for_port(8000)
    endpoint = await session.resolve_exposed_port(8000)
    connection = http.client.HTTPConnection("127.0.0.1", endpoint.port, timeout=30)
    connection.request("GET", "/", headers={"Host": endpoint.host})
    assert connection.getresponse().read() == b"hello\n"
    connection.close()


async def test_failures_are_the_frameworks_errors(session, client):
    await session.exec("ln -s /etc out; mkdir directory")
    with pytest.raises(errors.WorkspaceReadNotFoundError):
        await session.read(Path("missing"))
    with pytest.raises(errors.InvalidManifestPathError):
        await session.read(Path("out/passwd"))
    with pytest.raises(errors.WorkspaceArchiveWriteError):
        await session.write(Path("directory"), io.BytesIO())
    with pytest.raises(errors.WorkspaceArchiveWriteError):
        await session.hydrate_workspace(io.BytesIO(b"not a tar"))
    with pytest.raises(errors.ExecTimeoutError):
        await session.exec("sleep 600", timeout=0.2)
    await client.destroy_sandbox(session.state.sandbox_id)
    assert not await session.running()
    with pytest.raises(errors.ExecTransportError) as caught:
        await session.exec("true")
    assert (type(caught.value.cause), caught.value.retryable) == (
        sandkeeper.errors.SandboxNotFoundError,
        False,
    )


async def test_what_it_cannot_honour_is_refused(make, tmp_path):
    with pytest.raises(TypeError, match="root"):
        make(workdir="/srv")
    grant = SandboxPathGrant(path="/data", host_path=str(tmp_path))
    with pytest.raises(errors.MountConfigError, match="mounts"):
        await make().create(manifest=Manifest(extra_path_grants=(grant,)))


@pytest.mark.parametrize(("mode", "name"), [("w:gz", "short"), ("w", "x" * 100_000)], ids=["gzip", "header"])
async def test_a_workspace_is_not_saved_from_an_archive_that_no_guest_makes(session, monkeypatch, mode, name):
    forged = io.BytesIO()
    with tarfile.open(fileobj=forged, mode=mode) as archive:
        archive.addfile(tarfile.TarInfo(name))

    async def pieces():
        yield None
        yield forged.getvalue()

    with monkeypatch.context() as patch:
        patch.setattr(sandkeeper.AsyncFiles, "download_archive", lambda *_: sandkeeper.AsyncStream(pieces()))
        with pytest.raises(errors.WorkspaceArchiveReadError):
            await session.persist_workspace()
