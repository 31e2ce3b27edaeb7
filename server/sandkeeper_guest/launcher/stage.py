"""Prepares what sandboxes share, on a tmpfs that only the launcher's mount namespace has.

root/, dev/  where a fork puts its sandbox's root and its devices together
skeleton/    /etc and the usual directories, beneath a sandbox that uses the host's tools
under/       a link for `sudo`, beneath every image
tools/N/     for each tool directory: `host` shows it, and `directories` lies over that
"""

from __future__ import annotations

import marshal
import os
import stat
import sys

from sandkeeper_guest.launcher import mounts, privileges, root_files, user_namespace
from sandkeeper_guest.sudo import installation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.launcher.plan import Ids, StagePlan

DIRECTORY = "stage"
ROOT, DEVICES, SKELETON, MODULES = (f"{DIRECTORY}/{name}" for name in ("root", "dev", "skeleton", "modules"))
UNDER_IMAGES = f"{DIRECTORY}/under"
EDITABLE, NEW_FILES_ONLY = b"editable", b"new files only"
"""The launcher's first message, which says what sandboxes can do in the host's tool directories."""

_PUBLIC = stat.S_IROTH | stat.S_IXOTH
_NOBODY = 65534


def tool(number: int) -> str:
    return f"{DIRECTORY}/tools/{number}"


def main() -> None:
    """The arguments are a file with the plan, the socket for requests, and the command of `forker`."""
    if os.fork():
        os._exit(0)  # The launcher outlives the server, which so has no child to wait for.
    with open(int(sys.argv[1]), "rb") as file:
        plan: StagePlan = marshal.load(file)
    if plan["id_map"]:
        user_namespace.become_root(plan["id_map"])
    os.umask(0o022)
    mounts.enter_namespace()
    mounts.tmpfs(DIRECTORY, "mode=755,size=100%,nr_inodes=0")
    for directory in (ROOT, DEVICES, SKELETON):
        os.mkdir(directory)
    for path, entry in plan["skeleton"].items():
        root_files.make(SKELETON + path, entry)
    with open(MODULES, "w") as modules:
        modules.write(" ".join(plan["modules"]))
    editable = [_show_tool(source, tool(number), plan) for number, source in enumerate(plan["tools"])]
    _add_sudo(UNDER_IMAGES, installation.USUAL_PLACE, plan["root"])
    if "/usr" in plan["tools"]:
        for link in installation.LINKS:
            if root_files.is_real_directory("", os.path.dirname(link)):
                over_usr = f"{tool(plan['tools'].index('/usr'))}/directories"
                _add_sudo(over_usr, link.removeprefix("/usr"), plan["root"])
    os.write(int(sys.argv[2]), EDITABLE if all(editable) else NEW_FILES_ONLY)
    # A guest never executes anew, so the /proc/PID/exe of its children is this file on the host. It may
    # belong to the user that sandboxes run as, and must not be writable by that way.
    python, *_ = command = sys.argv[3:]
    mounts.bind_read_only(python, python)
    os.execve(python, command, {})


def _add_sudo(layer: str, link: str, owner: Ids) -> None:
    """A guest that finds its link in a shared layer need not write one, which would slow its start."""
    names = link.split("/")
    for depth in range(1, len(names)):
        if not os.path.isdir(directory := layer + "/".join(names[:depth])):
            root_files.make(directory, (None, 0o755, owner))
    root_files.make(layer + link, (installation.SCRIPT, 0, owner))


def _show_tool(source: str, place: str, plan: StagePlan) -> bool:
    """Returns whether sandboxes can edit its files, which an overlay allows only if it knows their owners."""
    for name in ("host", "mapped", "empty", "mount"):
        os.makedirs(f"{place}/{name}")
    root_files.make(f"{place}/directories", (None, 0o755, plan["root"]))
    if not plan["id_map"] and _map_owners(source, place, plan):
        return True
    mounts.bind_read_only(source, f"{place}/host")
    _mirror_directories(source, f"{place}/directories", plan["root"])
    return False


def _map_owners(source: str, place: str, plan: StagePlan) -> bool:
    """Show the host's root as the sandbox's, where the kernel and the file system can.

    That alone would let a sandbox read the files that only the host's root may. So it looks through a
    read-only overlay, which reads with the rights of whoever mounted it: here, nobody.
    """
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        [ids] = user_namespace.made_by(user_namespace.enter_unmapped, ["user"], (plan["uids"], plan["gids"]))
        mounts.bind_with_ids_mapped(source, f"{place}/mapped", ids)
        os.chdir(place)
        # The mapping gives `local_uid` the files of the host's user 1000, so that id must not be the reader.
        is_mapped = any(first <= _NOBODY < first + count for _, first, count in plan["uids"])
        privileges.reach_files_as(_NOBODY - 1 if is_mapped else _NOBODY)
        mounts.overlay("host", ["empty", "mapped"], "redirect_dir=nofollow")
        os._exit(0)
    finally:
        os._exit(1)


def _mirror_directories(source: str, target: str, owner: Ids) -> None:
    """Empty copies that the sandbox's root owns, so that it can add files to them and delete the host's."""
    pending = [""]
    while pending:
        parent = pending.pop()
        try:
            found = [(each.name, each.stat()) for each in os.scandir(source + parent) if _is_directory(each)]
        except (FileNotFoundError, PermissionError):
            continue
        for name, info in found:
            if info.st_mode & _PUBLIC == _PUBLIC:
                root_files.make(f"{target}{parent}/{name}", (None, stat.S_IMODE(info.st_mode), owner))
                # Two links mean no subdirectory, on the file systems that count them.
                if info.st_nlink != 2:
                    pending.append(f"{parent}/{name}")


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False)
