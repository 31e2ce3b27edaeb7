from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def only_in_the_virtual_machine():
    if "systemd.run=" not in Path("/proc/cmdline").read_text():
        pytest.exit("these tests change the machine that they run on; use `make test-hosts`")


def pytest_runtest_logreport(report):
    """The run is long, so a failure is shown at once."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)
