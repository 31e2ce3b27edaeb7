"""The instances on this host. They do not depend on the server, whose next run finds them by their records.

`running/UID` is written before a sandbox's instance is launched, and gains a line with its processes after.
Once those and the cgroup are gone, it moves to the sandbox's directory. A sandbox has one instance at a time.
"""

import asyncio
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from sandkeeper_server.link.stream import ByteStream, SocketStream
from sandkeeper_server.providers.contract import Instance, InstanceInfo
from sandkeeper_server.providers.guest_bundle import remove_bundles
from sandkeeper_server.providers.id_map import IdMap
from sandkeeper_server.providers.images.store import Image
from sandkeeper_server.providers.local import guest_files, guest_options
from sandkeeper_server.providers.local.cgroups import Cgroup
from sandkeeper_server.providers.local.host import Host
from sandkeeper_server.providers.local.launch import Launch, Sharing, Started, lower_directories
from sandkeeper_server.providers.local.limits import Limits
from sandkeeper_server.providers.local.pause import paused
from sandkeeper_server.providers.local.pooled_guests import PooledGuest
from sandkeeper_server.providers.local.processes import Process, end_all_with_argument
from sandkeeper_server.providers.local.storage import RootFiles
from sandkeeper_server.providers.local.sudo import PackedPython
from sandkeeper_server.providers.local.threads import Threads
from sandkeeper_server.providers.local.unmounts import Unmounts
from sandkeeper_server.spec import ProviderVolume

_BOOT_OUTPUT_BYTES = 16 << 10
_KILLED = 128 + 9
_EXIT_SECONDS = 2


@dataclass(frozen=True)
class Record:
    """It is stored as JSON, so fields are only ever added."""

    instance: Instance
    cgroup: Cgroup
    disk_bytes: int
    monitor: Process | None = None
    """Bubblewrap's process outside the sandbox, which notes the exit code. Killing it ends nothing else.
    A forked guest has none: its launcher notes the code."""
    guest: Process | None = None
    bundle: str = ""
    """The name of the guest's files, from which it goes on importing."""
    written_volumes: Mapping[str, ProviderVolume] = field(default_factory=dict)
    """By id, the volumes that it may write."""

    @property
    def label(self) -> str:
        """An argument of each process of the launch. Python ignores it; `ps` shows it."""
        return f"-Xsandkeeper={self.instance.sandbox_uid}/{self.instance.instance_id}"


_RECORD = TypeAdapter(Record)


