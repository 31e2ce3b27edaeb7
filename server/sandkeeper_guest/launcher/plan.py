"""What the server sends to the launcher, in `marshal`'s format. Only type checkers import this module.

Ids are as the launcher knows them: the host's under a root server, and otherwise those of the user namespace
that the launcher made for itself. Relative paths begin at the local provider's directory.
"""

from typing import Literal, TypedDict

Ids = tuple[int, int]
"""A uid and a gid."""
IdRanges = list[tuple[int, int, int]]
"""Each is the first id inside, the first id outside, and a count."""
Entry = tuple[bytes | str | None, int, Ids]
"""A file's bytes, a link's target or None for a directory; then its mode and its owner."""
MountKind = Literal["bind", "tmpfs", "directory", "proc", "dev", "read-only"]
"""A bind is read-only. "directory" only makes one, and "read-only" changes an earlier mount."""


class StagePlan(TypedDict):
    id_map: str
    """For `become_root`. Empty under a root server, whose launcher stays the host's root."""
    root: Ids
    uids: IdRanges
    gids: IdRanges
    tools: list[str]
    """The host's directories that sandboxes may write over."""
    skeleton: dict[str, Entry]
    """The lowest layer of a sandbox that uses the host's tools, parents first."""
    modules: list[str]
    """All that a guest can come to import."""


class Mount(TypedDict):
    kind: MountKind
    target: str
    source: str
    size: int
    mode: int


class Share(TypedDict):
    """A volume, or a directory of the host's."""

    source: str
    device: int
    inode: int
    """With `device`, what `source` must still be."""
    target: str
    read_only: bool
    is_volume: bool
    owner: Ids | None
    """The host's ids that the mount shows as the sandbox's default user. None shows each as it is."""


class RootPlan(TypedDict):
    top: str
    top_entry: Entry
    layers: list[str]
    """Those of snapshots, topmost first."""
    base: list[str]
    """The layers beneath those: an image's, or the stage's skeleton."""
    tools: list[str]
    """Where the stage's tools go, in their order, or none."""
    owner: Ids
    """Of the directories that `furniture` does not name."""
    furniture: dict[str, Entry]
    """What a sandbox with no files and no snapshot begins with, parents first."""
    directories: list[str]
    """These must be real directories at each start."""
    mount_points: list[str]
    """A link or a file that the sandbox left on the way to one of these is moved aside."""
    links: dict[str, str]
    """These must be links, directly under the root."""
    claim: bool
    """Give `directories` and their parents to `owner`, in files that were made when there was one id."""


class NamespacePlan(TypedDict):
    """The part that most sandboxes of a server have in common. The launcher reads it, to prepare the next."""

    uids: IdRanges
    gids: IdRanges
    hostname: str
    max_tasks: int | None
    """Set where no cgroup counts them."""


class MachinePlan(TypedDict):
    """The first of a fork's two plans. A pooled guest follows it before anyone has asked for a sandbox."""

    label: str
    """What `ps` shows as the process's argument."""
    cgroups: list[str]
    """The files that a process writes 0 to, to join."""
    root: RootPlan
    mounts: list[Mount]
    shares: list[Share]
    user: str
    """The default user, as in a Dockerfile's USER."""
    privileged: bool
    """The launcher is the host's root, so overlays keep their marks in `trusted.` attributes."""


class GuestPlan(TypedDict):
    """The second, which makes the fork one sandbox's guest."""

    label: str
    resized: dict[str, int]
    """The tmpfs mounts that must have another size than the first plan gave them."""
    guest_id: int
    capabilities: list[int]
    max_file_bytes: int
    seccomp: bytes
    arguments: list[str]
