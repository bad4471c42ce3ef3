"""Tests of the estimates from censored outcomes, against peers, published figures and the truth."""

import numpy as np
import pandas as pd
import pytest
from censoring_quality import DEPENDENCE, simulate_cohort
from lifelines import AalenJohansenFitter, KaplanMeierFitter
from scipy.special import expit, logit
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from statsmodels.duration.survfunc import SurvfuncRight
from support import CALIBRATOR_CLASSES

import calibrant as cb
from calibrant.exceptions import AmbiguousInputError, InvalidInputError, InvalidParameterError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def simulate_centres(rng, row_count=30_000):
    """Simulate calibrated risks in centres that differ in follow-up and in the timing of events."""
    centre, risk = rng.integers(3, size=row_count), expit(rng.normal(-1.5, 1, row_count))
    time = rng.exponential(-1 / np.log1p(-risk)) ** np.array([2, 1, 0.5])[centre]
    end = rng.exponential(np.array([0.6, 1.5, 6])[centre])
    return cb.TimeToEvent(np.minimum(time, end), time <= end, 1), risk, centre


def simulate_vintages(rng, row_count=60_000):
    """Simulate calibrated loans that can default from month 4, and be prepaid from month 1."""
    age, risk = rng.integers(1, 25, row_count), expit(rng.normal(-2, 1, row_count))
    event = np.select([rng.random(row_count) < risk, rng.random(row_count) < 0.4], [1, 2])
    time = np.where(event == 0, 99, rng.integers(np.where(event == 1, 4, 1), 13))
    return cb.TimeToEvent(np.minimum(time, age), event * (time <= age), 12), risk, age


@pytest.mark.parametrize(
    ("file_name", "column", "threshold", "expected"),
    [
        ("gbsg_validation.csv", "event", 0.23, [1.017, 0.68, 0.3615, 0.22]),
        ("recurrence_competing.csv", "status", 0.2, [0.81, 0.71, 0.014]),
    ],
)
def test_published_figures(shared, file_name, column, threshold, expected):
    data = pd.read_csv(shared / "files" / file_name)
    outcome = cb.TimeToEvent(data["years"], data[column], horizon=5)
    diagnosis = cb.diagnose(outcome, data["risk_5y"])
    (net_benefit,) = cb.decision_curve(outcome, data["risk_5y"], threshold).net_benefit
    ratio, auc = diagnosis.observed_expected.value, diagnosis.auc.value
    actual = [ratio, auc, net_benefit, diagnosis.brier.score]
    assert actual[: len(expected)] == pytest.approx(expected, abs=0.02)
    assert diagnosis.rows == len(data)
    assert diagnosis.predicted == pytest.approx(data["risk_5y"].mean())


@pytest.mark.parametrize("is_weighted", [False, True])
def test_equal_risks_give_kaplan_meier_with_tied_times(rng, is_weighted):
    cohort = simulate_cohort(rng, 800)
    duration = np.ceil(cohort.duration * 12)
    weight = rng.integers(1, 4, 800) if is_weighted else None
    diagnosis = cb.diagnose(cb.TimeToEvent(duration, cohort.event, 12), [0.4] * 800, weight)
    survival = KaplanMeierFitter().fit(duration, cohort.event, weights=weight).predict(12)
    assert diagnosis.observed == pytest.approx(1 - survival, abs=1e-9)


def test_equal_risks_give_greenwood_variance(rng):
    cohort = simulate_cohort(rng, 800)
    diagnosis = cb.diagnose(cohort.outcome, [0.4] * 800)
    curve = SurvfuncRight(cohort.duration, cohort.event)
    variance = diagnosis.observed * (1 - diagnosis.observed) / diagnosis.effective_rows
    assert variance == pytest.approx(curve.surv_prob_se[curve.surv_times <= 1][-1] ** 2, rel=0.01)


@pytest.mark.parametrize(("has_equal_risks", "tolerance"), [(True, 1e-9), (False, 0.005)])
def test_observed_risk_matches_aalen_johansen(rng, has_equal_risks, tolerance):
    cohort = simulate_cohort(rng, 3000, "competing")
    curve = AalenJohansenFitter(calculate_variance=False).fit(cohort.duration, cohort.event, 1)
    diagnosis = cb.diagnose(cohort.outcome, [0.3] * 3000 if has_equal_risks else cohort.risk)
    assert diagnosis.observed == pytest.approx(curve.predict(1), abs=tolerance)


def test_complete_follow_up_equals_binary_labels(rng):
    cohort = simulate_cohort(rng, 500, "competing", is_censored=False)
    y = (cohort.event == 1) & (cohort.duration <= 1)
    actual, expected = (cb.diagnose(x, cohort.risk).to_dict() for x in (cohort.outcome, y))
    differing_keys = {key for key in expected if actual[key] != expected[key]}
    assert differing_keys == {"verdict", "follow_up", "concordance", "sha256"}


