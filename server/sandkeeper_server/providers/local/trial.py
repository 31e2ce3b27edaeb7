"""A sandbox that only proves that the host can start one, and remove its files."""

import os
import socket
import subprocess
import tempfile
import uuid

from sandkeeper_server.providers.id_map import IdMap
from sandkeeper_server.providers.local.cgroups import Cgroup
from sandkeeper_server.providers.local.launch import Launch, Launcher, Started
from sandkeeper_server.providers.local.limits import Limits
from sandkeeper_server.providers.local.settings import LocalSettings
from sandkeeper_server.providers.local.storage import RootFiles, Storage
from sandkeeper_server.providers.local.trees import TreeCommands
from sandkeeper_server.spec import Resources

TRIAL_SECONDS = 60
TRIAL_LIMITS = Limits.of(Resources(cpus=1), LocalSettings())


def trial_failure(
    launcher: Launcher, storage: Storage, ids: IdMap, commands: TreeCommands, *, overlay: bool
) -> str | None:
    """What went wrong. With `overlay`, the sandbox is a fork of an earlier one."""
    scratch = storage.new_draft(f"trial-{uuid.uuid4().hex}")
    first = RootFiles(scratch / "first")
    try:
        scratch.mkdir()
        if overlay:
            (first.top / "var/tmp").mkdir(parents=True)
            for directory in ("var", "var/tmp"):
                os.chown(first.top / directory, ids.uid, ids.gid)
            failed = _run(launcher, RootFiles(scratch / "files", (first.top,)), ids)
        else:
            failed = _run(launcher, first, ids)
    except (OSError, subprocess.TimeoutExpired) as error:
        failed = str(error)
    removal = subprocess.run(
        commands.remove(scratch.parent), capture_output=True, text=True, timeout=TRIAL_SECONDS, check=False
    )
    if removal.returncode:
        # A sandbox's top directory is read-only, which stops `rm` for anyone but root.
        subprocess.run(["chmod", "-R", "u+rwX", "--", scratch.parent], capture_output=True, check=False)
        subprocess.run(["rm", "-rf", "--", scratch.parent], capture_output=True, check=False)
        return failed or f"cannot remove a sandbox's files: {removal.stderr.strip()}"
    return failed


def _run(launcher: Launcher, root: RootFiles, ids: IdMap) -> str | None:
    root.top.mkdir()
    seen: list[Started] = []
    with (
        tempfile.TemporaryFile(dir=root.top.parent) as output,
        tempfile.TemporaryFile(dir=root.top.parent) as status,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        descriptors = listener.fileno(), output.fileno(), status.fileno()
        launch = Launch(
            "-Xtrial", ["--trial", "yes"], root, None, ids, TRIAL_LIMITS, Cgroup({}), *descriptors
        )
        launcher.start(launch, seen.append)
        guest, monitor = seen[0].guest, seen[0].monitor
        if guest:
            guest.wait(TRIAL_SECONDS)
            guest.kill()
        if monitor:
            monitor.wait(TRIAL_SECONDS)
        output.seek(0)
        said = output.read(2000).decode(errors="replace").strip()
    return None if said == "passed" else said or "it ended without a word"
