"""This deployment's sandboxes at Modal: creating, finding and ending them.

Modal is the only record. A name finds one instance and tags find them all, so any replica, or this server
after a restart, can take over.
"""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import modal
from modal.exception import AlreadyExistsError, NotFoundError, SandboxTimeoutError

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason
from sandkeeper_server.providers.contract import Instance, InstanceInfo, ProviderContext, ProviderError
from sandkeeper_server.providers.modal.account import Account
from sandkeeper_server.providers.modal.failures import classified
from sandkeeper_server.providers.modal.images import Bootable
from sandkeeper_server.providers.modal.settings import ModalSettings
from sandkeeper_server.spec import NetworkMode, SandboxSpec
from sandkeeper_server.tasks import OwnedTasks

DEPLOYMENT_TAG = "sandkeeper-deployment"
SANDBOX_TAG = "sandkeeper-sandbox"
INSTANCE_TAG = "sandkeeper-instance"
IMAGE_TAG = "sandkeeper-image"
LIFETIME_END_TAG = "sandkeeper-lifetime-end"

_LATE_CREATE_SECONDS = 60
"""How long a create goes on after its caller's deadline. Modal would finish it anyway, unseen by us."""
_QUEUED_SECONDS = 20
"""Modal queues a sandbox silently when it is full. A repeated start keeps the place in the queue."""
_FORGET_SECONDS = 600
_PARALLEL_LOOKUPS = 16


@dataclass
class Handle:
    sandbox: modal.Sandbox
    info: InstanceInfo
    seen_time: float
    boot_output: bytes = b""


