"""Work through the Python SDK, as a program, so that the release's Python can run it too."""

import sys
import time

import sandkeeper

COMMANDS_IN_A_LIFE = 10


def local():
    """Prints the seconds from `Client.local()` to the first result. The SDK is imported before that."""
    private_client = sandkeeper.Client.local
    start = time.perf_counter()
    with private_client() as client, client.sandbox() as box:
        assert box.exec("echo hi").stdout == "hi\n"
        print(time.perf_counter() - start)


def lives(address):
    """For each line of input, goes through that many lives and answers with a line."""
    with sandkeeper.Client(address) as client:
        for line in sys.stdin:
            for _ in range(int(line)):
                with client.sandbox() as box:
                    for _ in range(COMMANDS_IN_A_LIFE):
                        assert box.exec("echo hi").stdout == "hi\n"
            print("done", flush=True)


if __name__ == "__main__":
    {"local": local, "lives": lives}[sys.argv[1]](*sys.argv[2:])
