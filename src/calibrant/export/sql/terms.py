"""An array API namespace whose arrays are SQL expressions, for tracing a map's own functions.

A `SqlTerm` represents one number per row of a table. An SQL expression cannot bind a value to a
name, so the result of a table lookup remains a `CaseTerm`, and arithmetic on it is distributed over
its branches. One tree of CASE expressions then covers every use of the lookup.

The array API dictates the names of the namespace's functions. `abs` shadows the built-in.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, partialmethod
from itertools import pairwise
from types import ModuleType

import numpy as np

from calibrant.export.sql.dialect import Dialect, format_case_expression
from calibrant.export.sql.expression import (
    ARITHMETIC_OPERATORS,
    BOOLEAN_OPERATORS,
    SqlExpression,
    ValueRange,
    build_binary_expression,
)
from calibrant.numerics.arrays import Array

float32, float64, finfo, concat = np.float32, np.float64, np.finfo, np.concat

# The branching factor of a lookup. A deep tree overflows SQLite's parser, and a flat one is slow.
_MAX_CASE_BRANCHES = 8


@dataclass
class TraceContext:
    """The state that is shared by the terms of one expression."""

    dialect: Dialect
    nan_conditions: list[str]
    """Conditions under which the result is NaN. An inline NULL would be ignored by GREATEST."""

    def create_term(self, text: str, value_range: ValueRange | None = None) -> SqlTerm:
        """Create a term from SQL `text` that needs no parentheses as an operand."""
        return SqlTerm(SqlExpression(text, value_range or ValueRange()), self)


class SqlTerm:
    """An SQL expression with the interface of a one-dimensional float array."""

    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators
    dtype, ndim = np.dtype(float), 1

    def __init__(self, expression: SqlExpression, trace: TraceContext) -> None:
        self.expression, self.trace = expression, trace

    @property
    def text(self) -> str:
        return self.expression.text

    @property
    def value_range(self) -> ValueRange:
        return self.expression.value_range

    def with_value_range(self, low: float, high: float, min_magnitude: float = 0.0) -> SqlTerm:
        """Return the term with its range narrowed to bounds that an enclosing CASE guarantees."""
        value_range = ValueRange.from_bounds(
            self.value_range.clip(low, high)[:2],
            max(min_magnitude, self.value_range.min_nonzero_magnitude),
        )
        return SqlTerm(self.expression._replace(value_range=value_range), self.trace)

    def __array_namespace__(self) -> ModuleType:
        return sys.modules[__name__]

    def _apply(self, operator: str, other: Array) -> Array:
        return _apply_operator(operator, self, other)

    def _apply_reflected(self, operator: str, other: Array) -> Array:
        return _apply_operator(operator, other, self)

    __add__, __radd__ = partialmethod(_apply, "+"), partialmethod(_apply_reflected, "+")
    __sub__, __rsub__ = partialmethod(_apply, "-"), partialmethod(_apply_reflected, "-")
    __mul__, __rmul__ = partialmethod(_apply, "*"), partialmethod(_apply_reflected, "*")
    __truediv__, __rtruediv__ = partialmethod(_apply, "/"), partialmethod(_apply_reflected, "/")
    __lt__, __le__ = partialmethod(_apply, "<"), partialmethod(_apply, "<=")
    __gt__, __ge__ = partialmethod(_apply, ">"), partialmethod(_apply, ">=")
    __and__, __or__ = partialmethod(_apply, "AND"), partialmethod(_apply, "OR")
    __eq__ = partialmethod(_apply, "=")

    def __neg__(self) -> Array:
        return _dispatch_operation(
            np.negative, lambda trace, a: SqlTerm(a.expression.negate(), trace), self
        )

    def __abs__(self) -> Array:
        return abs(self)

    def __bool__(self) -> bool:
        raise TypeError("an SqlTerm has no truth value; use where() to branch on scores")

    def clip(self, low: Array = None, high: Array = None) -> Array:
        """Clip the term to the constants `low` and `high`. None means unbounded."""
        bounds = -np.inf if low is None else float(low), np.inf if high is None else float(high)
        return _dispatch_operation(
            lambda a: np.clip(a, *bounds), lambda _, a: ClippedTerm(a, *bounds), self
        )

    def locate(self, starts: np.ndarray) -> BranchIndex:
        """Return the index of the last of the ascending `starts` that is at most this term."""
        return IntervalIndex(self, starts)


class BooleanTerm(SqlTerm):
    """A term with a boolean value."""


class ClippedTerm(SqlTerm):
    """`inner` clipped to [`low`, `high`]. Lookup branches within those bounds omit the clip."""

    inner: SqlTerm
    low: float
    high: float

    def __init__(self, inner: SqlTerm, low: float, high: float) -> None:
        if isinstance(inner, ClippedTerm):
            low, high = np.clip([inner.low, inner.high], low, high).tolist()
            inner = inner.inner
        self.inner, self.low, self.high = inner, low, high
        expression, dialect = inner.expression, inner.trace.dialect
        if low > inner.value_range.low:
            expression = SqlExpression(
                dialect.format_call("GREATEST", expression.text, dialect.format_clip_bound(low))
            )
        if high < inner.value_range.high:
            expression = SqlExpression(
                dialect.format_call("LEAST", expression.text, dialect.format_clip_bound(high))
            )
        super().__init__(
            expression._replace(value_range=inner.value_range.clip(low, high)), inner.trace
        )

    def with_value_range(self, low: float, high: float, min_magnitude: float = 0.0) -> SqlTerm:
        if self.low < low <= high < self.high:
            return self.inner.with_value_range(low, high, min_magnitude)
        return super().with_value_range(low, high, min_magnitude)

    def is_clip_redundant(self, operator: str, constant: float) -> bool:
        """Return whether a comparison with `constant` has the same result for `inner`."""
        if operator in ("<", ">="):
            return self.low < constant <= self.high
        return operator in ("<=", ">") and self.low <= constant < self.high

    def __neg__(self) -> Array:
        # The clip stays outermost, so that it can merge with a later clip.
        return (-self.inner).clip(-self.high, -self.low)


class CaseTerm(SqlTerm):
    """A term with a constant or another term for each branch of `index`."""

    def __init__(self, index: BranchIndex, branches: list[Array]) -> None:
        self.index, self.branches, self.trace = index, branches, index.trace

    @cached_property
    def expression(self) -> SqlExpression:  # type: ignore[override]
        text = self.index.format_case([_format_value(x, self.trace) for x in self.branches])
        if all(isinstance(branch, BooleanTerm | np.bool_) for branch in self.branches):
            return SqlExpression(f"({text})")
        # Without the cast, PostgreSQL would type a CASE of constants as NUMERIC.
        return SqlExpression(
            self.trace.dialect.cast_to_double(text), _compute_union_range(self.branches)
        )


class BranchIndex:
    """The base class of symbolic indices, which select one CASE branch for each row."""

    trace: TraceContext

    def pick(self, table: np.ndarray) -> CaseTerm:
        """Return ``table[index]`` as a term."""
        return CaseTerm(self, list(table))

    def get_branch_term(self, term: SqlTerm, branch: int) -> SqlTerm | None:
        """Return `term` with its range narrowed to `branch`, or None unless it is the key."""
        return None

    def format_case(self, results: list[str]) -> str:
        """Format the CASE expression that selects among `results`, one for each branch."""
        raise NotImplementedError


class IntervalIndex(BranchIndex):
    """The index of the half-open interval between consecutive `starts` that contains `key`."""

    def __init__(self, key: SqlTerm, starts: np.ndarray) -> None:
        self.key, self.trace = key, key.trace
        self.edges = [-np.inf, *starts[1:].tolist(), np.inf]

    def get_branch_term(self, term: SqlTerm, branch: int) -> SqlTerm | None:
        low, next_edge = self.edges[branch : branch + 2]
        high = next_edge if next_edge == np.inf else np.nextafter(next_edge, -np.inf)
        return term.with_value_range(low, high) if term is self.key else None

    def format_case(self, results: list[str]) -> str:
        def format_search_tree(branches: np.ndarray) -> str:
            if len(branches) == 1:
                return results[branches[0]]
            subtrees = np.array_split(branches, min(_MAX_CASE_BRANCHES, len(branches)))
            when_clauses = [
                ((self.key < self.edges[next_subtree[0]]).text, format_search_tree(subtree))
                for subtree, next_subtree in pairwise(subtrees)
            ]
            return format_case_expression(when_clauses, format_search_tree(subtrees[-1]))

        # Skip the branches below the key's range, and merge adjacent ones with equal results.
        start = int(np.searchsorted(self.edges[1:], self.key.value_range.low, side="right"))
        run_starts = [
            i for i in range(start, len(results)) if i == start or results[i] != results[i - 1]
        ]
        return format_search_tree(np.array(run_starts))


class ConditionalIndex(BranchIndex):
    """An index of conditions that each select a branch or a nested index, and a default branch.

    `lookups` are tested after `conditions`. They map an expression to its (value, branch) pairs, so
    that a long expression appears only once.
    """

    def __init__(
        self,
        conditions: Sequence[tuple[str, int | ConditionalIndex]],
        trace: TraceContext,
        lookups: Mapping[str, list[tuple[str, int]]] | None = None,
    ) -> None:
        self.conditions, self.trace, self.lookups = conditions, trace, lookups or {}

    def format_case(self, results: list[str]) -> str:
        *branch_results, default = results

        def get_result(branch: int | ConditionalIndex) -> str:
            if isinstance(branch, ConditionalIndex):
                return branch.format_case(results)
            return branch_results[branch] if branch < len(branch_results) else default

        def build_when_clauses(
            conditions: Sequence[tuple[str, int | ConditionalIndex]],
        ) -> list[tuple[str, str]]:
            clauses = ((condition, get_result(branch)) for condition, branch in conditions)
            return [(condition, result) for condition, result in clauses if result != default]

        fallback = default
        for subject, values in self.lookups.items():
            fallback = format_case_expression(build_when_clauses(values), fallback, subject)
        return format_case_expression(build_when_clauses(self.conditions), fallback)

    def switch(self, branches: list[SqlTerm], default: SqlTerm) -> SqlTerm:
        """Return ``branches[index]`` as a term, or `default` where the index is out of range."""
        results = [_format_value(x, self.trace) for x in (*branches, default)]
        return self.trace.create_term(self.format_case(results))


def select_first_match(
    cases: list[tuple[SqlTerm, float]], default: Array, trace: TraceContext
) -> SqlTerm:
    """Return the constant of the first true condition in `cases`, or else `default`."""
    index = ConditionalIndex([(condition.text, i) for i, (condition, _) in enumerate(cases)], trace)
    branches = [*(value for _, value in cases), default]
    if not isinstance(default, SqlTerm):
        return CaseTerm(index, branches)
    text = index.format_case([_format_value(branch, trace) for branch in branches])
    if text == default.text:
        return default
    return trace.create_term(text, _compute_union_range(branches))


def _format_value(value: SqlTerm | float | np.bool_, trace: TraceContext) -> str:
    """Return the SQL of a term or of a constant."""
    if isinstance(value, bool | np.bool_):
        return f"({int(value)} = 1)"
    return value.text if isinstance(value, SqlTerm) else trace.dialect.format_number(value)


def _compute_union_range(values: Sequence[SqlTerm | float]) -> ValueRange:
    """Compute the smallest range that contains the ranges of all `values`."""
    ranges = [
        x.value_range if isinstance(x, SqlTerm) else ValueRange.from_number(x) for x in values
    ]
    return ValueRange.from_bounds(
        [bound for value_range in ranges for bound in value_range[:2]],
        min(value_range.min_nonzero_magnitude for value_range in ranges),
    )


def _dispatch_operation(
    evaluate: Callable[..., Array], build_term: Callable[..., Array], *operands: Array
) -> Array:
    """Apply an operation by constant folding, by distribution over a CASE, or by emitting SQL.

    ``evaluate(*operands)`` handles constants, and ``build_term(trace, *operands)`` handles terms.
    """
    terms = [operand for operand in operands if isinstance(operand, SqlTerm)]
    if not terms:
        return evaluate(*operands)
    if (case_term := _find_distributable_case(terms)) is None:
        return build_term(terms[0].trace, *operands)
    index = case_term.index
    results = [
        _dispatch_operation(
            evaluate, build_term, *(_get_branch_operand(x, index, branch) for x in operands)
        )
        for branch in range(len(case_term.branches))
    ]
    return CaseTerm(index, results)


def _find_distributable_case(terms: list[SqlTerm]) -> CaseTerm | None:
    """Return the first `CaseTerm` in `terms`, unless distributing over it would duplicate SQL."""
    case_term = next((term for term in terms if isinstance(term, CaseTerm)), None)
    if case_term is None or any(_get_branch_operand(x, case_term.index, 0) is None for x in terms):
        return None
    has_constant_branches = not any(isinstance(branch, SqlTerm) for branch in case_term.branches)
    return case_term if has_constant_branches or len(terms) > 1 else None


def _get_branch_operand(operand: Array, index: BranchIndex, branch: int) -> Array:
    """Return the value of `operand` within `branch`, or None for a term unrelated to `index`."""
    if not isinstance(operand, SqlTerm):
        return operand
    if isinstance(operand, CaseTerm) and operand.index is index:
        return operand.branches[branch]
    return index.get_branch_term(operand, branch)


def _apply_operator(operator: str, left: Array, right: Array) -> Array:
    """Apply a binary SQL `operator`, and simplify ``x ± 0``, ``x * 1`` and ``x * 0``."""

    def build_term(trace: TraceContext, a: Array, b: Array) -> Array:
        term, other = (b, a) if operator in "+*" and not isinstance(a, SqlTerm) else (a, b)
        if operator in "+-*" and not isinstance(other, SqlTerm) and other == int(operator == "*"):
            return term
        if operator == "*" and not isinstance(other, SqlTerm) and other == 0:
            return 0.0
        if (
            isinstance(a, ClippedTerm)
            and not isinstance(b, SqlTerm)
            and a.is_clip_redundant(operator, b)
        ):
            a = a.inner
        a, b = (x.expression if isinstance(x, SqlTerm) else x for x in (a, b))
        term_type = SqlTerm if operator in ARITHMETIC_OPERATORS else BooleanTerm
        return term_type(build_binary_expression(operator, a, b, trace.dialect), trace)

    ufunc = (ARITHMETIC_OPERATORS | BOOLEAN_OPERATORS)[operator]
    return _dispatch_operation(ufunc, build_term, left, right)


def _apply_function(name: str, ufunc: np.ufunc, x: Array, min_magnitude: float = 0.0) -> Array:
    """Apply the SQL function `name`, which is ABS or increasing, and equivalent to `ufunc`."""

    def build_term(trace: TraceContext, a: SqlTerm) -> SqlTerm:
        value_range = (
            a.value_range.to_absolute()
            if name == "ABS"
            else ValueRange.from_bounds(map(ufunc, a.value_range[:2]), min_magnitude)
        )
        return trace.create_term(trace.dialect.format_call(name, a.text), value_range)

    return _dispatch_operation(ufunc, build_term, x)


abs = partial(_apply_function, "ABS", np.abs)
log = partial(_apply_function, "LN", np.log, min_magnitude=2.0**-54)
sqrt = partial(_apply_function, "SQRT", np.sqrt)


def exp(x: Array) -> Array:
    """Compute the exponential, after clipping `x` to the dialect's `exp_limits`."""
    limits = x.trace.dialect.exp_limits if isinstance(x, SqlTerm) else (None, None)
    return _apply_function("EXP", np.exp, x.clip(*limits) if any(limits) else x)


