import subprocess
import sys

_IMPORT_EVERYTHING = """
import os, pkgutil, sandkeeper_guest
before = os.listdir("/proc/self/fd")
for module in pkgutil.walk_packages(sandkeeper_guest.__path__, "sandkeeper_guest."):
    __import__(module.name)
print(len(os.listdir("/proc/self/fd")) - len(before))
"""


def test_importing_the_guest_opens_no_descriptor_that_its_forks_would_share():
    assert subprocess.check_output([sys.executable, "-c", _IMPORT_EVERYTHING], text=True) == "0\n"
