"""Where the instances' cgroups go on this host, and why a limit is missing if one is."""

import getpass
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sandkeeper_server.errors import StartupError
from sandkeeper_server.providers.local.cgroups import Cgroup, has_only_version_2
from sandkeeper_server.providers.local.scope import Scope, host_has_systemd
from sandkeeper_server.providers.local.trial import TRIAL_LIMITS, TRIAL_SECONDS

_DELEGATE_ALL = (
    "systemd does not give users this controller; run `sudo mkdir -p /etc/systemd/system/user@.service.d && "
    "printf '[Service]\\nDelegate=cpu memory pids\\n' | sudo tee /etc/systemd/system/user@.service.d/"
    "delegate.conf`, and reboot"
)


@dataclass(frozen=True)
class CgroupParent:
    group: Cgroup
    """With only the controllers that were seen to work."""
    why_missing: str
    """The cause and the fix, for any controller that it lacks."""
    scope: Scope | None = None

    @property
    def command_prefix(self) -> Sequence[str]:
        """For a process that will join an instance's cgroup, or that must outlast the server's unit."""
        return self.scope.command_prefix if self.scope else ()

    def child(self, name: str) -> Cgroup:
        """It blocks, if someone has stopped the scope."""
        if self.scope:
            self.scope.hold()
        return self.group.child(name)

    def close(self) -> None:
        if self.scope:
            self.scope.close()


def find_cgroup_parent(chosen: Path | None, deployment: str, directory: Path) -> CgroupParent:
    """Raises `StartupError` only if the operator chose a place that does not work."""
    # Replicas on one host share a tag. The name is steady, so the next start removes what a crash left.
    trial_name = f"sandkeeper-{deployment}-trial-{directory.stat().st_ino}"
    if chosen:
        why = f"local_cgroup, {chosen}, lacks it; enable it in the parent's cgroup.subtree_control"
        parent, failure = _tried(CgroupParent(Cgroup.for_sandboxes(chosen), why), trial_name)
        if failure:
            raise StartupError(
                f"local_cgroup: cannot put a process with limits under {chosen} ({failure}); a server that "
                "is not root must itself run in the same delegated tree, or leave the setting out"
            )
        return parent
    if not has_only_version_2():
        why = "with cgroup v1 it takes a server that is root, and a writable /sys/fs/cgroup"
        return _tried(CgroupParent(Cgroup.for_sandboxes(None), why), trial_name)[0]
    if not host_has_systemd():
        why = (
            "the server may not change its cgroup; run it as root with a writable /sys/fs/cgroup, as in a "
            "container with --privileged, or set local_cgroup"
        )
        return _tried(CgroupParent(Cgroup.for_sandboxes(None), why), trial_name)[0]
    found = _in_scope(Scope(deployment), trial_name)
    if isinstance(found, CgroupParent):
        return found
    why = f"systemd gave the server no scope for sandboxes ({found})"
    if os.geteuid():
        why += (
            "; install dbus-user-session, and start the user's own systemd with "
            f"`sudo loginctl enable-linger {_user_name()}`, or run the server as root"
        )
    return _tried(CgroupParent(Cgroup.for_sandboxes(None, under_systemd=True), why), trial_name)[0]


def _in_scope(scope: Scope, trial_name: str) -> CgroupParent | str:
    """Or the reason why there is none."""
    try:
        scope.hold()
    except OSError as error:
        return error.strerror or str(error)
    why = _DELEGATE_ALL if os.geteuid() else "the kernel lacks it; look for cgroup_disable in /proc/cmdline"
    parent, failure = _tried(CgroupParent(Cgroup.under(scope.directory), why, scope), trial_name)
    if parent.group.directories:
        return parent
    scope.close()
    return failure or "the scope has no controllers"


def _tried(parent: CgroupParent, trial_name: str) -> tuple[CgroupParent, str]:
    """Keeps the controllers that take a process and its limits: a writable directory does not prove it."""
    directories, unified = parent.group.directories, parent.group.unified

    def failure_of(controllers: Mapping[str, Path]) -> str:
        return _failure(Cgroup(controllers, unified).child(trial_name), parent.command_prefix)

    if not directories or not (failure := failure_of(directories)):
        return parent, ""
    usable = {name: path for name, path in directories.items() if not failure_of({name: path})}
    return replace(parent, group=Cgroup(usable, unified)), failure


def _failure(trial: Cgroup, command_prefix: Sequence[str]) -> str:
    join = [*command_prefix, "/bin/sh", "-c", 'for file; do echo 0 >"$file" || exit; done', "sh"]
    try:
        trial.create(TRIAL_LIMITS)
        subprocess.run(
            [*join, *trial.entrances], capture_output=True, text=True, check=True, timeout=TRIAL_SECONDS
        )
    except subprocess.CalledProcessError as error:
        return f"a process could not join: {error.stderr.strip()}"
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    finally:
        with suppress(OSError):
            trial.remove()
    return ""


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.geteuid())
