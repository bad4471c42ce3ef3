"""Time each method's fit and transform, and the basic metrics, against the fastest peer library.

    python benchmarks/core_speed.py [PATTERN]     # only the jobs whose name matches PATTERN

Each `prepare_*` function does the untimed setup of a job. It returns the calibrant call and a dict
of peer calls, which are the arguments of `timing.compare_speed`.
"""

import re
import sys
from functools import cache, partial

import betacal
import numpy as np
import pandas as pd
import polars as pl
import probcal
import sklearn.metrics
import timing
import torch
import venn_abers
from probmetrics_compat import get_calibrator
from scipy.special import logit
from sklearn.calibration import _SigmoidCalibration, _TemperatureScaling, calibration_curve
from sklearn.isotonic import IsotonicRegression
from torchmetrics.functional.classification import (
    binary_calibration_error,
    multiclass_calibration_error,
)

import calibrant as cb

simulate_binary = cache(timing.simulate_binary)
simulate_multiclass = cache(timing.simulate_multiclass)
make_sklearn_isotonic = partial(IsotonicRegression, out_of_bounds="clip")


def to_two_columns(p):
    return np.column_stack([1 - p, p])


def prepare_temperature_fit(z, p, y):
    return lambda: cb.TemperatureScaling().fit(z, y), {
        "scikit-learn": lambda: _TemperatureScaling().fit(z, y),
        "probmetrics": lambda: get_calibrator("temp-scaling").fit(p, y),
    }


def prepare_temperature_transform(z, p, y):
    cal = cb.TemperatureScaling().fit(z, y)
    sklearn_calibrator = _TemperatureScaling().fit(z[:999], y[:999])
    probmetrics_calibrator = get_calibrator("temp-scaling").fit(p[:999], y[:999])
    return lambda: cal.transform(z), {
        "scikit-learn": lambda: sklearn_calibrator.predict(z),
        "probmetrics": lambda: probmetrics_calibrator.predict_proba(p),
    }


def prepare_platt_fit(p, y, sample_weight=None):
    peer_calls = {"scikit-learn": lambda: _SigmoidCalibration().fit(p, y, sample_weight)}
    if sample_weight is None:
        probabilities, labels = to_two_columns(np.asarray(p)), np.asarray(y)
        peer_calls["probmetrics"] = lambda: get_calibrator("affine-scaling").fit(
            probabilities, labels
        )
    return lambda: cb.PlattScaling().fit(p, y, sample_weight), peer_calls


def prepare_beta_fit(p, y):
    probabilities = to_two_columns(p)
    return lambda: cb.BetaCalibration().fit(p, y), {
        "betacal": lambda: betacal.BetaCalibration("abm").fit(p, y),
        "probmetrics": lambda: get_calibrator("beta").fit(probabilities, y),
    }


def prepare_isotonic_fit(p, y, sample_weight=None):
    return lambda: cb.IsotonicCalibration().fit(p, y, sample_weight), {
        "scikit-learn": lambda: make_sklearn_isotonic().fit(p, y, sample_weight)
    }


def prepare_transform(calibrator_class, make_peer, peer_name, p, y, row_count=None):
    cal, peer = calibrator_class().fit(p, y), make_peer().fit(p, y)
    test_scores = p if row_count is None else p[:row_count]
    return lambda: cal.transform(test_scores), {peer_name: lambda: peer.predict(test_scores)}


def prepare_venn_abers_fit(p, y):
    probabilities = to_two_columns(p)
    return lambda: cb.VennAbers().fit(p, y), {
        "venn-abers": lambda: venn_abers.VennAbers().fit(probabilities, y)
    }


