"""Compare the held-out loss of `AutoCalibration` with that of peer libraries on the same splits.

python benchmarks/quality.py TASKS [--problem binary] [--only PATTERN] [--sizes 250,1000] [--cells]
python benchmarks/quality.py simulated [the same options]

TASKS is a directory of .npz files, each with `scores` of shape (n,) or (n, k), zero-based labels
`y`, and `kind`, which is "proba" or "logit". The simulators are in simulations.py. With
--cache DIRECTORY, the peers' results are cached between runs. docs/default.md defines the reported
statistics, and a cell: one task at one calibration size.
"""

import argparse
import contextlib
import io
import json
import re
import warnings
import zlib
from functools import partial
from pathlib import Path

import betacal
import lightgbm
import numpy as np
import pandas as pd
import probcal
import splinecalib
from probmetrics_compat import ETSCalibrator, VectorScalingCalibrator, get_calibrator
from scipy.special import expit, logit, softmax
from simulations import SIMULATORS
from sklearn.calibration import _SigmoidCalibration
from sklearn.isotonic import IsotonicRegression

import calibrant as cb

CALIBRANT, UNCALIBRATED = "calibrant", "no calibration"
LARGE_SIZE = 16_000  # cells with at least this many calibration rows are reported separately
TASK_SIZES = (250, 1000, 4000, LARGE_SIZE, 60_000)
SIMULATED_SIZES = (30, 250, 2000, LARGE_SIZE, 125_000, 1_000_000)
# A method is skipped in cells that exceed its maximum number of calibration rows.
DEFAULT_MAX_ROWS = 125_000
MAX_ROWS = {
    "splinecalib": 60_000,
    "probcal selector": 60_000,
    CALIBRANT: np.inf,
    UNCALIBRATED: np.inf,
    "scikit-learn isotonic": np.inf,
    "scikit-learn sigmoid on logits": np.inf,
    "LightGBM": np.inf,
    "probmetrics temperature": np.inf,
}


class Split:
    """A calibration set and a test set, in each representation that a method requires.

    `scores` (in the input dtype), `float_scores` and `probabilities` are lists of two arrays: the
    calibration set, then the test set. `y` is the calibration labels. `test_targets` is the true
    class probabilities of the test rows, or their one-hot labels. `class_prior` is the proportion
    of each class.
    """

    def __init__(self, scores, score_kind, y, test_targets, class_prior):
        self.scores, self.y = scores, y
        self.test_targets, self.class_prior = test_targets, class_prior
        self.float_scores = [array.astype(float) for array in scores]
        self.is_logit = score_kind == "logit"
        self.probabilities = [self._to_probabilities(array) for array in self.float_scores]

    def _to_probabilities(self, scores):
        if scores.ndim == 1:
            return to_class_probabilities(expit(scores) if self.is_logit else scores)
        return softmax(scores, axis=1) if self.is_logit else normalize_rows(scores)

    def compute_logits(self):
        if self.is_logit:
            return self.float_scores
        link = logit if self.float_scores[0].ndim == 1 else np.log
        return [link(p.clip(1e-15, 1 - 1e-15)) for p in self.float_scores]


def to_class_probabilities(p):
    return np.stack([1 - p, p], axis=1) if p.ndim == 1 else p


def normalize_rows(p):
    return p / p.sum(axis=1, keepdims=True)


def predict_one_vs_rest(make_calibrator, y, train_scores, test_scores):
    if train_scores.ndim == 1:
        return make_calibrator().fit(train_scores, y).predict(test_scores)
    columns = [
        predict_one_vs_rest(make_calibrator, (y == j) * 1, train_scores[:, j], test_scores[:, j])
        for j in range(test_scores.shape[1])
    ]
    return normalize_rows(np.transpose(columns).clip(1e-6))


def predict_isotonic(split):
    scores = split.float_scores if split.float_scores[0].ndim == 1 else split.probabilities
    return predict_one_vs_rest(lambda: IsotonicRegression(out_of_bounds="clip"), split.y, *scores)


def predict_lightgbm(split):
    """Fit LightGBM to the logits, with early stopping on 20% of the rows; monotone if binary."""
    train_logits, test_logits = (z.reshape(len(z), -1) for z in split.compute_logits())
    k, validation_size = split.test_targets.shape[1], len(train_logits) // 5
    if k > 30:
        raise ValueError(f"LightGBM fits one tree per class per round: expected k <= 30, got {k}")
    binary_parameters = {"objective": "binary", "monotone_constraints": [1]}
    model = lightgbm.train(
        {"verbose": -1, "num_threads": 1}
        | (binary_parameters if k == 2 else {"objective": "multiclass", "num_class": k}),
        lightgbm.Dataset(train_logits[validation_size:], split.y[validation_size:]),
        num_boost_round=300,
        valid_sets=[lightgbm.Dataset(train_logits[:validation_size], split.y[:validation_size])],
        callbacks=[lightgbm.early_stopping(10, verbose=False)],
    )
    return model.predict(test_logits)


