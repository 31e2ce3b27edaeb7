import asyncio
import functools
import signal
import subprocess
import sys
import uuid

import mcp
import pytest

import sandkeeper
from sandkeeper.adapters.mcp import build_server
from tests.harness.server import clean_environment
from tests.harness.waiting import PATIENCE, wait_for


@pytest.fixture
async def tools(server, box):
    async with sandkeeper.AsyncClient(server.address, api_key="", ca_file="") as client:
        yield build_server(await client.get_sandbox(box.id))


def labelled(server, value):
    with sandkeeper.Client(server.address, api_key="", ca_file="") as client:
        return client.list_sandboxes(labels={"test": value})


async def test_the_command_serves_a_sandbox_of_its_own_until_the_agent_leaves(server):
    label = uuid.uuid4().hex
    arguments = [
        "-m",
        "sandkeeper",
        "--address",
        server.address,
        "mcp",
        "-l",
        f"test={label}",
        "-e",
        "WHO=agent",
    ]
    async with mcp.Client(mcp.StdioServerParameters(command=sys.executable, args=arguments)) as agent:
        names = {tool.name for tool in (await agent.list_tools()).tools}
        assert names == {
            "shell",
            "run_code",
            "start_service",
            "stop_service",
            "wait_for_port",
            "read_file",
            "write_file",
            "edit_file",
            "list_directory",
            "search_files",
            "save_checkpoint",
            "restore_checkpoint",
        }
        await agent.call_tool("shell", {"command": "cd /tmp"})
        result = await agent.call_tool("shell", {"command": "echo $WHO $PWD; false"})
        assert result.structured_content == {
            "exit_code": 1,
            "stdout": "agent /tmp\n",
            "stderr": "",
            "notes": [],
        }
        await agent.call_tool("save_checkpoint", {})
        await agent.call_tool("shell", {"command": "cd /"})
        assert (await agent.call_tool("restore_checkpoint", {"number": 2})).is_error
        await agent.call_tool("restore_checkpoint", {"number": 1})
        assert (await agent.call_tool("shell", {"command": "pwd"})).structured_content["stdout"] == "/tmp\n"
        (box,) = labelled(server, label)
    wait_for(lambda: not labelled(server, label))
    with sandkeeper.Client(server.address, api_key="", ca_file="") as client:
        wait_for(lambda: not client.list_snapshots(sandbox_id=box.id))


@pytest.mark.parametrize("ending", [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)])
def test_a_signal_ends_it_although_stdin_is_open(server, ending):
    label = uuid.uuid4().hex
    command = [sys.executable, "-m", "sandkeeper", "--address", server.address, "mcp", "-l", f"test={label}"]
    # The tests may run under nohup, and what that ignores stays ignored.
    command = ["env", "--default-signal=HUP", *command]
    with subprocess.Popen(
        command, env=clean_environment(), stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        wait_for(lambda: labelled(server, label))
        process.send_signal(ending)
        assert (process.wait(PATIENCE), process.stderr.read()) == (128 + ending, b"")
    assert labelled(server, label) == []


async def test_files_are_written_edited_in_parallel_and_read(tools):
    async with mcp.Client(tools) as agent:
        await agent.call_tool("write_file", {"path": "src/a.txt", "content": "one two two\r\n3"})
        edits = [{"path": "src/a.txt", "old_text": old, "new_text": "é"} for old in ("one", "two", "3")]
        results = await asyncio.gather(*(agent.call_tool("edit_file", edit) for edit in edits))
        assert [result.is_error for result in results] == [False, True, False]
        assert "2 times" in results[1].content[0].text
        assert (await agent.call_tool("read_file", {"path": "src/a.txt"})).content[0].text == "é two two\r\né"
        assert (await agent.call_tool("list_directory", {"path": "src"})).content[0].text == "file\t14\ta.txt"


async def test_a_tree_is_searched_listed_and_edited_throughout(tools, box):
    box.output("mkdir src .git; echo 'x = x' | tee src/a.py .git/b.py; seq 300 >numbers")

    async def ask(tool, **arguments):
        return (await agent.call_tool(tool, arguments)).content[0].text

    async with mcp.Client(tools) as agent:
        assert await ask("search_files", glob="*.py") == "/workspace/src/a.py"
        edit = {"path": "src/a.py", "old_text": "x", "new_text": "y", "replace_all": True}
        assert await ask("edit_file", **edit) == "Edited /workspace/src/a.py in 2 places."
        assert await ask("search_files", pattern="= .") == "/workspace/src/a.py:1:y = y"
        assert "There are more matches" in await ask("search_files", pattern=r"\d")
        assert "pattern is not valid" in await ask("search_files", pattern="(")
        assert (await ask("list_directory", depth=2)).endswith("file\t6\tsrc/a.py")
        box.output("touch src/{1..1001}")
        assert (await ask("list_directory", path="src")).splitlines()[1000:] == [
            "[There are more entries; use search_files.]"
        ]


async def test_text_that_looks_like_json_stays_text(tools, box):
    async with mcp.Client(tools) as agent:
        await agent.call_tool("write_file", {"path": "a.json", "content": '{"a":  null}'})
    assert box.output("cat a.json") == '{"a":  null}'


async def test_the_model_is_told_about_errors_timeouts_and_what_was_cut(tools):
    async with mcp.Client(tools) as agent:
        missing = await agent.call_tool("read_file", {"path": "absent"})
        assert missing.is_error
        assert "absent" in missing.content[0].text
        slow = await agent.call_tool("shell", {"command": "sleep 600", "timeout": 0.2})
        assert "timed out" in slow.structured_content["notes"][0]
        long = await agent.call_tool(
            "shell", {"command": "{ printf x; printf 'é%.0s' {1..40000}; } | tee long"}
        )
        assert "last 32768 bytes" in long.structured_content["notes"][0]
        first = (await agent.call_tool("read_file", {"path": "long"})).content[0].text
        assert first.endswith("é\n[The file goes on at offset 65535.]")


async def test_a_tilde_is_the_home_as_in_the_shell(tools, box):
    async with mcp.Client(tools) as agent:
        await agent.call_tool("write_file", {"path": "~/note", "content": "one"})
        await agent.call_tool("edit_file", {"path": "~/note", "old_text": "one", "new_text": "two"})
        await agent.call_tool("write_file", {"path": "~backup", "content": "!"})
        assert (await agent.call_tool("read_file", {"path": "~/note"})).content[0].text == "two"
        assert "note" in (await agent.call_tool("list_directory", {"path": "~"})).content[0].text
    assert box.output("cat ~/note ./~backup") == "two!"


async def test_the_model_is_told_why_a_command_did_not_start(tools, monkeypatch):
    in_absent_directory = functools.partialmethod(sandkeeper.AsyncSandbox.exec, cwd="/absent")
    monkeypatch.setattr(sandkeeper.AsyncSandbox, "exec", in_absent_directory)
    async with mcp.Client(tools) as agent:
        result = (await agent.call_tool("shell", {"command": "true"})).structured_content
    assert "'/absent': No such file" in result["stderr"]
    assert "did not start" in result["notes"][0]
