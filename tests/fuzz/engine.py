"""Drives one target with atheris. It runs inside a sandbox; see `__main__.py`.

libFuzzer stops at the first failure. Here each distinct one is saved and the run goes on, so that a shallow
fault does not hide those behind it.
"""

import json
import os
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import atheris

from tests.fuzz import load

MAX_INPUT_BYTES = 4096
# An input that small has no reason to cost this much, even with every branch instrumented.
MAX_CPU_SECONDS = 2
MAX_GROWTH_BYTES = 64 << 20
# Below the sandbox's limit, so that a huge allocation is a MemoryError with a traceback.
MAX_DATA_BYTES = 768 << 20
INSTRUMENTED = ["sandkeeper", "sandkeeper_server", "sandkeeper_guest", "tarfile"]
_WORD_BREAK = re.compile(rb'([ \n,:="|{}]+)')


class OutOfProportion(BaseException):
    """It is no `Exception`, so that the parser cannot take it for bad input."""


class Run:
    def __init__(self, check, seconds, results):
        self._check, self._seconds, self._results = check, seconds, results
        self._began = time.monotonic()
        self._executions = self._accepted = 0
        self._findings = {}

    def try_input(self, data):
        self._executions += 1
        try:
            self._accepted += bool(self._measured(data))
        except (Exception, OutOfProportion) as error:
            self._save(data, error)
        if (seconds := time.monotonic() - self._began) >= self._seconds:
            self._end(seconds)

    def _measured(self, data):
        peak = _peak_bytes()
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        try:
            accepted = self._check(data)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if (growth := _peak_bytes() - peak) > MAX_GROWTH_BYTES:
            raise OutOfProportion(f"the peak of memory rose by {growth >> 20} MiB")
        return accepted

    def _save(self, data, error):
        """Keeps the shortest input for each kind of error and place."""
        place = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
        if kind not in self._findings or len(data) < self._findings[kind]:
            self._findings[kind] = len(data)
            (self._results / f"{kind}.input").write_bytes(data)
            text = "".join(traceback.format_exception(error))
            (self._results / f"{kind}.txt").write_text(f"{text}\n{data!r}\n", errors="backslashreplace")

    def _end(self, seconds):
        summary = {
            "seconds": round(seconds),
            "executions": self._executions,
            "accepted": self._accepted,
            "findings": len(self._findings),
        }
        (self._results / "summary.json").write_text(json.dumps(summary))
        os._exit(0)  # libFuzzer never returns, and takes SystemExit for a crash.


def _mutate(tokens, data, max_size, seed):
    """libFuzzer changes bytes. Half of the time this changes a whole word or line instead."""
    chance = random.Random(seed)
    if chance.random() < 0.5:
        return atheris.Mutate(data, max_size)
    if chance.random() < 0.7:
        parts = _WORD_BREAK.split(data)
        parts[chance.randrange(0, len(parts), 2)] = chance.choice(chance.choice((tokens, parts[::2])))
    else:
        parts = data.splitlines(keepends=True) or [b""]
        parts.insert(chance.randrange(len(parts) + 1), chance.choice(parts) * chance.choice((1, 1, 2, 30)))
    return b"".join(parts)[:max_size]


def _peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _too_slow(*_):
    raise OutOfProportion(f"it took {MAX_CPU_SECONDS} seconds of CPU")


def main(name, seconds, results):
    with atheris.instrument_imports(include=INSTRUMENTED):
        target = load(name)
    corpus, dictionary = Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp(), "tokens")
    for number, seed in enumerate(target.SEEDS):
        (corpus / str(number)).write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in token) for token in target.TOKENS)
    dictionary.write_text("".join(f'"{token}"\n' for token in escaped))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))
    signal.signal(signal.SIGPROF, _too_slow)
    options = [f"-dict={dictionary}", f"-max_len={MAX_INPUT_BYTES}", f"-artifact_prefix={results}/"]
    atheris.Setup(
        [sys.argv[0], str(corpus), "-timeout=60", "-handle_xfsz=0", "-len_control=0", *options],
        Run(target.check, int(seconds), Path(results)).try_input,
        custom_mutator=partial(_mutate, target.TOKENS),
    )
    atheris.Fuzz()


main(*sys.argv[1:])
