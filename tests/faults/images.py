"""A run's images, in the storage that all its registries serve."""

from functools import partial

from tests.harness import docker_images, layers
from tests.harness.registry import Storage

_CONFIG = {"Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]}


class Images:
    BASE = "base"

    def __init__(self, directory):
        self.storage = Storage(directory)
        debian = layers.written_by(partial(docker_images.write_debian, more=["python3", "curl"]))
        self.storage.add_image(self.BASE, [debian], config=_CONFIG)
        self._busybox = layers.written_by(docker_images.write_busybox)

    def publish(self, name, content):
        """A small image that shares one layer with the others, and has `content` in /pulled."""
        tars = [self._busybox, layers.layer(layers.file("pulled", content))]
        self.storage.add_image(name, tars, config=_CONFIG)
