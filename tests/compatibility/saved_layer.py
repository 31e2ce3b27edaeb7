"""A layer of saved files, as the Kubernetes provider keeps it for a stopped sandbox."""

import os
import subprocess
from contextlib import asynccontextmanager

from sandkeeper_server.clock import Clock
from sandkeeper_server.link.commands import CommandRequest, Commands
from sandkeeper_server.providers.contract import ProviderContext
from sandkeeper_server.providers.saved.layers import SavedLayers
from tests.integration.providers.saved.conftest import IMAGE, Container, soon

ARCHIVE = "saved-files.tar.gz"
UID = "3" * 32
_CHANGE = b"""
rm /tree/deleted; mv /tree/old /tree/new; cd /tree; v=1
echo added > added; chown 12:34 added; chmod 2750 added; touch -d @1000000 added
ln added hard; ln -s added soft; mkfifo pipe; truncate -s 64M sparse
"""


def layers_in(directory):
    return SavedLayers(ProviderContext("0" * 16, directory / "provider", Clock()), url="", max_bytes=1 << 20)


@asynccontextmanager
async def container_in(directory, reference):
    """A configured guest on the layer's image, with that layer of `layers_in(directory)`, or with none."""
    image = directory / "image"
    for name in ("etc", "tree/old"):
        (image / name).mkdir(parents=True)
    (image / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n")
    for name in ("deleted", "old/kept"):
        (image / "tree" / name).write_text("from the image\n")
    container = Container(directory / "container", image, "on")
    container.sandbox_uid = UID
    container.generation = 1 if reference else 0
    try:
        await container.start(configure=False)
        await layers_in(directory).begin(container.guest.link, reference, IMAGE, soon())
        await container.configure()
        yield container
    finally:
        await container.kill()


async def output(container, command_id, script):
    request = CommandRequest(command_id=command_id, script=script)
    completion, stdout, stderr = await Commands(container.guest.link, soon()).execute(request)
    assert (completion.result.exit_code, stderr) == (0, b"")
    return stdout.decode()


async def save(scratch, directory):
    async with container_in(scratch, None) as container:
        await output(container, "change", _CHANGE)
        os.setxattr(container.root / "tree/added", "user.note", b"kept")
        await container.guest.shutdown(1, soon())
        await layers_in(scratch).save(container.guest.link, UID, IMAGE, soon())
    subprocess.check_call(["tar", "--numeric-owner", "-czf", directory / ARCHIVE, "-C", scratch, "provider"])