def predict_calibrant(split):
    cal = cb.AutoCalibration(classes=range(split.test_targets.shape[1]))
    return cal.fit(split.scores[0], split.y).transform(split.scores[1])


def make_matrix_predictor(make_calibrator):
    """Return a predictor for a calibrator whose input is an (n, k) probability matrix."""

    def predict(split):
        train_p, test_p = split.probabilities
        return make_calibrator().fit(train_p, split.y).predict_proba(test_p)

    return predict


def make_probmetrics_predictor(calibrator_name):
    return make_matrix_predictor(lambda: get_calibrator(calibrator_name))


def make_binary_predictor(make_calibrator, method_name):
    """Return a predictor for a calibrator whose input is the positive class's probability."""

    def predict(split):
        calibrator = make_calibrator()
        calibrator.fit(split.probabilities[0][:, 1], split.y)
        return getattr(calibrator, method_name)(split.probabilities[1][:, 1])

    return predict


def predict_sms(split):
    """Fall back to SVS above 256 classes: SMS has k² parameters, and its authors also skip it."""
    k = split.probabilities[0].shape[1]
    return make_probmetrics_predictor("sms" if k <= 256 else "svs")(split)


# Method name -> predictor: a function that fits to a Split and returns test probabilities.
COMMON_METHODS = {
    CALIBRANT: predict_calibrant,
    UNCALIBRATED: lambda split: split.probabilities[1],
    "scikit-learn sigmoid": lambda split: predict_one_vs_rest(
        _SigmoidCalibration, split.y, *split.float_scores
    ),
    "scikit-learn isotonic": predict_isotonic,
    "LightGBM": predict_lightgbm,
    "probmetrics ts-mix": make_probmetrics_predictor("ts-mix"),
    "probmetrics ETS": make_matrix_predictor(ETSCalibrator),
}
METHODS = {
    "binary": COMMON_METHODS
    | {
        "scikit-learn sigmoid on logits": lambda split: predict_one_vs_rest(
            _SigmoidCalibration, split.y, *split.compute_logits()
        ),
        "betacal": make_binary_predictor(betacal.BetaCalibration, "predict"),
        "splinecalib": make_binary_predictor(splinecalib.SplineCalib, "calibrate"),
        "probcal selector": make_binary_predictor(probcal.CalibratorSelector, "predict_proba"),
        "probmetrics quadratic": make_probmetrics_predictor("quadratic-scaling"),
        "probmetrics Venn-Abers": make_probmetrics_predictor("ivap"),
    },
    "multiclass": COMMON_METHODS
    | {
        "probmetrics temperature": make_probmetrics_predictor("temp-scaling"),
        "probmetrics vector": make_matrix_predictor(VectorScalingCalibrator),
        "probmetrics SVS": make_probmetrics_predictor("svs"),
        "probmetrics SMS": predict_sms,
    },
}


def get_repeat_count(train_size, k):
    return 2 if k > 2 or train_size > LARGE_SIZE else 3 if train_size == LARGE_SIZE else 6


