"""Runs each fuzzer in turn, in a sandbox of its own, where a runaway or an escaping path harms nothing."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import sandkeeper
from tests.fuzz import TARGETS

CHECKOUT = Path(__file__).resolve().parents[2]
RESULTS = "/tmp/results"
LIMITS = {"memory_bytes": "1GiB", "max_processes": 64, "disk_bytes": "1GiB", "cpus": 1, "network": "none"}
GRACE_SECONDS = 120


def mounts():
    """This interpreter and its packages, at the paths that they know. The sandbox has /usr already."""
    needed = {CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)}
    outermost = (path for path in needed if not set(path.parents) & needed)
    return [
        sandkeeper.Mount(host_path=str(path), path=str(path), read_only=True)
        for path in outermost
        if not path.is_relative_to("/usr")
    ]


def fuzz(client, target, seconds, results):
    """Leaves the fuzzer's log and its findings in `results`. Returns its row of the table."""
    # The unpacker of an image's layers has to be root, to confine itself.
    with client.sandbox(provider="local", user="root", mounts=mounts(), **LIMITS) as box:
        script = f'mkdir {RESULTS} && TMPDIR=/dev/shm "$@" >{RESULTS}/log 2>&1'
        engine = [sys.executable, "-m", "tests.fuzz.engine", target, str(seconds), RESULTS]
        ended = box.exec(
            ["sh", "-c", script, "sh", *engine], cwd=str(CHECKOUT), timeout=seconds + GRACE_SECONDS
        )
        box.files.download(RESULTS, results)
    summary = results / "summary.json"
    if ended.exit_code != 0 or not summary.exists():
        return {"target": target, "findings": f"the fuzzer died; see {results / 'log'}"}
    return {"target": target, **json.loads(summary.read_text())}


def main():
    parser = argparse.ArgumentParser(prog="make fuzz ARGS=", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"all by default: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=180, help="for each target")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    results = Path(tempfile.mkdtemp(prefix="sandkeeper-fuzz-"))
    print(f"Logs, and each finding's input and traceback, go to {results}\n")
    columns = ("target", "seconds", "executions", "accepted", "findings")
    print("|", " | ".join(map(str.capitalize, columns)), "|\n" + "|---" * len(columns) + "|", flush=True)
    found = False
    with sandkeeper.Client.local() as client:
        for target in arguments.targets or TARGETS:
            row = fuzz(client, target, arguments.seconds, results / target)
            print("|", " | ".join(str(row.get(column, "")) for column in columns), "|", flush=True)
            found |= bool(row["findings"])
    return int(found)


sys.exit(main())
