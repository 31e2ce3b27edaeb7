import hashlib
from pathlib import Path

import pytest

from sandkeeper_guest.protocol import limits
from tests.harness.commands import call, follow, outcome, record, result_of, start, stream_exec, wait_for_file
from tests.harness.server import fails_with
from tests.harness.waiting import wait_for

MIB = 1 << 20


def numbers(count):
    return b"".join(b"%d\n" % n for n in range(1, count + 1))


class MemoryWatch:
    """The most that the server or the guest has grown, at the moments when it was looked at."""

    def __init__(self, box):
        box.output("seq 500000")
        self._pids = (box.server.process.pid, box.get().pid)
        self._before = self._sizes()
        self.growth = 0

    def look(self):
        self.growth = max(self.growth, *map(int.__sub__, self._sizes(), self._before))

    def _sizes(self):
        return [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 for pid in self._pids]


def stalled_at(box, command_id):
    sizes = []

    def is_stalled():
        sizes.append(record(box, command_id).output_bytes)
        return sizes[-10:] == [sizes[-1]] * 10

    wait_for(is_stalled)
    return sizes[-1]


def test_a_stream_is_started_then_output_in_order_then_result(any_box):
    reader = stream_exec(any_box, "echo a; read x; echo $x >&2; (exit 3)", open_stdin=True).until(b"a\n")
    assert reader.started.instance_id == any_box.get().instance_id
    call(any_box, "WriteStdin", command_id=reader.started.command_id, data=b"b\n")
    reader.finish()
    assert (reader.stdout, reader.stderr, reader.offset, reader.result.exit_code) == (b"a\n", b"b\n", 4, 3)


def kinds(responses):
    return [response.WhichOneof("message") for response in responses]


def test_a_quiet_command_comes_whole_to_a_caller_that_accepts_that(box):
    script = "echo a; sleep 0.1; echo b >&2; (exit 3)"
    (only,) = call(box, "StreamExec", script, accept_whole=True, command_id="c")
    assert (only.whole.started.command_id, only.whole.result.exit_code) == ("c", 3)
    assert [(chunk.data, chunk.next_offset) for chunk in only.whole.output] == [(b"a\n", 2), (b"b\n", 4)]
    (again,) = call(box, "StreamExec", script, accept_whole=True, command_id="c", offset=2)
    assert [chunk.data for chunk in again.whole.output] == [b"b\n"]
    assert kinds(call(box, "StreamExec", "echo a")) == ["started", "output", "result"]


def test_much_output_or_open_input_is_streamed_though_the_caller_accepts_a_whole(box):
    for script, options in [("seq 9999; sleep 600", {}), ("echo a; read x", {"open_stdin": True})]:
        responses = call(box, "StreamExec", script, accept_whole=True, **options)
        assert kinds([next(responses), next(responses)]) == ["started", "output"]
        responses.cancel()


def test_a_command_whose_answer_is_held_back_is_killed_when_its_caller_leaves(box):
    responses = call(box, "StreamExec", "touch begun; sleep 600", accept_whole=True, command_id="c")
    wait_for_file(box, "begun")
    responses.cancel()
    assert outcome(result_of(box, "c")) == "CANCELLED"


def test_a_slow_reader_slows_the_command_and_loses_nothing(box):
    memory = MemoryWatch(box)
    reader = stream_exec(box, "seq 5000000", command_id="c").until(b"1\n")
    assert stalled_at(box, "c") < 38_888_896
    assert box.output(argv=["echo", "not starved"]) == "not starved\n"
    memory.look()
    reader.finish()
    assert len(reader.stdout) == 38_888_896
    assert hashlib.md5(reader.stdout).hexdigest() == box.output("seq 5000000 | md5sum")[:32]
    assert memory.growth < 32 * MIB


