"""Fit boosted trees with LightGBM and early stopping, and convert them to `DecisionTree`."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import numpy as np

from calibrant.maps.trees import MAX_LEAVES, DecisionTree
from calibrant.methods.features.additive_model import TrainingRows
from calibrant.numerics.blocks import get_thread_count, map_parallel
from calibrant.validation.errors import import_extra
from calibrant.validation.features import MAX_FEATURE_CODES, FeatureEncoder

MAX_TREES = 300  # over all folds, which bounds the size of the generated SQL
_ROUNDS_PER_CHECKPOINT = 5  # boosting rounds between evaluations of the validation loss
_EARLY_STOPPING_CHECKPOINTS = 3  # stop after this many checkpoints without an improvement
_LIGHTGBM_PARAMS = {  # tuned on the eight tasks of docs/features.md
    "objective": "cross_entropy",
    "num_leaves": MAX_LEAVES,
    "learning_rate": 0.25,
    "min_data_in_leaf": 1,
    "min_sum_hessian_in_leaf": 3,
    "lambda_l2": 10,
    "feature_fraction": 0.5,
    # Use only one-vs-rest splits, since the additive model already shrinks the levels.
    "max_cat_to_onehot": MAX_FEATURE_CODES + 1,
    "max_bin": MAX_FEATURE_CODES,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "enable_bundle": False,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}

type _Node = dict[str, Any]  # a node of LightGBM's JSON model dump


def fit_boosted_trees(
    splits: Sequence[TrainingRows],
    encoders: list[FeatureEncoder],
    folds: Sequence[int],
    initial_offsets: list[np.ndarray],
) -> list[list[DecisionTree]]:
    """Fit trees for each of `folds` on the other rows of its split, from its `initial_offsets`.

    All folds stop at the checkpoint with the lowest total validation loss.
    """
    thread_count = get_thread_count() if len(folds) == 1 else 1
    # OpenMP keeps a pool of threads for each thread that calls it. After a fork, the caller's pool
    # has no threads and would hang, so LightGBM runs on a new thread.
    with ThreadPoolExecutor(1) as worker:

        def map_on_worker[Item, T](function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
            return worker.submit(copy_context().run, map_parallel, function, items).result()

        boosters = map_on_worker(
            lambda i: _FoldBooster(splits[i], encoders, folds[i], initial_offsets[i], thread_count),
            range(len(folds)),
        )
        best_checkpoint = 0
        for checkpoint in range(1, MAX_TREES // (_ROUNDS_PER_CHECKPOINT * len(folds)) + 1):
            map_on_worker(_FoldBooster.run_boosting_rounds, boosters)
            best_checkpoint = int(np.sum([booster.losses for booster in boosters], axis=0).argmin())
            if checkpoint - best_checkpoint >= _EARLY_STOPPING_CHECKPOINTS:
                break
        return map_on_worker(lambda booster: booster.extract_trees(best_checkpoint), boosters)


def _set_lightgbm_log_level() -> None:
    """Set LightGBM's thread-local log level, so that this thread prints no warnings to stdout.

    Only a call that parses parameters sets it, and ``reset_parameter`` would change the trees.
    """
    lightgbm = import_extra("lightgbm", "features")
    lightgbm.Dataset(np.zeros((1, 1)), params={"verbose": -1, "num_threads": 1}).construct()


class _FoldBooster:
    """The booster of one fold, with its tree count and validation loss at each checkpoint."""

    def __init__(
        self,
        rows: TrainingRows,
        encoders: list[FeatureEncoder],
        fold: int,
        initial_offsets: np.ndarray,
        thread_count: int,
    ) -> None:
        lightgbm = import_extra("lightgbm", "features")
        self.encoders, is_validation = encoders, rows.fold == fold
        params = _LIGHTGBM_PARAMS | {"num_threads": thread_count, "seed": fold}
        categorical_columns = [j for j, encoder in enumerate(encoders) if not encoder.is_ordered]
        nan_codes = [encoder.missing_code if encoder.is_ordered else -1 for encoder in encoders]

        def build_dataset(mask: np.ndarray, reference: object = None) -> object:
            x = rows.codes[mask].astype(np.float32)
            x[rows.codes[mask] == nan_codes] = np.nan
            return lightgbm.Dataset(
                x,
                rows.y[mask],
                reference,
                weight=rows.weight[mask],
                init_score=(rows.logits + initial_offsets)[mask],
                categorical_feature=categorical_columns,
                params=params,
            )

        training_set = build_dataset(~is_validation)
        self.booster = lightgbm.Booster(params, training_set)
        self.booster.add_valid(build_dataset(is_validation, training_set), "validation")
        self.observed_code_masks = [
            np.bincount(codes[~is_validation], minlength=encoder.code_count) > 0
            for encoder, codes in zip(encoders, rows.codes.T, strict=True)
        ]
        self.validation_weight, self.tree_counts = float(rows.weight[is_validation].sum()), [0]
        self.losses = [self._compute_validation_loss()]

    def _compute_validation_loss(self) -> float:
        return float(self.booster.eval_valid()[0][2]) * self.validation_weight

    def run_boosting_rounds(self) -> None:
        """Boost up to the next checkpoint, and record its tree count and validation loss."""
        _set_lightgbm_log_level()
        for _ in range(_ROUNDS_PER_CHECKPOINT):
            self.booster.update()
        self.tree_counts.append(self.booster.current_iteration())
        self.losses.append(self._compute_validation_loss())

    def extract_trees(self, checkpoint: int) -> list[DecisionTree]:
        """Convert the trees up to `checkpoint`, omitting those without a split."""
        if not self.tree_counts[checkpoint]:
            return []
        trees = self.booster.dump_model(self.tree_counts[checkpoint])["tree_info"]
        roots = (tree["tree_structure"] for tree in trees)
        return [self._convert_tree(root) for root in roots if "split_index" in root]

    def _convert_tree(self, root: _Node) -> DecisionTree:
        """Convert a LightGBM tree to splits that each move a set of codes to a new leaf."""
        splits, leaf_values, stack = [], {}, [(root, 0)]
        while stack:
            node, leaf = stack.pop()
            if "leaf_value" in node:
                leaf_values[leaf] = node["leaf_value"]
                continue
            mask = self._compute_right_mask(node)
            old_leaf_child, new_leaf_child = node["left_child"], node["right_child"]
            if mask.mean() > 0.5:  # save the shorter list of codes
                mask, old_leaf_child, new_leaf_child = ~mask, new_leaf_child, old_leaf_child
            splits.append((leaf, node["split_feature"], np.flatnonzero(mask).astype(float)))
            stack += [(old_leaf_child, leaf), (new_leaf_child, len(splits))]
        leaves, columns, codes = zip(*splits, strict=True)
        return DecisionTree(
            leaves, columns, codes, np.array([leaf_values[leaf] for leaf in sorted(leaf_values)])
        )

    def _compute_right_mask(self, node: _Node) -> np.ndarray:
        """Return whether `node` sends each code right. Unobserved codes go to the larger child."""
        column = node["split_feature"]
        encoder, is_observed = self.encoders[column], self.observed_code_masks[column]
        if encoder.is_ordered:
            is_right = np.arange(encoder.code_count) > node["threshold"]
            is_right[encoder.missing_code] = not node["default_left"]
            is_observed = np.append(np.ones(encoder.missing_code, bool), is_observed[-1])
        else:
            is_right = np.ones(encoder.code_count, bool)
            is_right[[int(code) for code in str(node["threshold"]).split("||")]] = False
        left_weight, right_weight = (
            child.get("internal_weight", child.get("leaf_weight"))
            for child in (node["left_child"], node["right_child"])
        )
        return np.where(is_observed, is_right, right_weight > left_weight)
