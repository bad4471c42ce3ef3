"""Each error's advice, followed literally, gives a call that succeeds."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy.special import expit, logit
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from support import make_binary_data, make_multiclass_data

import calibrant as cb
import calibrant.torch as ct
from calibrant.exceptions import (
    AmbiguousInputError,
    ExportError,
    InvalidInputError,
    InvalidParameterError,
    NotApplicableError,
    RowError,
    SavedFileError,
    ScaleMismatchError,
)

N = 600
P, Y = make_binary_data(N)
PK, YK = make_multiclass_data(N, 4)
Z, YT = torch.tensor(np.log(PK)), torch.tensor(YK)
ROW = np.arange(N)
POINTS = 600 + 20 * logit(P)
SEGMENT = np.where(ROW % 2, "a", "b")
COUNTS = 1 + ROW % 2
IS_LABELED = ROW % 3 == 0  # the marker of unlabeled rows is then the most frequent label
PAIR = np.column_stack([1 - P, P])
TAG_P = expit(np.random.default_rng(0).normal(0, 2, (N, 3)))
TAGS = (np.random.default_rng(1).random((N, 3)) < TAG_P).astype(int)
FRAME = pd.DataFrame({"p": P, "y": Y, "segment": SEGMENT, "day": ROW // 100})
FEATURES = pd.DataFrame({"x": ROW % 7})


def fit_platt(scores=P, y=Y, **options):
    return cb.PlattScaling(**options).fit(scores, y)


def fit_segments():
    return cb.PerGroup(cb.PlattScaling()).fit(P, Y, groups=SEGMENT)


def fit_features():
    return cb.Multicalibration().fit(P, Y, features=FEATURES)


def fit_first_class_positive():
    return fit_platt(PAIR[:, ::-1], classes=[1, 0])


def fit_without_last_class():
    return cb.VectorScaling(classes=range(4)).fit(PK[YK < 3], YK[YK < 3])


def fit_constant_tag():
    return cb.PerLabel(cb.PlattScaling()).fit(TAG_P, TAGS * [1, 1, 0])


def summarize(frame=FRAME, **options):
    return cb.summarize(frame, "p", "y", **options)


def compute_ece(logits, labels, **options):
    metric = ct.CalibrationError(**options)
    metric.update(logits, labels)
    return metric.compute()


def load_scaler(scaler):
    scaler.load_state_dict(ct.TemperatureScaler().fit(Z, YT).state_dict())


def create_axes():
    return Figure().subplots()


class RoundedPlatt(cb.PlattScaling):
    def transform(self, scores):
        return super().transform(scores).round(2)


# Each case has the error class, a part of its advice, a call, its invalid argument, and the
# argument that the advice gives.
CASES = [
    # decisions
    (InvalidParameterError, "such as 0.05", lambda a: cb.abstention(Y, P, a), 5, 0.05),
    (InvalidParameterError, "such as 0.95", lambda a: cb.abstention(Y, P, confidence=a), 95, 0.95),
    (
        InvalidInputError,
        "use counts=",
        lambda a: cb.abstention(Y, P, **{a: COUNTS}),
        "sample_weight",
        "counts",
    ),
    (
        InvalidInputError,
        "one randomly sampled row per group",
        lambda a: cb.abstention(Y[a], P[a], groups=ROW[a] // 2),
        ROW,
        ROW[::2],
    ),
    (
        InvalidInputError,
        "label × count is an integer",
        lambda a: cb.abstention(P.round(1), P, counts=np.full(N, a)),
        1,
        10,
    ),
    (
        InvalidInputError,
        "pass ids of clusters",
        lambda a: cb.backtest(Y, P, groups=a),
        ROW * 0,
        ROW // 2,
    ),
    (
        InvalidInputError,
        "probability of one class",
        lambda a: cb.decision_curve(*a),
        (YK, PK),
        (YK == 0, PK[:, 0]),
    ),
    (
        InvalidInputError,
        "a name and probabilities",
        lambda a: cb.decision_curve(Y, a),
        {},
        {"a": P},
    ),
    (InvalidParameterError, "such as 0.05", lambda a: cb.decision_curve(Y, P, a), 5, 0.05),
    (
        InvalidParameterError,
        "None for the default",
        lambda a: cb.decision_curve(Y, P, a),
        "auto",
        None,
    ),
    (InvalidParameterError, "a list of 1 to", lambda a: cb.decision_curve(Y, P, a), [], [0.1]),
    (InvalidParameterError, "such as 10", lambda a: cb.backtest(Y, P, a), None, 10),
    (InvalidParameterError, "such as 10", lambda a: cb.backtest(Y, P, a), "auto", 10),
    (
        InvalidParameterError,
        "such as 0.05 for 5%",
        lambda a: cb.backtest(Y, P, a),
        [5, 10],
        [0.05, 0.1],
    ),
    (
        InvalidParameterError,
        "original scores",
        lambda a: cb.backtest(Y, P, [590, 610], scores=a),
        None,
        POINTS,
    ),
    (
        InvalidParameterError,
        "omit scores=",
        lambda a: cb.backtest(summarize(), scores=a),
        POINTS,
        None,
    ),
    (
        RowError,
        "impute it",
        lambda a: cb.backtest(Y, P, scores=np.where(ROW, POINTS, a)),
        np.nan,
        600,
    ),
    (
        AmbiguousInputError,
        "as strings",
        lambda a: cb.backtest([0, 1], [0.1, 0.2], a),
        [0.3, 0.5],
        ["0.3", "0.5"],
    ),
    (
        AmbiguousInputError,
        "an outer edge",
        lambda a: cb.backtest([0, 1], [0.1, 0.2], a),
        [0.3, 0.5],
        [0, 0.3, 0.5],
    ),
    # labels
    *[
        (
            RowError,
            f"{code} is a common missing-value code, like torch's ignore_index.* weight of 0",
            lambda a, p=p, y=y, code=code, options=options: cb.TemperatureScaling(**options).fit(
                p, np.where(IS_LABELED, y, code), a
            ),
            None,
            IS_LABELED,
        )
        for code in (-100, 255)
        for p, y, options in [
            (P, Y, {}),
            (PAIR, Y, {}),
            (PK, YK, {}),
            (PK, YK, {"classes": range(4)}),
        ]
    ],
    (
        RowError,
        "255 is a common .* drop such rows",
        lambda a: fit_platt(P[a], np.where(IS_LABELED, Y, 255)[a], pos_label=1),
        ROW,
        IS_LABELED,
    ),
    (
        RowError,
        "-100 is a common .* drop such rows",
        lambda a: cb.metrics.log_loss(np.where(YK > 1, -100, YK)[a], PK[a]),
        ROW,
        YK < 2,
    ),
    (
        RowError,
        "50 is one of 5 labels.* correct the labels",
        lambda a: fit_platt(PK, a),
        np.where(IS_LABELED, YK, 50),
        YK,
    ),
    (
        RowError,
        "-100 is a common .* weight of 0",
        lambda a: cb.PerLabel().fit(TAG_P, np.where(IS_LABELED[:, None], TAGS, -100), a),
        None,
        IS_LABELED,
    ),
    (
        RowError,
        "correct classes=",
        lambda a: fit_platt(PK, YK, classes=a),
        [1, 2, 3, 4],
        [0, 1, 2, 3],
    ),
    (
        RowError,
        r"fit PerLabel\(calibrator\)",
        lambda a: a.fit(logit(TAG_P), TAGS),
        cb.PlattScaling(),
        cb.PerLabel(cb.PlattScaling()),
    ),
    (
        RowError,
        r"fit PerLabel\(calibrator\)",
        lambda a: a.fit(TAG_P, TAGS),
        cb.PlattScaling(),
        cb.PerLabel(cb.PlattScaling()),
    ),
    (
        RowError,
        "evaluate one column at a time",
        lambda a: cb.diagnose(TAGS[:, a], TAG_P[:, a]),
        slice(None),
        0,
    ),
    (
        InvalidInputError,
        r"shape \(6, 100, 4\); .* flatten",
        lambda a: fit_platt(PK.reshape(a), YK),
        (6, 100, 4),
        (N, 4),
    ),
    # estimators and methods
    (InvalidParameterError, "such as 0.05", lambda a: fit_platt().with_prior(a), "high", 0.05),
    (InvalidParameterError, "such as 0.05", lambda a: fit_platt().with_prior(a), None, 0.05),
    (InvalidParameterError, "such as 0.05", lambda a: fit_platt().with_prior(a), 5, 0.05),
    (
        InvalidParameterError,
        "a proportion for each class",
        lambda a: fit_platt().with_prior(a),
        [[1], [2, 3]],
        [0.4, 0.6],
    ),
    (
        InvalidParameterError,
        "proportions from 0 to 1",
        lambda a: fit_platt().with_prior(a),
        {0: "low", 1: "high"},
        {0: 0.1, 1: 0.9},
    ),
    (
        InvalidParameterError,
        "4 proportions",
        lambda a: fit_platt(PK, YK).with_prior(a),
        0.5,
        [0.25] * 4,
    ),
    (
        InvalidParameterError,
        "keys 0, 1",
        lambda a: fit_platt().with_prior(a),
        {1: 0.1},
        {0: 0.9, 1: 0.1},
    ),
    (
        InvalidParameterError,
        "sum to 1",
        lambda a: fit_platt().with_prior(a),
        [0.1, 0.1],
        [0.5, 0.5],
    ),
    (
        InvalidParameterError,
        "for at least two",
        lambda a: fit_platt(PK, YK).with_prior(a),
        [1, 0, 0, 0],
        [0.9, 0.1, 0, 0],
    ),
    (
        InvalidParameterError,
        "pass 0 in prior",
        lambda a: fit_without_last_class().with_prior(a),
        [0.25] * 4,
        [0.5, 0.25, 0.25, 0],
    ),
    (
        InvalidParameterError,
        "pass 0 in prior",
        lambda a: fit_constant_tag().with_prior([0.3, 0.3, a]),
        0.3,
        0,
    ),
    (
        InvalidInputError,
        "values for both classes",
        lambda a: fit_first_class_positive().with_prior(a),
        0.1,
        [0.9, 0.1],
    ),
    (InvalidParameterError, "such as 0.03", lambda a: fit_platt().with_mean(a, P), "high", 0.03),
    (
        InvalidParameterError,
        "such as the default",
        lambda a: a.fit(P, P > 0.5).with_mean(0.03, P),
        cb.IsotonicCalibration(),
        cb.AutoCalibration(),
    ),
    (
        InvalidParameterError,
        "fit a binary calibrator",
        lambda a: fit_platt(*a).inverse_transform(0.5),
        (PK, YK),
        (PK[:, 0], YK == 0),
    ),
    (
        InvalidParameterError,
        "such as 0.05",
        lambda a: fit_platt().inverse_transform(a),
        "high",
        0.05,
    ),
    (InvalidParameterError, "such as 0.05", lambda a: fit_platt().inverse_transform(a), 5, 0.05),
    (
        InvalidParameterError,
        "of the positive class",
        lambda a: fit_platt().inverse_transform(a),
        [[0.4, 0.6]],
        [0.6],
    ),
    (
        InvalidParameterError,
        "such as the default",
        lambda a: a.fit(P, np.abs(P - 0.5) > 0.2).inverse_transform(0.6),
        cb.HistogramBinning(),
        cb.PlattScaling(),
    ),
    (
        InvalidInputError,
        "as groups=",
        lambda a: fit_segments().inverse_transform(0.5, a),
        None,
        "a",
    ),
    (InvalidParameterError, "omit groups", lambda a: fit_platt().transform(P, a), SEGMENT, None),
    (
        InvalidParameterError,
        "omit features",
        lambda a: fit_platt().transform(P, features=a),
        FEATURES,
        None,
    ),
    (InvalidInputError, "as groups=", lambda a: cb.PerGroup().fit(P, Y, groups=a), None, SEGMENT),
    (
        InvalidParameterError,
        r"such as PlattScaling\(\)",
        lambda a: cb.PerLabel(a).fit(TAG_P, TAGS),
        cb.PerGroup(),
        cb.PlattScaling(),
    ),
    (
        InvalidParameterError,
        "must be 'auto'",
        lambda a: cb.VectorScaling(a).fit(PK, YK),
        -1,
        "auto",
    ),
    (
        NotApplicableError,
        "pass scale='logit'",
        lambda a: cb.AutoCalibration(True, scale=a).fit(logit(P), Y),
        "score",
        "logit",
    ),
    (
        NotApplicableError,
        "pass scale='logit'",
        lambda a: cb.BetaCalibration(scale=a).fit(logit(P), Y),
        "auto",
        "logit",
    ),
    (
        NotApplicableError,
        "or 'percent'",
        lambda a: cb.HistogramBinning(scale=a).fit(100 * P, Y),
        "score",
        "percent",
    ),
    (
        NotApplicableError,
        "or 'percent'",
        lambda a: cb.InterceptShift(scale=a).fit(100 * P, Y),
        "score",
        "percent",
    ),
    (
        NotApplicableError,
        "use 'platt'",
        lambda a: a.fit(POINTS, Y),
        cb.InterceptShift(),
        cb.PlattScaling(),
    ),
    (
        NotApplicableError,
        "one class against the rest",
        lambda a: cb.Multicalibration().fit(*a, features=FEATURES),
        (PK, YK),
        (PK[:, 0], YK == 0),
    ),
    (
        InvalidInputError,
        "omit it",
        lambda a: cb.Multicalibration().fit(P, Y, features=FEATURES, groups=a),
        ROW * 0,
        None,
    ),
    (
        InvalidParameterError,
        "that with_prior was called on",
        lambda a: a(cb.VennAbers().fit(PK, YK)).predict_interval(PK),
        lambda c: c.with_prior([0.25] * 4),
        lambda c: c,
    ),
    (
        RowError,
        "out_of_bounds='clip'",
        lambda a: cb.IsotonicCalibration(a).fit(P, Y).predict([1.0]),
        "nan",
        "clip",
    ),
    (
        InvalidParameterError,
        "decision_function_shape='ovr'",
        lambda a: cb.CalibratedClassifier(SVC(decision_function_shape=a)).fit(PK, YK),
        "ovo",
        "ovr",
    ),
    (
        TypeError,
        "only sample_weight and counts",
        lambda a: cb.CalibratedClassifier(FrozenEstimator(LogisticRegression().fit(PK, YK))).fit(
            PK, YK, **{a: COUNTS}
        ),
        "weight",
        "counts",
    ),
    # metrics, diagnosis and comparison
    (
        RowError,
        "pass scale='logit'",
        lambda a: cb.metrics.brier_score(Y, logit(P), scale=a),
        "probability",
        "logit",
    ),
    (
        ScaleMismatchError,
        "pass scale='percent'",
        lambda a: cb.diagnose(Y, 100 * P, scale=a),
        "score",
        "percent",
    ),
    (InvalidInputError, "or omit it", lambda a: cb.diagnose(Y, P, groups=a), ROW * 0, None),
    (InvalidParameterError, "each model separately", lambda a: cb.diagnose(Y, a), {}, P),
    (
        InvalidParameterError,
        "tolerance=0.1",
        lambda a: cb.audit(Y, P, FEATURES, tolerance=a),
        10,
        0.1,
    ),
    (
        InvalidParameterError,
        "out_of_bounds='clip'",
        lambda a: cb.compare(P, Y, methods=[cb.IsotonicCalibration(a)]),
        "nan",
        "clip",
    ),
    (
        InvalidParameterError,
        "number of folds",
        lambda a: cb.compare(summarize(), cv=a, methods=["platt"]),
        [([0], [1])],
        3,
    ),
    (
        InvalidParameterError,
        "pass the same scale",
        lambda a: cb.compare(100 * P, Y, methods=[cb.PlattScaling(scale="percent")], scale=a),
        "score",
        "percent",
    ),
    (
        InvalidParameterError,
        r"diagnose\(y, p, by=",
        lambda a: cb.plot.forest(cb.diagnose(Y, P, by=a), create_axes()),
        None,
        SEGMENT,
    ),
    # exports
    (
        ExportError,
        "ONNX or torch",
        lambda a: a(fit_platt(PK, YK)),
        lambda c: c.to_sql("p"),
        lambda c: (c.to_onnx(), c.to_torch()),
    ),
    (
        InvalidParameterError,
        "to_onnx, or calibrant.runtime",
        lambda a: a(fit_features()),
        lambda c: c.to_torch(),
        lambda c: (c.to_onnx(), cb.runtime.load(c.to_bytes())),
    ),
    (InvalidParameterError, "omit it", lambda a: fit_platt().to_sql("p", by=a), "segment", None),
    (InvalidParameterError, "by=", lambda a: fit_segments().to_sql("p", by=a), None, "segment"),
    (
        InvalidParameterError,
        "enable quoting",
        lambda a: fit_platt().to_sql("my p", quote=a),
        False,
        True,
    ),
    (
        ExportError,
        "fit its base class",
        lambda a: a().fit(P, Y).to_bytes(),
        RoundedPlatt,
        cb.PlattScaling,
    ),
    # frames
    (
        InvalidParameterError,
        "as score=",
        lambda a: fit_platt().transform_frame(FRAME, a),
        None,
        "p",
    ),
    (
        InvalidParameterError,
        "another suffix=",
        lambda a: fit_platt().transform_frame(FRAME.assign(p_calibrated=0), "p", suffix=a),
        "_calibrated",
        "_new",
    ),
    (
        InvalidInputError,
        "cast it to a numeric type",
        lambda a: summarize(FRAME.astype({"p": a})),
        str,
        float,
    ),
    (
        InvalidInputError,
        r"drop_invalid\(\)",
        lambda a: cb.diagnose(a(summarize(FRAME.assign(p=np.where(ROW, P, np.nan))))),
        lambda s: s,
        cb.Summary.drop_invalid,
    ),
    (InvalidParameterError, "a factor from 0 to 1", lambda a: summarize() * a, -1, 0.5),
    (
        InvalidParameterError,
        "by= to summarize",
        lambda a: summarize(by=a).segments(),
        None,
        "segment",
    ),
    (
        InvalidInputError,
        "the same by=",
        lambda a: summarize(by="segment") + summarize(by=a),
        None,
        "segment",
    ),
    (InvalidParameterError, "pass it alone", lambda a: cb.diagnose(summarize(), a), P, None),
    (
        InvalidInputError,
        "subtract their mean",
        lambda a: cb.PlattScaling().fit(summarize(FRAME.assign(p=a), scale="score")),
        1e9 + P,
        (P - P.mean()) / P.std(),
    ),
    (InvalidParameterError, "by= to summarize", lambda a: cb.monitor(summarize(by=a)), None, "day"),
    (
        InvalidParameterError,
        "by= to summarize",
        lambda a: cb.diagnose(summarize(by=a[0]), by=a[1]),
        (None, SEGMENT),
        ("segment", None),
    ),
    # torch
    (InvalidParameterError, "omit num_classes", lambda a: ct.VectorScaler(a).fit(Z, YT), 10, None),
    (
        InvalidParameterError,
        r"TemperatureScaling\(\)",
        ct.Scaler,
        cb.PerGroup(),
        cb.TemperatureScaling(),
    ),
    (
        InvalidInputError,
        "pass inputs and labels",
        lambda a: ct.TemperatureScaler().fit(Z, a),
        None,
        YT,
    ),
    (
        InvalidInputError,
        "under one of 'labels'",
        lambda a: ct.TemperatureScaler().fit([{"z": Z, a: YT}]),
        "truth",
        "labels",
    ),
    (
        AmbiguousInputError,
        "as class_axis",
        lambda a: ct.TemperatureScaler(class_axis=a).fit(Z.reshape(-1, 4, 4), YT.reshape(-1, 4)),
        "auto",
        2,
    ),
    (
        AmbiguousInputError,
        "class_axis=None",
        lambda a: ct.TemperatureScaler(class_axis=a).fit(
            logit(P).reshape(6, 10, 10), Y.reshape(6, 10, 10)
        ),
        "auto",
        None,
    ),
    (
        InvalidInputError,
        "fitted to 4 columns",
        lambda a: ct.TemperatureScaler().fit(Z, YT)(torch.zeros(a)),
        (2, 3, 5),
        (2, 3, 4),
    ),
    (
        InvalidInputError,
        "neither multilabel=True",
        lambda a: ct.TemperatureScaler(multilabel=a).fit(Z, YT),
        True,
        None,
    ),
    (
        RowError,
        r"PerLabel\(calibrator\)",
        lambda a: ct.Scaler(a, multilabel=False).fit(logit(TAG_P), TAGS),
        cb.PlattScaling(),
        cb.PerLabel(cb.PlattScaling()),
    ),
    (SavedFileError, "of the same method", load_scaler, ct.VectorScaler(), ct.TemperatureScaler()),
    (
        InvalidInputError,
        "pass ignore_index=-100",
        lambda a: compute_ece(Z, torch.tensor(np.where(IS_LABELED, YK, -100)), ignore_index=a),
        None,
        -100,
    ),
    (
        InvalidInputError,
        "drop those rows",
        lambda a: compute_ece(Z.index_fill(0, torch.tensor(0), torch.nan)[a:], YT[a:]),
        0,
        1,
    ),
]


@pytest.mark.parametrize(
    ("error_class", "advice", "call", "invalid_argument", "advised_argument"),
    CASES,
    ids=[case[1] for case in CASES],
)
def test_advised_call_succeeds(error_class, advice, call, invalid_argument, advised_argument):
    with pytest.raises(error_class, match=advice):
        call(invalid_argument)
    call(advised_argument)


def read_error(call):
    with pytest.raises(ValueError, match=";") as caught:
        call()
    return str(caught.value)


def test_advised_range_of_inverse_transform_includes_its_bounds():
    for seed in range(10):
        calibrator = cb.VennAbers().fit(*make_binary_data(50, seed))
        message = read_error(lambda calibrator=calibrator: calibrator.inverse_transform(0))
        bounds = re.search(r"from (\S+) to (\S+)$", message).groups()
        assert calibrator.inverse_transform(list(map(float, bounds))).shape == (2,)


@pytest.mark.filterwarnings("ignore::calibrant.exceptions.ExportWarning")
@pytest.mark.parametrize("uses_features", [False, True])
def test_advised_sql_dialects_export(uses_features):
    y = np.where(ROW % 2, Y, ROW % 10 == 0)
    columns = FRAME[["segment"]]
    calibrator = (
        cb.Multicalibration().fit(P, y, features=columns)
        if uses_features
        else cb.PerGroup(cb.PlattScaling()).fit(P, y, groups=columns)
    )
    message = read_error(lambda: calibrator.to_sql("p", "hive"))
    dialects = re.search(r"(?:one of |accepts \()(.*?)\)?, or ", message)[1].split(", ")
    assert len(dialects) > 5
    for dialect in dialects:
        assert "segment" in calibrator.to_sql("p", dialect)