def test_memory_stays_flat_for_1_gib_of_output(box):
    memory, total = MemoryWatch(box), 0
    for count, message in enumerate(call(box, "StreamExec", "head -c 1G /dev/zero", deadline=170)):
        total += len(message.output.data)
        if count % 1000 == 0:
            memory.look()
            assert box.output(argv=["echo", "not starved"]) == "not starved\n"
    assert (total, message.result.exit_code) == (1 << 30, 0)
    assert memory.growth < 32 * MIB


def test_memory_stays_flat_for_50_mib_of_stdin(box):
    memory, block = MemoryWatch(box), bytes(range(256)) * 4096
    command_id = start(box, "sleep .3; md5sum", open_stdin=True)
    for index in range(50):
        call(box, "WriteStdin", command_id=command_id, data=block, close=index == 49)
        memory.look()
    assert follow(box, command_id).finish().stdout[:32].decode() == hashlib.md5(block * 50).hexdigest()
    assert memory.growth < 32 * MIB


def test_a_timeout_ends_a_command_whose_reader_has_stalled(box):
    reader = stream_exec(box, "yes", command_id="c", timeout=1).until(b"y\n")
    assert outcome(result_of(box, "c")) == "TIMED_OUT"
    assert reader.finish().offset == record(box, "c").output_bytes


def test_attaching_again_at_the_offset_loses_and_repeats_nothing(box):
    command_id = start(box, "for i in {1..3000}; do echo $i; echo $i >&2; done; seq 3001 300000")
    stdout, stderr, offset = b"", b"", 0
    while True:
        reader = follow(box, command_id, offset=offset)
        while reader.result is None and len(reader.stdout) < 7000:
            reader.step()
        reader.stream.cancel()
        stdout, stderr, offset = stdout + reader.stdout, stderr + reader.stderr, reader.offset
        if reader.result is not None:
            break
    assert (stdout, stderr) == (numbers(300_000), numbers(3000))


def test_a_reader_that_stops_holds_up_nobody_and_is_told_what_it_missed(box):
    size = limits.SPOOL_BYTES + 40 * MIB
    command_id = start(
        box, f"echo up; for i in 1 2; do read x; head -c {size // 2} /dev/zero; done", open_stdin=True
    )
    stopped, reading = (follow(box, command_id).until(b"up\n") for _ in range(2))
    for half in (1, 2):
        call(box, "WriteStdin", command_id=command_id, data=b"\n")
        while reading.offset < 3 + half * size // 2:
            reading.step()
    assert reading.finish().result.exit_code == 0
    with fails_with("OFFSET_OUT_OF_RANGE") as failure:
        stopped.finish()
    first = int(failure.metadata["offset"])
    assert first == 3 + size - limits.SPOOL_BYTES
    assert len(follow(box, command_id, offset=first).finish().stdout) == limits.SPOOL_BYTES


def test_an_offset_past_the_end_is_refused(box):
    box.output("printf abc", command_id="c")
    assert follow(box, "c", offset=3).finish().stdout == b""
    with fails_with("OFFSET_OUT_OF_RANGE") as failure:
        follow(box, "c", offset=4).finish()
    assert failure.metadata["offset"] == "3"


def test_resuming_never_starts_a_command(box):
    with fails_with("COMMAND_NOT_FOUND"):
        stream_exec(box, "touch no", command_id="c", offset=5).finish()


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_commands_outlive_the_server_and_are_attached_again(start_server, how):
    server = start_server()
    box = server.create()
    script = "echo x >>runs; v=1; seq 2000000"
    background = start(box, "read x; echo $x", open_stdin=True)
    first = stream_exec(box, script, command_id="c").until(b"1000\n")
    stalled_at(box, "c")
    getattr(server, how)()
    server.start()
    second = stream_exec(box, script, command_id="c", offset=first.offset).finish()
    assert first.stdout + second.stdout == numbers(2_000_000)
    assert box.output("cat runs; echo $v") == "x\n1\n"
    call(box, "WriteStdin", command_id=background, data=b"still here\n")
    assert follow(box, background).finish().stdout == b"still here\n"
