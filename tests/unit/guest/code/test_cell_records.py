import ast

from hypothesis import example, given
from hypothesis import strategies as st

from sandkeeper_guest.code.kernel.magic_syntax import to_python
from sandkeeper_guest.code.kernel_sources import SOURCES
from sandkeeper_guest.protocol import cells
from sandkeeper_server.link.cells import Bundle, Collector, Text, parse


def test_the_kernel_has_only_the_syntax_of_python_3_8():
    assert "sandkeeper_guest.code.kernel.main" in SOURCES
    for source in SOURCES.values():
        ast.parse(source, feature_version=(3, 8))


@given(st.lists(st.lists(st.text())), st.integers(0, 40), st.integers(1, 9))
def test_a_reader_that_begins_anywhere_gets_each_later_record_however_it_is_cut(outputs, start, size):
    records = [cells.encode(cells.DISPLAY, *fields) for fields in outputs]
    data, splitter, found = b"".join(records)[start:], cells.Splitter(), []
    for position in range(0, len(data), size):
        found += splitter.feed(data[position : position + size])
    later = [fields for n, fields in enumerate(outputs) if len(b"".join(records[:n])) >= start]
    assert [cells.decode(record)[1] for record, _ in found] == later
    assert all(data[:end].endswith(record) for record, end in found)


def test_a_record_without_end_is_skipped():
    splitter, good = cells.Splitter(), cells.encode(cells.STDOUT, "a")
    assert splitter.feed(cells.START + bytes(2 * cells.MAX_RECORD_BYTES)) == []
    assert [record for record, _ in splitter.feed(cells.END + good)] == [good]


@given(
    st.sampled_from([b"1", b"d", b"v", b"e", b"?"]), st.lists(st.binary() | st.just(b"base64"), max_size=6)
)
def test_any_record_is_an_output_or_nothing(kind, fields):
    output = parse(cells.START + cells.SEPARATOR.join([kind, *fields]) + cells.END)
    assert output is None or output.size > 0


_TEXTS = st.builds(Text, st.booleans(), st.text(min_size=1).map(str.encode))
_BUNDLES = st.builds(Bundle, st.booleans(), st.fixed_dictionaries({"a/b": st.binary()}))


@given(st.lists(_TEXTS | _BUNDLES), st.integers(1, 400))
def test_a_collector_stays_within_its_limit_and_drops_text_first(outputs, limit):
    def text(some):
        return b"".join(each.data for each in some if isinstance(each, Text))

    def bundles(some):
        return [each for each in some if isinstance(each, Bundle)]

    collector = Collector(limit)
    for output in outputs:
        collector.add(output)
    kept = collector.kept()
    assert sum(each.size for each in kept) <= limit
    assert text(outputs).endswith(text(kept))
    assert collector.truncated == ((text(kept), bundles(kept)) != (text(outputs), bundles(outputs)))
    if sum(each.size for each in bundles(outputs)) <= limit:
        assert bundles(kept) == bundles(outputs)


@given(st.text("!%ab \n'\"\\#()", max_size=30))
@example("\n \n")
def test_a_string_is_never_taken_for_a_command_and_lines_keep_their_numbers(text):
    quoted = text.replace("\\", "\\\\").replace('"', '\\"')
    source = f'!first (\n# it\'s\na = ["""x{quoted}x""", 1\n% 2]\n!last'
    first, assignment, last = ast.parse(to_python(source)).body
    assert assignment.value.elts[0].value == f"x{text}x"
    assert (first.lineno, last.lineno) == (1, source.count("\n") + 1)


def test_a_cell_that_is_indented_as_a_whole_loses_its_margin():
    assert to_python("\n    if a:\n\n        b\n") == "\nif a:\n\n    b\n"
