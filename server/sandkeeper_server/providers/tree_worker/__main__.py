"""A program that copies, measures or removes trees which a sandbox made, and may still be changing.

Its arguments are one of these:

    IDS merge MARKS TARGET LAYER...     one layer that does what these do, topmost first
    IDS flatten MARKS TARGET LAYER...   the same, for layers with nothing beneath them
    IDS trim TREE                       removes it if it is small, and prints 1 if it did
    IDS serve                           one of those three for each message on its input
    IDS measure TREE...                 prints the bytes of each, or -1 if too deep to tell
    IDS held PID...                     prints the bytes of deleted files open in each sandbox
    IDS remove TREE

A copy prints about how many bytes the layer takes. A message holds the words from the verb on, between NULs.

IDS is an id map to become root of, or empty. MARKS is the namespace of the attributes in which overlays mark
directories. The program goes from descriptor to descriptor and opens nothing through a link, so no race can
lead it out of a tree, and no path is too long. On failure its exit code is the errno.
"""

import errno
import os
import resource
import sys

from sandkeeper_guest.launcher import user_namespace
from sandkeeper_server.providers.tree_worker.copying import Layers, copy
from sandkeeper_server.providers.tree_worker.measuring import held, measure
from sandkeeper_server.providers.tree_worker.trimming import trim

# Where AppArmor denies bubblewrap's children their capabilities, only the owner's own rights pass a mode.
_REMOVE = 'rm -rf -- "$1" 2>/dev/null || { chmod -R u+rwX -- "$1"; rm -rf -- "$1"; }'
_MAX_MESSAGE_BYTES = 1 << 16
# A finished copy leaves a descriptor open for each layer, and a few more.
_MAX_LEFT_OPEN = 128


def _perform_and_report(verb: str, *arguments: str) -> None:
    if verb == "trim":
        answer = int(trim(*arguments))
    else:
        marks, target, *layers = arguments
        answer = copy(Layers(marks, tuple(layers), verb == "merge"), target)
    os.write(1, b"%d\n" % answer)


def main(id_map: str, verb: str, *arguments: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.umask(0)
    try:
        if id_map:
            user_namespace.become_root(id_map)
        if verb in ("merge", "flatten", "trim"):
            _perform_and_report(verb, *arguments)
        elif verb == "serve":
            while message := os.read(0, _MAX_MESSAGE_BYTES):
                _perform_and_report(*os.fsdecode(message).split("\0"))
                os.closerange(3, _MAX_LEFT_OPEN)
        elif verb == "remove":
            os.execv("/bin/sh", ["sh", "-c", _REMOVE, "sh", *arguments])
        else:
            print(*map(measure if verb == "measure" else held, arguments))
    except OSError as error:
        sys.exit(error.errno or errno.EPERM)


if __name__ == "__main__":
    main(*sys.argv[1:])
