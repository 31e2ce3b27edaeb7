"""The environment of a command that must not be swayed by what has run in the sandbox before it."""

from __future__ import annotations

from sandkeeper_guest.runtime.permissions import can_be_changed
from sandkeeper_guest.runtime.users import accounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.config import Config
    from sandkeeper_guest.runtime.users import User

# Each makes a shell or an interpreter load a file, or look in a directory, that a user may have written.
_START_UP_VARIABLES = ("BASH_ENV", "ENV", "GEM_HOME", "PYTHONSTARTUP")
_NO_DIRECTORY = "/dev/null"  # An empty PATH would stand for the current directory.


def clean_environment(config: Config, user: User, session_user: User) -> dict[str, str]:
    live = dict(config.live_env)
    if not config.has_users and "NODE_OPTIONS" not in config.secret_env:
        live.pop("NODE_OPTIONS", None)  # It loads the proxy's script, which then belongs to the agent's user.
    env = config.environment(user) | live
    for name in _START_UP_VARIABLES:
        env.pop(name, None)
    users = (user, session_user, config.user)
    # Root can write anywhere, so for it only the places where it installs things for itself are left out.
    own = [f"{place.rstrip('/')}/" for place in (config.workdir, *(u.home for u in users)) if place != "/"]
    # The agent may have worked as any user, in another session or by a command's `user`.
    writers = [each for each in (*users, *(accounts() if config.has_users else ())) if each.uid != 0]
    path = [
        entry
        for entry in config.default_path.split(":")
        if entry.startswith("/")
        and not f"{entry}/".startswith(tuple(own))
        and not can_be_changed(entry, writers)
    ]
    # Python would otherwise run the `.pth` files and `usercustomize.py` under ~/.local.
    return env | {"PATH": ":".join(path) or _NO_DIRECTORY, "PYTHONNOUSERSITE": "1"}
