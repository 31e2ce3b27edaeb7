"""Mounts volumes and the host's directories in a sandbox.

Each is taken as a detached mount while the host's files are still in sight, and is attached once the root
has changed. So no path of the sandbox's can lead to the host, whatever links it has left.
"""

from __future__ import annotations

import os

from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.launcher import mounts, root_files, user_namespace
from sandkeeper_guest.runtime import users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from sandkeeper_guest.launcher.plan import IdRanges, Ids, NamespacePlan, Share


def open_source(share: Share) -> int:
    """A descriptor of the very directory that the server judged, in this process's mount namespace."""
    source = os.open(share["source"], os.O_PATH | os.O_DIRECTORY)
    found = os.fstat(source)
    identity = os.readlink(f"/proc/self/fd/{source}"), found.st_dev, found.st_ino
    if identity != (share["source"], share["device"], share["inode"]):
        os.close(source)
        raise PermissionError(
            f"the directory for {share['target']} was replaced while the sandbox started, "
            "or is on a file system that was mounted after the server started"
        )
    return source


def detach(share: Share) -> int:
    source = open_source(share)
    try:
        return mounts.detached_copy(source, read_only=share["read_only"])
    finally:
        os.close(source)


def attach(share: Share, tree: int, user: str, shared: NamespacePlan) -> None:
    """Call it inside the sandbox's root. It closes `tree`."""
    if owner := share["owner"]:
        try:
            _show_as_own(tree, owner, _host_ids(user, shared), shared["gids"])
        except OSError as error:
            if not share["read_only"]:
                raise OSError(
                    f"what is written in {share['target']} could not belong to the directory's owner, "
                    f"since its file system cannot map ids ({error}); mount it read-only, or use a volume"
                ) from None
    _make_mount_point(share["target"])
    mounts.attach(tree, share["target"])
    os.close(tree)


def _show_as_own(tree: int, owner: Ids, user: Ids, sandbox_gids: IdRanges) -> None:
    """The owner's files appear as the user's, whose new ones are the owner's. Others can make none.

    The kernel lets nobody change a file whose group the mount does not map, and an owner's files often have
    several. So the host's other groups are mapped to themselves, which no process of a sandbox can be in.
    """
    taken = [(owner[1], 1), *((first, count) for _, first, count in sandbox_gids)]
    uids = [(owner[0], user[0], 1)]
    gids = [(owner[1], user[1], 1), *((first, first, count) for first, count in _gids_other_than(taken))]
    [namespace] = user_namespace.made_by(user_namespace.enter_unmapped, ["user"], (uids, gids))
    try:
        mounts.map_ids(tree, namespace)
    finally:
        os.close(namespace)


def _gids_other_than(taken: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Ranges are a first id and a count. In a container, this process may itself have only some ids."""
    with open("/proc/self/gid_map", "rb") as file:
        own = [(int(first), int(count)) for first, _, count in map(bytes.split, file)]
    for first, count in own:
        end = first + count
        for hole, size in [*sorted(taken), (end, 0)]:
            if first < min(hole, end):
                yield first, min(hole, end) - first
            first = max(first, hole + size)


def _host_ids(name: str, shared: NamespacePlan) -> Ids:
    try:
        user = users.find(name or "0")
        inside = user.uid, user.gid
    except GuestError:
        inside = 0, 0  # The guest will refuse to start, and say why.
    return _outside(inside[0], shared["uids"]), _outside(inside[1], shared["gids"])


def _outside(number: int, ranges: IdRanges) -> int:
    """With one id, every user is that id."""
    found = (outside + number - first for first, outside, count in ranges if first <= number < first + count)
    return next(found, ranges[0][1])


def _make_mount_point(target: str) -> None:
    """A new directory belongs to its parent's owner, so that a mount under a home leaves that writable."""
    path = ""
    for name in target.split("/")[1:]:
        parent = os.stat(path or "/")
        path += f"/{name}"
        if not os.path.lexists(path):
            root_files.make(path, (None, 0o755, (parent.st_uid, parent.st_gid)))
        elif os.path.islink(path) or not os.path.isdir(path):
            raise OSError(f"cannot mount on {target}: {path} is a link or a file; pick another path")
