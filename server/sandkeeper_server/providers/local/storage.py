"""Where sandboxes' files and snapshots lie. Every method blocks, for a few system calls.

    sandboxes/UID/files    what the sandbox wrote; its first launch furnishes it
    layers/ID/files        what a sandbox had written at a snapshot; it never changes
    snapshots/UID          names a layer
    */*/origin             what a sandbox's or a layer's files were made over; absent for the host's tools
                           with one id
    */*/base               a link to the layer that a sandbox, a layer or a snapshot stands on
    layers/ID/users/       an empty file for each of those that may stand on it
    pool/NAME/sandbox      a pooled guest's, until it becomes sandboxes/UID; it holds no layer
    trash/NAME/            drafts and discarded trees, by the sandbox or snapshot they came from

A user is noted before its link is made, and a layer goes when no noted user still links to it. A tree enters
and leaves its place by one rename. So a crash at any point leaves only garbage, which `sweep` finds.
"""

import os
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from sandkeeper_server.errors import Reason
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.durable_files import flush


@dataclass(frozen=True)
class Origin:
    """It is stored as JSON, so fields are only ever added."""

    image: str = ""
    """A digest, or empty for the host's tools."""
    many_ids: bool = False

    @property
    def is_layered(self) -> bool:
        """Whether the files lie over an image or a skeleton, and so can hold marks of deletion."""
        return bool(self.image) or self.many_ids


_ORIGIN = TypeAdapter(Origin)


@dataclass(frozen=True)
class RootFiles:
    top: Path
    """All that the sandbox has written."""
    layers: tuple[Path, ...] = ()
    """Its snapshot's read-only trees, topmost first."""
    origin: Origin = Origin()


