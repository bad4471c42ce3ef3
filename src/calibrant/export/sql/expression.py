"""SQL arithmetic with operator precedence and interval analysis.

Expressions are formatted with coefficients first and minimal parentheses. Each one tracks the range
of its values, so that redundant guards against overflow and underflow can be omitted.
"""

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from calibrant.export.sql.dialect import Dialect, format_case_expression

# A nonzero floating-point sum is at least this multiple of the magnitude of either operand.
_MIN_RELATIVE_SUM = 2.0**-54

ARITHMETIC_OPERATORS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
BOOLEAN_OPERATORS: dict[str, np.ufunc] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "=": np.equal,
    "AND": np.logical_and,
    "OR": np.logical_or,
}


class Precedence(IntEnum):
    """The precedence of an expression's outermost operator. A higher value binds more tightly."""

    OR = 0
    AND = 1
    COMPARISON = 2
    SUM = 3
    PRODUCT = 4
    ATOM = 5


_PRECEDENCE_BY_OPERATOR = {
    "OR": Precedence.OR,
    "AND": Precedence.AND,
    "+": Precedence.SUM,
    "-": Precedence.SUM,
    "*": Precedence.PRODUCT,
    "/": Precedence.PRODUCT,
}


class ValueRange(NamedTuple):
    """The interval [`low`, `high`], and a lower bound on the magnitude of its nonzero values."""

    low: float = -math.inf
    high: float = math.inf
    min_nonzero_magnitude: float = 0.0

    @classmethod
    def from_bounds(cls, bounds: Iterable[float], min_magnitude: float = 0.0) -> ValueRange:
        """Return the smallest range that contains `bounds`, which is unbounded if any is NaN."""
        values = [float(bound) for bound in bounds]
        if any(map(math.isnan, values)):
            return cls()
        low, high = min(values), max(values)
        return cls(low, high, max(float(min_magnitude), low, -high))

    @classmethod
    def from_number(cls, value: float) -> ValueRange:
        """Return the range of the constant `value`."""
        return cls.from_bounds([value], math.inf if value == 0 else 0.0)

    def clip(self, low: float, high: float) -> ValueRange:
        """Return the range of the values after clipping them to [`low`, `high`]."""
        magnitudes = (abs(bound) for bound in (low, high, math.inf) if bound != 0)
        return ValueRange.from_bounds(
            (min(max(bound, low), high) for bound in self[:2]),
            min(self.min_nonzero_magnitude, *magnitudes),
        )

    def to_absolute(self) -> ValueRange:
        """Return the range of the absolute values."""
        return self._replace(low=max(0.0, self.low, -self.high), high=max(-self.low, self.high))

    def apply_operation(self, operation: np.ufunc, other: ValueRange) -> ValueRange:
        """Return the range of a sum, difference, product or quotient with `other`.

        Rounding is monotonic, so the bounds are also valid in floating point.
        """
        if operation is np.divide and other.low <= 0 <= other.high:
            return ValueRange()
        if operation is np.multiply:
            min_magnitude = self.min_nonzero_magnitude * other.min_nonzero_magnitude
        elif operation is np.divide:
            min_magnitude = self.min_nonzero_magnitude / other.to_absolute().high
        else:
            min_magnitude = _MIN_RELATIVE_SUM * max(
                self.to_absolute().low,
                other.to_absolute().low,
                min(self.min_nonzero_magnitude, other.min_nonzero_magnitude),
            )
        bounds = [operation(a, b) for a in self[:2] for b in other[:2]]
        return ValueRange.from_bounds(bounds, 0.0 if math.isnan(min_magnitude) else min_magnitude)


class SqlExpression(NamedTuple):
    """SQL text with its value range and the precedence of its outermost operator."""

    text: str
    value_range: ValueRange = ValueRange()
    precedence: Precedence = Precedence.ATOM

    def format_operand(self, min_precedence: int) -> str:
        """Return the text, in parentheses if its precedence is below `min_precedence`."""
        return self.text if self.precedence >= min_precedence else f"({self.text})"

    def negate(self) -> SqlExpression:
        """Return the expression with a unary minus."""
        low, high, min_magnitude = self.value_range
        return SqlExpression(
            "-" + self.format_operand(Precedence.ATOM),
            ValueRange(-high, -low, min_magnitude),
            Precedence.SUM,
        )


def build_binary_expression(
    operator: str, a: SqlExpression | float, b: SqlExpression | float, dialect: Dialect
) -> SqlExpression:
    """Build the expression ``a operator b``. At most one operand may be a constant."""
    if operator == "*" and not isinstance(b, SqlExpression):
        a, b = b, a
    # SQLite's parser stack is small, and a long operand uses less of it on the left.
    if operator == "+" and a != 1 and len(getattr(a, "text", "")) < len(getattr(b, "text", "")):
        a, b = b, a
    if operator in "+-" and not isinstance(b, SqlExpression) and b < 0:
        operator, b = "-" if operator == "+" else "+", -b
    if operator == "*" and isinstance(b, SqlExpression) and not isinstance(a, SqlExpression):
        b = _add_underflow_guard(b, abs(a), dialect)

    left, right = (
        x if isinstance(x, SqlExpression) else _build_literal(x, dialect) for x in (a, b)
    )
    precedence = _PRECEDENCE_BY_OPERATOR.get(operator, Precedence.COMPARISON)
    text = f"{left.format_operand(precedence)} {operator} {right.format_operand(precedence + 1)}"
    value_range = (
        left.value_range.apply_operation(ARITHMETIC_OPERATORS[operator], right.value_range)
        if operator in ARITHMETIC_OPERATORS
        else ValueRange()
    )
    return SqlExpression(text, value_range, precedence)


def _build_literal(value: float, dialect: Dialect) -> SqlExpression:
    """Build a constant operand. An integer needs no exponent, as the other operand is a double."""
    if isinstance(value, bool | np.bool_):
        return SqlExpression(f"({int(value)} = 1)")
    is_integer = abs(value) < 2**31 and value == int(value)
    text = str(int(value)) if is_integer else dialect.format_number(value)
    return SqlExpression(text, ValueRange.from_number(value))


def _add_underflow_guard(x: SqlExpression, factor: float, dialect: Dialect) -> SqlExpression:
    """Flush `x` to 0 where its product with `factor` could raise an underflow error."""
    if (
        not dialect.raises_on_underflow
        or factor > 0.5
        or x.value_range.min_nonzero_magnitude * factor > 1e-322
    ):
        return x
    threshold = float(f"{1e-290 / factor:.0e}")
    is_negligible = f"{dialect.format_call('ABS', x.text)} < {dialect.format_number(threshold)}"
    return SqlExpression(
        format_case_expression([(is_negligible, "0")], x.text),
        ValueRange.from_bounds([0, *x.value_range[:2]], threshold),
    )
