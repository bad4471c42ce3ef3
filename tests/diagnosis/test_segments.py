"""Tests of segment ordering, numeric banding and the pooled observed/expected ratio."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy.special import expit
from statsmodels.stats.meta_analysis import combine_effects

import calibrant as cb
from calibrant.exceptions import AmbiguousInputError


def diagnose_by(by, **options):
    rng = np.random.default_rng(0)
    p = rng.uniform(0.1, 0.9, len(by))
    return cb.diagnose(rng.random(len(by)) < p, p, by=by, **options)


def get_segment_names(diagnosis):
    return [segment.name for segment in diagnosis.segments]


@pytest.mark.parametrize(
    "order",
    [
        [1, 2, 10, None],
        ["1", "2", "10"],
        ["Jan", "Feb", "Sept", "December"],
        ["Monday", "Tue", "Sun"],
        ["Nov 2023", "Jan 2024", "Feb 2024"],
        ["11/2023", "01/2024", "02/2024"],
        ["Q4 2023", "Q1 2024", "Q2 2024"],
        ["2023Q4", "2024Q1", "2024Q2"],
        ["2023-12", "2024-01", "2024-02"],
        ["2023-12-31", "2024-01-01", "2024-02-01"],
        ["06 Nov 2023", "01 Jan 2024", "13 Feb 2024"],
        ["31/12/2023", "01/02/2024", "02/03/2024"],
        ["($5.00)", "$950.00", "$1,200.00"],
        ["AAA", "AA+", "AA", "A-", "BBB", "B", "CCC"],
        ["Aaa", "Aa1", "Aa2", "Baa3", "B1"],
        ["A1", "A2", "B1", "G5"],
        ["under 18", "18-25", "26-100", "101+"],
        ["(-inf, -1.5]", "(-1.5, 0.0]", "(0.0, 2.0]"],
        ["week 2", "week 9", "week 10"],
        ["AAA", "A", "BB", "NR"],
        ["$0-999", "$1,000-4,999", "$20,000+", "Unknown"],
        ["low", "medium", "high"],
    ],
    ids=str,
)
def test_segments_are_sorted_in_natural_order(order):
    diagnosis = diagnose_by(np.array(order[::-1] * 20, object))
    assert (get_segment_names(diagnosis), diagnosis.ordered) == (order, True)


@pytest.mark.parametrize("values", [["UK", "FR", "DE"], ["03/04/2024", "04/03/2024", "01/05/2024"]])
def test_segments_without_natural_order_are_not_marked_ordered(values):
    assert not diagnose_by(values * 20).ordered


def test_segments_follow_categorical_enum_and_date_order():
    order = ["prime", "near prime", "subprime"]
    values = order[::-1] * 20
    for by in (
        pd.Categorical(values, order, ordered=True),
        pl.Series(values, dtype=pl.Enum(order)),
    ):
        assert get_segment_names(diagnose_by(by)) == order
    days = [date(2024, 1, day) for day in (3, 1, 2)]
    assert get_segment_names(diagnose_by(days * 20)) == ["2024-01-01", "2024-01-02", "2024-01-03"]


@pytest.mark.parametrize("is_integer", [False, True])
def test_numeric_by_is_split_into_bands_named_by_their_edges(is_integer):
    age = np.random.default_rng(1).uniform(18, 90, 5000)
    age = np.append(age.round() if is_integer else age, [np.nan] * 50)
    diagnosis = diagnose_by(age)
    assert (diagnosis.banded, len(diagnosis.segments), get_segment_names(diagnosis)[-1]) == (
        True,
        6,
        None,
    )
    edges = [
        -np.inf,
        *(float(name.split()[0]) for name in get_segment_names(diagnosis)[1:5]),
        np.inf,
    ]
    assert [segment.rows for segment in diagnosis.segments[:5]] == np.histogram(age[:5000], edges)[
        0
    ].tolist()
    assert all(850 < segment.rows < 1150 for segment in diagnosis.segments[:5])
    assert len(diagnose_by(age, bands=3).segments) == 4


def test_frequent_minimum_value_gets_separate_band():
    debt = np.append(np.zeros(900), np.arange(1, 101) * 1.5)
    assert [segment.rows for segment in diagnose_by(debt).segments] == [900, 100]


@pytest.mark.parametrize(
    "codes",
    [
        np.arange(1, 31),
        np.arange(1990, 2020),
        [year * 100 + month for year in (2023, 2024) for month in range(1, 13)],
        [str(code) for code in range(100, 190, 3)],
        pd.Categorical(np.arange(100, 190, 3)),
    ],
)
def test_numeric_codes_are_not_banded(codes):
    assert len(diagnose_by(codes).segments) == len(codes)


def test_banding_can_be_disabled_or_combined_with_another_column():
    frame = pl.DataFrame(
        {"store": np.arange(300) % 30 * 7 + 100, "side": ["in", "out", "in"] * 100}
    )
    assert len(diagnose_by(frame["store"], bands=0).segments) == 30
    assert len(diagnose_by(frame).segments) == 10


def test_pooled_ratio_matches_statsmodels():
    rng = np.random.default_rng(0)
    site_ids = np.arange(12).repeat(np.arange(2000, 14_000, 1000))
    p = expit(rng.normal(-2.5, 0.7, len(site_ids)))
    diagnosis = cb.diagnose(
        rng.random(len(p)) < p * rng.lognormal(0, 0.1, 12)[site_ids], p, by=site_ids
    )
    log_ratios = np.log([segment.observed_expected for segment in diagnosis.segments])
    expected = combine_effects(
        log_ratios[:, 0], ((log_ratios[:, 2] - log_ratios[:, 1]) / 3.92) ** 2, "chi2"
    )
    assert diagnosis.pooled.observed_expected.value == pytest.approx(
        np.exp(expected.mean_effect_re), 0.01
    )
    assert diagnosis.pooled.tau == pytest.approx(np.sqrt(expected.tau2), rel=0.1)
    assert diagnosis.pooled.i_squared == pytest.approx(expected.i2, abs=0.03)
    assert "differs between the segments" in diagnosis.verdict


def test_pooled_ratio_is_unbiased_with_few_events_per_segment():
    diagnosis = cb.diagnose(
        np.random.default_rng(0).random(20_000) < 0.01, [0.01] * 20_000, by=np.arange(20_000) // 100
    )
    assert diagnosis.pooled.observed_expected.value == pytest.approx(
        diagnosis.observed_expected.value, 0.02
    )
    assert diagnosis.pooled.p_value > 0.05


def test_forest_plot_shows_segment_and_pooled_ratios():
    diagnosis = diagnose_by(["Mar", "Jan", "Feb"] * 200)
    ax = cb.plot.forest(diagnosis, Figure().subplots())
    marker_positions = [line.get_xdata()[0] for line in ax.lines if len(line.get_xdata()) == 1]
    ratios = [result.observed_expected.value for result in (*diagnosis.segments, diagnosis.pooled)]
    assert marker_positions[:4] == pytest.approx(ratios)


def test_numeric_ids_with_many_rows_are_not_banded():
    sparse_ids = np.random.default_rng(0).choice(np.arange(100, 999), 30, replace=False).repeat(40)
    consecutive_ids = np.arange(37, 67).repeat(40)
    assert not diagnose_by(sparse_ids).banded
    assert not diagnose_by(consecutive_ids, groups=consecutive_ids).banded
    assert diagnose_by(consecutive_ids).banded
    assert diagnose_by(500 * consecutive_ids, groups=np.arange(1200) // 2).banded


def test_pooled_interval_accounts_for_groups_shared_across_segments():
    rng, case_ids = np.random.default_rng(0), np.tile(np.arange(2000), 6)
    y, month = rng.random(2000) < 0.2, np.arange(6).repeat(2000)
    diagnosis = cb.diagnose(y[case_ids], [0.2] * 12_000, by=month, groups=case_ids)
    assert diagnosis.pooled.observed_expected == pytest.approx(
        diagnosis.observed_expected, rel=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("segment_size", [60, 250])
def test_type_i_error_is_controlled_in_small_downsampled_segments(segment_size):
    rng, rejection_count = np.random.default_rng(0), 0
    for _ in range(40):
        p = expit(rng.normal(-4, 1, 24 * segment_size))
        y = rng.random(len(p)) < p
        weight = np.where(y, 1, 20 * (rng.random(len(p)) < 1 / 20))
        diagnosis = cb.diagnose(y, p, weight, by=np.arange(len(p)) // segment_size)
        rejection_count += any(segment.detected for segment in diagnosis.segments)
    assert rejection_count <= 4


@pytest.mark.parametrize("argument", ["by", "groups", "sample_weight"])
def test_diagnose_rejects_series_with_permuted_index(argument):
    frame = pd.DataFrame({"y": [0, 1] * 10, "p": 0.5, "side": np.arange(1, 21)})
    with pytest.raises(AmbiguousInputError, match=rf"{argument}\.index is a permutation"):
        cb.diagnose(frame.y, frame.p, **{argument: frame.side[::-1]})
    assert cb.diagnose(frame.y[::-1], frame.p, **{argument: frame.side[::-1]}).rows == 20


def simulate_segments(values, logit_error, seed, row_count=20_000):
    """Return (y, p, by), where the true logit is that of `p` plus ``logit_error(by, logit)``."""
    rng = np.random.default_rng(seed)
    by, z = rng.choice(values, row_count), rng.normal(-1, 1, row_count)
    return rng.random(row_count) < expit(z + logit_error(by, z)), expit(z), by


def get_off_names(diagnosis):
    return [segment.name for segment in diagnosis.segments if segment.status == "off"]


STORES = np.delete(np.arange(1, 42), 7)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "logit_error",
    [lambda by, z: np.log(2) * (by == 17), lambda by, z: -0.8 * (z + 1) * (by == 17)],
    ids=["intercept", "slope"],
)
def test_bands_do_not_hide_one_miscalibrated_value(seed, logit_error):
    y, p, stores = simulate_segments(STORES, logit_error, seed)
    diagnosis = cb.diagnose(y, p, by=stores)
    assert diagnosis.banded and diagnosis.status == "partly off"
    (store,) = (segment for segment in diagnosis.segments if segment.overlapping)
    assert (store.name, store.status, store.rows) == (17, "off", np.count_nonzero(stores == 17))
    assert "Single values that are off: 17." in diagnosis.verdict
    assert diagnosis.pooled == cb.diagnose(y, p, by=stores, bands=5).pooled


def test_hidden_value_is_found_with_counts_and_crossed_columns():
    stores, sides = np.repeat(STORES, 2), ["in", "out"] * 40
    rates = np.where((stores == 17) & (np.array(sides) == "in"), 0.33, 0.2)
    by = pl.DataFrame({"store": stores, "side": sides})
    diagnosis = cb.diagnose(rates, [0.2] * 80, by=by, counts=[400] * 80)
    assert get_off_names(diagnosis) == [(17, "in")]


@pytest.mark.parametrize("dtype", [int, "datetime64[D]"])
def test_single_values_do_not_hide_a_trend(dtype):
    y, p, offsets = simulate_segments(np.arange(200), lambda by, z: (by - 100) / 200, 0, 6000)
    diagnosis = cb.diagnose(y, p, by=offsets.astype(dtype))
    assert not diagnosis.banded and diagnosis.status == "partly off"
    first_name, *_, last_name = get_off_names(diagnosis)
    assert {first_name.split()[0], last_name.split()[0]} & {"under", "before"}
    assert "Ranges of values that are off" in diagnosis.verdict


def test_overall_error_adds_no_overlapping_segments():
    y, p, stores = simulate_segments(STORES, lambda by, z: 0.5, 0)
    assert len(cb.diagnose(y, p, by=stores).segments) == 5


@pytest.mark.slow
@pytest.mark.parametrize("values", [STORES, np.arange(1, 16)], ids=["banded", "unbanded"])
def test_type_i_error_is_controlled_across_both_partitions(values):
    samples = (simulate_segments(values, lambda by, z: 0, seed, 4000) for seed in range(100))
    assert sum(bool(get_off_names(cb.diagnose(y, p, by=by))) for y, p, by in samples) <= 8


def test_formatted_numbers_and_dates_are_banded_like_typed_ones():
    numbers = np.random.default_rng(0).integers(0, 5000, 600)
    days = numbers.astype("datetime64[D]")
    for typed, texts, bands in [
        (numbers, [f"${number:,.2f}" for number in numbers], None),
        (days, [day.strftime("%d %b %Y") for day in days.tolist()], 3),
    ]:
        expected = diagnose_by(typed, bands=bands)
        assert expected.banded
        assert get_segment_names(diagnose_by(texts, bands=bands)) == get_segment_names(expected)
