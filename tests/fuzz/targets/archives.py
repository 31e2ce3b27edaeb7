"""A tar, as the guest unpacks an upload, the server indexes a context, and the SDK unpacks a download."""

import errno
import gzip
import io
import tarfile

from sandkeeper.archives import unpacking as sdk
from sandkeeper.errors import InvalidArchiveError
from sandkeeper_guest.files import unpacking as guest
from sandkeeper_guest.files.failures import FileFailure
from sandkeeper_server.builds.context import Context
from sandkeeper_server.builds.dockerfile import Copy
from sandkeeper_server.errors import Reason, SandkeeperError
from tests.fuzz import tars
from tests.fuzz.destinations import destination

# The first byte picks the reader.
SEEDS = [reader + seed for reader in (b"0", b"1", b"2") for seed in tars.SEEDS]
SEEDS += [b"0g p comment=hi\n0 a x", b"3g p comment=hi\n0 a x"]
SEEDS += [b"0x p GNU.sparse.map=4;1,GNU.sparse.size=9\n0 sparse x"]
SEEDS += [b"3" + tars.SEEDS[1], b"3" + tars.SEEDS[3], b"35 d - 755\n0 d/a x\n2 l d\n1 h d/a"]
TOKENS = tars.TOKENS
EVERYTHING = Copy(1, "COPY . /", (".",), (), "/", True, None, "", None, False)
# What the SDK's caller would get for the same file made by hand.
LOCAL_ERRORS = (errno.EISDIR, errno.ENOENT, errno.ENAMETOOLONG, errno.EPERM)


def check(data):
    read = (_upload, _compressed_upload, _download, _context)[sum(data[:1]) % 4]
    with destination() as (target, outside):
        return read(tars.build(data[1:], outside), target)


def _upload(archive, target):
    try:
        guest.unpack(str(target), [archive])
    except FileFailure as failure:
        assert failure.reason != "INTERNAL"
        return False
    return True


def _compressed_upload(archive, target):
    return _upload(gzip.compress(archive, 1), target)


def _download(archive, target):
    # A real file, as in the SDK: unlike a BytesIO, it allocates all that it is asked to read.
    (target / ".download").write_bytes(archive)
    try:
        with (target / ".download").open("rb") as file:
            sdk.unpack(file, target)
    except InvalidArchiveError:
        return False
    except OSError as error:
        if error.errno not in LOCAL_ERRORS:
            raise
        return False
    return True


def _context(archive, target):
    (target / "context").write_bytes(archive)
    try:
        context = Context.read(target / "context")
    except SandkeeperError as error:
        assert error.reason in (Reason.INVALID_ARCHIVE, Reason.LIMIT_EXCEEDED)
        return False
    context.digest()
    context.digest_of(EVERYTHING)
    exported = b"".join(context.export(EVERYTHING)) + bytes(1024)
    with tarfile.open(fileobj=io.BytesIO(exported), mode="r:") as again:
        names = again.getnames()
    assert len(names) == context.entry_count
    assert not any(".." in name.split("/") for name in names)
    return True
