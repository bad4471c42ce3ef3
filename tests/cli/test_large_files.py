"""Tests of files with more than `MAX_IN_MEMORY_ROWS` rows, with that limit lowered."""

import json
import re

import numpy as np
import polars as pl
import pytest
import support
from count_data import make_skewed_count_data

import calibrant as cb
from calibrant.diagnosis.analysis import DiagnosisOptions, compute_diagnosis
from calibrant.io.dataset import ColumnSpec
from calibrant.io.formats import parquet
from calibrant.io.loader import load_dataset
from calibrant.io.sources import find_files
from calibrant.validation import constants

ROW_COUNT = 20_000
FIT_COMMAND = "fit logs --score p --label y --method platt"


@pytest.fixture(autouse=True)
def reduced_row_limits(monkeypatch):
    monkeypatch.setattr(constants, "MAX_IN_MEMORY_ROWS", 3000)
    monkeypatch.setattr(constants, "MAX_IN_MEMORY_SCORES", 3 * 3000)
    monkeypatch.setattr(parquet, "MAX_BATCH_CELLS", 4000)


def write_partitions(table):
    """Write `table` to the directory logs/ as four Parquet partitions, in row order."""
    table.with_columns(part=pl.int_range(ROW_COUNT) // 5000).write_parquet(
        "logs", partition_by="part"
    )


def diagnose_subsample(**columns):
    """Diagnose the 3,000 rows that a fit samples from the scores a, b and c in logs/."""
    with find_files(["logs"]) as files:
        dataset = load_dataset(files, ColumnSpec(list("abc"), ["y"], **columns), max_rows=3000)
    return compute_diagnosis(dataset.to_sample(), DiagnosisOptions())


def test_summary_fit_matches_exact_fit_on_sorted_file(cli):
    z, y = support.make_multiclass_data(ROW_COUNT, n_classes=2)
    w = np.random.default_rng(0).random(ROW_COUNT)
    table = pl.DataFrame({"p": z[:, 1] - z[:, 0], "y": np.where(y, "click", "none"), "w": w})
    write_partitions(table.sort("y", "p"))
    out = cli(f"{FIT_COMMAND} --pos-label click --weight w").out
    assert "20,000 rows" in out
    assert "summarized" in out
    expected = cb.PlattScaling().fit(table["p"], y, w).transform(table["p"])
    np.testing.assert_allclose(cb.load("cal.json").transform(table["p"]), expected, atol=1e-4)


@pytest.mark.parametrize(("column", "value"), [("p", -1), ("y", 9), ("n", 1.5)])
def test_fit_reports_location_of_invalid_row(cli, column, value):
    p, y = support.make_binary_data(ROW_COUNT)
    table = pl.DataFrame({"p": p, "y": y, "n": np.arange(ROW_COUNT) % 3 + 1}).cast(pl.Float64)
    table[17_000, column] = value
    write_partitions(table)
    err = cli(f"{FIT_COMMAND} --counts n").err
    assert "part=3" in err
    assert f"row 2001, column '{column}': {value} " in err


def test_fit_subsamples_scores_with_narrow_range(cli):
    p, y = support.make_binary_data(ROW_COUNT)
    write_partitions(pl.DataFrame({"p": 1e6 + p, "y": y}))
    assert "random sample of 9,000 of the 20,000 rows" in cli(FIT_COMMAND).out
    expected = cb.PlattScaling().fit_transform(1e6 + p, y)
    np.testing.assert_allclose(cb.load("cal.json").transform(1e6 + p), expected, atol=0.05)


def test_multiclass_fit_subsamples_and_apply_transforms_all_rows(cli):
    z, y = support.make_multiclass_data(ROW_COUNT, n_classes=3)
    write_partitions(pl.DataFrame(z, ["a", "b", "c"]).with_columns(y=y))
    out = cli("fit logs --score a,b,c --label y --method temperature").out
    assert "random sample of 3,000 of the 20,000 rows" in out
    cal = cb.load("cal.json")
    expected = cb.TemperatureScaling().fit(z, y)
    assert cal.temperature_ == pytest.approx(expected.temperature_, rel=0.1)
    assert cli("apply cal.json logs -o out.parquet").exit_code == 0
    result = pl.read_parquet("out.parquet").select("^._calibrated$")
    np.testing.assert_allclose(result, cal.transform(z), 1e-12)


