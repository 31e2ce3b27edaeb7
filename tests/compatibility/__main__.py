"""Saves the set of fixtures for the next release, in place of any earlier try. docs/releasing.md has more."""

import argparse
import asyncio
import gzip
import io
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

from sandkeeper_server.providers import guest_bundle
from sandkeeper_server.providers.modal import inside
from tests.compatibility import saved_data, saved_layer, saved_postgres
from tests.compatibility.conversation import Recorder, converse
from tests.conftest import scratch_directory
from tests.harness.bare_guest import BareGuest
from tests.harness.registry import running_registry
from tests.harness.release import CHECKOUT, RELEASES
from tests.integration.local.conftest import USERS, server_run_by

HERE = Path(__file__).parent
BUF = CHECKOUT / "clients/typescript/node_modules/.bin/buf"


def save_api(fixtures):
    build = [BUF, "build", "--exclude-source-info", "--output", fixtures / "api.binpb"]
    subprocess.check_call(build, cwd=CHECKOUT)


async def save_frames(fixtures, number):
    with scratch_directory() as directory:
        bare = BareGuest(directory)
        try:
            await bare.start(configure=False)
            await converse(recorder := Recorder(await bare.open_stream()), number)
        finally:
            await bare.kill()
    (fixtures / "to-guest.frames").write_bytes(recorder.sent)
    (fixtures / "from-guest.frames").write_bytes(recorder.received)


def save_guest(guests, number):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, source in guest_bundle.sources().items():
            member = tarfile.TarInfo(name)
            member.size = len(source)
            tar.addfile(member, io.BytesIO(source))
    (guests / f"{number}.tar.gz").write_bytes(gzip.compress(archive.getvalue(), mtime=0))
    shutil.copyfile(inside.__file__, guests / f"{number}-modal-inside.txt")


def save_data_directories(fixtures):
    with scratch_directory() as directory, running_registry(directory) as registry:
        settings = saved_data.SETTINGS | registry.settings | {"local_pool": 0}
        for user in USERS:
            with (
                scratch_directory() as home,
                server_run_by(user, home, env=registry.env, **settings) as server,
            ):
                saved_data.save(server.start(), registry, fixtures / user)
                if user == "root":
                    saved_postgres.save(server, fixtures)


def refuse_traces_of_this_machine(fixtures):
    traces = map(re.escape, (str(CHECKOUT), sys.base_prefix + "/bin/", socket.gethostname()))
    pattern = re.compile("|".join((r"/sk-\w{8}", *(rf"(?<![\w.]){trace}" for trace in traces))).encode())
    for path in fixtures.iterdir():
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if found := pattern.search(content):
            around = content[max(0, found.start() - 80) : found.end() + 80]
            sys.exit(f"{path.name} would hold a trace of this machine: {around}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.compatibility", description=__doc__)
    parser.add_argument("number", type=int)
    number, following = parser.parse_args().number, max(RELEASES) + 1
    if number != following:
        parser.error(f"only set {following} can be saved: those before it are released, and never change")
    if os.geteuid() != 0:
        parser.error("run it as root, so that both kinds of server are saved")
    with scratch_directory() as draft, scratch_directory() as scratch:
        fixtures, guests = draft / "fixtures" / str(number), draft / "guests"
        fixtures.mkdir(parents=True)
        guests.mkdir()
        save_api(fixtures)
        save_guest(guests, number)
        asyncio.run(save_frames(fixtures, number))
        asyncio.run(saved_layer.save(scratch, fixtures))
        save_data_directories(fixtures)
        refuse_traces_of_this_machine(fixtures)
        shutil.rmtree(HERE / "fixtures" / str(number), ignore_errors=True)
        shutil.copytree(draft, HERE, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
