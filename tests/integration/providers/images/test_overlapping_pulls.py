"""Pulls that need the same layer."""

import asyncio
import threading

import pytest

from sandkeeper_server.providers.images.directory import StoreDirectory, try_lock
from sandkeeper_server.providers.images.registry import Repository
from tests.harness.layers import file, layer
from tests.harness.provider_driver import patience
from tests.harness.registry import running_registry
from tests.harness.waiting import PATIENCE

pytestmark = pytest.mark.slow

BASE, A, B = (layer(file(name, name.encode())) for name in ("base", "a", "b"))


async def test_a_registry_that_stalls_on_a_layer_delays_no_pull_from_another(
    open_store, image_registry, tmp_path, monkeypatch
):
    stalled, download = asyncio.Event(), Repository.download

    async def stall_once(*arguments):
        if not stalled.is_set():
            stalled.set()
            await asyncio.Future()
        await download(*arguments)

    monkeypatch.setattr(Repository, "download", stall_once)
    store = open_store(insecure_registries=["127.0.0.1"])
    with running_registry(tmp_path, auth=None) as slow:
        waiting = asyncio.create_task(store.pull(slow.publish(BASE), patience()))
        await stalled.wait()

        image = await store.pull(image_registry.publish(BASE, A), patience().within(PATIENCE / 2))

        waiting.cancel()
    assert (image.layers[0] / "base").read_text() == "base"


async def test_a_registry_is_asked_once_for_a_layer_that_two_images_share(store, image_registry):
    lines = []

    await asyncio.gather(
        *(store.pull(image_registry.publish(BASE, top), patience(), lines.append) for top in (A, B))
    )

    assert sum(line.startswith("layer 1 of 2: downloading") for line in lines) == 1


async def test_a_cancelled_pull_keeps_a_layers_lock_while_it_still_moves_the_draft(
    store, image_registry, monkeypatch
):
    """Or it could give another pull's half-made draft the layer's name."""
    moving, go_on, finish_draft = asyncio.Queue(), threading.Event(), StoreDirectory.finish_draft
    loop = asyncio.get_running_loop()

    def finish_slowly(directory, path, size):
        loop.call_soon_threadsafe(moving.put_nowait, path)
        go_on.wait(PATIENCE)
        finish_draft(directory, path, size)

    monkeypatch.setattr(StoreDirectory, "finish_draft", finish_slowly)
    waiting = asyncio.create_task(store.pull(image_registry.publish(A), patience()))
    path = await moving.get()
    waiting.cancel()

    closing = asyncio.create_task(store.close())
    await asyncio.wait([closing], timeout=0.2)
    with path.with_suffix(".lock").open("ab") as lock:
        was_free = try_lock(lock)
    go_on.set()
    await closing

    assert not was_free
    assert (path / "a").exists()
