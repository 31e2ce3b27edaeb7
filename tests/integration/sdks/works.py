"""What the rows of `test_retries.py` have an SDK do, and how to tell from outside what came of it.

Each work has a sandbox of its own. Its `box` is connected straight to the server, where no fault reaches.
"""

import os
import random
import threading
from dataclasses import dataclass

from tests.harness.waiting import PATIENCE, wait_for

# The relay looks for these. They stand twice wherever a frame's header might split one.
REQUEST_MARK = "mark-in-request"
ANSWER_MARK = "mark-in-answer"


@dataclass(frozen=True)
class Outcome:
    error: str | None = None
    took_effect: bool = True
    """Whether the command ran or the file changed. Either happens once at most."""
    command: str = "exited"

    @property
    def is_whole(self):
        return self.error is None and self.command == "exited"


class Work:
    main_command = None

    def __init__(self, op, **settings):
        self.op, self.settings = op, settings

    def __str__(self):
        return "_".join([type(self).__name__, self.op, *self._variant(), *self.settings])

    def _variant(self):
        return []

    def set_up(self, client, box, directory):
        """Returns the job, less its address."""
        self.client, self.box, self.directory = client, box, directory
        self._output = directory / "output"
        self._output.touch()
        return {"op": self.op, "sandbox_id": box.id, "output": self._output} | self.settings | self.prepare()

    def prepare(self):
        """Makes what the job needs, and returns the fields of its op."""
        raise NotImplementedError

    def has_arrived(self):
        """Whether the request has taken effect in the sandbox."""
        raise NotImplementedError

    def go_on(self):
        """Lets whatever waits in the sandbox run to its end."""

    def check(self, answer, outcome):
        raise NotImplementedError

    def received(self):
        return self._output.read_bytes()

    def check_received(self, expected, outcome):
        """What arrives before a failure is a beginning of the whole, with no gap or repeat either."""
        received = self.received()
        assert received == (expected if outcome.is_whole else expected[: len(received)])


def _lines(first, last):
    return "".join(f"{number}\n" for number in range(first, last + 1))


def _output(count):
    return f"{_lines(1, count)}{ANSWER_MARK * 2}\n{_lines(count + 1, 2 * count)}".encode()


def _script(count):
    """It prints `_output(count)`, and waits halfway and at the end. Its own text lacks the answer's mark."""
    return f"""
        echo run >> runs; seq {count}; printf '{ANSWER_MARK[:-1]}%s' {ANSWER_MARK[-1]} {ANSWER_MARK[-1]}; echo
        until [ -e second-half ]; do sleep 0.02; done; seq {count + 1} {2 * count}
        until [ -e end ]; do sleep 0.02; done"""


def _content(mark, *, half_bytes, seed=0):
    half = random.Random(seed).randbytes
    return half(half_bytes) + mark.encode() * 2 + half(half_bytes)


class Command(Work):
    """A script that counts its runs, prints 200 kB and exits with 3."""

    count = 20_000
    exit_code = 3

    def script(self):
        return f": {REQUEST_MARK * 2}; {_script(self.count)}; (exit 3)"

    def expected(self):
        return _output(self.count)

    def prepare(self):
        return {"script": self.script()}

    def has_arrived(self):
        # The shell makes the file before it writes the line, and a fault between the two would lose that.
        return self.box.files.exists("runs") and self.box.files.read_bytes("runs")

    def print_the_rest(self):
        self.box.files.write("second-half", "")

    def go_on(self):
        self.box.exec(["touch", "second-half", "end"]).check()

    def has_ended(self):
        return all(command.info.result for command in self.box.list_commands())

    def check(self, answer, outcome):
        assert self.box.exec(["cat", "runs"]).stdout == ("run\n" if outcome.took_effect else "")
        self.check_received(self.expected(), outcome)
        if outcome.error is None:
            assert answer["outcome"] == outcome.command
        if outcome.is_whole and self.exit_code is not None:
            assert answer["exit_code"] == self.exit_code


class LargeCommand(Command):
    """Its request is large enough to count towards the server's bytes in flight."""

    def script(self):
        return f"# {'x' * 100_000}\n{super().script()}"


class StartedCommand(Command):
    """One that somebody else has started."""

    def prepare(self):
        return {"command_id": self.box.spawn(self.script()).id}


class CommandWithInput(Command):
    """It prints its input, which takes several requests and has the mark in the middle."""

    def script(self):
        return "echo run >> runs; cat > input; cat input; (exit 3)"

    def expected(self):
        return _content(REQUEST_MARK, half_bytes=600_000)

    def prepare(self):
        (source := self.directory / "source").write_bytes(self.expected())
        return {"script": self.script(), "source": source}

    def has_arrived(self):
        return self.box.exec(["grep", "-q", REQUEST_MARK, "input"]).ok


class Cell(Command):
    exit_code = None

    def prepare(self):
        return {"code": f"import subprocess\n_ = subprocess.run(['bash', '-c', {self.script()!r}])"}


