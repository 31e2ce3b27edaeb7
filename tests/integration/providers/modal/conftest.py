import uuid

import pytest

from sandkeeper_server.clock import Clock
from sandkeeper_server.providers.contract import ProviderContext
from sandkeeper_server.providers.modal import ModalSettings, plugin
from tests.conftest import scratch_directory
from tests.harness import modal_backend


@pytest.fixture
def modal(monkeypatch):
    with scratch_directory() as directory, modal_backend.stand_in(directory) as modal:
        for name, value in (
            modal.env | {"MODAL_MAX_THROTTLE_WAIT": "", "MODAL_IMAGE_BUILDER_VERSION": ""}
        ).items():
            monkeypatch.setenv(name, value)
        yield modal


@pytest.fixture
async def open_provider(modal, tmp_path):
    """Providers of one deployment, as its replicas or its restarted server would have."""
    context, providers = ProviderContext(uuid.uuid4().hex[:16], tmp_path, Clock()), []

    def open_provider(**settings):
        providers.append(plugin.open(ModalSettings(**settings), context))
        return providers[-1]

    yield open_provider
    for provider in providers:
        await provider.close()


@pytest.fixture
def provider(open_provider):
    return open_provider()
