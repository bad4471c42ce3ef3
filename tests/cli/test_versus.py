"""Tests of `calibrant check` with many `--versus` models, missing scores, and `--features`."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

ROW_COUNT = 400


@pytest.fixture
def table(cli):
    """Write data.csv, where model m<i> lacks the 5 i rows that follow row 10 i."""
    rng, indices = np.random.default_rng(0), np.arange(ROW_COUNT)
    z = rng.normal(0, 1.5, ROW_COUNT)
    columns = {
        f"m{i}": np.where(
            (indices >= 10 * i) & (indices < 15 * i), np.nan, expit(rng.normal(z, i / 8))
        )
        for i in range(20)
    }
    columns |= {"empty": z * np.nan, "y": (rng.random(ROW_COUNT) < expit(z)).astype(int)}
    frame = pl.DataFrame(columns, nan_to_null=True).with_columns(n=2)
    frame.write_csv("data.csv", null_value="NA")
    return frame


def test_twenty_models_are_diagnosed_on_their_own_rows(cli, table):
    command_line = f"check data.csv --label y --score m0 --versus {','.join(table.columns[1:21])}"
    result = json.loads(cli(f"{command_line} --json").out)
    assert [model["rows"] for model in result["models"].values()] == list(range(400, 300, -5))
    assert result["models"]["m3"]["dropped_rows"] == {"missing_score": 15}
    assert (result["skipped"], result["dropped_rows"], len(result["pairs"])) == (["empty"], {}, 190)
    for pair in result["pairs"]:
        assert pair["rows"] == table[[pair["model"], pair["against"]]].drop_nulls().height
    assert max(map(len, cli(command_line).out.split("\n\n", 1)[1].splitlines())) <= 100


@pytest.mark.parametrize("outcome_options", ["--label y", "--events y --counts n"])
def test_analyses_count_the_rows_without_a_score(cli, table, outcome_options):
    options = f"{outcome_options} --grades 3 --thresholds 0.5 --json"
    result = json.loads(cli(f"check data.csv --score m2 --versus m4,m0 {options}").out)
    assert result["backtest"]["dropped_rows"] == {"missing_score": 10}
    assert result["decision_curve"]["dropped_rows"] == {"missing_score": 30}


def test_invalid_score_after_missing_scores_is_located(cli, table):
    table.with_columns(m2=table["m2"].scatter(100, -0.01)).write_csv("data.csv")
    assert "line 102, column 'm2'" in cli("check data.csv --label y --score m0 --versus m2").err
    assert "no value in any" in cli("check data.csv --label y --score empty --versus m2").err


@pytest.mark.parametrize("overall_shift", [0, 1])
def test_segment_that_only_the_audit_finds_has_one_verdict(cli, overall_shift):
    rng = np.random.default_rng(0)
    z, shop = rng.normal(size=6000), rng.choice(["web", "app", "store"], 6000, p=[0.05, 0.05, 0.9])
    shift = overall_shift + 1.5 * (shop == "web") - 1.5 * (shop == "app")
    y = (rng.random(6000) < expit(z + shift)).astype(int)
    half = np.arange(6000) % 2
    pl.DataFrame({"p": expit(z), "y": y, "shop": shop, "half": half}).write_csv("data.csv")
    options = "--by half --features shop --report report.html --json"
    result = json.loads(cli(f"check data.csv --score p --label y {options}").out)
    html = Path("report.html").read_text(encoding="utf-8")
    assert result["status"] == ("off" if overall_shift else "partly off")
    assert result["verdict"].split(".")[0] in html
    assert "none found off" not in result["verdict"] + html
    assert "the verdict is" not in html
    assert ("Before and after" in html) == bool(overall_shift)
