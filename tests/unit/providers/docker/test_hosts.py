import sys

import pytest

from sandkeeper_server.clock import Clock
from sandkeeper_server.errors import StartupError
from sandkeeper_server.providers.contract import ProviderContext
from sandkeeper_server.providers.docker import plugin


def open_provider(tmp_path, host):
    return plugin.open(plugin.settings(docker_host=host), ProviderContext("0" * 16, tmp_path, Clock()))


def test_an_ssh_address_is_refused_at_once_with_the_way_to_forward_its_socket(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncssh", None)

    with pytest.raises(StartupError, match=r"ssh -N -L .*unix://"):
        open_provider(tmp_path, "ssh://me@localhost")


def test_macos_is_sent_to_the_container_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")

    with pytest.raises(StartupError, match="The server in a container"):
        open_provider(tmp_path, f"unix://{tmp_path}/docker.sock")
