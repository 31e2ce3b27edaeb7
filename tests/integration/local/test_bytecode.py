from pathlib import Path

from sandkeeper_server.providers.local import bytecode
from tests.conftest import scratch_directory
from tests.harness.provider_driver import driving
from tests.harness.server import Backend


async def test_a_guest_compiles_nothing_of_a_standard_library_that_has_no_bytecode(monkeypatch):
    monkeypatch.setattr(bytecode, "_SAMPLES", ("never_compiled.py",))
    with scratch_directory() as directory:
        async with driving("local", Backend(), directory, local_launcher="bubblewrap") as driver:
            box = await driver.start()
            argv = Path(f"/proc/{box.info.pid}/cmdline").read_text().split("\0")
            python = " ".join(argv[: argv.index("-c")])
            program = "import sys; sys.path += sys.argv[1:]; import tarfile, sandkeeper_guest.pack"

            said = await box.output(
                f"LD_LIBRARY_PATH=/.sandkeeper/python/lib {python} -v -c '{program}' /.sandkeeper/guest 2>&1"
            )

    loaded = [line for line in said.splitlines() if line.startswith("# code object from")]
    assert any("encodings" in line for line in loaded)
    assert any("tarfile" in line for line in loaded)
    assert all("/bytecode-" in line for line in loaded), loaded
