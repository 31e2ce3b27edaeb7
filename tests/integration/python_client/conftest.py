import uuid

import pytest

import sandkeeper


@pytest.fixture(scope="session")
def client(server):
    with sandkeeper.Client(server.address, api_key="", ca_file="") as client:
        yield client


@pytest.fixture
def box(client):
    with client.sandbox() as box:
        yield box


@pytest.fixture
def labels():
    return {"test": uuid.uuid4().hex}
