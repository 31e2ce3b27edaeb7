"""The local provider with an image, from a registry on loopback."""

from contextlib import contextmanager

from tests.harness.registry import publish_bash_image, running_registry
from tests.harness.server import Backend


@contextmanager
def backend(directory):
    with running_registry(directory) as registry:
        image = publish_bash_image(registry)
        yield Backend(image.settings, image.env, {"provider": "local", "image": image.reference})