class Logs(Work):
    main_command = ("sh", "-c", f"{_script(100)}; exec sleep 999")

    def prepare(self):
        return {"until": "200"}

    def go_on(self):
        self.box.files.write("second-half", "")

    def check(self, answer, outcome):
        logged = "".join(f"{entry.line}\n" for entry in self.box.logs(tail=1000)).encode()
        self.check_received(logged[: logged.find(b"\n200\n") + 5] if outcome.is_whole else logged, outcome)
        assert not outcome.is_whole or _output(100) in self.received()


class Events(Work):
    def __init__(self, **settings):
        super().__init__("events", **settings)

    def prepare(self):
        for session_id in ("first", "second", ANSWER_MARK):
            self.box.create_session(session_id)
        return {"until": "session.deleted"}

    def go_on(self):
        self.box.create_session("last").delete()

    def check(self, answer, outcome):
        expected = b""
        with self.client.watch_events(sandbox_id=self.box.id, from_beginning=True) as events:
            for event in events:
                expected += f"{event.event_id}\n".encode()
                if event.event_type == "session.deleted":
                    break
        self.check_received(expected, outcome)


class Watch(Work):
    """It cannot be resumed, so it must say that it may have missed changes."""

    def prepare(self):
        return {"path": "."}

    def check(self, answer, outcome):
        self.check_received(b"ready\noverflow\n", outcome)


class Read(Work):
    content = _content(ANSWER_MARK, half_bytes=600_000)
    path = f"{REQUEST_MARK}/file"

    def prepare(self):
        self.box.files.write(self.path, self.content)
        return {"path": self.path}

    def check(self, answer, outcome):
        self.check_received(self.content, outcome)


class Download(Read):
    """It replaces a local file, which must be the old one or the new one, with nothing left beside it."""

    def __init__(self, *, directory=False, **settings):
        super().__init__("download", **settings)
        self._whole_directory = directory

    def _variant(self):
        return ["directory"] * self._whole_directory

    def prepare(self):
        super().prepare()
        self._file = self.directory / "target/file"
        self._file.parent.mkdir()
        self._file.write_bytes(b"old")
        if self._whole_directory:
            return {"path": REQUEST_MARK, "target": self._file.parent}
        return {"path": self.path, "target": self._file}

    def check(self, answer, outcome):
        assert self._file.read_bytes() == (self.content if outcome.took_effect else b"old")
        assert set(self.directory.rglob("*")) == {self._output, self._file.parent, self._file}


class DownloadIntoPipe(Read):
    """What the pipe's reader has got cannot be taken back."""

    def __init__(self):
        super().__init__("download")

    def prepare(self):
        os.mkfifo(pipe := self.directory / "pipe")
        # While this is open, the reader goes on from one attempt to the next.
        self._writer = os.open(pipe, os.O_RDWR)
        source = pipe.open("rb")

        def read():
            with source, self._output.open("ab", 0) as output:
                while piece := source.read1():
                    output.write(piece)

        self._reader = threading.Thread(target=read, daemon=True)
        self._reader.start()
        return super().prepare() | {"target": pipe}

    def check(self, answer, outcome):
        os.close(self._writer)
        self._reader.join(PATIENCE)
        assert self.received()
        super().check(answer, outcome)


class Upload(Work):
    """It makes a file, which must be whole or absent, with nothing left beside it.

    The request's mark is in the middle of the file, or else in its path, which is sent first. A file whose
    path is marked is so small that all of it can be sent with no word from the server.
    """

    def __init__(self, op, *, marked="middle", directory=False, **settings):
        super().__init__(op, **settings)
        self._whole_directory = directory
        self._parent = REQUEST_MARK if marked == "path" else "uploads"
        self._content = _content(REQUEST_MARK, half_bytes=1000 if marked == "path" else 1_500_000)

    def _variant(self):
        return ["directory"] * self._whole_directory + ["small"] * (self._parent == REQUEST_MARK)

    def prepare(self):
        self.box.files.mkdir(self._parent)
        (source := self.directory / "source").mkdir()
        (source / "file").write_bytes(self._content)
        if self._whole_directory:
            return {"source": source, "path": self._parent}
        return {"source": source / "file", "path": f"{self._parent}/file"}

    def has_arrived(self):
        return self.box.files.exists(f"{self._parent}/file")

    def check(self, answer, outcome):
        # The sandbox removes a broken upload's temporary file in its own time.
        names = ["file"] if outcome.took_effect else []
        wait_for(lambda: [entry.name for entry in self.box.files.list(self._parent)] == names, timeout=10)
        assert not outcome.took_effect or self.box.files.read_bytes(f"{self._parent}/file") == self._content


class Move(Work):
    def __init__(self, **settings):
        super().__init__("move", **settings)

    def prepare(self):
        self.box.files.write(REQUEST_MARK, "moved")
        return {"path": REQUEST_MARK, "target": "target"}

    def has_arrived(self):
        return self.box.files.exists("target")

    def check(self, answer, outcome):
        names = [entry.name for entry in self.box.files.list()]
        assert names == ["target" if outcome.took_effect else REQUEST_MARK]