@pytest.mark.parametrize("options", ["--counts n", "--weight n", "--counts n --weight w"])
def test_subsample_respects_counts_and_weights(cli, options):
    p, y, n = make_skewed_count_data(ROW_COUNT)
    w = np.where(y == 0, 3.0, 0.5) * (np.arange(ROW_COUNT) % 7 > 0)
    write_partitions(pl.DataFrame(p, list("abc")).with_columns(y=y, n=n, w=w))
    result = cli(f"compare logs --score a,b,c --label y --method temperature --json {options}")
    actual = json.loads(result.out)
    assert actual["dropped_rows"] == {"not_sampled": 17_000}
    assert "random sample of 3,000 of the 20,000 rows" in actual["verdict"]
    subsample = diagnose_subsample(**dict(re.findall(r"--(\w+) (\w)", options)))
    expected = cb.diagnose(y, p, sample_weight=n * w if "w" in options.split() else n)
    assert subsample.predicted == pytest.approx(expected.predicted, abs=0.01)
    assert subsample.observed == pytest.approx(expected.observed, abs=0.02)


def test_subsample_with_large_counts_reports_no_miscalibration(cli):
    statuses = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        p = rng.dirichlet([2, 2, 2], ROW_COUNT // 3 + 1)
        n = rng.multinomial(1000, p).ravel()[:ROW_COUNT]
        table = pl.DataFrame(p.repeat(3, axis=0)[:ROW_COUNT], list("abc"))
        write_partitions(table.with_columns(y=np.arange(ROW_COUNT) % 3, n=n))
        statuses.append(diagnose_subsample(counts="n").status)
    assert statuses.count("fine") >= 4  # each diagnosis is a test at the 5% level


@pytest.mark.parametrize(
    "options",
    [
        "--score p --groups customer",
        "--score p --grades rating",
        "--score p --grades 5 --points p",
        "--score p --features rating",
        "--score p --versus q",
        "--score p --thresholds 0.2 --abstain 0.2",
        "--score q,p",
    ],
)
def test_check_uses_all_rows(cli, options):
    p, y = support.make_binary_data(ROW_COUNT)
    ids = np.arange(ROW_COUNT)
    write_partitions(
        pl.DataFrame({"p": p, "q": 1 - p, "y": y, "customer": ids // 4, "rating": ids % 7})
    )
    result = json.loads(cli(f"check logs --label y --json {options}").out)
    diagnosis = result["models"]["p"] if "models" in result else result
    assert (diagnosis["rows"], diagnosis["events"]) == (ROW_COUNT, y.sum())
    assert result["dropped_rows"] == {}


def test_backtest_counts_are_exact_at_any_edge(cli):
    p, y = support.make_binary_data(ROW_COUNT)
    write_partitions(pl.DataFrame({"p": p, "y": y}))
    edges = np.sort(p)[[5000, 10_000, 15_000]].tolist()
    out = cli("check logs --score p --label y --json --grades", ",".join(map(repr, edges))).out
    assert [grade["rows"] for grade in json.loads(out)["backtest"]["grades"]] == [5000] * 4


def test_subsample_retains_all_rows_with_nonzero_counts(cli):
    z, y = support.make_multiclass_data(ROW_COUNT, n_classes=3)
    n = np.where(np.arange(ROW_COUNT) % 100, 0, 7)
    write_partitions(pl.DataFrame(z, list("abc")).with_columns(y=y, n=n))
    assert cli("fit logs --score a,b,c --label y --counts n --method temperature").exit_code == 0
    expected = cb.TemperatureScaling().fit(z, y, counts=n)
    assert cb.load("cal.json").temperature_ == pytest.approx(expected.temperature_)


def test_fit_summarizes_joined_event_counts(cli):
    p, y = support.make_binary_data(ROW_COUNT)
    ids = np.arange(ROW_COUNT)
    write_partitions(pl.DataFrame({"id": ids, "p": p}))
    pl.DataFrame({"id": ids, "e": 2 * y, "n": 3}).reverse().write_parquet("events.parquet")
    command_line = "fit logs --score p --events e --counts n --labels events.parquet --on id"
    assert "20,000 rows of logs" in (out := cli(f"{command_line} --method platt").out)
    assert "summarized" in out
    expected = cb.PlattScaling().fit(p, 2 * y / 3, counts=np.full(ROW_COUNT, 3)).transform(p)
    np.testing.assert_allclose(cb.load("cal.json").transform(p), expected, atol=1e-4)
