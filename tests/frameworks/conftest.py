from uuid import uuid4

import pytest

import sandkeeper


@pytest.fixture
def labels():
    return {"test": uuid4().hex}


@pytest.fixture
async def client(labels):
    async with sandkeeper.AsyncClient() as client:
        yield client
        await client.destroy_sandboxes(labels=labels)
