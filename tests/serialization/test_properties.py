"""Generated values, and generated damage to their rows."""

from contextlib import suppress
from datetime import UTC
from zoneinfo import ZoneInfo

from hypothesis import given
from hypothesis import strategies as st

from dbos_django import serialization as s
from dbos_django.errors import SerializationError
from tests.support.serialization import QUICK, Access, Line, Point, Size, assert_round_trips

texts = st.text(st.characters(exclude_categories=[]) | st.sampled_from('\0\ud83d\ude00\\"'))
keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers() | st.integers(-(2**70), 2**70),
    st.floats(),
    texts,
    st.sampled_from(["__dbos__", "value", Size.SMALL, Access.READ]),
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.timedeltas(),
    st.datetimes(timezones=st.sampled_from([None, UTC, ZoneInfo("America/New_York")])),
)
values = st.recursive(
    keys,
    lambda inner: st.one_of(
        st.lists(inner),
        st.tuples(inner, inner),
        st.dictionaries(keys, inner),
        st.dictionaries(texts, inner),
        st.builds(Line, inner),
        st.builds(Point, inner, inner),
    ),
    max_leaves=12,
)


@QUICK
@given(values)
def test_any_supported_value_round_trips(value):
    assert_round_trips(value)


@QUICK
@given(values, st.data())
def test_a_damaged_row_fails_cleanly(value, data):
    text = s.dump(value).text
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + data.draw(texts) + text[start + data.draw(st.integers(0, 5)) :]
    with suppress(SerializationError):
        s.load(text, s.TAGGED)
    shown = s.preview(text, s.TAGGED, 50)
    assert len(shown) <= 50
    assert b"\0" not in shown.encode()
