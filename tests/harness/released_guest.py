"""The guest as an earlier release shipped it, for tests of what happens after an upgrade.

    with shipping_released_guest():
        ...  # Providers that are opened here give their sandboxes the released guest.

As a program, it is today's server with that guest, for providers other than local.
Each archive in tests/compatibility/guests holds that release's `sandkeeper_guest`.
"""

import runpy
import tarfile
from pathlib import Path
from unittest import mock

from sandkeeper_server.providers import guest_bundle
from sandkeeper_server.providers.modal import inside

_ARCHIVES = Path(__file__).parents[1] / "compatibility" / "guests"
SAVED_GUESTS = sorted(int(path.name.partition(".")[0]) for path in _ARCHIVES.glob("*.tar.gz"))


def released_guest_sources(release=1):
    """What `guest_bundle.sources()` returned in that release."""
    with tarfile.open(_ARCHIVES / f"{release}.tar.gz") as archive:
        files = sorted((member for member in archive if member.isfile()), key=lambda member: member.name)
        return {member.name: archive.extractfile(member).read() for member in files}


def shipping_released_guest(release=1):
    """A context in which every bundle that this process builds holds the released guest."""
    return mock.patch.object(guest_bundle, "sources", return_value=released_guest_sources(release))


if __name__ == "__main__":
    with (
        shipping_released_guest(),
        mock.patch.object(inside, "__file__", str(_ARCHIVES / "1-modal-inside.txt")),
    ):
        runpy.run_module("sandkeeper_server", run_name="__main__")
