import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import calibrant as cb
from calibrant import runtime
from calibrant.exceptions import AmbiguousInputError
from calibrant.metrics import log_loss


def make_frame(row_count=2000, seed=0):
    """Only y, rival and income depend on p."""
    rng = np.random.default_rng(seed)
    z, shop = rng.normal(0, 1.5, row_count), rng.choice(["a", "b", "c"], row_count)
    return pd.DataFrame(
        {
            "p": expit(z),
            "y": (rng.random(row_count) < expit(z + (shop == "a"))).astype(int),
            "rival": expit(z + rng.normal(size=row_count)),
            "income": z + rng.normal(size=row_count),
            "shop": shop,
            "weight": rng.integers(1, 5, row_count),
            "week": rng.integers(1, 9, row_count),
        }
    )


def shuffle_rows(data, seed=0):
    return data.sample(frac=1, random_state=seed)


FRAME = make_frame()
P, Y = FRAME.p, FRAME.y


def fit_per_group():
    return cb.PerGroup(cb.PlattScaling()).fit(P, Y, groups=FRAME.shop)


def fit_by_features():
    return cb.Multicalibration().fit(P, Y, features=FRAME[["shop", "income"]])


def update_online(**arguments):
    calibrator = cb.OnlineCalibration().fit(P, Y, time=0)
    return calibrator.partial_fit(P, **({"y": Y, "time": FRAME.week} | arguments))


def fit_classifier(**arguments):
    model = cb.CalibratedClassifier(LogisticRegression())
    return model.fit(**({"X": FRAME[["p"]], "y": Y} | arguments))


CALLS = {
    "fit-y": ("y", lambda data: cb.PlattScaling().fit(P, data)),
    "fit-zero-weight": ("y", lambda data: cb.PlattScaling().fit(P, data, np.arange(2000) % 5)),
    "fit-weight": ("weight", lambda data: cb.PlattScaling().fit(P, Y, data)),
    "fit-counts": ("weight", lambda data: cb.PlattScaling().fit(P, Y.values, counts=data)),
    "fit-groups": ("shop", lambda data: cb.PerGroup().fit(P, Y, groups=data)),
    "fit-dict": ("shop", lambda data: cb.Multicalibration().fit(P, Y, features={"shop": data})),
    "multilabel": (["y"], lambda data: cb.PerLabel().fit(FRAME[["p"]], data)),
    "multilabel-weight": ("weight", lambda data: cb.PerLabel().fit(FRAME[["p"]], Y, data)),
    "transform-groups": ("shop", lambda data: fit_per_group().transform(P, data)),
    "predict-groups": ("shop", lambda data: fit_per_group().predict(P, data)),
    "transform-features": (
        ["shop", "income"],
        lambda data: fit_by_features().transform(P, features=data),
    ),
    "runtime": ("shop", lambda data: runtime.load(fit_per_group().to_bytes()).transform(P, data)),
    "inverse": ("shop", lambda data: fit_per_group().inverse_transform(P / 2 + 0.2, data)),
    "with-mean": ("weight", lambda data: cb.PlattScaling().fit(P, Y).with_mean(0.3, P, data)),
    "update-y": ("y", lambda data: update_online(y=data)),
    "update-time": ("week", lambda data: update_online(time=data)),
    "classifier-X": (["p"], lambda data: fit_classifier(X=data)),
    "classifier-weight": ("weight", lambda data: fit_classifier(sample_weight=data)),
    "classifier-groups": ("week", lambda data: fit_classifier(groups=data)),
    "metric": ("y", lambda data: log_loss(data, P)),
    "arrays": ("shop", lambda data: cb.diagnose(Y.values, P.values, FRAME.weight, by=data)),
    "rivals": ("rival", lambda data: cb.diagnose(Y, {"old": P, "new": data})),
    "rivals-array-y": ("rival", lambda data: cb.decision_curve(Y.values, {"old": P, "new": data})),
    "plot": ("rival", lambda data: cb.plot.before_after(Y.values, P, data, Figure().subplots())),
    "grades": ("shop", lambda data: cb.backtest(Y, P, data)),
    "audit": (["shop"], lambda data: cb.audit(Y, P, data)),
    "compare": ("shop", lambda data: cb.compare(P, Y, by=data, methods="platt")),
    "pending-labels": (
        "weight",
        lambda data: cb.monitor(Y.where(FRAME.week < 8), P, FRAME.week, counts=data),
    ),
}


