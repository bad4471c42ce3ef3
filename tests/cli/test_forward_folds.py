"""Tests that `--time` gives forward folds in `fit --features` and in `compare`."""

import json

import pytest
from feature_data import make_drifting_feature_data
from numpy.testing import assert_allclose

import calibrant as cb

TABLE = make_drifting_feature_data(lambda time: 0.8, 2000)
INPUT_OPTIONS = "--score p --label y --features x --time day"
WRITERS = {
    "iso.csv": lambda path: TABLE.to_csv(path, index=False),
    "dmy.csv": lambda path: TABLE.to_csv(path, index=False, date_format="%d/%m/%Y"),
    "zoned.parquet": lambda path: TABLE.assign(day=TABLE.day.dt.tz_localize("UTC")).to_parquet(
        path
    ),
    "numbers.parquet": lambda path: TABLE.assign(day=TABLE.index // 5).to_parquet(path),
}


@pytest.mark.parametrize("filename", WRITERS)
def test_fit_with_features_and_time_matches_library(cli, filename):
    WRITERS[filename](filename)
    result = cli(f"fit {filename} {INPUT_OPTIONS} -o cal.json")
    assert result.exit_code == 0 and "each predicted from earlier rows" in result.out
    expected = cb.Multicalibration().fit_transform(
        TABLE.p, TABLE.y, features=TABLE[["x"]], time=TABLE.day
    )
    assert_allclose(cb.load("cal.json").transform(TABLE.p, features=TABLE), expected, atol=1e-9)


def test_compare_with_features_and_time_matches_library(cli):
    TABLE.to_csv("rows.csv", index=False)
    actual = json.loads(cli(f"compare rows.csv {INPUT_OPTIONS} --method auto --cv 2 --json").out)
    expected = cb.compare(
        TABLE.p, TABLE.y, cv=2, features=TABLE[["x"]], time=TABLE.day, methods=["auto"]
    ).to_dict()
    assert actual["best"] == "auto by features" and actual["verdict"] == expected["verdict"]


def test_invalid_time_options_are_rejected(cli):
    TABLE.assign(day=TABLE.day.where(TABLE.index != 3)).to_csv("rows.csv", index=False)
    assert "line 5, column 'day'" in cli(f"fit rows.csv {INPUT_OPTIONS}").err
    assert "need --time" in cli("compare rows.csv --score p --label y --period week").err
    TABLE[:5].assign(y=[0, 1, 0, 1, 1]).to_csv("one_day.csv", index=False)
    assert "--time has one distinct value" in cli(f"fit one_day.csv {INPUT_OPTIONS}").err
