import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandkeeper.console.ansi import Span, spans


def visible(output, most=100):
    return [span for span in spans(output, most) if span.text]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("a\x1b[1;31mb\x1b[22mc\x1b[md", [Span("a"), Span("b", "red", True), Span("c", "red"), Span("d")]),
        ("\x1b[38;2;31;1;32ma\x1b[48;5;31;92mb", [Span("a"), Span("b", "green")]),
        ("10%\r50%\r100%\r\nnext\r\n", [Span("100%\nnext\n")]),
        ("\x1b]0;title\x07\x1b[2J\x1b(B\x1b[?25la\x00\u202e\tb", [Span("a\tb")]),
        ("\x1b]never ended\nkept", [Span("\nkept")]),
    ],
)
def test_colours_are_kept_and_other_escapes_dropped(output, expected):
    assert visible(output) == expected


@given(
    st.lists(st.sampled_from(["\x1b", "[", "]", "31", ";", ":", "m", "\x07", "\r", "\n", "a", "\x9b"])).map(
        "".join
    )
)
def test_a_limit_on_spans_loses_no_text_and_no_control_character_is_left(output):
    few, all_ = ("".join(span.text for span in spans(output, most)) for most in (1, 1000))
    assert few == all_
    assert len(spans(output, 1)) <= 2
    assert all_.replace("\n", "").isprintable()