@pytest.mark.parametrize(("column", "call"), CALLS.values(), ids=CALLS)
def test_permuted_argument_is_rejected_and_advice_works(column, call):
    data = shuffle_rows(FRAME[column])
    with pytest.raises(AmbiguousInputError, match="is a permutation of") as error:
        call(data)
    assert re.search(r"\.loc\[.+\.index\] .*\.set_axis\(.+\.index\)", str(error.value))
    call(data.loc[FRAME.index])
    call(data.set_axis(FRAME.index))


def test_permutation_is_rejected_whichever_argument_has_default_index():
    shuffled = shuffle_rows(FRAME)
    with pytest.raises(AmbiguousInputError, match=r"y\.loc\[scores\.index\]"):
        cb.PlattScaling().fit(shuffled.p, Y)
    with pytest.raises(AmbiguousInputError, match=r"groups\.loc\[scores\.index\]"):
        fit_per_group().transform(shuffled.p, FRAME.shop)
    with pytest.raises(AmbiguousInputError, match=r"y\.index"):  # too few rows for any evidence
        log_loss(shuffle_rows(Y[:8], 1), shuffle_rows(P[:8], 2))


def test_permuted_multiclass_labels_are_rejected():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 3, (3000, 40))
    y = pd.Series((z + rng.gumbel(size=z.shape)).argmax(axis=1))
    with pytest.raises(AmbiguousInputError, match="permutation"):
        log_loss(shuffle_rows(y), pd.DataFrame(softmax(z, axis=1)))


@pytest.mark.parametrize(
    "frame",
    [
        shuffle_rows(FRAME),
        FRAME.sort_values("rival"),
        FRAME[::-1],
        train_test_split(FRAME, random_state=0)[0],
        pd.concat([FRAME[:1000], FRAME[:1000]]),
        FRAME.set_index(["shop", "rival"]),
    ],
    ids=["shuffled", "sorted", "reversed", "split", "duplicates", "multiindex"],
)
def test_default_index_with_reordered_frame_is_matched_by_position(frame):
    p = pd.Series(frame.p.to_numpy())
    features = frame.reset_index(allow_duplicates=True)[["shop", "income"]].set_axis(frame.index)
    calibrator = cb.Multicalibration().fit(p, frame.y, frame.weight, features=features)
    assert_array_equal(
        calibrator.transform(p, features=features),
        calibrator.transform(p.to_numpy(), features=features),
    )


def test_small_shuffled_samples_with_default_index_are_accepted():
    for seed in range(200):
        frame = shuffle_rows(make_frame(30, seed), seed)
        assert log_loss(frame.y, pd.Series(frame.p.to_numpy())) == log_loss(frame.y, frame.p)


def test_permutation_of_equal_values_is_accepted():
    weights = shuffle_rows(pd.Series(2.0, FRAME.index))
    assert log_loss(Y, P, weights) == log_loss(Y, P)


def test_two_sorted_arguments_are_rejected():
    with pytest.raises(AmbiguousInputError, match="permutation"):
        fit_by_features().transform(
            P.sort_values(), features=FRAME[["shop", "income"]].sort_values("income")
        )


@pytest.mark.parametrize("row_count", [300, 200_000])
def test_trend_shared_with_sorted_scores_does_not_confirm_position(row_count):
    frame = make_frame(row_count).sort_values("shop", ignore_index=True)
    ranked = frame.sort_values("p")
    with pytest.raises(AmbiguousInputError, match="permutation"):
        cb.diagnose(ranked.y, ranked.p, by=frame.shop)


def test_sorted_scores_with_default_index_need_outcomes_or_an_array():
    frame = FRAME.sort_values("p")
    p, features = pd.Series(frame.p.to_numpy()), frame[["shop", "income"]]
    calibrator = cb.Multicalibration().fit(p, frame.y, features=features)
    with pytest.raises(AmbiguousInputError, match="set_axis"):
        calibrator.transform(p, features=features)
    assert_array_equal(
        calibrator.transform(p, features=features.set_axis(p.index)),
        calibrator.transform(p.to_numpy(), features=features),
    )
