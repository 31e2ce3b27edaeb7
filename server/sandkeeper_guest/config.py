"""What the guest is told: by its provider at launch, and by the server's `configure`."""

from __future__ import annotations

import os

from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.runtime import users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PROXY_PORT = 61080  # Above the ports that the kernel hands out, and those that servers like.

_DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
_PROXY_ENV = {
    "http_proxy": f"http://127.0.0.1:{PROXY_PORT}",
    "https_proxy": f"http://127.0.0.1:{PROXY_PORT}",
    # Not socks5h://, at the sight of which httpx fails unless an optional package is installed.
    "all_proxy": f"http://127.0.0.1:{PROXY_PORT}",
    "no_proxy": "localhost,127.0.0.1,::1",
}


class Defaults:
    """The provider's, or the image's, settings for what a spec leaves out."""

    def __init__(self, env: dict[str, str], user: str, workdir: str) -> None:
        self.env = env
        self.user = user
        self.workdir = workdir or "/workspace"


class Config:
    def __init__(self, defaults: Defaults, args: dict[str, Any]) -> None:
        self.sandbox_uid: str = args["sandbox_uid"]
        self.instance_id: str = args["instance_id"]
        self.generation: int = args["generation"]
        self.main_command: list[str] = args["main_command"]
        self.port: int | None = args["port"]
        self.health_check: dict[str, Any] | None = args["health_check"]
        self.workdir: str = os.path.normpath(os.path.join(defaults.workdir, args["workdir"]))
        self._has_users: bool = args["users"]
        self._env: dict[str, str] = defaults.env | args["env"]
        self.user = users.current()
        self.user = self.find_user(args["user"] or defaults.user)
        self.update(args)

    def update(self, args: dict[str, Any]) -> None:
        self.secret_env: dict[str, str] = args["secret_env"]
        self.proxy: bool = args["proxy"]
        proxy_env = {
            spelling: value
            for name, value in _PROXY_ENV.items()
            if self.proxy and name not in self._env and name.upper() not in self._env
            for spelling in (name, name.upper())
        }
        if self.proxy and "NODE_USE_ENV_PROXY" not in self._env:
            proxy_env["NODE_USE_ENV_PROXY"] = "1"
        self.live_env = proxy_env | self.secret_env
        """What an update can change. Each command gets it afresh, over its environment; it is never saved."""

    def environment(self, user: users.User) -> dict[str, str]:
        """The environment that a session or a program begins with, less `live_env`."""
        return _DEFAULT_ENV | {"HOME": user.home, "USER": user.name, "LOGNAME": user.name} | self._env

    def find_user(self, name: str) -> users.User:
        """The user that a request names, or the sandbox's own when it names none."""
        if not name:
            return self.user
        if self._has_users:
            return users.find(name)
        if name not in (self.user.name, str(self.user.uid), f"{self.user.uid}:{self.user.gid}"):
            message = f"user: this provider has only the user {self.user.name!r}; leave the field empty"
            raise GuestError("USER_UNSUPPORTED", message)
        return self.user
