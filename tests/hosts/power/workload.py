"""Clients that each work on things of their own, from one boot to the next, and record every call."""

import hashlib
import itertools
import random
from contextlib import contextmanager
from dataclasses import dataclass, replace

from sandkeeper.v1.event_pb2 import WatchLifecycleEventsRequest
from sandkeeper.v1.file_service_pb2 import WriteFileRequest
from sandkeeper.v1.sandbox_pb2 import Sandbox
from sandkeeper.v1.sandbox_service_pb2 import DeleteSnapshotRequest
from sandkeeper.v1.volume_service_pb2 import CreateVolumeRequest, DeleteVolumeRequest
from sandkeeper_server.lifecycle.requests.forking import ForkRequest
from tests.harness import docker_images, layers
from tests.harness.server import Box
from tests.hosts.power.history import Call
from tests.hosts.power.machine import REGISTRY, SLOW
from tests.hosts.power.survey import SECRETS, event_of

# Every boot reads back all that exists, so each client removes its oldest things past these.
_MOST_SANDBOXES, _MOST_SNAPSHOTS = 2, 1
_FORKS = 2
_CHUNK = 16 << 10


@dataclass(frozen=True)
class _Thing:
    kind: str
    image: str = ""
    volume: str = ""
    is_stopped: bool = False


def watch(server, history):
    """Records new events until the connection breaks."""
    for response in server.sandboxes.WatchLifecycleEvents(WatchLifecycleEventsRequest()):
        if response.HasField("event"):
            history.append(event_of(response.event))


