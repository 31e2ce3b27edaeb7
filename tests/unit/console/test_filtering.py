import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandkeeper.console.filtering import label_term, terms


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (" a=1,b=2  web ", ["a=1", "b=2", "web"]),
        ('task="fix it, now" web', ["task=fix it, now", "web"]),
        ('task="still typ', ["task=still typ"]),
        ("it's", ["it's"]),
    ],
)
def test_terms_are_parted_outside_quotes(typed, expected):
    assert terms(typed) == expected


@given(st.text('a ,"\n'), st.text('a ,"=\n'))
def test_a_labels_term_is_read_back_as_that_label(key, value):
    assert terms(label_term(key, value)) == [f"{key}={value}"]
