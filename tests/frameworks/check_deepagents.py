import asyncio
from concurrent.futures import ThreadPoolExecutor

import deepagents
import pytest
from deepagents.backends.protocol import GlobResult
from deepagents.backends.sandbox import BaseSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests

import sandkeeper
from sandkeeper.adapters.deepagents import SandkeeperSandbox

IS_0_6 = deepagents.__version__.startswith("0.6.")
# docs/deepagents.md gives the reasons.
BEHIND_DEEPAGENTS_0_7 = {
    "test_write_existing_file_fails",
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
    "test_glob_with_directories",
}


@pytest.fixture(scope="module")
def client():
    with sandkeeper.Client() as client:
        yield client


@pytest.fixture(scope="module")
def backend(client):
    with client.sandbox() as box:
        yield SandkeeperSandbox(box)


class TestLangChainsSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, backend):
        return backend

    @pytest.fixture(autouse=True)
    def expect_what_the_suite_has_not_caught_up_with(self, request):
        if request.node.name in BEHIND_DEEPAGENTS_0_7 and not IS_0_6:
            request.applymarker(pytest.mark.xfail(reason="describes deepagents 0.6", raises=AssertionError))


def test_each_command_gets_a_new_bash_with_its_streams_in_order(backend):
    first = backend.execute("cd /tmp; [[ a ]] && echo 'o\"ne'; echo two >&2; printf '\\377'; exit 3")
    assert (first.output, first.exit_code) == ('o"ne\ntwo\n\ufffd', 3)
    assert backend.execute("pwd").output == "/workspace\n"


def test_a_timeout_kills_the_command_and_keeps_its_output(backend):
    result = SandkeeperSandbox(backend.sandbox, timeout=1).execute("echo so far; sleep 600")
    assert result.output.startswith("so far\n\n[The command timed out")
    assert result.exit_code == 143


async def test_cancelling_kills_the_command(backend):
    backend.execute("mkfifo /tmp/started")
    running = asyncio.create_task(backend.aexecute("echo $$ > /tmp/started; sleep 600"))
    pid = int((await backend.aexecute("cat /tmp/started", timeout=30)).output)
    running.cancel()
    await asyncio.wait([running])
    assert (await backend.aexecute(f"tail -s 0.05 --pid {pid} -f /dev/null", timeout=30)).exit_code == 0


def test_a_command_is_not_taken_for_an_option_of_the_shell(backend):
    assert backend.execute("-x 2> /dev/null; echo ran").output == "ran\n"


def test_a_flood_of_output_is_cut_to_its_end(backend):
    result = backend.execute("head -c 9000000 /dev/zero; echo end")
    assert (len(result.output), result.output[-4:], result.truncated) == (4 * 1024 * 1024, "end\n", True)


@pytest.mark.parametrize(
    "command", ["echo \0", "echo \ud800", "#" * 200_000], ids=["NUL", "surrogate", "long"]
)
async def test_the_model_is_told_of_a_command_that_cannot_run(backend, command):
    for result in (backend.execute(command), await backend.aexecute(command)):
        assert result.exit_code not in (0, None)
        assert result.output


def test_parallel_edits_all_count_and_keep_crlf(backend):
    path = "/workspace/it's $(a) file.txt"
    backend.upload_files([(path, b"".join(b"old %d\r\n" % n for n in range(8)))])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: backend.edit(path, f"old {n}\n", f"new {n}\n"), range(8)))
    assert [result.occurrences for result in results] == [1] * 8
    assert backend.download_files([path])[0].content == b"".join(b"new %d\r\n" % n for n in range(8))
    assert "old_text" in backend.edit(path, "", "x").error


async def test_the_asynchronous_file_tools_run_no_command(client):
    with client.sandbox() as box:
        backend = SandkeeperSandbox(box)
        box.files.write("src/a.py", "x = 1\nx = 2\nx = 3\n")
        assert (await backend.aedit("/workspace/src/a.py", "1", "0")).occurrences == 1
        assert [entry["size"] for entry in (await backend.als("/workspace/src")).entries] == [18]
        assert (await backend.agrep("= 0")).matches == [
            {"path": "/workspace/src/a.py", "line": 1, "text": "x = 0"}
        ]
        if not IS_0_6:
            assert (await backend.awrite("/workspace/src/a.py", "replaced")).error is None
            assert (await backend.aread("/workspace/src/a.py")).file_data["content"] == "replaced"
        assert box.list_commands() == []


