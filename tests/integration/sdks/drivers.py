"""A driver is a small program that does jobs with one SDK, so that one test can judge all the SDKs.

It reads a job from each line of its standard input, as a JSON object, and starts it at once, beside any that
still run. When a job ends, it writes one line of JSON. It exits with status 0 at the end of its input.

For each job it makes a new client, gets the sandbox's handle, does the `op`, and closes the client. It never
retries anything itself. Every job has:

    id          To repeat in the answer.
    address     HOST:PORT, with no TLS and no key. Over HTTP, use Connect's binary format and no compression,
                since the relay looks for marks in the bytes.
    sandbox_id  The sandbox.
    output      A local file. Append what the op receives to it, as it comes and with no buffer.
    retry_for   Optional: the client's setting, in seconds.
    deadline    Optional: seconds for the op, once the handle is there.

    op            Its fields       What it does, in the Python SDK's names
    exec          script, source   `exec`. The local file `source`, if given, is stdin, as a one-shot stream.
    stream        script           `stream`
    spawn         script           `spawn`, then `wait`
    follow        command_id       `get_command`, then that command's `stream`
    run_code      code             `run_code`
    stream_code   code             `stream_code`
    logs          until            `stream_logs` from the first line, through the line `until`.
                                   The output is each line and a newline.
    events        until            The sandbox's events from the beginning, through the first of the type
                                   `until`. The output is each event's id and a newline.
    watch         path             `files.watch`. The output is the line "ready" once the watch is live, then
                                   each change's kind on a line, through the first "overflow".
    read          path             `files.read_bytes`
    read_stream   path             `files.stream`
    download      path, target     `files.download`, of a file or a directory
    write         path, source     `files.write`, of the local file's bytes, read into memory first
    write_stream  path, source     `files.write`, of the local file as a stream that cannot be read again
    upload        path, source     `files.upload`, of a file or a directory
    move          path, target     `files.move`

The output of a command or a cell is its stdout. The answer has:

    id          The job's.
    error       If it failed: the server's reason. An error that has none is DEADLINE_EXCEEDED or
                CONNECTION_FAILED, as the SDK's own types say, and anything else is its message.
    outcome     If a command or a cell ended: "exited", "cancelled" and so on.
    exit_code   If a command ended.

To add an SDK, give `DRIVERS` a function that returns its command line.
"""

import itertools
import json
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from tests.harness import go, typescript
from tests.harness.server import clean_environment
from tests.harness.waiting import PATIENCE


@dataclass(frozen=True)
class DriverKind:
    command: Callable[[], list]
    """Builds the driver if need be, and returns its command line."""
    over_http: bool = False
    """Whether its jobs' `address` leads to the server's HTTP port, and not to gRPC's."""


DRIVERS = {
    "python": DriverKind(lambda: [sys.executable, Path(__file__).with_name("python_driver.py")]),
    "typescript": DriverKind(lambda: [*typescript.program("test/driver.ts"), "grpc"]),
    "typescript_fetch": DriverKind(lambda: [*typescript.program("test/driver.ts"), "fetch"], over_http=True),
    "go": DriverKind(lambda: go.program("internal/driver")),
}


class Driver:
    def __init__(self, kind):
        self.over_http = kind.over_http
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(kind.command(), env=clean_environment(), text=True, **pipes)
        self._ids = map(str, itertools.count())
        self._answers = {}
        self._reader = threading.Thread(target=self._read_answers, daemon=True)
        self._reader.start()

    def start(self, job):
        """Returns the future of its answer."""
        job_id = next(self._ids)
        answer = self._answers[job_id] = Future()
        print(json.dumps(job | {"id": job_id}, default=str), file=self._process.stdin, flush=True)
        return answer

    def close(self):
        with self._process:
            try:
                self._process.stdin.close()
                assert self._process.wait(PATIENCE) == 0
            finally:
                self._process.kill()
                self._reader.join()

    def _read_answers(self):
        for answer in map(json.loads, self._process.stdout):
            self._answers.pop(answer["id"]).set_result(answer)
        for answer in self._answers.values():
            answer.set_exception(AssertionError("the driver has exited"))
