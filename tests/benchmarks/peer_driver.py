"""Starts a peer's daemon, and times work through that peer's own SDK. `peers.py` runs it in isolation.

Each line of input is a name from `work_of`, and each line of output the seconds that it took.
"""

import os
import socket
import subprocess
import sys
import time

PORT = 44772
SMALL, LARGE = os.urandom(1 << 10), os.urandom(64 << 20)


def work_of(run, write, read, stat):
    """The same work for every contender. `run` returns a script's output."""

    def expect(got, wanted):
        assert got == wanted

    write("/workspace/small", SMALL)
    write("/workspace/large", LARGE)
    return {
        "echo": lambda: expect(run("echo hi").strip(), "hi"),
        "pipeline": lambda: int(run("cd /tmp && ls | wc -l")),
        "stat": lambda: expect(stat("/workspace/small").size, len(SMALL)),
        "read": lambda: expect(len(read("/workspace/small")), len(SMALL)),
        "write": lambda: write("/workspace/small", SMALL),
        "read large": lambda: expect(len(read("/workspace/large")), len(LARGE)),
    }


def envd(binary):
    from e2b import Sandbox

    # Without these flags it would call a cloud's metadata address, and make cgroups.
    _start(binary, "-isnotfc", "-no-cgroups", f"-port={PORT}")
    box = Sandbox.create(debug=True, sandbox_url=f"http://127.0.0.1:{PORT}")
    return work_of(
        lambda script: box.commands.run(script, user="root", envs={"HOME": "/workspace"}).stdout,
        lambda path, data: box.files.write(path, data, user="root"),
        lambda path: box.files.read(path, format="bytes", user="root"),
        lambda path: box.files.get_info(path, user="root"),
    )


def execd(binary):
    from opensandbox.config.connection_sync import ConnectionConfigSync
    from opensandbox.models.sandboxes import SandboxEndpoint
    from opensandbox.sync.adapters.command_adapter import CommandsAdapterSync
    from opensandbox.sync.adapters.filesystem_adapter import FilesystemAdapterSync

    _start(binary, f"-port={PORT}")
    where = ConnectionConfigSync().with_transport_if_missing(), SandboxEndpoint(endpoint=f"127.0.0.1:{PORT}")
    commands, files = CommandsAdapterSync(*where), FilesystemAdapterSync(*where)
    session = commands.create_session()  # Its commands outside a session pause for a second.
    return work_of(
        lambda script: "".join(line.text for line in commands.run_in_session(session, script).logs.stdout),
        files.write_file,
        files.read_bytes,
        lambda path: files.get_file_info([path])[path],
    )


def _start(*command):
    """The daemon ends with this process, which is the first of its PID namespace."""
    daemon = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    while daemon.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", PORT)) == 0:
                return
        time.sleep(0.01)
    sys.exit(f"{command[0]} exited with {daemon.returncode}")


def _seconds_for(work, attempts=3):
    """execd now and then cuts an answer short. That attempt is not held against it."""
    start = time.perf_counter()
    try:
        work()
    except Exception as error:
        if attempts == 1:
            raise
        print(f"{sys.argv[1]} failed, and is asked again: {error}", file=sys.stderr)
        return _seconds_for(work, attempts - 1)
    return time.perf_counter() - start


if __name__ == "__main__":
    work = {"envd": envd, "execd": execd}[sys.argv[1]](sys.argv[2])
    for line in sys.stdin:
        print(_seconds_for(work[line.strip()]), flush=True)
