"""Sandboxes as containers of a Docker engine, from any Linux image."""

import importlib.util
import os
import sys

from sandkeeper_server.errors import StartupError
from sandkeeper_server.providers.contract import ProviderContext, ProviderPlugin, SandboxProvider
from sandkeeper_server.providers.docker.settings import DockerSettings

_USUAL_SOCKET = "/var/run/docker.sock"
_SCHEMES = ("unix://", "tcp://", "http://", "https://", "ssh://")


def _open(settings: DockerSettings, context: ProviderContext) -> SandboxProvider | None:
    host = settings.docker_host or os.environ.get("DOCKER_HOST", "").strip()
    if not host and os.access(_USUAL_SOCKET, os.R_OK | os.W_OK):
        host = f"unix://{_USUAL_SOCKET}"
    if host.lower() in ("", "none"):
        return None
    if not host.startswith(_SCHEMES):
        raise StartupError(
            f"docker_host or DOCKER_HOST: {host!r} should begin with one of {', '.join(_SCHEMES)}"
        )
    if host.startswith("ssh://") and not importlib.util.find_spec("asyncssh"):
        # It is no dependency because aiodocker offers the remote host all of this process's variables.
        raise StartupError(
            "docker_host or DOCKER_HOST: ssh:// is not supported; forward the engine's socket with "
            "`ssh -N -L $HOME/docker.sock:/var/run/docker.sock HOST`, and set docker_host to "
            "unix://$HOME/docker.sock"
        )
    if sys.platform != "linux":
        raise StartupError(
            "the Docker provider lends the server's own Python to containers, so the server must run on "
            'Linux; see "The server in a container" in docs/providers.md, or set docker_host to none'
        )
    from sandkeeper_server.providers.docker.provider import DockerProvider

    return DockerProvider(host, settings, context)


plugin = ProviderPlugin(DockerSettings, _open)
