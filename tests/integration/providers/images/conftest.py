import os

import pytest

from sandkeeper_server.providers.id_map import IdMap
from sandkeeper_server.providers.images import registry as registry_client
from sandkeeper_server.providers.images.settings import ImageSettings
from sandkeeper_server.providers.images.store import ImageStore
from tests.harness.provider_driver import patience


@pytest.fixture
def owner():
    if os.geteuid() != 0:
        return IdMap(os.geteuid(), os.getegid())
    return IdMap(65531, 65531, 1 << 28, 1 << 28)


@pytest.fixture
async def open_store(tmp_path, owner, image_registry, monkeypatch):
    """Stores over one directory, as several processes would have. They can pull from `image_registry`."""
    for name, value in image_registry.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(registry_client, "RETRY_PAUSES", (0, 0))
    stores = []

    def open_store(clock=None, reserve=0, **settings):
        settings = ImageSettings(**image_registry.settings | settings)
        stores.append(ImageStore(tmp_path / "store", settings, owner, clock=clock, reserve=reserve))
        return stores[-1]

    yield open_store
    for store in stores:
        await store.close()


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture
def unpack(store, image_registry):
    return lambda *tars, **options: store.pull(image_registry.publish(*tars, **options), patience())


@pytest.fixture
def trees(tmp_path):
    """The names of the store's layers, drafts and trash."""
    return lambda: {path.name for path in tmp_path.glob("store/*/layers/*") if path.is_dir()}