def test_counts_equal_repeated_rows_in_any_order(rng):
    cohort = simulate_cohort(rng, 600, "competing", 0.7)
    counts = rng.integers(4, size=600)
    rows = rng.permutation(np.arange(600).repeat(counts))
    actual = cb.diagnose(cohort.outcome, cohort.risk, counts=counts)
    expected = cb.diagnose(cohort.outcome[rows], cohort.risk[rows])
    assert actual.follow_up == expected.follow_up
    for name in ("observed_expected", "slope", "auc", "concordance"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=1e-6)


@pytest.mark.parametrize("dependence", DEPENDENCE.values())
@pytest.mark.parametrize("design", ["proportional", "fixed timing", "competing"])
def test_estimates_are_unbiased_if_censoring_depends_on_risk(design, dependence):
    complete, censored = (
        cb.diagnose(cohort.outcome, cohort.risk)
        for is_censored in (False, True)
        for cohort in [
            simulate_cohort(np.random.default_rng(0), 40_000, design, dependence, is_censored)
        ]
    )
    assert censored.follow_up.censored == pytest.approx(0.45 * censored.rows, abs=2)
    assert censored.predicted == pytest.approx(complete.predicted)
    assert censored.observed == pytest.approx(complete.observed, rel=0.02)
    assert censored.brier.score == pytest.approx(complete.brier.score, abs=0.005)
    for name in ("auc", "concordance"):
        assert getattr(censored, name).value == pytest.approx(getattr(complete, name)[0], abs=0.01)


@pytest.mark.parametrize(("copy_count", "dependence"), [(1, 0.7), (3, 0.0)])
def test_ratio_interval_has_the_width_of_its_sampling_error(rng, copy_count, dependence):
    rows, ratios = np.arange(400).repeat(copy_count), []
    for _ in range(100):
        cohort = simulate_cohort(rng, 400, dependence=dependence)
        result = cb.backtest(
            cohort.outcome[rows], cohort.risk[rows], 1, groups=rows if copy_count > 1 else None
        ).total
        ratios.append(np.divide([result.observed, *result.interval], result.predicted))
    value, low, high = np.transpose(ratios)
    assert np.mean((low < 1) & (high > 1)) >= 0.9
    assert np.mean(high - low) / 3.92 == pytest.approx(value.std(), rel=0.2)


def test_segments_with_different_censoring_and_timing_are_calibrated():
    outcome, risk, centre = simulate_centres(np.random.default_rng(1))
    assert cb.diagnose(outcome, risk).observed_expected.excludes(1)  # the centre is informative
    diagnosis = cb.diagnose(outcome, risk, by=centre)
    assert diagnosis.status == "fine"
    assert diagnosis.observed_expected.value == pytest.approx(1, abs=0.02)
    backtest = cb.backtest(outcome, risk, centre)
    for segment in diagnosis.segments:
        rows = centre == segment.name
        expected = cb.diagnose(outcome[rows], risk[rows]).observed
        (grade,) = (grade for grade in backtest.grades if grade.name == segment.name)
        assert [segment.observed, grade.observed] == pytest.approx([expected] * 2)
        assert grade.follow_up == segment.follow_up
    assert cb.audit(outcome, risk, {"centre": centre}).segments == ()
    calibrated = cb.PerGroup().fit(risk, outcome, groups=centre).transform(risk, centre)
    assert np.bincount(centre, calibrated) == pytest.approx(np.bincount(centre, risk), rel=0.04)


def test_young_vintages_are_not_miscalibrated(rng):
    outcome, risk, age = simulate_vintages(rng)
    diagnosis = cb.diagnose(outcome, risk, by=age, bands=0)
    assert diagnosis.status == "fine"
    borrowed = [x.name for x in diagnosis.segments if x.follow_up.borrowed_timing]
    assert borrowed == list(range(1, 12))
    assert "11 segments (1; 2; 3 and 8 more) have too little follow-up" in diagnosis.verdict
    assert cb.audit(outcome, risk, {"age": age}).segments == ()


def test_audit_finds_a_young_vintage_that_is_miscalibrated(rng):
    outcome, risk, age = simulate_vintages(rng, 20_000)
    result = cb.audit(outcome, np.where(age < 10, risk / 2, risk), {"is_young": age < 10})
    assert result.segments[0].rule == "is_young is true"
    assert result.segments[0].observed_expected.low > 1.3
    assert "earlier events" in result.verdict


@pytest.mark.parametrize("name", sorted(CALIBRATOR_CLASSES))
def test_calibrator_matches_its_fit_to_complete_follow_up(name):
    complete, cohort = (
        simulate_cohort(np.random.default_rng(0), 10_000, "competing", 0.7, is_censored)
        for is_censored in (False, True)
    )
    scores = expit(1.5 * logit(cohort.risk))
    calibrator = CALIBRATOR_CLASSES[name]().fit(scores, cohort.outcome)
    calibrated = cb.load(calibrator.to_bytes()).transform(scores)
    expected = CALIBRATOR_CLASSES[name]().fit(scores, complete.outcome).transform(scores)
    for rows in (scores < np.median(scores), scores >= np.median(scores)):
        assert calibrated[rows].mean() == pytest.approx(expected[rows].mean(), abs=0.02)


