"""The Docker provider on a private Podman."""

from functools import partial

from tests.harness import docker_backend

backend = partial(docker_backend.backend, kind=docker_backend.PrivatePodman)
