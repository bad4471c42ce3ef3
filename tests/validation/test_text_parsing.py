"""Tests that scores, times and features read the same text as the same numbers and dates."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from calibrant.exceptions import AmbiguousInputError, InvalidInputError
from calibrant.io.cells import parse_numbers
from calibrant.timeseries.periods import encode_periods
from calibrant.validation.column_types import ColumnType, infer_column_type


def parse_column(values):
    return infer_column_type(values, "x").parse_values(values, "x")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$1,200.00", 1200),
        ("$1,200", 1200),
        ("-$5.50", -5.5),
        ("$-5.50", -5.5),
        ("($1,200.50)", -1200.5),
        ("(7.25)", -7.25),
        ("1.200,50\xa0€", 1200.5),
        ("1.200,50 EUR", 1200.5),
        ("USD 1,200", 1200),
        ("R$ 1.200,50", 1200.5),
        ("£ 7", 7),
        ("1\u202f200,5", 1200.5),
        ("1’200.5", 1200.5),
        ("−0,25", -0.25),
        ("13.56 %", 0.1356),
        ("13.56%", 0.1356),
        ("2.5E-01", 0.25),
    ],
)
def test_scores_and_features_parse_the_same_numbers(text, expected):
    values, is_invalid = parse_numbers(pl.Series([text, "n/a"]), None)
    assert (values.to_list(), is_invalid.any()) == ([expected, None], False)
    assert_array_equal(parse_column([text, "n/a"]), [expected, np.nan])


@pytest.mark.parametrize("text", ["$", "$$", "(1)", "1,2,3", "1e3%", "5 kg", "1_0", "--5", "()"])
def test_scores_and_features_reject_the_same_numbers(text):
    assert parse_numbers(pl.Series([text]), None)[1].all()
    assert infer_column_type([text, "1"], "x").kind == "category"


@pytest.mark.parametrize(
    "time_format",
    [
        "%d %b %Y",
        "%d%b%Y",
        "%A, %B %d, %Y",
        "%d/%m/%Y",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M:%S,5",
        "%Y/%m/%d %H:%M -00:30",
        "%Y-%m-%d %H:%M:%S+05:30",
        "%b %Y",
        "%Y-%m",
        "%m.%Y",
        "%G-W%V",
    ],
)
def test_times_and_features_parse_the_same_dates(time_format):
    minutes = np.random.default_rng(0).integers(0, 10**6, 200).astype("m8[m]")
    texts = [
        time.strftime(time_format) for time in (np.datetime64("2023-01-01") + minutes).tolist()
    ]
    microseconds = encode_periods(texts, None)[1]
    assert_allclose(parse_column(texts), microseconds / 86_400e6, rtol=1e-15)


@pytest.mark.parametrize(
    "values",
    [["007", "012"], ["01012024", "20240101"], ["1.2.3", "1.2.10"], ["May", "June"], ["1", "10+"]],
)
def test_codes_and_names_are_categories(values):
    assert infer_column_type(values, "x").kind == "category"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024", "03/04/2024"], "could be 2024-02-01 or 2024-01-02.*year first"),
        (["1,200", "950"], "could be 1200 or 1.2; convert the column to numbers"),
        (["1.200 €", "950 €"], "could be 1.2 or 1200"),
        (["31%", "45"], "no percent sign"),
    ],
)
def test_ambiguous_column_raises(values, message):
    with pytest.raises(AmbiguousInputError, match=message):
        parse_column(values)


def test_saved_format_decides_ambiguous_text_but_not_typed_numbers():
    european = infer_column_type(["1.200,50", "7"], "x")
    assert european.parse_values(["1.234", "1,234"], "x").tolist() == [1234, 1.234]
    assert european.parse_values([1.234, None], "x")[0] == 1.234
    with pytest.raises(AmbiguousInputError, match=r"'1\.234'"):
        european.parse_values(["1.234", "2.5"], "x")
    assert parse_column(["$3.459", "$3.519"]).tolist() == [3.459, 3.519]
    assert infer_column_type(["0,5"], "x").parse_values(["1.234"], "x").tolist() == [1.234]


def test_date_in_another_order_raises():
    with pytest.raises(InvalidInputError, match="in the order dmy, got '12/31/2024'"):
        ColumnType("date", date_order="dmy", is_formatted=True).parse_values(["12/31/2024"], "x")
    with pytest.raises(InvalidInputError, match="got '12/31/2024'"):
        parse_column(["31/12/2024", "12/31/2024"])


@pytest.mark.parametrize(
    ("fitted", "text", "expected"),
    [("1200", "$1,200.00", "plain numbers"), ("2023-11-06", "06 Nov 2023", "ISO 8601 dates")],
)
def test_unformatted_column_rejects_formatted_text(fitted, text, expected):
    with pytest.raises(InvalidInputError, match=f"write them as {expected}"):
        infer_column_type([fitted], "x").parse_values([text], "x")
    column_type = infer_column_type([text], "x")
    assert column_type.parse_values([fitted], "x") == column_type.parse_values([text], "x")
