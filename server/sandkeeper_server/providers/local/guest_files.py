"""The files through which the server knows a guest: its socket, its output and its exit code."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple


class Descriptors(NamedTuple):
    listener: int
    output: int
    status: int


@contextmanager
def made_in(sandbox: Path) -> Iterator[Descriptors]:
    """New ones, in place of an earlier instance's. They are open within the block. It blocks."""
    with ExitStack() as stack:
        for name in ("socket", "output", "status"):
            (sandbox / name).unlink(missing_ok=True)
        output, status = (
            stack.enter_context(open(sandbox / name, "ab", buffering=0)).fileno()
            for name in ("output", "status")
        )
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        with socket_path(sandbox) as path:
            listener.bind(path)
        listener.listen()
        yield Descriptors(listener.fileno(), output, status)


@contextmanager
def socket_path(sandbox: Path) -> Iterator[str]:
    """A socket's path may have only 108 bytes, and the data directory can lie anywhere."""
    directory = os.open(sandbox, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/socket"
    finally:
        os.close(directory)