def log1p(x: Array) -> Array:
    """Compute ``log(1 + x)``."""
    return log(1 + x)


def asarray(x: Array) -> Array:
    """Return a term unchanged, and convert any other value to a NumPy array."""
    return x if isinstance(x, SqlTerm) else np.asarray(x)


def astype(x: Array, dtype: object, copy: bool = True) -> Array:
    """Convert a boolean term to 0 or 1. Any other term is already a double."""
    return where(x, 1.0, 0.0) if isinstance(x, BooleanTerm) else x


def where(condition: Array, x: Array, y: Array) -> Array:
    """Select `x` where `condition` is true, else `y`. A NaN `x` is recorded in `nan_conditions`."""
    if isinstance(x, float) and np.isnan(x):
        condition.trace.nan_conditions.append(condition.text)
        return y

    def build_term(trace: TraceContext, predicate: Array, a: Array, b: Array) -> Array:
        if not isinstance(predicate, SqlTerm):
            return a if predicate else b
        when_clause = predicate.text, _format_value(a, trace)
        text = format_case_expression([when_clause], _format_value(b, trace))
        return trace.create_term(trace.dialect.cast_to_double(text), _compute_union_range([a, b]))

    return _dispatch_operation(lambda *values: np.where(*values)[()], build_term, condition, x, y)
