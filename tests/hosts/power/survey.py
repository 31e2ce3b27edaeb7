"""Reads back all that a server has: every sandbox's and snapshot's bytes, and the whole journal."""

import hashlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc

from sandkeeper.v1.event_pb2 import ListLifecycleEventsRequest
from sandkeeper.v1.sandbox_service_pb2 import ListSandboxesRequest, ListSnapshotsRequest
from sandkeeper.v1.volume_service_pb2 import ListVolumesRequest
from tests.harness.server import Box
from tests.hosts.power.history import Event, Survey
from tests.hosts.power.machine import SLOW

SECRETS = {"SECRET": "sealed-with-the-key-file"}
"""Every sandbox has them."""

_READ = 'echo "$SECRET"; find /workspace -type f -name "*.bin" -exec sha256sum {} +'


def event_of(message):
    subject = message.data.snapshot_id if message.event_type == "snapshot.created" else message.sandbox_id
    digest = hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()
    return Event(message.cursor, message.event_type, subject or message.data.volume_id, digest)


def survey(server):
    sandboxes = server.sandboxes.ListSandboxes(ListSandboxesRequest(), timeout=SLOW).sandboxes
    snapshots = server.sandboxes.ListSnapshots(ListSnapshotsRequest(), timeout=SLOW).snapshots
    volumes = server.volumes.ListVolumes(ListVolumesRequest(), timeout=SLOW).volumes
    # A volume's files are read through the sandbox that mounts it.
    files, unusable = {volume.volume_id: {} for volume in volumes}, {}
    with ThreadPoolExecutor(3) as pool:
        readings = {each.sandbox_id: pool.submit(_read, Box(server, each)) for each in sandboxes}
        readings |= {each.snapshot_id: pool.submit(_open, server, each.snapshot_id) for each in snapshots}
    for name, reading in readings.items():
        try:
            files[name] = reading.result()
        except grpc.RpcError as error:
            unusable[name] = error.details()
        except AssertionError as error:
            unusable[name] = str(error)
    return Survey(files, unusable, tuple(_journal(server)))


def _read(box):
    secret, *lines = box.output(argv=["sh", "-c", _READ]).splitlines()
    assert secret == SECRETS["SECRET"], "it has lost its secret"
    return {path: digest for digest, path in map(str.split, lines)}


def _open(server, snapshot_id):
    box = server.create(f"reader-{uuid.uuid4().hex}", snapshot_id=snapshot_id, secret_env=SECRETS)
    try:
        return _read(box)
    finally:
        box.destroy()


def _journal(server):
    request = ListLifecycleEventsRequest(limit=1000)
    while True:
        page = server.sandboxes.ListLifecycleEvents(request, timeout=SLOW)
        yield from map(event_of, page.events)
        if not page.has_more:
            return
        request.cursor = page.next_cursor
