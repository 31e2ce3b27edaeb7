"""The entry to the SDK."""

import os
from typing import Self

from sandkeeper._wire.endpoint import Endpoint
from sandkeeper._wire.transport import BlockingTransport, run_blocking
from sandkeeper.aio.client import DEFAULT_RETRY_SECONDS, AsyncClient
from sandkeeper.aio.volumes import AsyncVolumes
from sandkeeper.aio.webhooks import AsyncWebhooks
from sandkeeper.blocking.facade import Facade, block, blocking, handle, handles, returning
from sandkeeper.blocking.handles import Sandbox
from sandkeeper.blocking.streams import EventStream, Stream
from sandkeeper.local_server import LocalServer
from sandkeeper.records import Event, WebhookDelivery


class Volumes(Facade[AsyncVolumes]):
    create = blocking(AsyncVolumes.create)
    list = blocking(AsyncVolumes.list)
    delete = blocking(AsyncVolumes.delete)


class Webhooks(Facade[AsyncWebhooks]):
    create = blocking(AsyncWebhooks.create)
    list = blocking(AsyncWebhooks.list)
    delete = blocking(AsyncWebhooks.delete)
    rotate_secret = blocking(AsyncWebhooks.rotate_secret)
    deliveries = returning(AsyncWebhooks.deliveries, Stream[WebhookDelivery])
    redeliver = blocking(AsyncWebhooks.redeliver)


class Client(Facade[AsyncClient]):
    """A connection to a server, for any number of threads. The arguments are those of `AsyncClient`."""

    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        retry_for: float = DEFAULT_RETRY_SECONDS,
        no_wake: bool = False,
    ) -> None:
        transport = BlockingTransport(Endpoint.resolve(address, api_key, ca_file))
        super().__init__(AsyncClient._over(transport, retry_for, no_wake))
        self._private_server: LocalServer | None = None
        self.address = self._core.address
        self.volumes = Volumes(self._core.volumes)
        self.webhooks = Webhooks(self._core.webhooks)

    @classmethod
    def local(cls, **settings: object) -> Self:
        """A client of a private server, which ends when the client is closed; see `LocalServer`."""
        server = LocalServer(**settings).start()
        client = cls(server.address, api_key="", ca_file="")
        client._private_server = server
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the calls that are under way. Sandboxes live on, but not a block's or a private server's."""
        try:
            run_blocking(self._core.close())
        finally:
            if self._private_server:
                self._private_server.close()

    sandbox = block(AsyncClient.sandbox, Sandbox)
    create_sandbox = handle(AsyncClient.create_sandbox, Sandbox)
    get_sandbox = handle(AsyncClient.get_sandbox, Sandbox)
    list_sandboxes = handles(AsyncClient.list_sandboxes, Sandbox)
    destroy_sandbox = blocking(AsyncClient.destroy_sandbox)
    destroy_sandboxes = blocking(AsyncClient.destroy_sandboxes)
    run_once = blocking(AsyncClient.run_once)
    build = blocking(AsyncClient.build)
    list_snapshots = blocking(AsyncClient.list_snapshots)
    delete_snapshot = blocking(AsyncClient.delete_snapshot)
    events = returning(AsyncClient.events, Stream[Event])
    watch_events = returning(AsyncClient.watch_events, EventStream)
    server_info = blocking(AsyncClient.server_info)