class Instances:
    def __init__(self, account: Account, settings: ModalSettings, context: ProviderContext) -> None:
        self._account = account
        self._settings = settings
        self._context = context
        self._handles: dict[Instance, Handle] = {}
        self._creates: dict[Instance, asyncio.Task[Handle]] = {}
        self._tasks = OwnedTasks()

    async def create(
        self, instance: Instance, spec: SandboxSpec, boot: Bootable, deadline: Deadline
    ) -> Handle:
        async with self._account.control("create", deadline):
            if instance not in self._handles and instance not in self._creates:
                budget = Deadline.after(deadline.remaining() + _LATE_CREATE_SECONDS)
                work = self._create(instance, spec, boot, budget)
                self._creates[instance] = self._tasks.spawn(work, f"create {instance.instance_id}")
            try:
                async with asyncio.timeout(_QUEUED_SECONDS):
                    handle = self._handles.get(instance) or await asyncio.shield(self._creates[instance])
                    await self._account.wait_until_scheduled(handle.sandbox)
            except TimeoutError:
                message = "Modal has not found a worker for the sandbox yet; try again later"
                raise ProviderError(Reason.CAPACITY, message, retry_after=1) from None
        return handle

    async def _create(
        self, instance: Instance, spec: SandboxSpec, boot: Bootable, deadline: Deadline
    ) -> Handle:
        lifetime = int(self._settings.modal_lifetime)
        tags = {
            DEPLOYMENT_TAG: self._context.deployment,
            SANDBOX_TAG: instance.sandbox_uid,
            INSTANCE_TAG: instance.instance_id,
            IMAGE_TAG: boot.image.object_id,
            LIFETIME_END_TAG: str(int(self._context.clock.now()) + lifetime),
        }
        try:
            with classified():
                async with deadline.phase("create", traced=False):
                    try:
                        sandbox = await modal.Sandbox.create.aio(
                            *boot.argv,
                            app=self._account.app,
                            client=self._account.client,
                            name=self._name(instance),
                            tags=tags,
                            image=boot.image,
                            timeout=lifetime,
                            runtime="gvisor",  # What `inside.py` is written for.
                            region=self._settings.modal_region or None,
                            **_resources(spec),
                            **_network(spec),
                        )
                    except AlreadyExistsError:
                        # An earlier attempt created it, and its answer was lost.
                        sandbox = await self._by_name(instance)
                        tags = await sandbox.get_tags.aio()
            return self._remember(sandbox, tags)
        finally:
            del self._creates[instance]

    async def find(self, instance: Instance, phase: str, deadline: Deadline) -> Handle | None:
        """The instance may have ended since it was last seen."""
        if instance not in self._handles:
            async with self._account.control(phase, deadline):
                with suppress(NotFoundError):
                    sandbox = await self._by_name(instance)
                    self._remember(sandbox, await sandbox.get_tags.aio())
        return self._handles.get(instance)

    async def poll(self, instance: Instance, deadline: Deadline) -> InstanceInfo:
        if handle := await self.find(instance, "health", deadline):
            async with self._account.control("health", deadline):
                with suppress(NotFoundError):
                    exit_code = await handle.sandbox.poll.aio()
                    return replace(handle.info, running=exit_code is None, exit_code=exit_code)
        return InstanceInfo(instance, running=False)

    async def any_runs_from(self, image_id: str, deadline: Deadline) -> bool:
        return bool(await self._running({IMAGE_TAG: image_id}, "snapshot", deadline))

    async def _running(self, tags: dict[str, str], phase: str, deadline: Deadline) -> list[Handle]:
        known = {handle.sandbox.object_id: handle for handle in self._handles.values()}
        found, unknown = [], []
        async with self._account.control(phase, deadline):
            tags = {DEPLOYMENT_TAG: self._context.deployment, **tags}
            listing = modal.Sandbox.list.aio(
                app_id=self._account.app.app_id, tags=tags, client=self._account.client
            )
            async for sandbox in listing:
                if sandbox.returncode is None and sandbox.object_id in known:
                    found.append(known[sandbox.object_id])
                elif sandbox.returncode is None:
                    unknown.append(sandbox)
            # A listing has no tags, so each sandbox that is new to us takes one more call.
            for first in range(0, len(unknown), _PARALLEL_LOOKUPS):
                adopted = await asyncio.gather(*map(self._adopt, unknown[first : first + _PARALLEL_LOOKUPS]))
                found += filter(None, adopted)
        return found

    async def list_all(self, deadline: Deadline) -> list[InstanceInfo]:
        found = await self._running({}, "health", deadline)
        now = self._context.clock.now()
        for handle in found:
            handle.seen_time = now
        # Forget instances that another replica ended, or that ended by themselves.
        for instance in [key for key, old in self._handles.items() if old.seen_time < now - _FORGET_SECONDS]:
            del self._handles[instance]
        return [handle.info for handle in found]

    async def stop(self, instance: Instance, deadline: Deadline) -> None:
        async def terminate() -> None:
            if handle := await self.find(instance, "terminate", deadline):
                await self._terminate(handle, deadline)

        creating = self._creates.get(instance)
        await terminate()
        if creating is not None:
            # A create that is still under way may yet start the instance, so wait and terminate again.
            async with deadline.phase("terminate"):
                await asyncio.wait([creating])
            await terminate()

    async def destroy(self, sandbox_uid: str, deadline: Deadline) -> None:
        # A new sandbox may be missing from a listing for a while, so what this server knows of counts too.
        instances = {known for known in (*self._handles, *self._creates) if known.sandbox_uid == sandbox_uid}
        for instance in instances:
            await self.stop(instance, deadline)
        for handle in await self._running({SANDBOX_TAG: sandbox_uid}, "terminate", deadline):
            await self._terminate(handle, deadline)

    async def close(self) -> None:
        await self._tasks.close()

    async def _terminate(self, handle: Handle, deadline: Deadline) -> None:
        async with self._account.control("terminate", deadline):
            with suppress(NotFoundError, SandboxTimeoutError):
                await handle.sandbox.terminate.aio(wait=True)
        self._handles.pop(handle.info.instance, None)

    async def _adopt(self, sandbox: modal.Sandbox) -> Handle | None:
        # A KeyError or ValueError means that someone has edited the tags; the sandbox is then left alone.
        with suppress(NotFoundError, KeyError, ValueError):
            return self._remember(sandbox, await sandbox.get_tags.aio())
        return None

    async def _by_name(self, instance: Instance) -> modal.Sandbox:
        return await modal.Sandbox.from_name.aio(
            self._settings.modal_app, self._name(instance), client=self._account.client
        )

    def _name(self, instance: Instance) -> str:
        return f"sandkeeper-{self._context.deployment}-{instance.instance_id}"

    def _remember(self, sandbox: modal.Sandbox, tags: dict[str, str]) -> Handle:
        instance = Instance(tags[SANDBOX_TAG], tags[INSTANCE_TAG])
        info = InstanceInfo(instance, running=True, lifetime_end=float(tags[LIFETIME_END_TAG]))
        handle = self._handles.get(instance)
        if handle is None or handle.sandbox.object_id != sandbox.object_id:
            handle = self._handles[instance] = Handle(sandbox, info, self._context.clock.now())
        return handle


def _resources(spec: SandboxSpec) -> dict[str, Any]:
    """Modal lets a sandbox burst past its request, so each amount is both the request and the limit."""
    cpus, memory_bytes = spec.resources.cpus, spec.resources.memory_bytes
    mebibytes = math.ceil((memory_bytes or 0) / 2**20)
    return {
        "cpu": (cpus, cpus) if cpus else None,
        "memory": (mebibytes, mebibytes) if mebibytes else None,
        "gpu": spec.resources.gpu or None,
    }


def _network(spec: SandboxSpec) -> dict[str, Any]:
    mode, hosts = spec.network.mode, spec.network.allowed_hosts
    if mode is NetworkMode.PUBLIC:
        return {}
    if mode is NetworkMode.NONE or not hosts:
        return {"block_network": True}
    routes = [modal.OutboundRoute.tls(domains=hosts), modal.OutboundRoute.any().block()]
    return {"outbound_policy": modal.OutboundPolicy(routes=routes)}
