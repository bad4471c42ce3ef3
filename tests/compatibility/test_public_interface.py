"""Snapshot tests of the public interface: signatures, CLI options, formats and seeded outputs.

Each case returns a value that is flattened to ``{key path: leaf values}`` and compared with
``expected/<group>.json``. Numbers must agree to 1e-6. Prose, such as a verdict, may change.
Only the public API is used, so a refactoring must pass without any change to this directory.

After a deliberate change, regenerate all groups or the named ones, and review the diff::

    python tests/compatibility/test_public_interface.py [GROUP ...]
"""

import contextlib
import csv
import dataclasses
import datetime
import importlib
import inspect
import io
import json
import math
import sys
import tempfile
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import typer.main
from sklearn.base import BaseEstimator, clone
from sklearn.naive_bayes import GaussianNB

import calibrant as cb
import calibrant.cli

EXPECTED_DIRECTORY = Path(__file__).resolve().parent / "expected"
TOLERANCE = 1e-6
MAX_STORED_VALUES = 6
ROW_COUNT = 900
# Strings under these keys are prose or digests, so only their presence is compared.
TEXT_KEYS = {"advice", "description", "failures", "left_out", "sha256", "skipped", "verdict"}
CASES = defaultdict(dict)


def register_case(group, name, function, *args, **kwargs):
    assert name not in CASES[group], f"duplicate case {name!r} in group {group!r}"
    CASES[group][name] = partial(function, *args, **kwargs)


# Snapshots


def iter_leaves(value, path="", is_text=False):
    """Yield (key path, scalar) pairs. All items of a list share the path suffix ``[]``."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict) and value:
        for key, item in value.items():
            item_path = f"{path}.{key}" if path else str(key)
            yield from iter_leaves(item, item_path, is_text or key in TEXT_KEYS)
    elif isinstance(value, list | tuple) and value:
        for item in value:
            yield from iter_leaves(item, f"{path}[]", is_text)
    elif isinstance(value, dict | list | tuple):
        yield path, "{}" if isinstance(value, dict) else "[]"
    elif isinstance(value, float) and path.endswith(".evidence"):
        # An e-value is a product of likelihood ratios, so its error is additive on the log scale.
        yield path, math.log1p(value)
    elif isinstance(value, float):
        yield path, value if math.isfinite(value) else str(value)
    else:
        yield path, "<text>" if is_text and isinstance(value, str) else value


def compress_leaves(leaves):
    """Reduce a long list of numbers to its length, a position-weighted mean and a subsample."""
    is_numeric = all(type(leaf) in (int, float) for leaf in leaves)
    if is_numeric and len(leaves) > MAX_STORED_VALUES:
        checksum = float(np.average(leaves, weights=np.arange(1, len(leaves) + 1)))
        indices = np.linspace(0, len(leaves) - 1, MAX_STORED_VALUES - 1).astype(int)
        leaves = [f"n={len(leaves)}", checksum, *(leaves[index] for index in indices)]
    leaves = [float(f"{leaf:.8g}") if isinstance(leaf, float) else leaf for leaf in leaves]
    return leaves[0] if len(leaves) == 1 else leaves


def group_leaves(value):
    leaves_by_path = defaultdict(list)
    for path, leaf in iter_leaves(value):
        leaves_by_path[path].append(leaf)
    return leaves_by_path


def compute_snapshot(group, name):
    """Run a case in an empty working directory and flatten its result."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        value = CASES[group][name]()
    return {path: compress_leaves(leaves) for path, leaves in group_leaves(value).items()}


def get_schema(document):
    """Map each key path to its strings and, since solvers may differ, the types of its numbers."""
    return {
        path: "|".join(
            sorted({"number" if type(leaf) in (int, float) else str(leaf) for leaf in leaves})
        )
        for path, leaves in group_leaves(document).items()
    }


