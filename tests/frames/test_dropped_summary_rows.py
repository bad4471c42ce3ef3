"""Tests that results report the rows that a summary or a subsample did not use."""

import json

import numpy as np
import polars as pl
import pytest
import support

import calibrant as cb
from calibrant.auditing import search
from calibrant.comparison import cross_validation
from calibrant.exceptions import InputWarning, SavedFileError
from calibrant.validation import constants

EXPECTED_COUNTS = {"missing_score": 4, "missing_label": 6}
ANALYSES = {
    "diagnose": cb.diagnose,
    "compare": lambda summary: cb.compare(summary, methods=["platt"]),
    "backtest": cb.backtest,
    "decision_curve": cb.decision_curve,
    "abstention": lambda summary: cb.abstention(summary, error=0.2),
    "monitor": lambda summary: cb.monitor({1: summary}),
}


@pytest.fixture(scope="module")
def summary():
    p, y = support.make_binary_data(1000)
    index = pl.int_range(1000)
    table = pl.DataFrame({"p": p, "y": y}).with_columns(
        pl.when(index >= 4).then("p"), pl.when(index < 994).then("y")
    )
    return cb.summarize(table, "p", "y").drop_invalid()


@pytest.mark.parametrize("analyze", ANALYSES.values(), ids=ANALYSES)
def test_results_report_rows_of_drop_invalid(summary, analyze):
    result = analyze(summary)
    assert result.dropped_rows == result.to_dict()["dropped_rows"] == EXPECTED_COUNTS
    assert "10 of 1,000 rows (1.0%) were left out" in result.verdict


def test_dropped_rows_are_merged_and_saved(summary, tmp_path):
    (summary + 0.5 * summary).drop_invalid().save(tmp_path / "summary.json")
    loaded_summary = cb.Summary.load(tmp_path / "summary.json")
    assert cb.diagnose(loaded_summary).dropped_rows == {"missing_score": 8, "missing_label": 12}
    assert "20 more left out" in repr(loaded_summary)


def test_version_2_summary_has_no_dropped_rows(summary, tmp_path):
    summary.save(tmp_path / "summary.json")
    content = json.loads((tmp_path / "summary.json").read_text())
    with pytest.raises(SavedFileError, match="dropped must map"):
        cb.Summary.load(json.dumps(content | {"dropped": {"missing_score": -1}}).encode())
    del content["dropped"]
    diagnosis = cb.diagnose(cb.Summary.load(json.dumps(content | {"version": 2}).encode()))
    assert (diagnosis.rows, diagnosis.dropped_rows) == (990, {})


def test_compare_reports_cross_validation_subsample(monkeypatch):
    monkeypatch.setattr(cross_validation, "MAX_CV_ROWS", 1000)
    rng = np.random.default_rng(0)
    p = rng.dirichlet([2, 2, 2], 3000)
    result = cb.compare(p, rng.multinomial(1, p).argmax(axis=1), methods=["temperature"]).to_dict()
    assert (result["rows"], result["compared_rows"]) == (3000, 1000)
    assert "compared on a random 1,000 of the 3,000 rows" in result["verdict"]


def test_row_sample_reports_rows_that_were_not_sampled(monkeypatch):
    monkeypatch.setattr(constants, "MAX_IN_MEMORY_ROWS", 500)
    z, y = support.make_multiclass_data(2000, n_classes=3)
    with pytest.warns(InputWarning, match="500 of the 2,000 rows"):
        rows = cb.summarize(pl.DataFrame(z, list("abc")).with_columns(y=y), list("abc"), "y")
    diagnosis = cb.diagnose(rows, scale="logit")
    assert (diagnosis.dropped_rows, diagnosis.left_out) == ({"not_sampled": 1500}, 0)
    assert "Only a random sample of 500 of the 2,000 rows is used." in diagnosis.verdict


def test_audit_reports_search_subsample(monkeypatch):
    monkeypatch.setattr(search, "_MAX_SEARCH_ROWS", 1000)
    p, y = support.make_binary_data(4000)
    result = cb.audit(y, p, {"shop": np.arange(4000) % 3}).to_dict()
    assert result["search_rows"] == pytest.approx(1000, abs=100)
    assert f"random {result['search_rows']:,} rows, with tests on all 4,000" in result["verdict"]