class Storage:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._references = threading.Lock()
        for name in ("sandboxes", "layers", "snapshots", "pool", "trash"):
            (directory / name).mkdir(exist_ok=True)
        flush(directory)

    @property
    def max_layers(self) -> int:
        """Each layer slows lookups, and all their paths must fit the 4 KiB of a mount's options."""
        return max(1, min(32, 4096 // (len(bytes(self.directory)) + 64) - 3))

    def sandbox(self, uid: str) -> Path:
        return self.directory / "sandboxes" / uid

    @property
    def pool(self) -> Path:
        return self.directory / "pool"

    def trash(self, name: str) -> Path:
        return self.directory / "trash" / name

    def new_draft(self, name: str) -> Path:
        """A path that does not exist yet, and that goes with the trash unless it is renamed."""
        self.trash(name).mkdir(exist_ok=True)
        return self.trash(name) / uuid.uuid4().hex

    def root(self, uid: str) -> RootFiles:
        sandbox = self.sandbox(uid)
        root = RootFiles(sandbox / "files", self._layers_under(sandbox), _origin_of(sandbox))
        if not all(tree.is_dir() for tree in (root.top, *root.layers)):
            raise ProviderError(Reason.FILES_LOST, "the sandbox's files are not in the data directory")
        return root

    def snapshot_under(self, top: Path, snapshot_uid: str) -> RootFiles:
        """What a fork with these files of its own would have. Nothing keeps the layers from going."""
        with self._references:
            layer = self._layer_of(snapshot_uid)
            return RootFiles(top, (layer / "files", *self._layers_under(layer)), _origin_of(layer))

    def begin(
        self, uid: str, snapshot_uid: str | None, origin: Origin, pooled: Path | None = None
    ) -> tuple[Path, ...]:
        """Make a sandbox's directory. Returns the snapshot's layers, which it now holds.

        It has no files, unless it is a `pooled` guest's. With a snapshot, the origin is the snapshot's.
        """
        if pooled:
            pooled.rename(self.sandbox(uid))
        else:
            self.sandbox(uid).mkdir()
        if snapshot_uid is None:
            self.set_origin(uid, origin)
            return ()
        with self._references:
            layer = self._layer_of(snapshot_uid)
            self._hold(self.sandbox(uid), layer)
        self.set_origin(uid, _origin_of(layer))
        return self._layers_under(self.sandbox(uid))

    def origin(self, uid: str) -> Origin:
        return _origin_of(self.sandbox(uid))

    def set_origin(self, uid: str, origin: Origin) -> None:
        _write_origin(self.sandbox(uid), origin)

    def finish_in_place(self, uid: str) -> RootFiles:
        """Give the sandbox empty files, over the layers that it holds."""
        (self.sandbox(uid) / "files").mkdir()
        return self.root(uid)

    def finish_with_copy(self, uid: str, copy: Path) -> RootFiles:
        """Give the sandbox a copy of the layers that it holds, in their place."""
        sandbox = self.sandbox(uid)
        with self._references:
            layer = self._base(sandbox)
            (sandbox / "base").unlink()
            self._release(sandbox, layer, uid)
        copy.rename(sandbox / "files")
        return self.root(uid)

    def flush_sandbox(self, uid: str) -> None:
        """Put a new sandbox's directory on the disk, with its hold on a layer, but not what it writes."""
        sandbox = self.sandbox(uid)
        flush(sandbox)
        flush(sandbox.parent)
        if layer := self._base(sandbox):
            flush(layer / "users")

    def has_snapshot(self, snapshot_uid: str) -> bool:
        return self._base(self._snapshot(snapshot_uid)) is not None

    def add_snapshot(self, snapshot_uid: str, copy: Path, over: Path | None, origin: Origin) -> None:
        """`over` is one of a sandbox's layers, which the copy stands on. The caller flushes the disk."""
        layer, snapshot = self.directory / "layers" / uuid.uuid4().hex, self._snapshot(snapshot_uid)
        with self._references:
            (layer / "users").mkdir(parents=True)
            _write_origin(layer, origin)
            copy.rename(layer / "files")
            if over:
                self._hold(layer, over.parent)
            snapshot.mkdir(exist_ok=True)
            self._hold(snapshot, layer)

    def discard_sandbox(self, uid: str) -> None:
        self._discard(self.sandbox(uid))

    def discard_snapshot(self, snapshot_uid: str) -> None:
        self._discard(self._snapshot(snapshot_uid))

    def sweep(self) -> list[str]:
        """Discard the layers that a crash left unused, and return the names in the trash."""
        for layer in (self.directory / "layers").iterdir():
            with self._references:
                self._reclaim(layer, layer.name)
        return os.listdir(self.directory / "trash")

    def _snapshot(self, snapshot_uid: str) -> Path:
        return self.directory / "snapshots" / snapshot_uid

    def _layer_of(self, snapshot_uid: str) -> Path:
        if layer := self._base(self._snapshot(snapshot_uid)):
            return layer
        raise ProviderError(Reason.SNAPSHOT_NOT_FOUND, "the snapshot is not in the data directory")

    def _base(self, user: Path) -> Path | None:
        try:
            return self.directory / "layers" / (user / "base").readlink().name
        except FileNotFoundError:
            return None

    def _layers_under(self, user: Path) -> tuple[Path, ...]:
        layer = self._base(user)
        return (layer / "files", *self._layers_under(layer)) if layer else ()

    def _hold(self, user: Path, layer: Path) -> None:
        _note_of(user, layer).touch()
        (user / "base").symlink_to(f"../../layers/{layer.name}")

    def _discard(self, user: Path) -> None:
        with self._references:
            if user.exists():
                layer = self._base(user)
                user.rename(self.new_draft(user.name))
                self._release(user, layer, user.name)
        # The caller is about to forget it, so nothing would remove it if a power cut brought it back.
        flush(user.parent)

    def _release(self, user: Path, layer: Path | None, trash: str) -> None:
        if layer:
            _note_of(user, layer).unlink(missing_ok=True)
            self._reclaim(layer, trash)

    def _reclaim(self, layer: Path, trash: str) -> None:
        if layer.exists() and not self._is_used(layer):
            below = self._base(layer)
            layer.rename(self.new_draft(trash))
            self._release(layer, below, trash)

    def _is_used(self, layer: Path) -> bool:
        with suppress(FileNotFoundError), os.scandir(layer / "users") as notes:
            return any(self._base(self.directory / note.name.replace(".", "/")) == layer for note in notes)
        return False


def _origin_of(holder: Path) -> Origin:
    try:
        return _ORIGIN.validate_json(os.readlink(holder / "origin"))
    except FileNotFoundError:
        return Origin()


def _write_origin(holder: Path, origin: Origin) -> None:
    """As a link's target, which a power cut cannot leave half-written, and which needs no flush."""
    if origin != Origin():
        draft = holder / f"origin.{uuid.uuid4().hex}"
        draft.symlink_to(_ORIGIN.dump_json(origin).decode())
        draft.replace(holder / "origin")


def _note_of(user: Path, layer: Path) -> Path:
    return layer / "users" / f"{user.parent.name}.{user.name}"
