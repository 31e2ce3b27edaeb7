"""An image's layers, one over another, as the local provider's worker unpacks them."""

import gzip
import hashlib
import os
import stat
import threading
from contextlib import contextmanager
from functools import partial
from unittest import mock

import zstandard

from sandkeeper_server.providers.images.worker import main as worker
from sandkeeper_server.providers.images.worker.limits import Allowance
from sandkeeper_server.providers.images.worker.lower import LowerLayers
from sandkeeper_server.providers.images.worker.stream import LayerStream
from sandkeeper_server.providers.images.worker.unpacking import Unpacker
from tests.fuzz import tars
from tests.fuzz.destinations import destination, fingerprint

NEEDS_ROOT = True
# The first byte picks the compression, and a `|` ends the lower layer.
SEEDS = [b"%d%s" % (number, seed) for number, seed in enumerate(tars.SEEDS)] + [
    b"05 d\n0 d/a x\n0 d/s/b y\n2 l d/a\n0 gone z|0 d/.wh..wh..opq\n0 d/s/c x\n0 .wh.gone\n1 h d/a\n1 i l",
    b"12 out @\n3 null\n1 same null|0 out/kept x\n5 d\n0 d/a x\n0 d x",
    b"2x p GNU.sparse.map=4;1,GNU.sparse.size=9\n0 sparse x",
]
TOKENS = [*tars.TOKENS, b"|", b".wh.", b".wh..wh..opq", b"SCHILY.xattr.user.overlay.opaque=y"]
MAX_BYTES, MAX_ENTRIES = 1 << 20, 200


def check(data):
    compress = (bytes, gzip.compress, zstandard.compress)[sum(data[:1]) % 3]
    with destination() as (target, outside):
        lower = []
        for number, description in enumerate(data[1:].split(b"|")[:3]):
            archive, layer = tars.build(description, outside), target / str(number)
            layer.mkdir()
            shared = [path for earlier in range(number) for path in _paths(target / str(earlier))]
            before = fingerprint(*shared)
            accepted = _unpack(archive, compress, layer, lower)
            assert fingerprint(*shared) == before, "a lower layer, which other images share, has changed"
            _check_attributes(_paths(layer))
            if not accepted:
                return False
            lower.append(os.open(layer, os.O_PATH))
    return True


def _unpack(archive, compress, layer, lower):
    blob = os.memfd_create("layer")
    os.write(blob, compress(archive))
    threads = set(threading.enumerate())
    # `destination` closes the blob. If the garbage collector did too, it would close another's descriptor.
    with mock.patch.object(os, "fdopen", partial(os.fdopen, closefd=False)):
        stream = LayerStream(blob, f"sha256:{hashlib.sha256(archive).hexdigest()}", MAX_BYTES)
    try:
        with mock.patch.object(os, "mknod", _whiteout), _confined(layer):
            Unpacker(LowerLayers(lower), Allowance(MAX_BYTES, MAX_ENTRIES, 0), many_ids=True).unpack(stream)
        stream.verify()
    except (MemoryError, AssertionError):
        raise
    except Exception as error:
        # The worker refuses the image for any other error. For these it blames the host.
        if isinstance(error, OSError) and error.errno in worker._HOST_ERRORS:
            raise
        return False
    finally:
        for inflater in set(threading.enumerate()) - threads:
            inflater.join()
    return True


def _whiteout(path, mode, device):
    """A sandbox may make no device, not even this one. So a layer above sees a FIFO in its place."""
    assert (mode, device) == (stat.S_IFCHR, 0)
    os.mkfifo(path)


@contextmanager
def _confined(layer):
    """As the worker confines itself, but with a way back."""
    root = os.open("/", os.O_PATH)
    os.chdir(layer)
    os.chroot(".")
    try:
        yield
    finally:
        os.fchdir(root)
        os.chroot(".")
        os.close(root)


def _paths(layer):
    return [layer, *(os.path.join(top, name) for top, dirs, files in os.walk(layer) for name in dirs + files)]


def _check_attributes(paths):
    for path in paths:
        assert not any(".overlay." in name[:16] for name in os.listxattr(path, follow_symlinks=False))
