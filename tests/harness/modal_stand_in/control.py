"""The control plane's RPCs, for both kinds of sandbox: V2, and V1, which the SDK picks for a GPU."""

import asyncio
import base64
import json
import time
import uuid
from contextlib import suppress

from google.protobuf.empty_pb2 import Empty
from grpclib import GRPCError, Status
from modal_proto import api_pb2 as api

from tests.harness.modal_stand_in.containers import Container
from tests.harness.modal_stand_in.images import BuildFailed

PAGE_SIZE = 3
SUCCESS = api.GenericResult(status=api.GenericResult.GENERIC_STATUS_SUCCESS)


def token(seconds):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": time.time() + seconds}).encode())
    return f"e30.{claims.decode().rstrip('=')}.unsigned"


class ControlPlane:
    def __init__(self, directory, images, url):
        directory.mkdir(parents=True)
        self._directory = directory
        self._images = images
        self._url = url
        self.sandboxes = {}
        self.auth_token_seconds = 3600
        """Below zero, every control call has to fetch a token."""
        self.router_access_in_create = True
        """Otherwise the SDK has to fetch the router's token."""

    async def close(self):
        await asyncio.gather(*(sandbox.terminate() for sandbox in self.sandboxes.values()))

    def find(self, sandbox_or_task_id):
        sandbox = self.sandboxes.get("sb-" + sandbox_or_task_id[3:])
        if sandbox is None:
            raise GRPCError(Status.NOT_FOUND, "no such sandbox")
        return sandbox

    def _image(self, image_id):
        if image_id not in self._images.by_id:
            raise GRPCError(Status.NOT_FOUND, "no such image")
        return self._images.by_id[image_id]

    def _router_access(self, sandbox_or_task_id):
        if self.find(sandbox_or_task_id).result is not None:
            raise GRPCError(Status.FAILED_PRECONDITION, "the sandbox has finished")
        return {"url": self._url, "jwt": token(3600)}

    def _named(self, app_id, name):
        wanted = (app_id, name, None)
        return next(
            (s for s in self.sandboxes.values() if (s.app_id, s.definition.name, s.result) == wanted), None
        )

    async def AuthTokenGet(self, _):
        return api.AuthTokenGetResponse(token=token(self.auth_token_seconds))

    async def AppGetOrCreate(self, request):
        return api.AppGetOrCreateResponse(app_id=f"ap-{request.app_name}")

    async def EnvironmentGetOrCreate(self, _):
        # An old workspace's builder, which the provider must not use.
        metadata = {"name": "main", "settings": {"image_builder_version": "2024.10"}}
        return api.EnvironmentGetOrCreateResponse(environment_id="en-main", metadata=metadata)

    async def SecretGetOrCreate(self, request):
        metadata = {"keys": ["REGISTRY_USERNAME", "REGISTRY_PASSWORD"]}
        return api.SecretGetOrCreateResponse(secret_id=f"st-{request.deployment_name}", metadata=metadata)

    async def MountBatchedCheckExistence(self, request):
        missing = set(request.sha256_hex_hashes) - set(self._images.files)
        return api.MountBatchedCheckExistenceResponse(missing_sha256_hex_hashes=missing)

    async def MountPutFile(self, request):
        self._images.files[request.sha256_hex] = request.data
        return api.MountPutFileResponse(exists=True)

    async def MountGetOrCreate(self, request):
        mount_id = f"mo-{abs(hash(frozenset((file.filename, file.sha256_hex) for file in request.files)))}"
        self._images.mounts[mount_id] = list(request.files)
        return api.MountGetOrCreateResponse(mount_id=mount_id)

    async def ImageGetOrCreate(self, request):
        try:
            return api.ImageGetOrCreateResponse(image_id=self._images.build(request.image))
        except BuildFailed as error:
            result = {"status": api.GenericResult.GENERIC_STATUS_FAILURE, "exception": str(error)}
            return api.ImageGetOrCreateResponse(image_id="im-failed", result=result)

    async def ImageJoinStreaming(self, _):
        yield api.ImageJoinStreamingResponse(result=SUCCESS)

    async def ImageFromId(self, request):
        self._image(request.image_id)
        return api.ImageFromIdResponse(image_id=request.image_id)

    async def ImageDelete(self, request):
        self._image(request.image_id)
        del self._images.by_id[request.image_id]
        return Empty()

    def _create(self, request, id_length):
        if self._named(request.app_id, request.definition.name):
            raise GRPCError(Status.ALREADY_EXISTS, "a running sandbox has this name")
        sandbox_id = "sb-" + uuid.uuid4().hex[:id_length]
        image = self._image(request.definition.image_id)
        root = self._directory / sandbox_id
        self.sandboxes[sandbox_id] = Container(sandbox_id, request, image, root, self._images.write_mount)
        return sandbox_id

    async def SandboxCreate(self, request):
        return api.SandboxCreateResponse(
            sandbox_id=self._create(request, 22), metadata={"app_id": request.app_id}
        )

    async def SandboxCreateV2(self, request):
        sandbox_id = self._create(request, 26)
        return api.SandboxCreateV2Response(
            sandbox_id=sandbox_id,
            task_id=f"ta-{sandbox_id[3:]}",
            metadata={"app_id": request.app_id},
            command_router_access=self._router_access(sandbox_id) if self.router_access_in_create else None,
        )

    async def SandboxGetTaskId(self, request):
        return api.SandboxGetTaskIdResponse(task_id=f"ta-{self.find(request.sandbox_id).id[3:]}")

    async def SandboxGetCommandRouterAccess(self, request):
        return api.SandboxGetCommandRouterAccessResponse(**self._router_access(request.sandbox_id))

    async def TaskGetCommandRouterAccess(self, request):
        return api.TaskGetCommandRouterAccessResponse(**self._router_access(request.task_id))

    async def SandboxGetByName(self, request):
        sandbox = self._named(f"ap-{request.app_name}", request.name)
        if sandbox is None:
            raise GRPCError(Status.NOT_FOUND, "no running sandbox has this name")
        return api.SandboxGetByNameResponse(sandbox={"sandbox": {"id": sandbox.id}})

    async def SandboxGetFromName(self, _):
        raise GRPCError(Status.NOT_FOUND, "no running sandbox has this name")

    async def SandboxListPage(self, request):
        tags = {(tag.tag_name, tag.tag_value) for tag in request.tags}
        ids = sorted(
            sandbox.id
            for sandbox in self.sandboxes.values()
            if sandbox.app_id == request.app_id
            and sandbox.result is None
            and tags <= set(sandbox.tags.items())
            if sandbox.id > request.page_token
        )
        return api.SandboxListPageResponse(
            sandboxes=[{"sandbox": {"id": sandbox_id}} for sandbox_id in ids[:PAGE_SIZE]],
            next_page_token=ids[PAGE_SIZE - 1] if len(ids) > PAGE_SIZE else "",
        )

    async def SandboxTagsGet(self, request):
        tags = self.find(request.sandbox_id).tags
        return api.SandboxTagsGetResponse(tags=[{"tag_name": k, "tag_value": v} for k, v in tags.items()])

    async def SandboxWait(self, request):
        sandbox = self.find(request.sandbox_id)
        with suppress(TimeoutError):
            await asyncio.wait_for(sandbox.ended.wait(), request.timeout)
        return api.SandboxWaitResponse(result=sandbox.result)

    async def SandboxTerminate(self, request):
        await self.find(request.sandbox_id).terminate()
        return api.SandboxTerminateResponse()

    SandboxGetTaskIdV2 = SandboxGetTaskId
    SandboxTagsGetV2 = SandboxTagsGet
    SandboxWaitV2 = SandboxWait
    SandboxTerminateV2 = SandboxTerminate
