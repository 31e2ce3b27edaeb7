from sandkeeper_guest.shell.shell_state import ShellState


def state_of(variables, functions=b""):
    return ShellState(b"\0".join([variables, functions, b"", b"0022\n", b"extglob noglob", b"/w\n", b""]))


def test_a_value_that_older_bash_lists_over_several_lines_stays_one_variable():
    tricky = b'declare -- a="1\\"\ndeclare -x b=\\"2\\"\n\\\\"'
    assert state_of(tricky + b'\ndeclare -- c="3"\n').variables == {"a": tricky, "c": b'declare -- c="3"'}


def test_only_differences_from_the_environment_are_kept():
    state = state_of(b'declare -x SAME="a\\$b"\ndeclare -x CHANGED="2"\ndeclare -ir PPID="1"\n')
    state.subtract({"SAME": "a$b", "CHANGED": "1", "GONE": "1", "not-a-name": "1"})
    expected = {"CHANGED": b'declare -x CHANGED="2"', "GONE": b"unset -v GONE"}
    assert ShellState(state.to_dump()).variables == expected


def test_secrets_are_found_however_bash_quotes_them():
    variables = [rb'declare -- a="p@\$\$w\"0rd"', rb"declare -- b=$'first\nsecond line'", b'declare -- c="1"']
    state = state_of(b"\n".join(variables), b"f () { echo token-123; }")
    saved = state.without(['p@$$w"0rd', "first\nsecond line", "token-123", "1"])
    assert (list(saved.variables), saved.functions) == (["c"], b"f () { echo REDACTED; }")
