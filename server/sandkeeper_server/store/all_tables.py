"""`metadata` with every table in it. A table is declared when its module is imported."""

from sandkeeper_server.store import (  # noqa: F401
    cleanups,
    deliveries,
    destroy_orders,
    histories,
    journal,
    keys,
    leases,
    listing,
    properties,
    sandboxes,
    saved_logs,
    servers,
    snapshots,
    volumes,
    webhooks,
)
from sandkeeper_server.store.schema import metadata as metadata
