"""Builds what a run presses on: the database, the providers, and the servers that use them."""

import itertools
import os
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import dataclass

from tests.faults.databases import Sqlite, shared_postgres
from tests.faults.images import Images
from tests.faults.providers.base import Provider
from tests.faults.providers.docker import Docker
from tests.faults.providers.kubernetes import Kubernetes
from tests.faults.providers.local import Local
from tests.faults.providers.modal import Modal
from tests.faults.replica import Replica
from tests.harness import internet
from tests.harness.server import Server

PROVIDERS = {kind.name: kind for kind in (Local, Docker, Kubernetes, Modal)}
DATABASES = ("sqlite", "postgres")

_SETTINGS = {
    "claim_grace_period": "1s",
    "stop_grace_period": "1s",
    "heartbeat_interval": "2s",
    "reconcile_interval": "2s",
    "restart_backoff": "50ms",
    "max_restart_backoff": "200ms",
    "breaker_threshold": 1000,
    "build_cache_retention": "30s",
    "build_context_retention": "30s",
    "max_bytes_in_flight": "32MiB",
    "sandbox_max_bytes_in_flight": "16MiB",
    "egress_allowed_networks": internet.ADDRESS,
    "webhook_allowed_networks": "127.0.0.1",
    "webhook_retry_delay": "10ms",
    "log_level": "debug",
    "log_format": "json",
}
_FIRST_PORT = 18000


@dataclass
class Deployment:
    replicas: list[Replica]
    database: object
    providers: list[Provider]
    images: Images
    site: internet.Internet
    """The HTTPS service that wants the credential."""

    @property
    def servers(self):
        return [replica.server for replica in self.replicas]

    def warm_up(self):
        """A provider's first start packs the guest for it. That happens once, and is no growth under load."""
        for server, provider in itertools.product(self.servers, self.providers):
            server.create(provider=provider.name).destroy()


@contextmanager
def deployed(directory, providers, database):
    def own(name):
        (directory / name).mkdir()
        return directory / name

    with ExitStack() as stack:
        images = Images(own("images"))
        with redirect_stdout(None):  # Each new certificate comes with advice for an operator.
            site = stack.enter_context(internet.Internet(own("site")))
            providers = [PROVIDERS[name](stack, own(name), images) for name in providers]
        if database == "sqlite":
            store = Sqlite(directory / "server-0/data")
        else:
            store = stack.enter_context(shared_postgres())
        settings, env = _SETTINGS | {"egress_ca_file": site.ca_file}, {}
        for provider in providers:
            settings |= provider.backend.settings
            env |= provider.backend.env
        replicas = []
        for number in range(store.replicas):
            own_settings = settings | store.settings(number) | _addresses(number)
            server = stack.enter_context(closing(Server(own(f"server-{number}"), env=env, **own_settings)))
            replicas.append(Replica(number, server))
            replicas[-1].start()
        yield Deployment(replicas, store, providers, images, site)


def _addresses(replica):
    """On a loopback address of this process's own, so nothing else takes them while a server is down."""
    host = ".".join(map(str, (127, *(os.getpid() + (1 << 22)).to_bytes(3))))
    names = ("listen", "http_listen", "gateway_listen")
    return {name: f"{host}:{port}" for port, name in enumerate(names, _FIRST_PORT + replica * len(names))}
