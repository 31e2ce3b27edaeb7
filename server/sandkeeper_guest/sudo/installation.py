"""Makes `sudo` a command: a script among the guest's working files, and links to it on the usual PATH.

The links are kept by stops and snapshots. The script is not, so it always fits the sandbox that runs it.
"""

from __future__ import annotations

import os

from sandkeeper_guest.storage import RUN_DIRECTORY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.config import Config

DIRECTORY = f"{RUN_DIRECTORY}/bin"
SCRIPT = f"{DIRECTORY}/sudo"
USUAL_PLACE = "/usr/bin/sudo"
# Installing the system's own sudo replaces the usual link. The other comes before it on PATH.
LINKS = (USUAL_PLACE, "/usr/local/bin/sudo")

_SET_ASIDE = ".original"
_PREFER_THE_IMAGES = f"""\
for own in {USUAL_PLACE} {USUAL_PLACE}{_SET_ASIDE}; do [ -u $own ] && exec $own "$@"; done
"""
_WITHOUT_A_CLIENT = """\
[ "$(id -u)" = 0 ] || {{ echo 'sudo: {why}' >&2; exit 1; }}
switch=
while :; do
    case $1 in
        -[EHnSk] | --preserve-env | --non-interactive) shift ;;
        -u) [ $# -gt 2 ] && command -v runuser >/dev/null || break; switch=$2; shift 2 ;;
        -[!-]* | --?* | "") break ;;
        *) [ "$1" != -- ] || shift; exec ${{switch:+runuser -u "$switch" --}} env "$@" ;;
    esac
done
echo 'sudo: these options need a sandbox that was created with sudo=True (--sudo)' >&2
exit 1
"""
_OFF = "it is off in this sandbox; create one with sudo=True (--sudo), or run this as user root"
_NOT_YOURS = "only the default user of this sandbox and root may use sudo"
_ONE_USER = "this sandbox has only one user; `sandkeeper doctor` on the host says why, and what to do"


def install(config: Config, run_directory: str, client: str) -> None:
    """`client` is the shell command that runs `sudo.client`. Without one, only root's simplest uses work."""
    why = _NOT_YOURS if config.sudo else _OFF if config.has_users else _ONE_USER
    script = "#!/bin/sh\n" + (_PREFER_THE_IMAGES if config.has_users and not config.sudo else "")
    if client:
        script += f'unset LD_PRELOAD LD_AUDIT\n{client} "{why}" "$@"\n'
    else:
        script += _WITHOUT_A_CLIENT.format(why=why)
    try:
        os.mkdir(f"{run_directory}/bin")
    except FileExistsError:
        pass
    file = os.open(f"{run_directory}/bin/sudo", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o755)
    try:
        os.write(file, os.fsencode(script))
    finally:
        os.close(file)
    # A guest with its working files elsewhere may not have a root of its own.
    may_link = run_directory == RUN_DIRECTORY and config.has_users
    if config.sudo:
        linked = [link.removesuffix("/sudo") for link in LINKS if may_link and _link(link)]
        config.sudo_directories = [f"{run_directory}/bin", *linked]
    elif may_link and not os.path.lexists(USUAL_PLACE):
        _link(USUAL_PLACE)


def _link(path: str) -> bool:
    """False if the place is read-only or the disk is full."""
    try:
        if os.readlink(path) == SCRIPT:
            return True
    except OSError:
        pass
    try:
        if os.path.lexists(path):
            os.replace(path, path + _SET_ASIDE)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(SCRIPT, path)
    except OSError:
        return False
    return True


def own_client() -> str:
    """The guest's own command line, as `guest_bundle` wrote it, with the client as its entry."""
    with open("/proc/self/cmdline", "rb") as file:
        words = os.fsdecode(file.read()).split("\0")
    if "-c" not in words:
        return ""
    entry = words.index("-c") + 1
    words[entry] = words[entry].replace("sandkeeper_guest.boot", "sandkeeper_guest.sudo.client")
    return "exec " + " ".join("'" + word.replace("'", "'\\''") + "'" for word in words[: entry + 2])