def is_close(actual, expected):
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_close, actual, expected, strict=True))
    if type(actual) in (int, float) and type(expected) in (int, float):
        return math.isclose(actual, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return type(actual) is type(expected) and actual == expected


@cache
def load_expected(group):
    return json.loads((EXPECTED_DIRECTORY / f"{group}.json").read_text())


def write_expected(group):
    lines = [
        f"{json.dumps(name)}:{json.dumps(compute_snapshot(group, name), separators=(',', ':'))}"
        for name in CASES[group]
    ]
    (EXPECTED_DIRECTORY / f"{group}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


# Seeded data. Inputs are rounded, so that they don't depend on the platform's exp and log.


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


@cache
def make_data():
    """Miscalibrated binary, multiclass and multilabel scores, with every kind of row metadata."""
    rng = np.random.default_rng(0)
    true_logit = rng.normal(-0.3, 1.5, ROW_COUNT)
    region = rng.choice(["east", "north", "west"], ROW_COUNT)
    day = np.sort(rng.integers(0, 181, ROW_COUNT))
    age = rng.integers(18, 80, ROW_COUNT)
    true_logits = rng.normal(0, 1.5, (ROW_COUNT, 3))
    logit = (1.6 * true_logit + 0.3 + 2.5 * (region == "west")).round(4)
    logits = (1.8 * true_logits + [0.6, 0, -0.4]).round(4)
    y = (rng.random(ROW_COUNT) < sigmoid(true_logit)).astype(int)
    return SimpleNamespace(
        y=y,
        logit=logit,
        p=sigmoid(logit).clip(1e-4, 1 - 1e-4).round(6),
        calibrated_p=sigmoid(true_logit).round(6),
        drifting_p=sigmoid(true_logit + 3 * (day > 60)).round(6),
        recovering_p=sigmoid(true_logit + 3 * (day > 30) * (day < 91)).round(6),
        class_y=(true_logits + rng.gumbel(size=(ROW_COUNT, 3))).argmax(axis=1),
        logits=logits,
        class_p=softmax(logits).round(8),
        multilabel_y=(rng.random((ROW_COUNT, 3)) < sigmoid(true_logits)).astype(int),
        multilabel_p=sigmoid(logits).round(6),
        weight=rng.uniform(0.5, 2, ROW_COUNT).round(3),
        counts=rng.integers(1, 4, ROW_COUNT),
        customer=rng.integers(0, 150, ROW_COUNT),
        clinic=rng.choice(list("abcdef"), ROW_COUNT),
        region=region,
        age=age,
        date=np.datetime64("2024-01-01") + day.astype("timedelta64[D]"),
        features=pl.DataFrame({"region": region, "age": age}),
    )


def get_task(task):
    """Return the (scores, y) pair of a task."""
    data = make_data()
    return {
        "binary": (data.p, data.y),
        "calibrated": (data.calibrated_p, data.y),
        "drifting": (data.drifting_p, data.y),
        "recovering": (data.recovering_p, data.y),
        "binary-logits": (data.logit, data.y),
        "multiclass": (data.class_p, data.class_y),
        "multiclass-logits": (data.logits, data.class_y),
        "multilabel": (data.multilabel_p, data.multilabel_y),
        "models": ({"old": data.p, "new": data.calibrated_p}, data.y),
    }[task]


def get_columns(**column_by_parameter):
    return {name: getattr(make_data(), column) for name, column in column_by_parameter.items()}


def make_frame():
    data = make_data()
    columns = {name: value for name, value in vars(data).items() if name != "features"}
    vectors = {name: value for name, value in columns.items() if value.ndim == 1}
    for name, matrix in columns.items():
        if matrix.ndim == 2:
            vectors |= {f"{name}_{index}": column for index, column in enumerate(matrix.T)}
    return pl.DataFrame(vectors)


ROW_METADATA = {
    "unweighted": {},
    "weights": {"sample_weight": "weight"},
    "counts": {"counts": "counts"},
    "groups": {"groups": "customer"},
}

# Signatures

PUBLIC_MODULES = ["calibrant"] + [
    f"calibrant.{name}" for name in ("metrics", "plot", "runtime", "sklearn", "torch")
]
CALIBRATOR_METHODS = (
    "fit transform fit_transform predict predict_proba inverse_transform with_prior with_mean "
    "estimate_prior save to_bytes transform_frame to_sql to_onnx to_torch"
)
# The documented members of public classes. Subclasses are checked against their bases' entries.
DOCUMENTED_MEMBERS = {
    "Calibrator": CALIBRATOR_METHODS,
    "CalibratedClassifier": "fit predict predict_proba",
    "IsotonicCurve": "predict X_thresholds_ y_thresholds_",
    "OnlineCalibration": "partial_fit",
    "VennAbers": "predict_interval",
    "SavedCalibrator": "transform predict predict_proba",
    "Scaler": "fit fit_predict forward set_model",
    "TemperatureScaler": "temperature",
    "CalibrationError": "compute forward reset update",
    "Abstention": (
        "threshold coverage risk rows rows_needed error confidence two_sided curve verdict "
        "table to_dict"
    ),
    "Alarm": ("period since until advice shift slope varies overall segments latest impossible"),
    "Audit": (
        "verdict p_value segments rows tolerance detectable features left_out search_rows to_dict"
    ),
    "AuditSegment": ("rule features rows predicted observed interval odds_ratio p_value to_dict"),
    "Backtest": ("grades total weighted grouped verdict table to_dict"),
    "Comparison": ("verdict results best winner helps skipped capped to_dict to_html"),
    "DecisionCurve": (
        "thresholds net_benefit low high treat_all treat_none gain treated verdict table to_dict"
    ),
    "DecisionCurves": ("models differences thresholds net_benefit verdict table to_dict"),
    "Decomposition": ("score miscalibration discrimination uncertainty"),
    "Diagnosis": (
        "status verdict headline rows events n_classes n_groups effective_rows predicted "
        "observed log_loss brier scaled_brier auc observed_expected intercept slope "
        "joint_intercept ici smooth_ici e50 e90 emax ece ece_by_chance p_value log_odds_error "
        "stretch odds_tolerance tolerance weighted impossible repeats segments classes ordered "
        "banded pooled left_out off_where sha256 to_dict to_html"
    ),
    "Difference": ("model against log_loss brier auc rows conclusion p_value"),
    "Estimate": ("value low high excludes"),
    "Grade": (
        "name rows events predicted observed interval jeffreys binomial light effective_rows "
        "probability_range score_range"
    ),
    "HypothesisTest": "statistic p_value degrees_of_freedom",
    "MethodResult": ("method log_loss brier ece change behind conclusion"),
    "Monitor": (
        "status verdict alarm periods set_aside tolerance n_classes segments to_dict to_html"
    ),
    "Period": (
        "start name rows waiting complete predicted events observed observed_expected slope "
        "evidence score_shift"
    ),
    "Pooled": ("observed_expected prediction tau i_squared p_value"),
    "Result": "dropped_rows",
    "RowSample": ("rows scale"),
    "SideBySide": (
        "verdict models differences pairs ranking skipped get_differences to_dict to_html"
    ),
    "Stretch": ("low high share predicted observed p_value"),
    "Summary": ("score by scale invalid save load drop_invalid segments"),
}


def import_public_module(name):
    if name == "calibrant.torch":
        pytest.importorskip("torch")
    return importlib.import_module(name)


def format_signature(function):
    """Format parameter kinds and defaults, and the names that a caller can use as keywords."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            parameter = parameter.replace(name="args")
        elif parameter.kind is parameter.VAR_KEYWORD:
            parameter = parameter.replace(name="kwargs")
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty))
    return str(inspect.Signature(parameters))


def describe_members(cls):
    """Map each documented member to its signature, or to "attribute" or "missing"."""
    names = [
        name for base in cls.__mro__ for name in DOCUMENTED_MEMBERS.get(base.__name__, "").split()
    ]
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    members = {}
    for name in names:
        member = getattr(cls, name, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            members[name] = format_signature(member)
        else:
            members[name] = "attribute" if name in fields or hasattr(cls, name) else "missing"
    return members


def describe_module(module_name):
    module = import_public_module(module_name)
    descriptions = {}
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.ismodule(value):
            descriptions[name] = "module"
        elif not inspect.isclass(value):
            descriptions[name] = format_signature(value)
        else:
            members = describe_members(value)
            if issubclass(value, cb.Calibrator) and value is not cb.Calibrator:
                inherited = describe_members(cb.Calibrator)
                members = {key: item for key, item in members.items() if inherited.get(key) != item}
            is_estimator = issubclass(value, BaseEstimator) and value is not cb.Calibrator
            if is_estimator or module_name == "calibrant.torch":
                members["__init__"] = format_signature(value.__init__)
            descriptions[name] = members
    return descriptions


for module_name in PUBLIC_MODULES:
    register_case("signatures", module_name, describe_module, module_name)

# Calibrators

BINARY_METHODS = {
    "beta": cb.BetaCalibration(),
    "beta-full": cb.BetaCalibration("full"),
    "intercept": cb.InterceptShift(),
    "platt-uncorrected": cb.PlattScaling(prior_correction=False),
    "histogram-quantile": cb.HistogramBinning(7, "quantile"),
}
GENERAL_METHODS = {
    "auto": cb.AutoCalibration(),
    "bbq": cb.BayesianBinning(),
    "dirichlet": cb.DirichletCalibration(),
    "histogram": cb.HistogramBinning(),
    "isotonic": cb.IsotonicCalibration(),
    "matrix": cb.MatrixScaling(),
    "platt": cb.PlattScaling(),
    "temperature": cb.TemperatureScaling(),
    "vector": cb.VectorScaling(),
    "venn-abers": cb.VennAbers(),
}
FITTED_ATTRIBUTES = (
    "classes_ prior_ scale_ A_ B_ a_ b_ m_ temperature_ intercept_ coef_ bin_edges_ "
    "bin_calibrations_"
)


def fit_calibrator(calibrator, task, **columns):
    return clone(calibrator).fit(*get_task(task), **get_columns(**columns))


def transform_after_round_trip(calibrator, scores, **metadata):
    """Transform the scores, and check that both loaders reproduce the result."""
    probabilities = calibrator.transform(scores, **metadata)
    for load in (cb.load, cb.runtime.load):
        actual = load(calibrator.to_bytes()).transform(scores, **metadata)
        np.testing.assert_allclose(actual, probabilities, atol=1e-12)
    return probabilities


def run_method(calibrator, task, **columns):
    calibrator = fit_calibrator(calibrator, task, **columns)
    scores, _ = get_task(task)
    outputs = {"transform": transform_after_round_trip(calibrator, scores)}
    if not columns:
        names = [name for name in FITTED_ATTRIBUTES.split() if hasattr(calibrator, name)]
        outputs |= {name: getattr(calibrator, name) for name in names}
        outputs["predict"] = calibrator.predict(scores)
        if isinstance(calibrator, cb.VennAbers) and scores.ndim == 1:
            outputs["predict_interval"] = calibrator.predict_interval(scores)
    return outputs


def run_wrapper(calibrator, task, **columns):
    calibrator = fit_calibrator(calibrator, task, **columns)
    metadata = {name: columns[name] for name in ("groups", "features") if name in columns}
    return {
        "transform": transform_after_round_trip(
            calibrator, get_task(task)[0], **get_columns(**metadata)
        ),
        "saved": get_schema(json.loads(calibrator.to_bytes())),
    }


def get_saved_schema(calibrator, task, prior=None):
    calibrator = fit_calibrator(calibrator, task)
    return get_schema(
        json.loads((calibrator.with_prior(prior) if prior else calibrator).to_bytes())
    )


def run_prior_shift(calibrator, task, prior):
    calibrator = fit_calibrator(calibrator, task)
    scores, _ = get_task(task)
    outputs = {
        "with_prior": transform_after_round_trip(calibrator.with_prior(prior), scores),
        "estimate_prior": calibrator.estimate_prior(scores[:300]),
    }
    if scores.ndim == 1:
        outputs["with_mean"] = calibrator.with_mean(0.25, scores).transform(scores)
        outputs["inverse_transform"] = calibrator.inverse_transform([0.2, 0.5])
    return outputs


def run_partial_fit(task):
    scores, y = get_task(task)
    dates = make_data().date
    calibrator = cb.OnlineCalibration("month")
    for mask in (dates < np.datetime64("2024-04-01"), dates >= np.datetime64("2024-04-01")):
        calibrator.partial_fit(scores[mask], y[mask], time=dates[mask])
        calibrator = cb.load(calibrator.to_bytes())
    return {"transform": calibrator.transform(scores)}


def run_feature_interaction():
    """Fit an interaction of two features, which needs boosted trees as well as additive terms."""
    rng = np.random.default_rng(1)
    logit, first, second = rng.normal(size=(3, 4000)).round(3)
    y = rng.random(4000) < sigmoid(logit + 2 * np.sign(first * second))
    features = pl.DataFrame({"first": first, "second": second})
    scores = sigmoid(logit).round(6)
    calibrator = cb.Multicalibration().fit(scores, y, features=features)
    return {
        "transform": transform_after_round_trip(calibrator, scores, features=features),
        "saved": get_schema(json.loads(calibrator.to_bytes())),
    }


def run_separate_segment_map():
    """Fit a segment whose rate is a step function, so that it gets a separate map."""
    scores = np.tile(np.arange(1, 100) / 100, 2)
    groups = np.repeat(["linear", "step"], 99)
    rates = np.where(groups == "linear", scores, 0.2 + 0.6 * (scores > 0.7))
    calibrator = cb.PerGroup(cb.IsotonicCalibration())
    calibrator.fit(scores, rates, counts=np.full(len(scores), 1000), groups=groups)
    return {
        "transform": transform_after_round_trip(calibrator, scores, groups=groups),
        "saved": get_schema(json.loads(calibrator.to_bytes())),
    }


def run_classifier(task, cv):
    data = make_data()
    inputs = np.column_stack([data.logit, data.logits])
    classifier = cb.CalibratedClassifier(GaussianNB(), cv=cv).fit(inputs, get_task(task)[1])
    return {"predict_proba": classifier.predict_proba(inputs), "classes_": classifier.classes_}


for name, calibrator in (BINARY_METHODS | GENERAL_METHODS).items():
    for task in ["binary", "multiclass"] if name in GENERAL_METHODS else ["binary"]:
        for variant in ("unweighted", "weights", "counts"):
            arguments = run_method, calibrator, task
            register_case(
                "methods", f"{name}/{task}/{variant}", *arguments, **ROW_METADATA[variant]
            )
        logit_calibrator = clone(calibrator).set_params(scale="logit")
        arguments = run_method, logit_calibrator, f"{task}-logits"
        register_case("methods", f"{name}/{task}-logits", *arguments)
        if name in GENERAL_METHODS or "-" not in name:
            register_case("saved", f"{name}/{task}", get_saved_schema, calibrator, task)
for scale in ("auto", "score"):
    arguments = get_saved_schema, cb.PlattScaling(scale=scale), "binary-logits"
    register_case("saved", f"platt/scale-{scale}", *arguments)
register_case("methods", "temperature/ece", run_method, cb.TemperatureScaling("ece"), "multiclass")
register_case(
    "methods", "auto/keep-top-class", run_method, cb.AutoCalibration(True), "multiclass-logits"
)
for task, prior in {"binary": 0.1, "multiclass": [0.6, 0.3, 0.1]}.items():
    for name in ("auto", "isotonic", "temperature"):
        arguments = GENERAL_METHODS[name], task, prior
        register_case("methods", f"with_prior/{name}/{task}", run_prior_shift, *arguments)
        register_case("saved", f"with_prior/{name}/{task}", get_saved_schema, *arguments)
    register_case("wrappers", f"partial_fit/{task}", run_partial_fit, task)
    register_case("wrappers", f"classifier/{task}", run_classifier, task, 3)
for name, (calibrator, task, columns) in {
    "per-group/binary": (cb.PerGroup(), "binary", {"groups": "region"}),
    "per-group/isotonic": (
        cb.PerGroup(cb.IsotonicCalibration()),
        "binary",
        {"groups": "region", "sample_weight": "weight"},
    ),
    "per-group/multiclass": (cb.PerGroup(), "multiclass", {"groups": "region"}),
    "per-label/auto": (cb.PerLabel(), "multilabel", {}),
    "per-label/platt": (cb.PerLabel(cb.PlattScaling()), "multilabel", {"counts": "counts"}),
    "multicalibration": (cb.Multicalibration(), "binary", {"features": "features"}),
    "online/binary": (cb.OnlineCalibration("month"), "drifting", {"time": "date"}),
    "online/weights": (
        cb.OnlineCalibration("week"),
        "binary",
        {"time": "date", "sample_weight": "weight"},
    ),
    "online/multiclass": (cb.OnlineCalibration("month"), "multiclass", {"time": "date"}),
}.items():
    register_case("wrappers", name, run_wrapper, calibrator, task, **columns)
register_case("wrappers", "per-group/separate-map", run_separate_segment_map)
register_case("wrappers", "multicalibration/interaction", run_feature_interaction)


def run_summary(**options):
    summary = cb.summarize(make_frame(), "p", "y", **options)
    summary.save("summary.json")
    summary = cb.Summary.load("summary.json")
    return {
        "saved": get_schema(json.loads(Path("summary.json").read_text())),
        "rows": summary.rows,
        "log_loss": cb.metrics.log_loss(summary),
        "ici": cb.diagnose(summary).to_dict()["ici"],
        "transform": cb.AutoCalibration().fit(summary).transform(make_data().p),
    }


register_case("saved", "summary", run_summary)
register_case("saved", "summary/weights", run_summary, weight="weight", counts="counts")
register_case("saved", "summary/segments", run_summary, by="region")


def run_scaler(class_name):
    scaler_class = getattr(import_public_module("calibrant.torch"), class_name)
    torch = importlib.import_module("torch")
    logits, labels = map(torch.tensor, get_task("multiclass-logits"))
    state = scaler_class().fit(logits, labels, progress=False).state_dict()
    settings, _, document = state["_extra_state"].numpy().tobytes().partition(b"\n")
    scaler = scaler_class()
    scaler.load_state_dict(state)
    return {
        "state_dict": {name: str(tensor.dtype) for name, tensor in state.items()},
        "settings": settings.decode(),
        "method": json.loads(document)["method"],
        "probabilities": scaler(logits).softmax(dim=1).numpy(),
    }


def get_module_state(calibrator, task, **columns):
    """List the keys of ``to_torch().state_dict()``."""
    pytest.importorskip("torch")
    return {"keys": sorted(fit_calibrator(calibrator, task, **columns).to_torch().state_dict())}


def get_module_digest(calibrator, task, **columns):
    """Return the digest that ``load_state_dict`` requires a checkpoint to match."""
    pytest.importorskip("torch")
    state = fit_calibrator(calibrator, task, **columns).to_torch().state_dict()
    return {"form": bytes(state["form"].tolist()).hex()}


def run_torch_metric():
    metric = import_public_module("calibrant.torch").CalibrationError()
    metric.update(*map(importlib.import_module("torch").tensor, get_task("multiclass-logits")))
    return {"error": float(metric.compute()), "state_dict": list(metric.state_dict())}


for name in (
    "AutoScaler",
    "BBQScaler",
    "DirichletScaler",
    "HistogramBinningScaler",
    "IsotonicRegressionScaler",
    "MatrixScaler",
    "TemperatureScaler",
    "VectorScaler",
):
    register_case("torch", name, run_scaler, name)
register_case("torch", "CalibrationError", run_torch_metric)
for task in ("binary", "multiclass"):
    for name, calibrator in (GENERAL_METHODS | {"beta": BINARY_METHODS["beta"]}).items():
        register_case("torch", f"to_torch/{name}/{task}", get_module_state, calibrator, task)
    for name in ("histogram", "platt", "temperature", "vector"):
        arguments = get_module_digest, GENERAL_METHODS[name], task
        register_case("torch", f"to_torch/{name}/{task}/digest", *arguments)
for name, function in {"keys": get_module_state, "digest": get_module_digest}.items():
    arguments = function, cb.PerGroup(cb.PlattScaling()), "binary"
    register_case("torch", f"to_torch/per-group/{name}", *arguments, groups="region")
register_case("torch", "to_torch/per-label", get_module_state, cb.PerLabel(), "multilabel")

# Metrics and analyses


def compute_metrics(task, **columns):
    p, y = get_task(task)
    metadata = get_columns(**columns)
    outputs = {
        name: getattr(cb.metrics, name)(y, p, **metadata)
        for name in (
            "brier_score",
            "expected_calibration_error",
            "log_loss",
            "maximum_calibration_error",
            "smooth_calibration_error",
        )
    }
    outputs["quantile_ece"] = cb.metrics.expected_calibration_error(y, p, 7, "quantile", **metadata)
    for score in ("brier", "log"):
        result = cb.metrics.decompose(y, p, score, **metadata)
        names = DOCUMENTED_MEMBERS["Decomposition"].split()
        outputs[f"decompose_{score}"] = {name: getattr(result, name) for name in names}
    return outputs


def run_analysis(name, task, columns, **options):
    p, y = get_task(task)
    arguments = (p, y) if name == "compare" else (y, p)
    result = getattr(cb, name)(*arguments, **get_columns(**columns), **options)
    return json.loads(json.dumps(result.to_dict()))


def register_analysis(name, task, variant, columns=None, **options):
    columns = ROW_METADATA.get(variant, {}) | (columns or {})
    case_name = f"{name}/{task}/{variant}"
    register_case("analyses", case_name, run_analysis, name, task, columns, **options)


for variant in ("unweighted", "weights", "counts"):
    for task in ("binary", "multiclass"):
        columns = ROW_METADATA[variant]
        register_case("analyses", f"metrics/{task}/{variant}", compute_metrics, task, **columns)
for variant in ROW_METADATA:
    register_analysis("diagnose", "binary", variant)
    register_analysis("compare", "binary", variant, methods=["platt", "isotonic"])
    register_analysis("audit", "binary", variant, {"features": "features"})
    register_analysis("backtest", "binary", variant, grades=4)
    register_analysis("decision_curve", "binary", variant, thresholds=[0.1, 0.3])
    register_analysis("monitor", "drifting", variant, {"time": "date"}, period="month")
register_analysis("abstention", "calibrated", "unweighted", error=0.25)
register_analysis("abstention", "calibrated", "counts", error=0.001)
register_analysis("diagnose", "calibrated", "unweighted")
register_analysis("monitor", "recovering", "unweighted", {"time": "date"}, period="month")
register_analysis("diagnose", "calibrated", "segments", {"by": "clinic"})
register_analysis("diagnose", "multiclass", "weights")
register_analysis("diagnose", "models", "unweighted")
register_analysis("compare", "multiclass", "unweighted", cv=3)
register_analysis("decision_curve", "models", "unweighted")
register_analysis("abstention", "multiclass", "unweighted", error=0.25)
register_analysis("monitor", "calibrated", "unweighted", {"time": "date"}, period="month")

# Command line


def describe_commands():
    """Describe each command's arguments in order, and its options by their flags."""
    root = typer.main.get_command(calibrant.cli.app)
    descriptions = {}
    for name, command in {"calibrant": root, **root.commands}.items():
        descriptions[name] = {}
        for parameter in command.params:
            is_option = parameter.param_type_name == "option"
            index = sum(key.startswith("argument") for key in descriptions[name])
            key = " ".join(sorted(parameter.opts)) if is_option else f"argument {index}"
            is_repeatable = parameter.multiple or parameter.nargs == -1
            kind = "flag" if is_option and parameter.is_flag else "value"
            default = "required" if parameter.required else repr(parameter.default)
            descriptions[name][key] = f"{kind}{'s' if is_repeatable else ''}={default}"
    return descriptions


def run_commands(*command_lines):
    """Run commands on data.csv, and return the exit statuses and the last command's output."""
    frame = make_frame()
    frame.write_csv("data.csv")
    is_early = pl.col("date") < datetime.date(2024, 4, 1)
    frame.filter(is_early).write_csv("early.csv")
    frame.filter(~is_early).write_csv("late.csv")
    outputs = {"exit_status": []}
    for command_line in command_lines:
        stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
        with contextlib.redirect_stdout(stdout), pytest.raises(SystemExit) as exit_info:
            calibrant.cli.main(command_line.split())
        outputs["exit_status"].append(exit_info.value.code)
    if "--json" in command_lines[-1]:
        return outputs | {"json": json.loads(stdout.buffer.getvalue())}
    outputs["saved"] = get_schema(json.loads(Path("cal.json").read_text()))
    with open("out.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    new_columns = [name for name in rows[0] if name not in frame.columns]
    return outputs | {"columns": {name: [float(row[name]) for row in rows] for name in new_columns}}


BINARY_INPUT = "data.csv --score p --label y"
MULTICLASS_INPUT = "data.csv --score class_p_0,class_p_1,class_p_2 --label class_y"
MULTILABEL_INPUT = (
    "data.csv --score multilabel_p_0,multilabel_p_1,multilabel_p_2 "
    "--label multilabel_y_0,multilabel_y_1,multilabel_y_2"
)
MONTHLY_OPTIONS = "--time date --period month"
APPLY_COMMAND = "apply cal.json data.csv -o out.csv"

register_case("cli", "options", describe_commands)
for name, command_line in {
    "check": f"check {BINARY_INPUT} --fail-on off",
    "check/segments": f"check {BINARY_INPUT} --by region --groups customer",
    "check/bands": f"check {BINARY_INPUT} --by age --bands 2 --weight weight",
    "check/models": f"check {BINARY_INPUT} --versus calibrated_p --thresholds 0.1,0.3",
    "check/decisions": (
        f"check {BINARY_INPUT} --grades 3 --points logit --thresholds auto --abstain 0.3 "
        "--features region,age"
    ),
    "check/multiclass": f"check {MULTICLASS_INPUT} --abstain 0.3",
    "check/multilabel": f"check {MULTILABEL_INPUT}",
    "compare": f"compare {BINARY_INPUT} --cv 3 --max-gain 0.01",
    "compare/segments": f"compare {BINARY_INPUT} --cv 2 --method auto --by region",
    "compare/features": f"compare {BINARY_INPUT} --cv 2 --method auto --features region,age",
    "compare/scores": "compare data.csv --score logit --label y --scale score --method platt",
    "monitor": f"monitor data.csv --score drifting_p --label y {MONTHLY_OPTIONS}",
    "monitor/segments": f"monitor {BINARY_INPUT} {MONTHLY_OPTIONS} --by region",
    "monitor/multiclass": f"monitor {MULTICLASS_INPUT} {MONTHLY_OPTIONS}",
}.items():
    register_case("cli", name, run_commands, f"{command_line} --json")
for name, command_lines in {
    "fit": [f"fit {BINARY_INPUT}"],
    "fit/prior": [f"fit {BINARY_INPUT} --method beta --prior 0.1 --weight weight"],
    "fit/mean": [f"fit {BINARY_INPUT} --method platt --mean 0.2 --counts counts"],
    "fit/segments": [f"fit {BINARY_INPUT} --method platt --by region"],
    "fit/features": [f"fit {BINARY_INPUT} --features region,age"],
    "fit/multiclass": [f"fit {MULTICLASS_INPUT} --method temperature"],
    "fit/multilabel": [f"fit {MULTILABEL_INPUT} --method platt"],
    "fit/time": [f"fit {BINARY_INPUT} {MONTHLY_OPTIONS} --weight weight --counts counts"],
    "update": [
        f"fit early.csv --score drifting_p --label y {MONTHLY_OPTIONS}",
        "update cal.json late.csv",
    ],
}.items():
    register_case("cli", name, run_commands, *command_lines, APPLY_COMMAND)
register_case("cli", "plan", run_commands, "plan data.csv --score p --weight weight --json")
for name, options in {"probability": "--probability 0.2", "costs": "--costs 1,3"}.items():
    command_lines = f"fit {BINARY_INPUT} --method platt", f"cutoff cal.json {options} --json"
    register_case("cli", f"cutoff/{name}", run_commands, *command_lines)


@pytest.mark.parametrize(
    ("group", "name"), [(group, name) for group, cases in CASES.items() for name in cases]
)
def test_output_matches_snapshot(group, name):
    actual, expected = compute_snapshot(group, name), load_expected(group)[name]
    assert sorted(actual) == sorted(expected)
    mismatches = {
        path: {"actual": actual[path], "expected": expected[path]}
        for path in expected
        if not is_close(actual[path], expected[path])
    }
    assert not mismatches


@pytest.mark.parametrize("group", CASES)
def test_every_snapshot_has_a_case(group):
    assert sorted(load_expected(group)) == sorted(CASES[group])


if __name__ == "__main__":
    for group in sys.argv[1:] or CASES:
        write_expected(group)
