"""What is needed to start bash, as a session's shell or for a single script."""

import os

from sandkeeper_guest.errors import CannotStart
from sandkeeper_guest.runtime import libc

_BASH_DIRECTORIES = ("/bin", "/usr/bin", "/usr/local/bin")


def find_bash(env: dict[str, str]) -> str:
    for directory in (*_BASH_DIRECTORIES, *env.get("PATH", "").split(":")):
        if directory.startswith("/") and os.access(f"{directory}/bash", os.X_OK):
            return f"{directory}/bash"
    raise CannotStart("a script needs bash, which this sandbox lacks; install it, or use argv", "NOT_FOUND")


def memory_file(content: bytes) -> int:
    fd = libc.memfd_create("sandkeeper")
    with open(fd, "wb", closefd=False) as file:
        file.write(content)
    return fd
