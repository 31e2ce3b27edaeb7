"""Sending a command so that it cannot run twice.

A command's id makes a retry safe only while the sandbox remembers it, and a crash can lose that memory. So
every attempt names the instance that it is meant for. When a first attempt finds another instance, nothing
ran, and it is sent to the new one. When a retry does, the outcome is unknown, and the caller is told.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol, TypeVar

from sandkeeper._wire.connection import Connection, Retries
from sandkeeper._wire.transport import Download, Response, Unary
from sandkeeper.errors import InstanceChangedError
from sandkeeper.v1.sandbox_pb2 import SANDBOX_STATE_RUNNING, SANDBOX_STATE_UNHEALTHY, Sandbox
from sandkeeper.v1.sandbox_service_pb2 import StartSandboxRequest

_MAX_INSTANCES_TRIED = 3


class _Pinnable(Protocol):
    if_instance_id: str


Pinnable = TypeVar("Pinnable", bound=_Pinnable)


class Target:
    """A sandbox, and the instance of it that was last seen running."""

    def __init__(self, connection: Connection, sandbox_id: str) -> None:
        self.connection = connection
        self.sandbox_id = sandbox_id
        self._instance_id = ""

    def observe(self, sandbox: Sandbox) -> None:
        running = sandbox.state in (SANDBOX_STATE_RUNNING, SANDBOX_STATE_UNHEALTHY)
        self._instance_id = sandbox.instance_id if running else ""

    async def call(self, rpc: Unary[Pinnable, Response], request: Pinnable) -> Response:
        tried = 0
        while True:
            tried += 1
            retries = await self._pin(request)
            try:
                return await self.connection.call(rpc, request, retries)
            except InstanceChangedError:
                self._instance_id = ""
                if retries.may_have_arrived or tried == _MAX_INSTANCES_TRIED:
                    raise

    async def stream(
        self, rpc: Download[Pinnable, Response], request: Pinnable
    ) -> AsyncGenerator[Response, None]:
        tried = 0
        while True:
            tried += 1
            retries = await self._pin(request)
            try:
                async with aclosing(self.connection.stream(rpc, request, retries)) as responses:
                    async for response in responses:
                        yield response
                return
            except InstanceChangedError:
                self._instance_id = ""
                if retries.may_have_arrived or tried == _MAX_INSTANCES_TRIED:
                    raise

    async def _pin(self, request: _Pinnable) -> Retries:
        request.if_instance_id = self._instance_id
        if not request.if_instance_id:
            wake = StartSandboxRequest(sandbox_id=self.sandbox_id, wake=True)
            started = await self.connection.call(self.connection.sandboxes.StartSandbox, wake)
            request.if_instance_id = self._instance_id = started.sandbox.instance_id
        return Retries(self.connection)