class Client:
    def __init__(self, name, seed, registry, history):
        self._names = (f"{name}{number}" for number in itertools.count())
        self._random = random.Random(f"{seed}/{name}")
        self._registry = registry
        self._history = history
        self._things = {}
        """By name, oldest first. It has all that may exist, until a survey says what does."""
        self._server = self._on_answer = None

    def resume(self, server, listed, on_answer=lambda call: None):
        self._server, self._on_answer = server, on_answer
        self._things = {
            name: replace(t, is_stopped=False) for name, t in self._things.items() if name in listed
        }

    def work(self):
        """It ends only by an error."""
        while True:
            self._remove_past(_MOST_SANDBOXES, _MOST_SNAPSHOTS)
            steps = [self._create, self._pull, self._create_with_volume]
            if self._all("sandbox"):
                steps += [self._write, self._write_and_sync, self._stop]
            if self._copyable():
                steps += [self._snapshot, self._snapshot, self._snapshot_stopped, self._fork]
            if self._all("snapshot"):
                steps += [self._create_from_snapshot]
            if self._restorable():
                steps += [self._restore, self._restore]
            self._random.choice(steps)()

    def remove_everything(self):
        self._remove_past(0, 0)

    def _all(self, kind):
        return [name for name, thing in self._things.items() if thing.kind == kind]

    def _copyable(self):
        """Copies would share a volume, and the checker takes each sandbox's files for its own."""
        return [name for name in self._all("sandbox") if not self._things[name].volume]

    def _restorable(self):
        pairs = itertools.product(self._copyable(), self._all("snapshot"))
        return [pair for pair in pairs if self._things[pair[0]].image == self._things[pair[1]].image]

    def _box(self, name):
        return Box(self._server, Sandbox(sandbox_id=name))

    def _new(self, thing):
        name = f"{thing.kind}-{next(self._names)}"
        self._things[name] = thing
        return name

    def _note_stopped(self, name, is_stopped):
        self._things[name] = replace(self._things[name], is_stopped=is_stopped)

    @contextmanager
    def _call(self, verb, *names, **details):
        self._history.append(call := Call(verb, names, **details))
        yield
        call.answered = True
        self._on_answer(call)

    def _new_file(self, directory):
        content = self._random.randbytes(self._random.choice((10, 5000, 200_000)))
        path = f"{directory}/{next(self._names)}.bin"
        return path, content, {path: hashlib.sha256(content).hexdigest()}

    def _create(self):
        with self._call("create", name := self._new(_Thing("sandbox"))):
            self._server.create(name, secret_env=SECRETS)

    def _pull(self):
        """Each image shares its first layer with the others, and has a second that is new."""
        path, content, files = self._new_file("/workspace")
        tars = layers.written_by(docker_images.write_busybox), layers.layer(layers.file(path[1:], content))
        image = self._registry.publish(*tars).replace(self._registry.address, REGISTRY)
        with self._call("create", name := self._new(_Thing("sandbox", image)), files=files):
            self._server.create(name, image=image, secret_env=SECRETS)

    def _create_with_volume(self):
        with self._call("volume", volume := self._new(_Thing("volume"))):
            self._server.volumes.CreateVolume(CreateVolumeRequest(volume_id=volume), timeout=SLOW)
        with self._call("create", name := self._new(_Thing("sandbox", volume=volume))):
            mounts = [{"volume_id": volume, "path": "/workspace/volume"}]
            self._server.create(name, mounts=mounts, secret_env=SECRETS)
        self._write_and_sync(name)

    def _create_from_snapshot(self):
        snapshot = self._random.choice(self._all("snapshot"))
        name = self._new(_Thing("sandbox", self._things[snapshot].image))
        with self._call("create", name, source=snapshot):
            self._server.create(name, snapshot_id=snapshot, secret_env=SECRETS)

    def _write(self, name=None):
        name = name or self._random.choice(self._all("sandbox"))
        path, content, files = self._new_file(
            "/workspace/volume" if self._things[name].volume else "/workspace"
        )
        requests = [WriteFileRequest(header={"sandbox_id": name, "path": path})]
        for start in range(0, len(content), _CHUNK):
            requests.append(WriteFileRequest(data=content[start : start + _CHUNK]))
        with self._call("write", name, files=files):
            self._server.files.WriteFile(iter([*requests, WriteFileRequest(commit={})]), timeout=SLOW)
        self._note_stopped(name, False)

    def _write_and_sync(self, name=None):
        name = name or self._random.choice(self._all("sandbox"))
        self._write(name)
        with self._call("sync", name):
            self._box(name).output(argv=["sync"])

    def _stop(self, name=None):
        name = name or self._random.choice(self._all("sandbox"))
        if not self._things[name].is_stopped:
            with self._call("stop", name):
                self._box(name).call("StopSandbox")
            self._note_stopped(name, True)

    def _snapshot(self, *, stopped=False):
        self._write(source := self._random.choice(self._copyable()))
        if stopped:
            self._stop(source)
        name = self._new(_Thing("snapshot", self._things[source].image))
        with self._call("snapshot", name, source=source):
            self._box(source).call("CreateSnapshot", snapshot_id=name)

    def _snapshot_stopped(self):
        self._snapshot(stopped=True)

    def _fork(self):
        self._write(source := self._random.choice(self._copyable()))
        # The copies need their names before an answer, which may never come.
        fork_id = next(self._names)
        names = ForkRequest("", source, fork_id, _FORKS, {}).ids(_FORKS)
        self._things |= dict.fromkeys(names, self._things[source])
        with self._call("fork", *names, source=source):
            self._box(source).call("ForkSandbox", count=_FORKS, fork_id=fork_id)

    def _restore(self):
        name, snapshot = self._random.choice(self._restorable())
        self._write_and_sync(name)  # So that a restore that is undone shows.
        with self._call("restore", name, source=snapshot):
            self._box(name).call("RestoreSandbox", snapshot_id=snapshot)

    def _remove_past(self, sandboxes, snapshots):
        for name in self._all("sandbox")[::-1][sandboxes:]:
            with self._removal(name):
                self._box(name).destroy()
        for name in self._all("snapshot")[::-1][snapshots:]:
            with self._removal(name):
                self._server.sandboxes.DeleteSnapshot(DeleteSnapshotRequest(snapshot_id=name), timeout=SLOW)
        mounted = {thing.volume for thing in self._things.values()}
        for name in self._all("volume"):
            if name not in mounted:
                with self._removal(name):
                    self._server.volumes.DeleteVolume(DeleteVolumeRequest(volume_id=name), timeout=SLOW)

    @contextmanager
    def _removal(self, name):
        with self._call("remove", name):
            yield
        del self._things[name]