def make_probmetrics_job(calibrator_class, peer_name, operation):
    """Return a `prepare_*` function whose peer is the probmetrics calibrator named `peer_name`.

    `operation` is "fit" or "transform".
    """

    def prepare_job(p, y):
        probabilities = to_two_columns(p) if p.ndim == 1 else p
        if operation == "fit":
            return lambda: calibrator_class().fit(p, y), {
                "probmetrics": lambda: get_calibrator(peer_name).fit(probabilities, y)
            }
        cal = calibrator_class().fit(p[:2000], y[:2000])
        peer = get_calibrator(peer_name).fit(probabilities[:2000], y[:2000])
        return lambda: cal.transform(p), {"probmetrics": lambda: peer.predict_proba(probabilities)}

    return prepare_job


def prepare_histogram_fit(p, y):
    """Compare with `calibration_curve`, which is faster than any peer's histogram binning."""
    return lambda: cb.HistogramBinning().fit(p, y), {
        "scikit-learn": lambda: calibration_curve(y, p, n_bins=10)
    }


def prepare_default_fit(p, y):
    if len(p) > 10_000:
        peer_calls = {"scikit-learn's sigmoid": lambda: _SigmoidCalibration().fit(p, y)}
    else:
        peer_calls = {"probcal's selector": lambda: probcal.CalibratorSelector().fit(p, y)}
    return lambda: cb.AutoCalibration().fit(p, y), peer_calls


def prepare_ece(p, y):
    tensors = torch.as_tensor(np.array(p)), torch.as_tensor(np.array(y))
    return lambda: cb.metrics.expected_calibration_error(y, p), {
        "scikit-learn": lambda: calibration_curve(y, p, n_bins=10),
        "torchmetrics": lambda: binary_calibration_error(*tensors, n_bins=10),
    }


def prepare_top_label_ece(z, p, y):
    tensors = torch.as_tensor(p), torch.as_tensor(y)
    return lambda: cb.metrics.expected_calibration_error(y, p), {
        "torchmetrics": lambda: multiclass_calibration_error(*tensors, p.shape[1], n_bins=10)
    }


def prepare_metric(calibrant_metric, sklearn_metric, p, y):
    return lambda: calibrant_metric(y, p), {"scikit-learn": lambda: sklearn_metric(y, p)}


def prepare_platt_transform(p, y, row_count=None):
    """Pass logits, so that both sides do the same work: scikit-learn never computes logit(p)."""
    return prepare_transform(
        cb.PlattScaling, _SigmoidCalibration, "scikit-learn", logit(p), y, row_count
    )


prepare_isotonic_transform = partial(
    prepare_transform, cb.IsotonicCalibration, make_sklearn_isotonic, "scikit-learn"
)
prepare_default_transform = partial(
    prepare_transform, cb.AutoCalibration, make_sklearn_isotonic, "scikit-learn's isotonic"
)


def round_scores(p, y):
    return p.round(2), y


def sort_by_score(p, y):
    order = p.argsort()
    return p[order], y[order]


def add_weights(p, y):
    return p, y, np.random.default_rng(1).exponential(size=len(y))


def make_converter(container_type):
    return lambda p, y: (container_type(p), container_type(y))


