import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from sandkeeper.cli import display, values


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), (" 10M ", 600), ("1h 30min", 5400), ("250ms", 0.25), ("Never", 0)]
)
def test_durations_are_read_as_people_write_them(text, seconds):
    assert values.seconds(text) == seconds


@pytest.mark.parametrize(
    ("text", "count"), [("512m", 2**29), ("1.5 GiB", 3 * 2**29), ("2KB", 2048), ("7", 7)]
)
def test_sizes_are_read_as_docker_reads_them(text, count):
    assert values.byte_count(text) == count


@pytest.mark.parametrize("parse", [values.seconds, values.byte_count])
@pytest.mark.parametrize(
    "text", ["", "-5", "ten", "5 parsecs", "1h30", "nan", pytest.param("9" * 320, id="huge")]
)
def test_anything_else_is_refused(parse, text):
    with pytest.raises(typer.BadParameter):
        parse(text)


def test_a_variable_without_a_value_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("TOKEN", "t")
    monkeypatch.delenv("ABSENT", raising=False)
    assert values.variables(["TOKEN", "A=b=c", "EMPTY="]) == {"TOKEN": "t", "A": "b=c", "EMPTY": ""}
    with pytest.raises(typer.BadParameter, match="ABSENT"):
        values.variables(["ABSENT"])


@given(st.text())
def test_any_text_fills_one_cell_with_nothing_that_a_terminal_obeys(text):
    header, row = display.table([text], {"NAME": str, "END": lambda _: "|"}).split("\n")
    assert row.isprintable()
    assert header.startswith("NAME")


def test_markup_and_escapes_are_shown_as_text():
    assert display.inert("[red]é\x1b]0;x\x07\x9b\u202e") == r"[red]é\x1b]0;x\x07\x9b\u202e"


@pytest.mark.parametrize(("text", "warned"), [("2g", True), ("2 GB", True), ("2GiB", False), ("2Gi", False)])
def test_a_size_that_the_server_would_read_otherwise_gets_a_warning(capsys, text, warned):
    assert values.byte_count(text) == 2 << 30
    assert ("write 2GiB" in capsys.readouterr().err) == warned
