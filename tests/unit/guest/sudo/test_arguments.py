import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandkeeper_guest.sudo.arguments import UsageError, parse


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ls -u x", {"argv": ["ls", "-u", "x"], "user": ""}),
        ("-Eiu", None),
        ("-nHupostgres psql", {"user": "postgres", "set_home": True, "argv": ["psql"]}),
        ("-iu postgres", {"user": "postgres", "login": True, "argv": []}),
        ("--us=a --group b --chdir /c x", {"user": "a", "group": "b", "directory": "/c", "argv": ["x"]}),
        ("-S -p '' x", {"argv": ["x"]}),
        ("A=1 -E B= x C=3", {"assignments": {"A": "1", "B": ""}, "preserve_env": True, "argv": ["x", "C=3"]}),
        ("--preserve-env=A,B --preserve-env=C x", {"preserved": ["A", "B", "C"], "preserve_env": False}),
        ("-- -x", {"argv": ["-x"]}),
        ("/a=b", {"argv": ["/a=b"]}),
        ("-k", {"action": "forget"}),
        ("-k x", {"action": "run"}),
        ("-ll", {"action": "list"}),
        ("", None),
        ("-u '' x", None),
        ("-is", None),
        ("-K x", None),
        ("-e file", None),
        ("--pre x", None),
        ("--login=yes", None),
    ],
)
def test_a_command_line_is_read_or_refused(line, expected):
    if expected is None:
        with pytest.raises(UsageError):
            parse(shlex.split(line))
    else:
        options = parse(shlex.split(line))
        assert {name: getattr(options, name) for name in expected} == expected


@given(st.lists(st.text("-=uEika ", max_size=4), max_size=5))
def test_the_command_is_always_the_end_of_the_line(words):
    try:
        argv = parse(words).argv
    except UsageError:
        return
    assert argv == words[len(words) - len(argv) :]