BINARY_JOBS = {
    "Platt fit": prepare_platt_fit,
    "beta fit": prepare_beta_fit,
    "isotonic fit": prepare_isotonic_fit,
    "isotonic transform": prepare_isotonic_transform,
    "ECE": prepare_ece,
    "Platt transform": prepare_platt_transform,
    "beta transform": partial(
        prepare_transform, cb.BetaCalibration, betacal.BetaCalibration, "betacal"
    ),
    "histogram fit": prepare_histogram_fit,
    "log loss": partial(prepare_metric, cb.metrics.log_loss, sklearn.metrics.log_loss),
    "Brier score": partial(
        prepare_metric, cb.metrics.brier_score, sklearn.metrics.brier_score_loss
    ),
}
MULTICLASS_JOBS = {
    "temperature fit": prepare_temperature_fit,
    "temperature transform": prepare_temperature_transform,
    "top-label ECE": prepare_top_label_ece,
}
# Job name -> (prepare function, small input shape, large input shape).
CUSTOM_SHAPE_JOBS = {
    "default fit": (prepare_default_fit, (2000,), (4_000_000,)),
    "default transform": (prepare_default_transform, (1000,), (5_000_000,)),
    "Venn-Abers fit": (prepare_venn_abers_fit, (1000,), (100_000,)),
    "Venn-Abers transform": (
        make_probmetrics_job(cb.VennAbers, "ivap", "transform"),
        (1000,),
        (1_000_000,),
    ),
    "vector fit": (make_probmetrics_job(cb.VectorScaling, "svs", "fit"), (1000, 10), (20_000, 30)),
    "vector transform": (
        make_probmetrics_job(cb.VectorScaling, "svs", "transform"),
        (1000, 10),
        (200_000, 30),
    ),
    "matrix fit": (make_probmetrics_job(cb.MatrixScaling, "sms", "fit"), (1000, 10), (20_000, 30)),
    "Dirichlet fit": (
        make_probmetrics_job(cb.DirichletCalibration, "sms", "fit"),
        (1000, 10),
        (20_000, 30),
    ),
    "matrix transform": (
        make_probmetrics_job(cb.MatrixScaling, "sms", "transform"),
        (1000, 10),
        (200_000, 30),
    ),
    "multiclass default transform": (
        make_probmetrics_job(cb.AutoCalibration, "sms", "transform"),
        (1000, 10),
        (200_000, 30),
    ),
    "one-vs-rest isotonic fit": (
        make_probmetrics_job(cb.IsotonicCalibration, "isotonic", "fit"),
        (1000, 10),
        (200_000, 30),
    ),
}
SINGLE_ROW_JOBS = {
    "isotonic": prepare_isotonic_transform,
    "Platt": prepare_platt_transform,
    "default": prepare_default_transform,
}
INPUT_VARIANTS = {
    "float32": lambda p, y: (p.astype(np.float32), y),
    "heavy ties": round_scores,
    "sorted": sort_by_score,
    "pandas": make_converter(pd.Series),
    "Polars": make_converter(pl.Series),
    "torch": make_converter(torch.as_tensor),
}


def simulate_probabilities(shape):
    """Return (p, y): binary if `shape` is (n,), and multiclass if it is (n, k)."""
    return simulate_binary(*shape) if len(shape) == 1 else simulate_multiclass(*shape)[1:]


def iter_jobs():
    """Yield (job name, setup function). Data is simulated only when the function is called."""
    for name, job in MULTICLASS_JOBS.items():
        for n, k in [(1000, 10), (1_000_000, 10), (25_000, 1000)]:
            yield f"{name}, {n:,} × {k}", lambda job=job, n=n, k=k: job(*simulate_multiclass(n, k))
    for name, job in BINARY_JOBS.items():
        for n in (1000, 5_000_000):
            yield f"{name}, {n:,}", lambda job=job, n=n: job(*simulate_binary(n))
    for name, (job, *shapes) in CUSTOM_SHAPE_JOBS.items():
        for shape in shapes:
            yield (
                f"{name}, {' × '.join(f'{n:,}' for n in shape)}",
                lambda job=job, shape=shape: job(*simulate_probabilities(shape)),
            )
    for name, job in SINGLE_ROW_JOBS.items():
        yield f"{name} transform, one row", lambda job=job: job(*simulate_binary(1000), row_count=1)
    for name in ("Platt fit", "isotonic fit", "isotonic transform", "ECE"):
        variants = INPUT_VARIANTS | ({"weights": add_weights} if name.endswith("fit") else {})
        for variant_name, convert in variants.items():
            yield (
                f"{name}, 700,000, {variant_name}",
                lambda job=BINARY_JOBS[name], convert=convert: job(
                    *convert(*simulate_binary(700_000, seed=1))
                ),
            )


if __name__ == "__main__":
    print(timing.HEADER)
    for job_name, prepare_job in iter_jobs():
        if re.search(sys.argv[1] if sys.argv[1:] else "", job_name):
            timing.compare_speed(job_name, *prepare_job())
