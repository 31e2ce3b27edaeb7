"""Runs in the machine: imports the server, waits to be saved and resumed, and only then starts it."""

import fcntl
import random
import select
import subprocess
import sys
import time

import sqlalchemy.dialects.sqlite  # noqa: F401

import sandkeeper_server.providers.images.registry
import sandkeeper_server.providers.local.provider
import sandkeeper_server.startup.main  # noqa: F401
from sandkeeper_server.__main__ import run
from sandkeeper_server.startup.settings import settings_model

_RESEED = 0x5207  # RNDRESEEDCRNG


def main():
    settings_model()
    while not select.select([sys.stdin], [], [], 0.2)[0]:
        print("waiting", flush=True)

    # Otherwise every boot would begin at the same time, and draw the same ids.
    now, entropy = input().split()
    time.clock_settime(time.CLOCK_REALTIME, float(now))
    with open("/dev/urandom", "wb", buffering=0) as pool:
        pool.write(entropy.encode())
        fcntl.ioctl(pool, _RESEED)
    random.seed()

    subprocess.run(["mount", "-t", "ext4", "/dev/vdc", "/mnt"], check=True)
    run()


if __name__ == "__main__":
    main()