@pytest.mark.parametrize(("pattern", "most", "truncated"), [("x", 2, True), ("x", 3, False), ("", 3, False)])
def test_grep_says_when_it_left_matches_out(backend, pattern, most, truncated):
    backend.upload_files([("/tmp/three.txt", b"x\nx\nx\n")])
    result = backend.grep(pattern, "/tmp/three.txt", max_count=most)
    assert ([match["text"] for match in result.matches], result.truncated) == (["x"] * most, truncated)


TEXTS = {
    "empty.txt": b"",
    "ends.txt": "\ufeffone\r\n\r\nthree\rf\x0cur\u2028\n\n".encode(),
    "unended.txt": b"one\ntwo",
    "latin.txt": b"caf\xe9\n",
    "picture.png": b"text",
    "wide.txt": ("é" * 100_000 + "\n").encode() * 4,
    "one-line.txt": b"x" * 2_000_000 + b"\nlast\n",
    "long.txt": b"".join(b"%d\n" % n for n in range(200_000)),
}


@pytest.mark.parametrize("name", TEXTS)
def test_read_agrees_with_deepagents_own_script(backend, name):
    backend.upload_files([(path := f"/tmp/read/{name}", TEXTS[name])])
    for window in [(0, 2000), (1, 1), (-1, 0), (2, 3), (199_998, 2)]:
        assert backend.read(path, *window) == BaseSandbox.read(backend, path, *window), window


def test_glob_agrees_with_deepagents_own_script(backend):
    names = ["top.py", ".env", "it's $(a).py", "src/a.py", "src/b/c.txt", "dir.py/x", ".github/ci.yml"]
    backend.upload_files([(f"/tmp/glob/{name}", b"") for name in names])
    patterns = (
        "* .* *.py /*.py **/*.yml *.yml src/** src/*/?.txt *.{py,txt} {src/a,top}.py *.{y{a,}ml,z} [!a]*.py"
    )
    for pattern in [
        *patterns.split(),
        "/src/*.py",
        "src/b/c.txt",
        "src/*.txt",
        "no/*",
        "top.py/*",
        ".github/*",
    ]:
        ours, theirs = backend.glob(pattern, "/tmp/glob/"), BaseSandbox.glob(backend, pattern, "/tmp/glob/")
        assert sorted(m["path"] for m in ours.matches) == sorted(m["path"] for m in theirs.matches), pattern
    backend.execute("ln -s glob /tmp/link")
    assert backend.glob("src/*.py", "/tmp/link").matches == [{"path": "/tmp/link/src/a.py", "is_dir": False}]
    assert backend.glob("*", "/tmp/no-such-directory").error
    assert backend.glob("src/*", "/tmp/no-such-directory").error
    assert backend.glob("../*", "/tmp/glob").error


def test_an_absolute_glob_skips_the_rest_of_the_image_unlike_deepagents_own_script(backend):
    backend.upload_files([("/workspace/globbed/a.py", b"")])
    found = backend.glob("/workspace/globbed/*.py")
    assert ([match["path"] for match in found.matches], found.truncated) == (
        ["/workspace/globbed/a.py"],
        False,
    )
    assert backend.glob("/workspace/absent/*.py") == GlobResult(matches=[])


def test_one_refused_file_does_not_stop_the_others(backend):
    responses = backend.upload_files([("/proc/version/x", b""), ("/workspace", b""), ("/tmp/fine", b"")])
    assert [response.error for response in responses] == ["invalid_path", "is_directory", None]


async def test_a_destroyed_sandbox_is_raised_and_not_taken_for_a_missing_file(client):
    with client.sandbox() as box:
        backend = SandkeeperSandbox(box)
    with pytest.raises(sandkeeper.errors.SandboxNotFoundError):
        backend.download_files(["/etc/hosts"])
    with pytest.raises(sandkeeper.errors.SandboxNotFoundError):
        await backend.aexecute("true")
