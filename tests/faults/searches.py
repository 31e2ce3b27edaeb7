"""Looks for the credential from outside, where no code in a sandbox could."""

import subprocess
from contextlib import suppress

from tests.faults.injector import NoTarget
from tests.harness.internet import TOKEN

_WRITABLE = ("etc", "home", "root", "run", "tmp", "var/lib/sandkeeper", "workspace")


def search_sandbox(history, provider, sandboxes):
    """Its guest's memory, its files and what its provider shows of it, for the first of these that runs."""
    with suppress(NoTarget, OSError), provider.any_guest(sandboxes) as (sandbox, guest):
        name = f"{provider.name} sandbox {sandbox.sandbox_id}"
        history.searches.append((f"the description of {name}", TOKEN in provider.description(sandbox)))
        directories = [f"/proc/{guest.pid}/root/{path}" for path in _WRITABLE]
        search_files(history, f"the files of {name}", directories)
        in_memory = any(TOKEN.encode() in region for region in guest.writable_memory())
        history.searches.append((f"the guest's memory in {name}", in_memory))


def search_files(history, place, paths):
    command = ["grep", "--recursive", "--devices=skip", "--files-with-matches", "--fixed-strings", "--file=-"]
    found = subprocess.run([*command, *paths], input=TOKEN, capture_output=True, text=True).stdout.split()
    history.searches.append((" ".join([place, *found]), bool(found)))
