"""Tests of `diagnose` with several models, and of their paired differences."""

import io
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.special import expit, logit
from support import make_binary_data, make_multiclass_data

import calibrant as cb
from calibrant.exceptions import InvalidInputError, InvalidParameterError


@pytest.fixture(scope="module")
def labels_and_scores():
    p, y = make_binary_data(600)
    return y, p, expit(0.6 * logit(p) + np.random.default_rng(1).normal(0, 0.4, 600))


def test_per_model_diagnosis_matches_single_model_diagnosis(labels_and_scores):
    y, p, q = labels_and_scores
    options = {"by": np.arange(600) % 3, "groups": np.arange(600) // 2, "tolerance": 0.2}
    result = cb.diagnose(y, {"old": p, "new": q}, **options)
    assert list(result) == ["old", "new"]
    assert result["new"].to_dict() == cb.diagnose(y, q, **options).to_dict()
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert json.loads(json.dumps(result.to_dict()))["differences"][0]["against"] == "old"


def test_differences_match_paired_t_and_delong_intervals(labels_and_scores):
    y, p, q = labels_and_scores
    (difference,) = cb.diagnose(y, {"old": p, "new": q}).differences
    expected = stats.ttest_rel((q - y) ** 2, (p - y) ** 2).confidence_interval()
    assert difference.brier[1:] == pytest.approx(expected)
    assert difference.log_loss.value == pytest.approx(
        cb.metrics.log_loss(y, q) - cb.metrics.log_loss(y, p)
    )

    # Compute DeLong's interval from all (event, non-event) pairs.
    concordance_difference = np.subtract(
        *((1 + np.sign(scores[y == 1, None] - scores[y == 0])) / 2 for scores in (q, p))
    )
    standard_error = np.sqrt(
        sum(
            concordance_difference.mean(axis).var() / concordance_difference.shape[1 - axis]
            for axis in (0, 1)
        )
    )
    assert difference.auc == pytest.approx(
        concordance_difference.mean() + np.array([0, -1.96, 1.96]) * standard_error, abs=1e-4
    )


def test_verdict_reports_tie_for_nearly_identical_models(labels_and_scores):
    y, p, _ = labels_and_scores
    assert "b ties with a" in cb.diagnose(y, {"a": p, "b": p * (1 - 1e-12)}).verdict


def test_multiclass_difference_has_no_auc():
    p, y = make_multiclass_data()
    (difference,) = cb.diagnose(
        y, {"sharp": p, "flat": np.full_like(p, 1 / p.shape[1])}
    ).differences
    assert difference.auc is None
    assert difference.brier.excludes(0)


@pytest.mark.parametrize(
    ("models", "error_class", "pattern"),
    [
        ({"a": [0.2, 0.8]}, InvalidParameterError, "from 2 to 50"),
        ({"a": [0.2, 0.8], "b": [0.2, 8]}, InvalidInputError, "model 'b'.*row 1"),
    ],
)
def test_diagnose_rejects_invalid_model_dict(models, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        cb.diagnose([0, 1], models)


def test_reliability_plot_labels_models_for_every_input_form(labels_and_scores):
    y, p, q = labels_and_scores
    models, axes = {"_old": p, "$\\new{$": q}, Figure().subplots(1, 3)
    cb.plot.reliability(cb.diagnose(y, models), ax=axes[0])
    cb.plot.reliability(y, models, axes[1])
    for (name, scores), color in zip(models.items(), ("green", None), strict=True):
        cb.plot.reliability(y, scores, axes[2], label=name, color=color)
    axes[0].figure.savefig(io.BytesIO(), format="svg")
    for ax in axes:
        assert [text.get_text() for text in ax.get_legend().get_texts()] == list(models)
        assert len({line.get_linestyle() for line in ax.get_legend().get_lines()}) == 2
        assert len(ax.patches) == 4  # one histogram per (model, outcome) pair
    assert axes[2].get_legend().get_lines()[0].get_color() == "green"


def test_differences_from_event_rates_with_counts_match_binary_labels():
    p, events = np.array([0.01, 0.05, 0.2]), np.array([24, 95, 410])
    q = np.array([0.06, 0.05, 0.22])
    (rate_difference,) = cb.diagnose(events / 2000, {"a": p, "b": q}, counts=[2000] * 3).differences
    models, counts = {"a": np.tile(p, 2), "b": np.tile(q, 2)}, [*events, *(2000 - events)]
    (binary_difference,) = cb.diagnose([1, 1, 1, 0, 0, 0], models, counts=counts).differences
    for metric in ("log_loss", "brier", "auc"):
        assert getattr(rate_difference, metric) == pytest.approx(getattr(binary_difference, metric))


def test_long_names_stay_distinct_in_tables(labels_and_scores):
    y, p, q = labels_and_scores
    names = [f"gradient_boosting_v{index}_retrained_2026" for index in range(4)]
    table = str(cb.diagnose(y, dict(zip(names, [p, q, p**2, q**2], strict=True)))).split("\n\n")[2]
    assert {line.split()[0] for line in table.splitlines()[2:6]} == {
        f"...v{i}..." for i in range(4)
    }


def test_impossible_outcome_does_not_hide_a_worse_model(labels_and_scores):
    y, p, _ = labels_and_scores
    q = expit(logit(p) + np.random.default_rng(2).normal(0, 1, 600))
    worse_q = np.r_[1 - y[0], q[1:]]
    before, after = (cb.diagnose(y, {"a": p, "b": b}).differences[0] for b in (q, worse_q))
    assert before.conclusion == after.conclusion == "worse"
    assert after.log_loss.low >= before.log_loss.low


def test_few_rows_do_not_give_a_tie(labels_and_scores):
    y, p, q = (values[:20] for values in labels_and_scores)
    assert "the rows can't tell b from a" in cb.diagnose(y, {"a": p, "b": q}).verdict


def test_conclusions_allow_for_testing_every_pair():
    rng = np.random.default_rng(0)
    z = rng.normal(size=300)
    models = {index: expit(rng.normal(z, 0.5)) for index in range(15)}
    result = cb.diagnose(rng.random(300) < expit(z), models)
    assert any(pair.log_loss.excludes(0) and pair.p_value > 0.05 for pair in result.pairs)
    assert all((pair.conclusion == "unclear") == (pair.p_value > 0.05) for pair in result.pairs)
    forward, backward = result.get_differences(3)[9], result.get_differences(9)[3]
    assert (forward.model, forward.log_loss.low) == (backward.against, -backward.log_loss.high)


@pytest.mark.parametrize("convert", [np.asarray, list, pd.Series, pl.Series])
def test_each_model_has_its_own_rows_and_each_pair_its_common_rows(labels_and_scores, convert):
    y, p, q = labels_and_scores
    indices = np.arange(600)
    context = {"sample_weight": indices % 4, "groups": indices // 3, "by": indices % 2}

    def mask_scores(scores, start, stop):
        return convert([x if start <= i < stop else None for i, x in enumerate(scores.tolist())])

    def diagnose_rows(rows, scores):
        return cb.diagnose(y[rows], scores, **{key: value[rows] for key, value in context.items()})

    models = {"a": mask_scores(p, 0, 400), "b": mask_scores(q, 100, 580), "c": [None] * 600}
    result = cb.diagnose(y, models, **context)
    assert (result.skipped, result.dropped_rows) == (("c",), {"missing_score": 20})
    assert result["b"].dropped_rows == {"missing_score": 120}
    assert result["b"].slope == pytest.approx(diagnose_rows(slice(100, 580), q[100:580]).slope)
    (expected,) = diagnose_rows(slice(100, 400), {"a": p[100:400], "b": q[100:400]}).differences
    for name in ("rows", "log_loss", "brier", "auc", "p_value"):
        assert getattr(result.differences[0], name) == pytest.approx(getattr(expected, name))
    assert "own rows (a 300 and b 360)" in result.verdict
    assert "common rows (225)" in result.verdict


def test_ranking_ignores_losses_on_different_rows(labels_and_scores):
    y, p, _ = labels_and_scores
    easy_only = np.where(abs(p - y) < 0.3, expit(0.5 * logit(p)), np.nan)
    lucky = np.r_[y[:3], [np.nan] * 597]
    result = cb.diagnose(y, {"easy": easy_only, "lucky": lucky, "full": p})
    assert result["easy"].log_loss.score < result["full"].log_loss.score
    assert result.ranking == ("full", "lucky", "easy")


def test_report_of_many_models_allows_pairs_without_common_rows(labels_and_scores, tmp_path):
    y, p, q = labels_and_scores
    is_early = np.arange(600) < 300
    early, late = np.where(is_early, p, np.nan), np.where(is_early, np.nan, p)
    result = cb.diagnose(y, {"early": early, "late": late, "<b>q": q, "squared": q**2})
    difference = json.loads(json.dumps(result.to_dict()))["differences"][0]
    assert [difference[key] for key in ("rows", "log_loss", "conclusion")] == [0, None, "unclear"]
    result.to_html(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert html.count('alt="Reliability diagram of') == 5
    assert "Murphy diagram of &lt;b&gt;q" in html


def test_error_names_the_model_whose_rows_are_one_group(labels_and_scores):
    y, p, q = labels_and_scores
    groups = np.arange(600) // 50
    with pytest.raises(InvalidInputError, match="model 'b' has scores in only one"):
        cb.diagnose(y, {"a": p, "b": np.where(groups == 0, q, np.nan)}, groups=groups)


def test_differences_allow_for_serial_correlation(labels_and_scores):
    y, p, q = (values.repeat(5) for values in labels_and_scores)
    time = np.arange(3000)
    p, q = (x * (1 - 1e-9 * time) for x in (p, q))  # so that the rows are not exact duplicates
    models = {"a": p, "b": np.where(time < 500, np.nan, q)}
    independent, serial = (cb.diagnose(y, models, time=t).differences[0] for t in (None, time))
    for name in ("log_loss", "brier", "auc"):
        assert np.ptp(getattr(serial, name)) > 1.8 * np.ptp(getattr(independent, name))
