"""Why a host cannot sandbox, and what to do about it. There is no fallback without isolation."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from sandkeeper_guest.runtime import libc
from sandkeeper_server.errors import StartupError
from sandkeeper_server.providers.local.seccomp import MACHINES

_OLDEST_BUBBLEWRAP = (0, 8)
_CAP_SYS_ADMIN = 21
_OTHER_PROVIDERS = "or set local_enabled to false and use the docker or modal provider"


def check_platform() -> None:
    if platform.system() != "Linux":
        name = "macOS" if platform.system() == "Darwin" else platform.system()
        raise StartupError(
            f"local sandboxes need Linux namespaces, which {name} does not have; "
            "run the server in a Linux virtual machine, or from its container image, which offers the "
            'docker or modal provider (see "The server in a container" in docs/providers.md). Here, only '
            "`--local-enabled false --default-provider modal` can work"
        )
    if platform.machine() not in MACHINES:
        raise StartupError(
            f"local sandboxes have no seccomp filter for {platform.machine()}; "
            f"use an x86-64 or arm64 host, {_OTHER_PROVIDERS}"
        )
    try:
        os.close(libc.pidfd_open(os.getpid()))
    except OSError as error:
        raise StartupError(
            f"local sandboxes need pidfd_open, which fails here ({error.strerror}); "
            f"use Linux 5.3 or later, {_OTHER_PROVIDERS}"
        ) from None


def find_bubblewrap(program: str) -> Path:
    path = shutil.which(program)
    if path is None:
        raise StartupError(
            f"local sandboxes need bubblewrap, and {program} was not found; install it with "
            "`sudo apt-get install bubblewrap` or `sudo dnf install bubblewrap`"
        )
    said = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout.strip()
    if tuple(map(int, re.findall(r"\d+", said)[:2])) < _OLDEST_BUBBLEWRAP:
        raise StartupError(
            "local sandboxes need bubblewrap 0.8 or later, which can bound their in-memory file systems, "
            f"and {path} is {said or 'something else'}; if the distribution has no newer one, as Ubuntu "
            "22.04 has not, get it with `micromamba create -p DIR -c conda-forge bubblewrap` or build it, "
            "and set local_bubblewrap to its path (DIR/bin/bwrap)"
        )
    return Path(path).resolve()


def find_unshare() -> Path:
    if path := shutil.which("unshare"):
        return Path(path)
    raise StartupError(
        "a server that is root needs unshare to start sandboxes as another user; "
        "install util-linux, or run the server as an ordinary user"
    )


def explain(failure: str, bubblewrap: Path, uid: int, proc: Path = Path("/proc")) -> str:
    """The cause is read from the kernel's settings; `failure` is only quoted."""
    return f"this host cannot run local sandboxes: {_cause(bubblewrap, uid, proc)}\n({failure})"


def explain_launcher(failure: str, proc: Path = Path("/proc")) -> str:
    """Why Sandkeeper's own launcher does not work on a host where bubblewrap may."""
    restriction = proc / "sys/kernel/apparmor_restrict_unprivileged_userns"
    fix = "it needs Linux 5.12, and leave to mount inside user namespaces"
    if restriction.exists() and restriction.read_text().strip() == "1":
        fix = f"AppArmor keeps it from using user namespaces; {_allow_in_apparmor()}"
    return f"root and images need Sandkeeper's own launcher, which fails here ({failure}): {fix}"


def _allow_in_apparmor() -> str:
    """The server's children inherit its profile, so no other program needs one."""
    server = Path(sysconfig.get_path("scripts"), "sandkeeper-server").resolve()
    return (
        f"run the server as root, or allow it to, with\n{_profile_commands('sandkeeper', server)}\n"
        "Start a script that calls Client.local() with `aa-exec -p sandkeeper --` before it."
    )


def _profile_commands(name: str, program: Path) -> str:
    path = str(program) if re.fullmatch(r"[\w/.+-]+", str(program)) else f'"{program}"'
    profile = f"abi <abi/4.0>, profile {name} {path} flags=(unconfined) {{ userns, }}"
    return (
        f"  echo {shlex.quote(profile)} | sudo tee /etc/apparmor.d/{name}\n"
        f"  sudo apparmor_parser -r /etc/apparmor.d/{name}"
    )


def _cause(bubblewrap: Path, uid: int, proc: Path) -> str:
    def read(name: str) -> str:
        try:
            return (proc / name).read_text(errors="replace").strip()
        except OSError:
            return ""

    status = dict(re.findall(r"^(\w+):\s*(.*)$", read("self/status"), re.MULTILINE))
    for name, fix in (("user/max_user_namespaces", 15000), ("kernel/unprivileged_userns_clone", 1)):
        if read(f"sys/{name}") == "0":
            setting = name.replace("/", ".")
            return f"user namespaces are turned off; turn them on with `sudo sysctl -w {setting}={fix}`"
    if read("sys/kernel/apparmor_restrict_unprivileged_userns") == "1":
        return (
            f"AppArmor keeps programs from making user namespaces; {_allow_in_apparmor()}\n"
            "Or allow only bubblewrap, for sandboxes without root or images, with\n"
            + _profile_commands("bwrap", bubblewrap)
        )
    ranges = [map(int, line.split()) for line in read("self/uid_map").splitlines()]
    if ranges and not any(first <= uid < first + count for first, _, count in ranges):
        return f"uid {uid} does not exist in the server's user namespace; set local_uid to one that does"
    if status.get("Uid", "").startswith("0") and not int(status.get("CapEff", "0"), 16) >> _CAP_SYS_ADMIN & 1:
        return (
            "the server is root without CAP_SYS_ADMIN, as in a container; "
            "run it as an ordinary user, or start the container with --privileged"
        )
    if status.get("Seccomp") == "2":
        return (
            "the server runs under a seccomp filter, which may forbid namespaces; start its container with "
            "--privileged, or remove RestrictNamespaces and SystemCallFilter from its systemd unit"
        )
    return (
        "a trial sandbox failed; check that `bwrap --unshare-all --ro-bind / / true` works, that "
        "local_tool_directories has the system's programs and libraries, and that all users may read "
        f"{sys.base_prefix}"
    )
