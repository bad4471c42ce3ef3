"""Small decision trees on encoded features, stored as arrays for use with any array library."""

from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np

from calibrant.maps.base import ParameterArray, check_range, check_shape
from calibrant.numerics.arrays import Array, cast_like, gather, get_namespace
from calibrant.validation.errors import format_list, require_condition

MAX_LEAVES = 8
"""A bit mask of a tree's leaves must fit in one byte."""
MAX_TREES = 2_000
MAX_ABS_LOGIT_OFFSET = 1e6
"""The bound on the contribution of one table entry or leaf to a logit."""
# The leaf masks of one block of trees and rows fit in the CPU cache.
_TREES_PER_BLOCK, _ROWS_PER_BLOCK = 64, 2048
_LEAF_INDEX_BY_MASK = np.log2(np.arange(256).clip(1)).astype(np.intp)  # for masks with one bit set


@dataclass(frozen=True, eq=False)
class DecisionTree:
    """A tree as a sequence of splits. Rows start in leaf 0, and split i creates leaf i + 1."""

    split_leaves: tuple[int, ...]
    """The leaf that each split divides."""
    split_columns: tuple[int, ...]
    """The feature column that each split tests."""
    split_codes: tuple[ParameterArray, ...]
    """The codes that each split assigns to its new leaf."""
    leaf_values: ParameterArray
    """The logit offset of each leaf."""

    def compute_leaf_masks(self, code_counts: list[int]) -> dict[int, np.ndarray]:
        """Compute the bit mask of reachable leaves for each code of each tested column."""
        masks = {column: np.ones(code_counts[column], np.uint8) for column in self.split_columns}
        for new_leaf, (leaf, column, codes) in enumerate(self.splits, 1):
            for mask in masks.values():
                mask |= (mask >> leaf & 1) << new_leaf
            is_in_new_leaf = np.zeros(code_counts[column], bool)
            is_in_new_leaf[codes.astype(np.intp)] = True
            masks[column] &= ~np.where(is_in_new_leaf, 1 << leaf, 1 << new_leaf).astype(np.uint8)
        return masks

    @property
    def splits(self) -> list[tuple[int, int, np.ndarray]]:
        """The (leaf, column, codes) tuple of each split."""
        return list(zip(self.split_leaves, self.split_columns, self.split_codes, strict=True))

    def validate(self, code_counts: list[int]) -> None:
        """Raise ValueError unless the tree is valid for columns with `code_counts` codes."""
        split_count = len(self.split_leaves)
        require_condition(
            0 < split_count < MAX_LEAVES,
            f"a tree must have from 2 to {MAX_LEAVES} leaves, got {split_count + 1}",
        )
        require_condition(
            len(self.split_columns) == len(self.split_codes) == split_count,
            f"a tree's columns and moved must each have {split_count} entries, "
            f"got {len(self.split_columns)} and {len(self.split_codes)}",
        )
        check_shape("a tree's values", self.leaf_values, (split_count + 1,))
        check_range(
            "a tree's values", self.leaf_values, -MAX_ABS_LOGIT_OFFSET, MAX_ABS_LOGIT_OFFSET
        )
        for index, (leaf, column, codes) in enumerate(self.splits):
            is_well_formed = (
                0 <= leaf <= index and 0 <= column < len(code_counts) and codes.ndim == 1
            )
            require_condition(
                is_well_formed and set(codes.tolist()) <= set(range(code_counts[column])),
                f"split {index} of a tree must refer to an existing leaf, column and codes, "
                f"got leaf {leaf} and column {column}",
            )


@dataclass(frozen=True, eq=False)
class FeatureCorrection:
    """An additive logit offset: one table entry per column, plus one leaf value per tree."""

    tables: tuple[ParameterArray, ...]
    trees: tuple[DecisionTree, ...]

    @cached_property
    def _tree_blocks(self) -> list[tuple[dict[int, np.ndarray], np.ndarray]]:
        """For each block of trees: the (code, tree) masks by column, and the (tree, mask) values.

        A row's leaf is the single bit in the intersection of its codes' masks, as in QuickScorer
        (Lucchese et al., 2015). This needs one lookup per column, rather than one per node.
        """
        code_counts, blocks = [len(table) for table in self.tables], []
        for trees in batched(self.trees, _TREES_PER_BLOCK, strict=False):
            masks: dict[int, np.ndarray] = {}
            for index, tree in enumerate(trees):
                for column, mask in tree.compute_leaf_masks(code_counts).items():
                    if column not in masks:
                        masks[column] = np.full((code_counts[column], len(trees)), 255, np.uint8)
                    masks[column][:, index] = mask
            blocks.append(
                (
                    masks,
                    np.array(
                        [tree.leaf_values.take(_LEAF_INDEX_BY_MASK, mode="clip") for tree in trees]
                    ),
                )
            )
        return blocks

    def compute_logit_offsets(self, columns: list[Array], x: Array) -> Array:
        """Compute each row's logit offset from the codes in `columns`, with the dtype of `x`."""
        xp = get_namespace(x)
        if xp is np and len(columns[0]) > _ROWS_PER_BLOCK:
            row_blocks = (
                [codes[start : start + _ROWS_PER_BLOCK] for codes in columns]
                for start in range(0, len(columns[0]), _ROWS_PER_BLOCK)
            )
            return np.concatenate([self.compute_logit_offsets(block, x) for block in row_blocks])
        offsets = sum(
            gather(cast_like(table, x), codes)
            for table, codes in zip(self.tables, columns, strict=True)
        )
        for masks, values in self._tree_blocks:
            leaf_bits = None
            for column, mask in masks.items():
                column_bits = xp.take(xp.asarray(mask), columns[column], axis=0)
                leaf_bits = column_bits if leaf_bits is None else leaf_bits & column_bits
            tree_starts = xp.asarray(256 * np.arange(len(values)))
            offsets = offsets + xp.sum(
                gather(cast_like(values, x), leaf_bits + tree_starts), axis=1
            )
        return offsets

    def validate(self, code_counts: list[int]) -> None:
        """Raise ValueError unless the tables and trees match columns with `code_counts` codes."""
        shapes = [table.shape for table in self.tables]
        require_condition(
            shapes == [(code_count,) for code_count in code_counts],
            f"tables must have the lengths {format_list(code_counts)}, got {format_list(shapes)}",
        )
        check_range(
            "tables", np.concatenate(self.tables), -MAX_ABS_LOGIT_OFFSET, MAX_ABS_LOGIT_OFFSET
        )
        require_condition(
            len(self.trees) <= MAX_TREES,
            f"trees must have at most {MAX_TREES:,} entries, got {len(self.trees):,}",
        )
        for tree in self.trees:
            tree.validate(code_counts)
