import asyncio
import os
import threading
import uuid

import anyio
import pytest

import sandkeeper
from sandkeeper import errors
from sandkeeper.archives import staging


@pytest.fixture
async def client(server):
    async with sandkeeper.AsyncClient(server.address, api_key="", ca_file="") as client:
        yield client


async def test_commands_overlap(client):
    async with client.sandbox() as box:
        await box.exec("mkfifo pipe")
        read, _ = await asyncio.gather(box.exec(["cat", "pipe"]), box.exec(["sh", "-c", "echo met > pipe"]))
        assert read.stdout == "met\n"


async def test_input_may_be_asynchronous_and_answer_the_output(client):
    answers = asyncio.Queue()

    async def typed():
        yield await answers.get()

    async with (
        client.sandbox() as box,
        box.stream("echo name?; read name; echo hi $name", stdin=typed()) as output,
    ):
        assert (await anext(output)).text == "name?\n"
        answers.put_nowait(b"Ada\n")
        assert [piece.text async for piece in output] == ["hi Ada\n"]
        assert output.result.ok


async def test_files_and_their_errors(client, tmp_path):
    (tmp_path / "up").mkdir()
    (tmp_path / "up/data").write_bytes(data := os.urandom(5_000_000))
    async with client.sandbox() as box:
        await box.files.upload(tmp_path / "up", "there")
        await box.files.download("there", tmp_path / "down")
        with pytest.raises(IsADirectoryError):
            await box.files.write("there", data)
    assert (tmp_path / "down/data").read_bytes() == data


async def test_an_upload_that_is_refused_midway_keeps_its_reason(client):
    async with client.sandbox() as box:
        uploads = [box.files.write("/workspace", bytes(2_000_000)) for _ in range(100)]
        errors = await asyncio.gather(*uploads, return_exceptions=True)
    assert {error.reason for error in errors} == {"IS_DIRECTORY"}


async def test_even_repeated_cancellation_destroys_the_sandbox(client):
    with anyio.CancelScope() as scope:
        async with client.sandbox() as box:
            scope.cancel()
            await box.exec("sleep 600")
    with pytest.raises(errors.SandboxNotFoundError):
        await box.refresh()


@pytest.mark.slow
async def test_closing_a_client_destroys_the_sandboxes_of_its_open_blocks(server, client):
    labels, entered = {"test": uuid.uuid4().hex}, asyncio.Barrier(4)

    async def work(closing):
        async with closing.sandbox(labels=labels) as box:
            await entered.wait()
            await box.exec("sleep 600")

    # This is what remains when one task of a `gather` fails.
    async with sandkeeper.AsyncClient(server.address, api_key="", ca_file="") as closing:
        lasting = await closing.create_sandbox(labels=labels)
        others = asyncio.gather(*(work(closing) for _ in range(3)), return_exceptions=True)
        await entered.wait()
    assert await client.destroy_sandboxes(labels=labels) == [lasting.id]
    assert all(isinstance(ending, errors.SandkeeperError | None) for ending in await others)


@pytest.mark.slow
async def test_a_block_that_is_cancelled_before_its_session_is_known_deletes_it(client, monkeypatch):
    create_session = sandkeeper.AsyncSandbox.create_session

    async def answered_too_late(*arguments, **options):
        await create_session(*arguments, **options)
        raise asyncio.CancelledError

    monkeypatch.setattr(sandkeeper.AsyncSandbox, "create_session", answered_too_late)
    async with client.sandbox() as box:
        before = [session.id for session in await box.list_sessions()]
        with pytest.raises(asyncio.CancelledError):
            async with box.session():
                pass
        assert [session.id for session in await box.list_sessions()] == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "step", "expected"), [("tree/file", "new_id", []), ("tree", "unpack", ["down", "file"])]
)
async def test_a_cancelled_download_leaves_all_or_nothing(
    client, tmp_path, monkeypatch, source, step, expected
):
    loop, real, resumed = asyncio.get_running_loop(), getattr(staging, step), threading.Event()

    def cancelled_meanwhile(*arguments):
        loop.call_soon_threadsafe(download.cancel)
        resumed.wait()
        return real(*arguments)

    monkeypatch.setattr(staging, step, cancelled_meanwhile)
    async with client.sandbox() as box:
        await box.files.write("tree/file", "whole")
        download = asyncio.create_task(box.files.download(source, tmp_path / "down"))
        while not download.cancelling():
            await box.refresh()
        await box.refresh()
        resumed.set()
        await asyncio.wait([download])
    assert download.cancelled()
    assert sorted(path.name for path in tmp_path.rglob("*")) == expected


async def test_a_watch_is_live_from_entering_its_block(client):
    async with client.sandbox() as box, client.watch_events(sandbox_id=box.id) as events:
        await box.create_session("new")
        assert (await anext(events)).data.session_id == "new"


async def test_the_blocking_client_works_inside_a_running_loop_as_in_a_notebook(server):
    with sandkeeper.Client(server.address, api_key="", ca_file="") as client, client.sandbox() as box:
        assert [piece.text for piece in box.stream("echo hi")] == ["hi\n"]
