from tests.harness.commands import call, follow, outcome, start, stream_exec
from tests.harness.server import fails_with


def type_in(box, command_id, keys, **fields):
    call(box, "WriteStdin", command_id=command_id, data=keys, **fields)


def test_a_terminal_has_its_size_and_all_the_output(any_box):
    script = "stty size; test -t 0 -a -t 1 -a -t 2 && echo $TERM >&2; echo tty >/dev/tty"
    reader = follow(any_box, start(any_box, script, terminal={"rows": 30, "columns": 100})).finish()
    assert (reader.stdout, reader.stderr) == (b"30 100\r\nxterm-256color\r\ntty\r\n", b"")


def test_a_repl_answers_survives_ctrl_c_and_ends_at_end_of_file(box):
    command_id = start(box, argv=["/usr/bin/python3", "-q"], terminal={})
    reader = follow(box, command_id).until(b">>> ")
    type_in(box, command_id, b"import time; print(6 * 7); time.sleep(99)\r")
    reader.until(b"42\r\n")
    type_in(box, command_id, b"\x03")
    reader.until(b"KeyboardInterrupt\r\n>>> ")
    type_in(box, command_id, b"7 * 7\r")
    reader.until(b"49\r\n>>> ")
    type_in(box, command_id, b"\x04")
    assert reader.finish().result.exit_code == 0


def test_a_full_screen_program_redraws_at_a_resize(box):
    program = """
import curses
def show(screen):
    screen.timeout(100)  # Without one, getch misses a resize that comes between its drawing and its read.
    while True:
        screen.clear()
        screen.addstr(0, 0, "size %dx%d" % screen.getmaxyx())
        if screen.getch() == ord("q"):
            return
curses.wrapper(show)
"""
    command_id = start(box, argv=["/usr/bin/python3", "-c", program], terminal={})
    reader = follow(box, command_id).until(b"size 24x80")
    call(box, "ResizeTerminal", command_id=command_id, rows=50, columns=132)
    reader.until(b"size 50x132")
    type_in(box, command_id, b"q")
    assert reader.finish().result.exit_code == 0


def test_an_interactive_shell_has_job_control_and_is_killed_with_its_jobs(box):
    reader = stream_exec(box, "exec bash --norc -i", terminal={}, command_id="c").until(b"$ ")
    type_in(box, "c", b"sh -c 'echo u\"\"p; exec sleep 771'\r")
    reader.until(b"up\r\n")
    type_in(box, "c", b"\x1a")
    reader.until(b"Stopped")
    call(box, "KillCommand", command_id="c")
    assert outcome(reader.finish().result) == "CANCELLED"
    assert box.exec("grep -l 'sleep.77[1]' /proc/[0-9]*/cmdline").stdout.text == ""


def test_closing_a_terminals_input_is_an_end_of_file(box):
    command_id = start(box, argv=["wc", "-c"], terminal={})
    type_in(box, command_id, b"no newline", close=True)
    assert follow(box, command_id).finish().stdout == b"no newline10\r\n"


def test_all_that_a_program_wrote_just_before_its_end_arrives(box):
    reader = follow(box, start(box, argv=["seq", "20000"], terminal={})).finish()
    assert reader.stdout.split() == [b"%d" % n for n in range(1, 20001)]


def test_only_a_terminal_can_be_resized(box):
    with fails_with("NO_TERMINAL"):
        call(box, "ResizeTerminal", command_id=start(box, "sleep 99"), rows=1, columns=1)
    with fails_with("INVALID_ARGUMENT") as failure:
        start(box, "true", terminal={"rows": -1})
    assert failure.metadata["field"] == "terminal.rows"