class Instances:
    """Calls that change one sandbox's instance must not overlap."""

    def __init__(self, host: Host, threads: Threads) -> None:
        """Adopts what earlier servers started. It blocks."""
        self._host = host
        self._threads = threads
        self._sandbox = host.storage.sandbox
        self._running = host.storage.directory / "running"
        self._running.mkdir(exist_ok=True)
        self.unmounts = Unmounts()
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self.records: dict[str, Record] = {}
        """By sandbox uid, the instances that are not yet cleared away. They may have ended."""
        for path in self._running.iterdir():
            if record := _read_record(path):
                self._adopt(record)
            else:
                path.unlink()
        self.packed_python = PackedPython(host.bundle.parent)
        in_use = {
            host.bundle.name,
            self.packed_python.name,
            *(record.bundle for record in self.records.values()),
        }
        remove_bundles(host.bundle.parent, keep=in_use)

    def _adopt(self, record: Record) -> None:
        self.records[record.instance.sandbox_uid] = record
        record.cgroup.set_frozen(False)
        if not (record.guest and record.guest.is_running()):
            if record.guest is None:
                _end_unrecorded(record)
            if process := record.monitor or record.guest:
                process.wait(_EXIT_SECONDS)
            # The count of OOM kills goes with the cgroup, and may yet be asked for.
            if not record.cgroup.oom_kills():
                self._clear_away(record)

    def record_of(self, instance: Instance) -> Record | None:
        record = self.records.get(instance.sandbox_uid)
        return record if record and record.instance == instance else None

    def is_latest(self, instance: Instance) -> bool:
        """Whether it is the last that its sandbox launched. It blocks."""
        uid = instance.sandbox_uid
        record = self.records.get(uid) or _read_record(self._sandbox(uid) / "instance")
        return record is not None and record.instance == instance

    def launch(
        self,
        instance: Instance,
        root: RootFiles,
        image: Image | None,
        limits: Limits,
        ids: IdMap,
        sharing: Sharing,
        *,
        sudo: bool,
        pooled: PooledGuest | None,
    ) -> InstanceInfo:
        """It blocks. The guest accepts connections from now on, though it answers only once it is up."""
        uid = instance.sandbox_uid
        cgroup = pooled.cgroup if pooled else self._host.cgroup_for(instance.instance_id)
        runtime = self.packed_python.directory() if image and sudo else None
        record = Record(
            instance,
            cgroup,
            limits.disk_bytes,
            bundle=(runtime or self._host.bundle).name,
            written_volumes=sharing.written_volumes,
        )
        if image:
            options = guest_options.for_image(image, has_users=ids.many, sudo=sudo)
        else:
            options = guest_options.for_host_tools(self._host.view, limits, has_users=ids.many)
        with open(self._running / uid, "wb", buffering=0) as journal:

            def note(started: Started) -> None:
                if started.monitor:
                    self._children[uid] = started.monitor
                monitor = Process.find(started.monitor.pid) if started.monitor else None
                noted = replace(record, monitor=monitor, guest=started.guest)
                self.records[uid] = noted
                journal.write(_RECORD.dump_json(noted) + b"\n")

            if pooled:
                note(Started(pooled.process))
                pooled.hand_over(record.label, options, limits)
            else:
                note(Started(None))
                cgroup.create(limits)
                with guest_files.made_in(self._sandbox(uid)) as descriptors:
                    layers = lower_directories(image)
                    launch = Launch(
                        record.label,
                        options,
                        root,
                        layers,
                        ids,
                        limits,
                        cgroup,
                        *descriptors,
                        runtime,
                        sharing,
                    )
                    self._host.launcher.start(launch, note)
        guest = self.records[uid].guest
        return InstanceInfo(instance, running=guest is not None, pid=guest.pid if guest else None)

    async def undo_launch(self, uid: str) -> None:
        """No command has run in a launch that raised an error, so the same instance may be tried again."""
        await self.end(uid)
        await self._threads.run((self._sandbox(uid) / "instance").unlink, True)

    async def connect(self, instance: Instance) -> ByteStream:
        if not self.record_of(instance):
            raise ConnectionRefusedError("the instance is not running")
        with guest_files.socket_path(self._sandbox(instance.sandbox_uid)) as path:
            return await SocketStream.connect(path)

    async def describe(self, instance: Instance) -> InstanceInfo:
        record = self.record_of(instance)
        if record and record.guest and record.guest.is_running():
            return InstanceInfo(instance, running=True, pid=record.guest.pid)
        if record:
            await _let_exit_code_be_written(record)
        return await self._threads.run(self._describe_ended, instance)

    def _describe_ended(self, instance: Instance) -> InstanceInfo:
        record = self.record_of(instance)
        status: dict[str, int] = {}
        for line in self._read_end(instance, "status").splitlines():
            with suppress(ValueError):
                status |= json.loads(line)
        code = status.get("exit-code")
        if status.get("out-of-disk"):
            return InstanceInfo(instance, running=False, exit_code=code, out_of_disk=True)
        out_of_memory = code in (_KILLED, None) and record is not None and record.cgroup.oom_kills() > 0
        return InstanceInfo(instance, running=False, exit_code=code, out_of_memory=out_of_memory)

    def running(self) -> list[InstanceInfo]:
        """It blocks."""
        return [
            InstanceInfo(record.instance, running=True, pid=record.guest.pid)
            for record in list(self.records.values())
            if record.guest and record.guest.is_running()
        ]

    def guest_pids(self, uids: Sequence[str]) -> dict[str, int]:
        """Of those sandboxes that run. It blocks."""
        guests = {uid: record.guest for uid in uids if (record := self.records.get(uid))}
        return {uid: guest.pid for uid, guest in guests.items() if guest and guest.is_running()}

    def boot_output(self, instance: Instance) -> bytes:
        """It blocks."""
        return self._read_end(instance, "output")

    def kill_for_disk(self, record: Record, why: str) -> None:
        """The reason goes in its boot output and beside its exit code, for any server to find. It blocks."""
        if record.guest and record.guest.is_running():
            for name, line in (("status", json.dumps({"out-of-disk": True})), ("output", why)):
                with suppress(OSError), open(self._sandbox(record.instance.sandbox_uid) / name, "a") as file:
                    file.write(f"\n{line}\n")
            record.guest.kill()

    def paused(self, uid: str, at_most: float) -> AbstractAsyncContextManager[None]:
        """Freeze the sandbox's processes, if it has any and a cgroup can."""
        cgroup = record.cgroup if (record := self.records.get(uid)) else Cgroup({})
        return paused(cgroup, at_most, self._host.cgroups.command_prefix, self._threads)

    async def end(self, uid: str) -> None:
        """End the sandbox's instance, if it has one, and clear it away."""
        record = self.records.get(uid)
        if record is not None:
            with self.unmounts.put_off(uid, record.guest):
                await self._end(record)

    async def _end(self, record: Record) -> None:
        if record.guest is None:
            await self._threads.run(_end_unrecorded, record)
        else:
            record.guest.kill()
        # With cgroup v2 this waits for a lock that every launch holds for milliseconds.
        await self._threads.run(record.cgroup.set_frozen, False)
        if record.guest:
            await record.guest.ended()
        await _let_exit_code_be_written(record)
        if record.monitor:
            record.monitor.kill()
            await record.monitor.ended()
        while not await self._threads.run(self._clear_away, record):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def _clear_away(self, record: Record) -> bool:
        uid = record.instance.sandbox_uid
        if child := self._children.pop(uid, None):
            child.wait()
        if not record.cgroup.remove():
            return False
        try:
            (self._running / uid).replace(self._sandbox(uid) / "instance")
        except OSError:
            (self._running / uid).unlink(missing_ok=True)
        del self.records[uid]
        return True

    def _read_end(self, instance: Instance, name: str) -> bytes:
        if self.is_latest(instance):
            with suppress(FileNotFoundError), open(self._sandbox(instance.sandbox_uid) / name, "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _BOOT_OUTPUT_BYTES))
                return file.read(_BOOT_OUTPUT_BYTES)
        return b""


async def _let_exit_code_be_written(record: Record) -> None:
    """Bubblewrap writes it and ends. A launcher writes it and reaps the guest, which only a poll shows."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_EXIT_SECONDS):
            if record.monitor:
                await record.monitor.ended()
            elif record.guest:
                await record.guest.ended()
                while record.guest.exists():  # noqa: ASYNC110
                    await asyncio.sleep(0.001)


def _read_record(path: Path) -> Record | None:
    """The last line that was written whole."""
    with suppress(FileNotFoundError):
        for line in reversed(path.read_bytes().splitlines()):
            with suppress(ValidationError):
                return _RECORD.validate_json(line)
    return None


def _end_unrecorded(record: Record) -> None:
    """End a launch that broke off before its processes were written down. No command has run in it."""
    end_all_with_argument(record.label, _EXIT_SECONDS)
