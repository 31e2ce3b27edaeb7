"""How a sandbox's container is confined."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from aiodocker import DockerError
from aiodocker.containers import DockerContainer

from sandkeeper_server.errors import Reason
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.docker.engine import NOT_FOUND, Engine, EngineFacts, tolerating
from sandkeeper_server.providers.docker.names import DEPLOYMENT_LABEL, SERVER_LABEL, Names
from sandkeeper_server.providers.docker.settings import DockerSettings
from sandkeeper_server.spec import Resources

# Enough to act as any user and to install packages. Without SYS_PTRACE, root cannot get into the guest.
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETGID", "SETUID"]
_HOSTNAME = "sandbox"
_RUN_BYTES = 512 << 20
_POLL_SECONDS = 0.2
_LONGEST_TURN_SECONDS = 60


def sandbox_config(
    image: str,
    argv: Sequence[str],
    labels: dict[str, str],
    mounts: list[dict[str, Any]],
    limits: dict[str, int],
    runtime: str,
) -> dict[str, Any]:
    """The guest is PID 1 and root. It applies the image's ENV, USER and WORKDIR to what it runs."""
    return {
        "Image": image,
        "Entrypoint": list(argv),
        "User": "0:0",
        "WorkingDir": "/",
        # Cleared, or the image could make the guest's Python load the image's libraries.
        "Env": ["LD_PRELOAD=", "LD_AUDIT="],
        "Hostname": _HOSTNAME,
        "Healthcheck": {"Test": ["NONE"]},
        "Labels": labels,
        "HostConfig": {
            "NetworkMode": "none",
            "ExtraHosts": [f"{_HOSTNAME}:127.0.0.1"],
            "IpcMode": "private",
            "CapDrop": ["ALL"],
            "CapAdd": _CAPABILITIES,
            "SecurityOpt": ["no-new-privileges"],
            "Init": False,
            "Runtime": runtime,
            "Mounts": mounts,
            "Tmpfs": {"/run": f"rw,exec,nosuid,nodev,mode=755,size={_RUN_BYTES}"},
            "LogConfig": {"Type": "json-file", "Config": {"max-size": "256k", "max-file": "2"}},
            **limits,
        },
    }


def limits(asked: Resources, settings: DockerSettings, engine: EngineFacts) -> dict[str, int]:
    """An engine only warns about a limit that it cannot enforce, so such a limit is refused here."""

    def pick(field: str, value: float | None, default: float, enforced: bool) -> float:
        if value and not enforced:
            name = f"spec.resources.{field}"
            message = f"{name}: the Docker engine's host lacks the cgroup controller for it; leave it out"
            raise ProviderError(Reason.SPEC_UNSUPPORTED, message, metadata={"field": name})
        return (value or default) if enforced else 0

    cpus = pick("cpus", asked.cpus, settings.docker_default_cpus, engine.limits_cpu)
    memory = pick("memory_bytes", asked.memory_bytes, settings.docker_default_memory, engine.limits_memory)
    processes = pick(
        "max_processes", asked.max_processes, settings.docker_default_processes, engine.limits_processes
    )
    return {
        "NanoCpus": int(min(cpus, engine.cpus) * 1e9),
        "Memory": int(memory),
        "MemorySwap": int(memory),
        "PidsLimit": int(processes),
    }


@asynccontextmanager
async def scratch_container(
    engine: Engine, names: Names, purpose: str, image: str, mounts: Sequence[dict[str, Any]] = ()
) -> AsyncIterator[DockerContainer]:
    """A container that never runs, for access to files.

    Its name is fixed, so a leftover one is replaced, and replicas that share an engine take turns.
    """
    name = names.scratch_container(purpose)
    config: dict[str, Any] = {
        "Image": image,
        "Entrypoint": ["never-run"],
        "Labels": {DEPLOYMENT_LABEL: names.deployment, SERVER_LABEL: names.server},
        "HostConfig": {"NetworkMode": "none", "Mounts": list(mounts)},
    }
    container = None
    while container is None:
        await _clear_name(engine, name, names.server)
        try:
            container = await engine.client.containers.create(config, name=name)
        except DockerError as error:
            # Podman has no status of its own for this.
            if "already in use" not in error.message:
                raise
            await asyncio.sleep(_POLL_SECONDS)
    try:
        yield container
    finally:
        await remove(engine, container.id)


async def _clear_name(engine: Engine, name: str, server: str) -> None:
    """Waits for another server to finish with its container, or for so long that it may be dead."""
    with tolerating(NOT_FOUND):
        found = await engine.container(name).show()
        if found["Config"]["Labels"].get(SERVER_LABEL, server) != server:
            for _ in range(round(_LONGEST_TURN_SECONDS / _POLL_SECONDS)):
                await asyncio.sleep(_POLL_SECONDS)
                await engine.container(found["Id"]).show()
        await remove(engine, found["Id"])


async def remove(engine: Engine, name: str) -> None:
    with tolerating(NOT_FOUND):
        await engine.container(name).delete(force=True, v=True)
