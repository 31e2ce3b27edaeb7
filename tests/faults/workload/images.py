"""Pulls and builds, each followed by a look at what it made."""

import itertools

from tests.faults.caller import is_final
from tests.faults.history import content_of
from tests.faults.workload.commands import upload_of
from tests.harness import layers

_DOCKERFILE = """
FROM {image}
RUN mkdir /built && echo {first} >> /built/steps
COPY data /built/
RUN echo last >> /built/steps && wc -c < /built/data >> /built/steps
"""
_MOST_BUILD_ATTEMPTS = 12


def pull(client):
    name = client.new_id("image")
    content = content_of(name, int(100_000 ** client.rng.random())).hex().encode()
    client.deployment.images.publish(name, content)
    image = f"{client.provider.registry}/{name}"
    client.expect_in_new_sandbox(f"the file of {image}", content, "cat /pulled", image=image)


def build(client):
    """Builds often share their first step. One that meets too many kills is abandoned, as a user would."""
    snapshot_id, first = client.new_id("build"), client.rng.randrange(3)
    data = content_of(snapshot_id, int(300_000 ** client.rng.random()))
    dockerfile = _DOCKERFILE.format(image=client.provider.image, first=first)
    request = {
        "snapshot_id": snapshot_id,
        "dockerfile": dockerfile,
        "spec": {"provider": client.provider.name},
    }
    try:
        if _build(client, layers.layer(layers.file("data", data)), request):
            expected = f"{first}\nlast\n{len(data)}\n".encode()
            script = "cat /built/steps"
            client.expect_in_new_sandbox(
                f"the steps of {snapshot_id}", expected, script, snapshot_id=snapshot_id
            )
    finally:
        client.doubt(lambda client: client.caller.insist("DeleteSnapshot", snapshot_id=snapshot_id))


def _build(client, context, request):
    caller = client.caller.at_one_replica()
    for budget in itertools.islice(caller.budgets(f"building {request}"), _MOST_BUILD_ATTEMPTS):
        uploaded = caller.insist("UploadBuildContext", messages=upload_of(context))
        if uploaded.failure:
            return False
        call = caller.once("BuildSnapshot", budget, context_id=uploaded.response.context_id, **request)
        if is_final(call) and call.reason != "BUILD_CONTEXT_NOT_FOUND":
            return call.failure is None
    return False
