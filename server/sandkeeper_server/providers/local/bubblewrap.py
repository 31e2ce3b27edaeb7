"""Starts a guest under bubblewrap, for hosts that let nothing else make namespaces. It has one id.

The chain is `sh` (joins the cgroup), `unshare` (changes a root server's user), `bwrap`, the program. No step
needs the server to fork, which would be slow for a process of its size, and bubblewrap never runs as root.

The root directory is prepared while the chain loads, and only then is bubblewrap sent its mounts. Should the
server die before that, it mounts nothing and so has no program to run.
"""

import json
import os
import subprocess
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

from sandkeeper_guest.launcher import mounts, root_files, shares
from sandkeeper_guest.runtime import libc
from sandkeeper_server.providers import guest_bundle
from sandkeeper_server.providers.id_map import USER_ID
from sandkeeper_server.providers.local import layout
from sandkeeper_server.providers.local.entries import is_public
from sandkeeper_server.providers.local.identity import HOSTNAME
from sandkeeper_server.providers.local.launch import Launch, Started
from sandkeeper_server.providers.local.processes import Process
from sandkeeper_server.providers.local.view import BUNDLE, View

_ENTER = """
umask 022; ulimit -c 0; ulimit -f "$1" 2>/dev/null; shift
while [ "$1" != -- ]; do echo 0 >"$1" || exit; shift; done
shift; exec "$@"
"""
# Without a cgroup. It runs inside, where the count is of the sandbox's processes and not of all the user's.
# The option is -u in bash and -p in dash.
_LIMIT_PROCESSES = '{ ulimit -u "$0" || ulimit -p "$0"; } 2>/dev/null; exec "$@"'
_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"),
    *("--unshare-cgroup-try", "--disable-userns", "--cap-drop", "ALL", "--new-session", "--as-pid-1"),
    *("--uid", str(USER_ID), "--gid", str(USER_ID), "--hostname", HOSTNAME, "--clearenv", "--chdir", "/"),
)
_PATIENCE = 60
# Any directory that all users can enter would do. It is covered only in the launch's own mount namespace.
_STAGE = Path("/tmp")


