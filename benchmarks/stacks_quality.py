"""Evaluate CalibratedClassifier, PerGroup and estimate_prior on held-out data; print Markdown.

python benchmarks/stacks_quality.py classifier
python benchmarks/stacks_quality.py groups
python benchmarks/stacks_quality.py prior DIRECTORY    (.npz files with `scores` and `y`)
python benchmarks/stacks_quality.py refusals
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import expit, ndtri, softmax
from sklearn import datasets
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import calibrant as cb

MODELS = {
    "linear SVM": make_pipeline(StandardScaler(), LinearSVC(random_state=0)),
    "naive Bayes": GaussianNB(),
    "random forest": RandomForestClassifier(50, random_state=0),
}


def iter_datasets():
    """Yield (name, X, y) for the classification datasets that scikit-learn bundles."""
    for name in ("breast_cancer", "iris", "wine", "digits"):
        yield name, *getattr(datasets, f"load_{name}")(return_X_y=True)
    X, target = datasets.load_diabetes(return_X_y=True)
    yield "diabetes, above the median", X, target > np.median(target)


def compute_mean_test_loss(classifier, X, y, splits):
    return np.mean(
        [
            log_loss(
                y[test_rows],
                classifier.fit(X[train_rows], y[train_rows]).predict_proba(X[test_rows]),
            )
            for train_rows, test_rows in splits
        ]
    )


def print_classifier_table():
    """Print the mean test log loss over 5 stratified splits that each hold out 40% of the rows."""
    print("| data |", " | ".join(MODELS), "|\n|---|" + "---:|" * len(MODELS))
    loss_ratios = []
    for name, X, y in iter_datasets():
        splits = list(StratifiedShuffleSplit(5, test_size=0.4, random_state=0).split(X, y))
        cells = []
        for model in MODELS.values():
            calibrant_loss = compute_mean_test_loss(cb.CalibratedClassifier(model), X, y, splits)
            sklearn_loss = compute_mean_test_loss(CalibratedClassifierCV(model), X, y, splits)
            loss_ratios.append(calibrant_loss / sklearn_loss)
            cells.append(f"{calibrant_loss:.3f} / {sklearn_loss:.3f}")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    geometric_mean, lower_count = np.exp(np.log(loss_ratios).mean()), np.less(loss_ratios, 1).sum()
    print(
        f"\nLower in {lower_count} of {len(loss_ratios)}; "
        f"geometric mean of the ratios {geometric_mean:.3f}."
    )


def compute_group_losses(train_size, group_count, std, k, seed):
    """Return the test log losses of `AutoCalibration` and of `PerGroup` on simulated groups.

    Across groups, the intercepts have standard deviation `std`, and the log slopes `std / 3`.
    """
    rng, n = np.random.default_rng(seed), train_size + 50_000
    slopes = np.exp(rng.normal(-0.3, std / 3, (group_count, 1)))
    intercepts = rng.normal(0, std, (group_count, k))
    z, groups = rng.normal(0, 1.5, (n, k)), rng.integers(0, group_count, n)
    p = softmax(z, axis=1)
    y = (slopes[groups] * z + intercepts[groups] + rng.gumbel(size=z.shape)).argmax(1)
    train_rows, test_rows = slice(train_size), slice(train_size, None)
    p_global = cb.AutoCalibration().fit(p[train_rows], y[train_rows]).transform(p[test_rows])
    cal = cb.PerGroup().fit(p[train_rows], y[train_rows], groups=groups[train_rows])
    p_per_group = cal.transform(p[test_rows], groups[test_rows])
    return [cb.metrics.log_loss(y[test_rows], p_test) for p_test in (p_global, p_per_group)]


def print_groups_table():
    """Print the relative log loss of `PerGroup` against one global map, over 10 simulations."""
    std_values = (0, 0.2, 0.7)
    print("| classes | rows | groups |", " | ".join(f"spread {std}" for std in std_values), "|")
    print("|" + "---:|" * 6)
    designs = [(2, 300, 3), (2, 4000, 5), (2, 4000, 200), (5, 4000, 5), (5, 4000, 200)]
    for k, train_size, group_count in designs:
        cells = []
        for std in std_values:
            losses = [
                compute_group_losses(train_size, group_count, std, k, seed) for seed in range(10)
            ]
            global_loss, per_group_loss = np.mean(losses, axis=0)
            cells.append(f"{per_group_loss / global_loss - 1:+.2%}")
        print(f"| {k} | {train_size:,} | {group_count} |", " | ".join(cells), "|", flush=True)


def is_rejected(cal, scores):
    """Return whether `cal.estimate_prior(scores)` raises ValueError."""
    try:
        cal.estimate_prior(scores)
    except ValueError:
        return True
    return False


def print_prior_table(task_directory):
    """Print the total variation distance between estimated and true class priors.

    The calibrator is fitted to half of each task. The other half is resampled to random priors.
    """
    errors, rejections = {}, {batch_size: [] for batch_size in (20, 100, 5000)}
    for path in sorted(Path(task_directory).glob("*.npz")):
        task, rng = np.load(path), np.random.default_rng(0)
        x, y = task["scores"], task["y"].astype(int)
        train_rows, test_rows = np.array_split(rng.permutation(len(y)), 2)
        k = y.max() + 1
        min_class_count = min(
            np.bincount(y[rows], minlength=k).min() for rows in (train_rows, test_rows)
        )
        if k > 26 or min_class_count < 100:
            continue
        cal = cb.AutoCalibration().fit(x[train_rows], y[train_rows])
        task_errors = []
        for true_prior in rng.dirichlet(np.ones(k), 5):
            weights = (true_prior / np.bincount(y[test_rows]))[y[test_rows]]
            batch = x[rng.choice(test_rows, 5000, p=weights / weights.sum())]
            for batch_size, flags in rejections.items():
                flags.append(is_rejected(cal, batch[:batch_size]))
            if rejections[5000][-1]:
                continue
            estimates = cal.estimate_prior(batch), cal.predict_proba(batch).mean(axis=0), cal.prior_
            task_errors.append([np.abs(estimate - true_prior).sum() / 2 for estimate in estimates])
        if task_errors:
            errors[path.stem] = np.mean(task_errors, axis=0)
    print("| estimate | median error | worst error |\n|---|---:|---:|")
    error_matrix = np.array(list(errors.values()))
    for name, column in zip(
        ("`estimate_prior`", "mean probability", "`prior_`"), error_matrix.T, strict=True
    ):
        print(f"| {name} | {np.median(column):.3f} | {column.max():.3f} |")
    print(f"\n{len(errors)} tasks; the worst is {max(errors, key=lambda name: errors[name][0])}.")
    for batch_size, flags in rejections.items():
        print(f"Rejected {sum(flags)} of {len(flags)} batches of {batch_size:,} rows.")


def simulate_binormal(rng, separation, row_count, prevalence):
    """Return scores and labels. Each class has unit-variance normal logits, `separation` apart.

    If `prevalence` is None, it is sampled uniformly from [0, 1).
    """
    y = rng.random(row_count) < (rng.random() if prevalence is None else prevalence)
    return expit(rng.normal(separation * (y - 0.5))), y


def print_rejection_table():
    """Print the rejection rate of `estimate_prior`, over 200 fits to 2,000 binormal scores."""
    batch_designs = [(20, None), (100, None), (5000, None), (5000, 0.0)]  # (row count, prevalence)
    print("| AUC | 20 rows | 100 rows | 5,000 rows | 5,000 of one class | 5,000, cut at 0.6 |")
    print("|" + "---:|" * 6)
    for auc in (0.5, 0.6, 0.7, 0.8, 0.9, 0.99):
        simulate = partial(simulate_binormal, np.random.default_rng(0), np.sqrt(2) * ndtri(auc))
        rejections = []
        for _ in range(200):
            cal = cb.AutoCalibration().fit(*simulate(2000, 0.5))
            unshifted_scores = simulate(5000, 0.5)[0]
            batches = [simulate(*design)[0] for design in batch_designs]
            batches.append(unshifted_scores[cal.transform(unshifted_scores) < 0.6])
            rejections.append([is_rejected(cal, scores) for scores in batches])
        rates = np.mean(rejections, axis=0)
        print(f"| {auc} |", " | ".join(f"{rate:.1%}" for rate in rates), "|", flush=True)


COMMANDS = {
    "classifier": print_classifier_table,
    "groups": print_groups_table,
    "prior": print_prior_table,
    "refusals": print_rejection_table,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    COMMANDS[sys.argv[1]](*sys.argv[2:])