def iter_task_splits(task_name, task, train_size):
    """Yield seeded random splits of `task`, skipping those with too few rows or class members."""
    scores, y = task["scores"], task["y"]
    k = to_class_probabilities(scores[:1]).shape[1]
    class_prior = np.bincount(y, minlength=k) / len(y)
    for repeat in range(get_repeat_count(train_size, k)):
        order = np.random.default_rng([zlib.crc32(task_name.encode()), repeat]).permutation(len(y))
        order = order if train_size >= LARGE_SIZE else order[:20_000]
        train_rows, test_rows = order[:train_size], order[max(train_size, len(order) // 2) :]
        is_valid_size = 2 * k <= train_size <= 0.55 * len(order)
        if is_valid_size and (k > 2 or 5 <= y[train_rows].sum() <= train_size - 5):
            test_targets = y[test_rows, None] == np.arange(k)
            split_scores = [scores[train_rows], scores[test_rows]]
            yield Split(split_scores, task["kind"], y[train_rows], test_targets, class_prior)


def iter_simulated_splits(task_name, simulate, train_size):
    """Yield splits with independent calibration sets and one shared test set.

    The test targets are the true probabilities instead of labels, which reduces variance.
    """
    rng = np.random.default_rng([zlib.crc32(task_name.encode()), train_size])
    test_logits, test_targets = simulate(rng, max(20_000, train_size // 5))
    test_targets = to_class_probabilities(test_targets)
    k = test_targets.shape[1]
    for _ in range(get_repeat_count(train_size, k) if train_size >= 2 * k else 0):
        z, p = simulate(rng, train_size)
        cumulative_p = to_class_probabilities(p).cumsum(axis=1)[:, :-1]
        y = (rng.random((train_size, 1)) > cumulative_p).sum(axis=1)
        scores = [expit(z), expit(test_logits)] if k == 2 else [z, test_logits]
        if np.ptp(y):
            score_kind = "proba" if k == 2 else "logit"
            yield Split(scores, score_kind, y, test_targets, test_targets.mean(axis=0))


def compute_relative_losses(p, split):
    """Return the log loss and Brier score of `p`, as percentages of those of the class prior."""
    p = to_class_probabilities(np.asarray(p, dtype=float))
    class_prior = split.class_prior[split.class_prior > 0]
    if not np.allclose(p.sum(axis=1), 1, atol=1e-3) or p.min() < 0:
        raise ValueError("each row of p must be non-negative and sum to 1 within 1e-3")
    log_loss = -(split.test_targets * np.log(p.clip(1e-12))).sum(axis=1).mean()
    brier_score = 1 + (p * (p - 2 * split.test_targets)).sum(axis=1).mean()
    return {
        "log loss": 100 * log_loss / -(class_prior @ np.log(class_prior)),
        "Brier": 100 * brier_score / (1 - class_prior @ class_prior),
    }


def evaluate_methods(splits, methods):
    """Yield a record of losses for each split and method."""
    for split in splits:
        for method_name, predict in methods.items():
            if len(split.y) > MAX_ROWS.get(method_name, DEFAULT_MAX_ROWS):
                continue
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    losses = compute_relative_losses(predict(split), split)
            except Exception:
                if method_name == CALIBRANT:
                    raise
                # A peer that fails is scored on the uncalibrated probabilities.
                losses = compute_relative_losses(split.probabilities[1], split)
            yield {"method": method_name, **losses}


def evaluate_cell(splits, methods, cache_path):
    """Return the records of one cell. Peer records are read from `cache_path` if it exists."""
    if cache_path and cache_path.exists():
        peer_records = json.loads(cache_path.read_text())
        return [*evaluate_methods(splits, {CALIBRANT: predict_calibrant}), *peer_records]
    records = list(evaluate_methods(splits, methods))
    if cache_path:
        peer_records = [record for record in records if record["method"] != CALIBRANT]
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(json.dumps(peer_records))
    return records


def iter_tasks(source):
    """Yield (problem type, task name, function from a size to splits, default sizes).

    `source` is a directory of tasks, or "simulated".
    """
    if source == "simulated":
        for problem, simulators in SIMULATORS.items():
            for name, simulate in simulators.items():
                yield problem, name, partial(iter_simulated_splits, name, simulate), SIMULATED_SIZES
        return
    for path in sorted(Path(source).glob("*.npz")):
        task = dict(np.load(path))
        problem = "binary" if task["scores"].ndim == 1 else "multiclass"
        yield problem, path.stem, partial(iter_task_splits, path.stem, task), TASK_SIZES


def print_report(records, include_cells):
    means = records.pivot_table(["log loss", "Brier"], index=["task", "size"], columns="method")
    regret = {
        loss: means[loss].sub(means[loss].drop(columns=CALIBRANT).min(axis=1), axis=0)
        for loss in ("log loss", "Brier")
    }
    loss_increase = means["log loss"].sub(means["log loss"][UNCALIBRATED], axis=0)
    table = {
        "mean regret": regret["log loss"].mean(),
        "worst regret": regret["log loss"].max(),
        "worst harm": loss_increase.max(),
        "Brier regret": regret["Brier"].mean(),
    }
    print(pd.DataFrame(table).sort_values("mean regret").round(3).to_string())
    if include_cells:
        print(regret["log loss"][CALIBRANT].unstack().round(3).to_string(na_rep=""))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", help='a directory of tasks, or "simulated"')
    parser.add_argument("--problem", choices=list(METHODS))
    parser.add_argument("--only", default="", help="a regular expression that filters task names")
    parser.add_argument("--sizes", type=lambda text: [int(size) for size in text.split(",")])
    parser.add_argument("--cells", action="store_true", help="also list each task and size")
    parser.add_argument("--cache", type=Path, help="a cache directory for the peers' results")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    records = []
    for problem, name, iter_splits, default_sizes in iter_tasks(options.tasks):
        if options.problem in (None, problem) and re.search(options.only, name):
            for size in options.sizes or default_sizes:
                cache_path = options.cache and options.cache / f"{name} {size}.json"
                cell = {"problem": problem, "task": name, "size": size, "large": size >= LARGE_SIZE}
                cell_records = evaluate_cell(iter_splits(size), METHODS[problem], cache_path)
                records += [cell | record for record in cell_records]
    if not records:
        parser.error(
            f"no task in {options.tasks!r} matches --problem and --only "
            "and has enough rows for --sizes"
        )
    for (problem, is_large), group in pd.DataFrame(records).groupby(["problem", "large"]):
        print(f"\n{problem}, {'at least' if is_large else 'under'} {LARGE_SIZE:,} rows")
        print_report(group, options.cells)


if __name__ == "__main__":
    main()
