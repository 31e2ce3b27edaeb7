"""Takes a job as JSON, confines itself to the job's tree, and prints one line of JSON as its result."""

import errno
import json
import os
import resource
import sys
import threading
from typing import Any

from sandkeeper_guest.launcher.user_namespace import become_root
from sandkeeper_guest.runtime import libc
from sandkeeper_server.providers.images.worker.limits import Allowance, Refused
from sandkeeper_server.providers.images.worker.lower import LowerLayers
from sandkeeper_server.providers.images.worker.stream import LayerStream
from sandkeeper_server.providers.images.worker.unpacking import Unpacker, empty

_MAX_MEMORY_BYTES = 2 << 30
# A path has at most 2,048 components, and making its parents takes a nested call for each.
_MAX_RECURSION = 5000
_HOST_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ENFILE, errno.EPERM, errno.EACCES)


def main(argument: str) -> None:
    job = json.loads(argument)
    unpack = job["unpack"]
    lower = [os.open(path, os.O_PATH) for path in unpack["lower"]] if unpack else []
    try:
        _confine(os.open(job["tree"], os.O_PATH), job["id_map"])
    except OSError as error:
        sys.exit(f"cannot enter a user namespace: {error}")
    try:
        reply = _unpack(unpack, LowerLayers(lower), job["many_ids"]) if unpack else _delete()
    except Refused as error:
        reply = {"refused": str(error)}
    except Exception as error:
        if isinstance(error, OSError) and (error.errno in _HOST_ERRORS or not unpack):
            reply = {"errno": error.errno}
        else:
            reply = {"refused": f"a layer is malformed ({type(error).__name__}: {str(error)[:200]})"}
    print(json.dumps(reply), flush=True)
    # An orderly exit with threads running makes the C library load libgcc, which it would seek in the layer.
    os._exit(0)


def _confine(tree: int, id_map: str) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    sys.setrecursionlimit(_MAX_RECURSION)
    become_root(id_map)
    os.fchdir(tree)
    os.chroot(".")
    os.umask(0)
    # From here on, an import would find the layer's files.
    sys.meta_path.clear()
    threading.Thread(target=_exit_with_the_server, daemon=True).start()


def _exit_with_the_server() -> None:
    try:
        os.read(0, 1)
    finally:
        os._exit(1)


def _unpack(job: dict[str, Any], lower: LowerLayers, many_ids: bool) -> dict[str, Any]:
    allowance = Allowance(job["max_bytes"], job["max_entries"], job["reserve"])
    stream = LayerStream(job["blob"], job["diff_id"], job["max_bytes"])
    Unpacker(lower, allowance, many_ids).unpack(stream)
    stream.verify()
    # One flush of the file system takes far less time than one for each file.
    libc.call("syncfs", os.open("/", os.O_RDONLY))
    return {"bytes": allowance.bytes, "entries": allowance.entries}


def _delete() -> dict[str, Any]:
    empty("/")
    return {}
