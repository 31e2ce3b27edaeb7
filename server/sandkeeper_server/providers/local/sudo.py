"""What `sudo` needs in a local sandbox. The guest there is a fork, so it has no Python to share."""

import shlex
import threading
from pathlib import Path

from sandkeeper_server.providers.guest_bundle import module_argv
from sandkeeper_server.providers.local.view import BUNDLE, View
from sandkeeper_server.providers.runtime import packed

_ENTRY = "sudo.client"


def client_on_host_tools(view: View) -> str:
    """The value of the guest's `--sudo-client`."""
    variables = [f"{name}={shlex.quote(value)}" for name, value in view.python_environment.items()]
    return " ".join([*variables, "exec", shlex.join(module_argv(str(view.python), str(BUNDLE), _ENTRY))])


def client_in_image() -> str:
    """The same, for a sandbox that has `PackedPython` mounted."""
    return "exec " + shlex.join([*packed.loader_argv(), *module_argv(packed.PYTHON, packed.BUNDLE, _ENTRY)])


class PackedPython:
    """It is built when the first sandbox from an image asks for sudo."""

    def __init__(self, parent: Path) -> None:
        self.name = packed.directory_name()
        self._parent = parent
        self._building = threading.Lock()

    def directory(self) -> Path:
        """It blocks."""
        with self._building:
            return packed.build(self._parent / self.name)