def test_ranking_scores_may_decrease_with_the_risk(rng):
    cohort = simulate_cohort(rng, 5000, dependence=0.7)
    points = 600 - 50 * logit(cohort.risk)
    calibrated = cb.AutoCalibration(scale="score").fit(points, cohort.outcome).transform(points)
    assert np.abs(calibrated - cohort.risk).mean() < 0.03


def test_frozen_classifier_is_calibrated(rng):
    cohort = simulate_cohort(rng, 5000)
    features = logit(cohort.risk)[:, None]
    classifier = LogisticRegression().fit(features, cohort.event * (cohort.duration < 1))
    model = cb.CalibratedClassifier(FrozenEstimator(classifier)).fit(features, cohort.outcome)
    assert np.abs(model.predict_proba(features)[:, 1] - cohort.risk).mean() < 0.03
    with pytest.raises(InvalidParameterError, match="FrozenEstimator"):
        cb.CalibratedClassifier(classifier).fit(features, cohort.outcome)


def test_analyses_count_all_subjects(rng, tmp_path):
    cohort = simulate_cohort(rng, 1000, "competing")
    outcome, risk = cohort.outcome, cohort.risk
    diagnosis, curve = cb.diagnose(outcome, risk), cb.decision_curve(outcome, risk, [0.1, 0.3])
    comparison = cb.compare(risk, outcome, methods="platt", cv=StratifiedKFold(3))
    backtest = cb.backtest(outcome, risk, 4)
    for result in (diagnosis, curve, comparison, backtest):
        assert "Of 1,000 subjects" in result.verdict
        assert result.to_dict()["follow_up"]["censored"] == diagnosis.follow_up.censored
    assert sum(grade.rows for grade in backtest.grades) == diagnosis.rows == 1000
    assert sum(grade.events for grade in backtest.grades) == diagnosis.events
    assert curve.treated == pytest.approx([np.mean(risk >= 0.1), np.mean(risk >= 0.3)])
    assert cb.metrics.brier_score(outcome, risk) == pytest.approx(diagnosis.brier.score)
    assert not diagnosis.weighted
    diagnosis.to_html(tmp_path / "report.html", comparison, include=[curve, backtest])
    page = (tmp_path / "report.html").read_text()
    for title in ("Censored", "At risk at 1", "Observed risk", "Time-dependent AUC", "Uno"):
        assert title in page


def test_comparison_of_models_does_not_depend_on_their_order(rng):
    cohort = simulate_cohort(rng, 1000, dependence=0.7)
    models = {"good": cohort.risk, "noisy": expit(logit(cohort.risk) + rng.normal(0, 2, 1000))}
    orders = models, dict(reversed(models.items()))
    forward, backward = (cb.diagnose(cohort.outcome, p).differences[0] for p in orders)
    assert forward.brier.value == pytest.approx(-backward.brier.value)
    forward, backward = (cb.decision_curve(cohort.outcome, p, 0.3) for p in orders)
    assert forward.net_benefit == pytest.approx(backward.net_benefit[::-1])


def test_censored_subject_does_not_contradict_a_risk_of_one(rng):
    cohort = simulate_cohort(rng, 500)
    is_certain = (cohort.risk > 0.7) & (cohort.duration < 1)
    diagnosis = cb.diagnose(cohort.outcome, np.where(is_certain, 1, cohort.risk))
    assert not diagnosis.impossible
    assert diagnosis.events == np.sum(cohort.event * (cohort.duration <= 1))


def test_sample_without_events_has_the_information_of_its_follow_up(rng):
    outcome = cb.TimeToEvent(rng.uniform(0, 2, 1000), np.zeros(1000), 1)
    diagnosis = cb.diagnose(outcome, np.full(1000, 0.001))
    assert (diagnosis.observed, diagnosis.concordance) == (0, None)
    assert diagnosis.effective_rows == pytest.approx(750, rel=0.05)


@pytest.mark.parametrize("last_event", [0, 1])
@pytest.mark.parametrize("horizon", [1.99, 3])
def test_horizon_with_too_little_follow_up_raises(rng, horizon, last_event):
    duration, event = np.append(rng.uniform(0, 2, 499), 2), rng.integers(2, size=500)
    event[-1] = last_event
    with pytest.raises(InvalidInputError, match=r"too little follow-up .* at most 1\.[89]"):
        cb.diagnose(cb.TimeToEvent(duration, event, horizon), np.full(500, 0.5))


def test_horizon_after_every_subject_has_an_event_is_accepted():
    outcome = cb.TimeToEvent([1, *range(2, 22)], [0, *[1, 2] * 10], horizon=60)
    assert cb.diagnose(outcome, [0.5] * 21).observed == pytest.approx(0.5)


@pytest.mark.parametrize("design", ["proportional", "rare"])
def test_survival_probability_raises(rng, design):
    cohort = simulate_cohort(rng, 700, design)
    with pytest.raises(AmbiguousInputError, match="survival probability"):
        cb.diagnose(cohort.outcome, 1 - cohort.risk)
    with pytest.raises(AmbiguousInputError, match="survival probability"):
        cb.AutoCalibration().fit(1 - cohort.risk, cohort.outcome)
    assert cb.diagnose(cohort.outcome, 1 - cohort.risk, pos_label=1).status == "off"