@dataclass
class Bubblewrap:
    program: Path
    unshare: Path | None
    """Set exactly when the server is root. Unlike `setpriv`, it asks no name service about a numeric id."""
    view: View
    python_options: Sequence[str]
    command_prefix: Sequence[str]
    supervisors = 2

    def mounts_descriptors(self) -> bool:
        """Whether it can mount a directory that is open, which leaves no gap after a check. It blocks."""
        usage = subprocess.run([self.program, "--help"], capture_output=True, timeout=_PATIENCE, check=False)
        return bool(self.unshare) or b"--bind-fd" in usage.stdout

    def close(self) -> None:
        """Nothing runs between launches."""

    def start(self, launch: Launch, record: Callable[[Started], None]) -> None:
        # An overlay's directories must not change once it is mounted, and a root server mounts it first.
        is_mounted_first = bool(self.unshare and launch.root.layers)
        if is_mounted_first:
            self._prepare_root(launch)
        opened: dict[str, int] = {}
        with ExitStack() as ours:
            with ExitStack() as theirs:
                report, reporter = _pipe(ours, theirs)
                listener, instructions = _pipe(theirs, ours)
                rules = theirs.enter_context(open(libc.memfd_create("seccomp"), "wb", buffering=0)).fileno()
                os.pwrite(rules, launch.seccomp, 0)
                descriptors = {
                    "--args": listener.fileno(),
                    "--info-fd": reporter.fileno(),
                    "--seccomp": rules,
                    "--json-status-fd": launch.status,
                }
                if self.unshare:
                    # A thread can have a mount namespace of its own, for the process that it spawns.
                    with ThreadPoolExecutor(1, "local-mounts") as thread:
                        monitor, staged = thread.submit(self._spawn_as_root, launch, descriptors).result()
                else:
                    for share in launch.sharing.shares:
                        if not share["is_volume"]:
                            opened[share["target"]] = shares.open_source(share)
                            theirs.callback(os.close, opened[share["target"]])
                    monitor, staged = self._spawn([self.program], launch, descriptors, opened.values()), {}
            try:
                if not is_mounted_first:
                    self._prepare_root(launch)
                words = self._mount_options(launch, staged) + _share_options(launch, staged, opened)
                with suppress(BrokenPipeError), instructions:
                    instructions.write(b"".join(os.fsencode(word) + b"\0" for word in words))
            except BaseException:
                monitor.kill()
                monitor.wait()
                raise
            info = report.read()
            first = Process.find(json.loads(info)["child-pid"], parent=monitor.pid) if info else None
            record(Started(first, monitor))

    def _prepare_root(self, launch: Launch) -> None:
        user = launch.ids.uid, launch.ids.gid
        root_files.prepare(layout.root_plan(launch, self.view, user, user, (os.geteuid(), os.getegid())))
        if launch.root.layers:
            _work_directory(launch).mkdir(exist_ok=True)

    def _spawn_as_root(
        self, launch: Launch, descriptors: dict[str, int]
    ) -> tuple[subprocess.Popen[bytes], dict[Path, Path]]:
        """Bubblewrap finds what it mounts by path, so what its user cannot reach is staged where it can."""
        root, staged = launch.root, {}
        mounts.enter_namespace()
        if root.layers:
            # The overlay covers its own top layer, and is then staged as that would be.
            options, work = "redirect_dir=on", str(_work_directory(launch))
            mounts.overlay(str(root.top), list(map(str, root.layers)), options, str(root.top), work)
        binds = [Path(step["source"]) for step in layout.mounts(launch, self.view) if step["source"]]
        closed = [source for source in (self.program, *binds) if not _is_reachable(source.parent)]
        with ExitStack() as stack:
            handles = {}
            for source in (*closed, root.top):
                handles[source] = os.open(source, os.O_PATH)
                stack.callback(os.close, handles[source])
            for share in launch.sharing.shares:
                handles[Path(share["source"])] = handle = shares.open_source(share)
                stack.callback(os.close, handle)
            mounts.tmpfs(str(_STAGE), "mode=755,size=4k")
            for source, handle in handles.items():
                staged[source] = _STAGE / str(handle)
                mounts.bind(f"/proc/self/fd/{handle}", str(staged[source]))
        become = (str(self.unshare), f"--setuid={launch.ids.uid}", f"--setgid={launch.ids.gid}")
        return self._spawn([*become, staged.get(self.program, self.program)], launch, descriptors), staged

    def _spawn(
        self,
        program: Sequence[str | Path],
        launch: Launch,
        descriptors: dict[str, int],
        opened: Iterable[int] = (),
    ) -> subprocess.Popen[bytes]:
        words = [word for option, descriptor in descriptors.items() for word in (option, str(descriptor))]
        words += _ISOLATION
        for name, value in self.view.python_environment.items():
            words += ["--setenv", name, value]
        words.append("--")
        if launch.max_tasks:
            words += ["/bin/sh", "-c", _LIMIT_PROCESSES, str(launch.max_tasks)]
        python, *boot = guest_bundle.module_argv(str(self.view.python), str(BUNDLE), "boot")
        words += [python, launch.label, *self.python_options, *boot]
        words += ["--listen-fd", str(launch.listener), *launch.arguments]
        enter = ["/bin/sh", "-c", _ENTER, "sandkeeper", str(launch.max_file_bytes // 512)]
        return subprocess.Popen(
            [*self.command_prefix, *enter, *launch.cgroup.entrances, "--", *program, *words],
            stdin=subprocess.DEVNULL,
            stdout=launch.output,
            stderr=launch.output,
            pass_fds=(*descriptors.values(), *opened, launch.listener),
            cwd="/",
            env={},
            start_new_session=True,
        )

    def _mount_options(self, launch: Launch, staged: dict[Path, Path]) -> list[str | Path]:
        root, words = launch.root, list[str | Path]()
        if root.layers and root.top not in staged:
            words += [word for layer in reversed(root.layers) for word in ("--overlay-src", str(layer))]
            words += ["--overlay", root.top, _work_directory(launch), "/"]
        else:
            words += ["--bind", staged.get(root.top, root.top), "/"]
        for step in layout.mounts(launch, self.view):
            source, mode = Path(step["source"]), ("--perms", f"{step['mode']:o}")
            options: dict[str, Sequence[str | Path]] = {
                "bind": ["--ro-bind", staged.get(source, source)],
                "tmpfs": [*mode, "--size", str(step["size"]), "--tmpfs"],
                "directory": [*mode, "--dir"],
                "proc": ["--proc"],
                "dev": ["--dev"],
                "read-only": ["--remount-ro"],
            }
            words += [*options[step["kind"]], step["target"]]
        return words


def _share_options(launch: Launch, staged: dict[Path, Path], opened: dict[str, int]) -> list[str | Path]:
    """`opened` has descriptors by target. Bubblewrap closes each, and checks that it mounted that one."""
    words: list[str | Path] = []
    for share in launch.sharing.shares:
        option, source, target = (
            "--ro-bind" if share["read_only"] else "--bind",
            Path(share["source"]),
            share["target"],
        )
        if target in opened:
            words += [f"{option}-fd", str(opened[target]), target]
        else:
            words += [option, staged.get(source, source), target]
    return words


def _work_directory(launch: Launch) -> Path:
    return launch.root.top.with_name("work")


def _pipe(reading: ExitStack, writing: ExitStack) -> tuple[BinaryIO, BinaryIO]:
    """Each end is closed with its stack."""
    source, sink = os.pipe()
    return reading.enter_context(open(source, "rb")), writing.enter_context(open(sink, "wb"))


@cache
def _is_reachable(directory: Path) -> bool:
    """Whether any user can get at its entries once the stage is mounted."""
    return not directory.is_relative_to(_STAGE) and is_public(directory / "entry")
