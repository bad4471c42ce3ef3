"""SQL for segments and features, independent of the types of the table's columns.

Each column is parsed as text, as a number and as a time, and compared with the fitted levels or bin
edges. Hundreds of trees may read a feature's code, so the parsed values, the codes and the sum of
the correction terms are each computed once, in a separate `Scope`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from calibrant.exceptions import ExportError
from calibrant.export.sql.dialect import (
    LINE_BREAK,
    Dialect,
    format_case_expression,
    format_shortest_double,
)
from calibrant.export.sql.scopes import SCOPE_WRITERS, Scope
from calibrant.export.sql.terms import ConditionalIndex, TraceContext
from calibrant.maps import FeatureCorrectionMap
from calibrant.maps.trees import DecisionTree
from calibrant.validation.categories import CategoryIndex, format_category, parse_iso_time
from calibrant.validation.column_types import NUMERIC_MISSING_TOKENS
from calibrant.validation.features import FeatureEncoder
from calibrant.validation.segments import SegmentEncoder

# Sums are parenthesized in groups of this size, since parsers recurse once per term of a flat sum.
_MAX_TERMS_PER_GROUP = 16


class ParsedColumn(NamedTuple):
    """SQL for a column as text, as a number and as a time. The last two are NULL if unparsable."""

    text: str
    number: str
    time: str


class Predicate(NamedTuple):
    """A comparison, in parts, so that equalities with the same subject can share one CASE."""

    subject: str
    operator: str
    operand: str

    def __str__(self) -> str:
        return " ".join(self)


def _parse_column(
    column: str, dialect: Dialect, number_function: str, *, trim: bool, has_times: bool
) -> ParsedColumn:
    """Return the three parses of the quoted `column`. Without `has_times`, the time is NULL."""
    text = dialect.format_call(
        "ISO_TEXT" if has_times and dialect.supports_function("ISO_TEXT") else "TEXT", column
    )
    trimmed_text = dialect.format_call("TRIM", text)
    return ParsedColumn(
        trimmed_text if trim else text,
        dialect.format_call(number_function, trimmed_text, column),
        dialect.format_call("UTC", trimmed_text) if has_times else "NULL",
    )


def _is_trimmed(levels: CategoryIndex) -> bool:
    """Return whether no level has surrounding spaces, which only format version 1 allows."""
    return all(level == level.strip(" ") for level in levels.categories)


def _build_level_predicates(
    levels: CategoryIndex, aliases: Sequence[str], column: ParsedColumn, dialect: Dialect
) -> dict[str, list[Predicate]]:
    """For each level, return a predicate on the column's text, then any on its number or time."""
    is_trimmed = _is_trimmed(levels)
    text, terminator = column.text, ""
    if not is_trimmed and dialect.ignores_trailing_spaces:
        text, terminator = f"CONCAT({text}, '.')", "."
    literals_by_level = defaultdict[str, list[str]](list)
    for alias, level in levels.build_alias_map(aliases).items():
        literals_by_level[level].append(
            dialect.format_string(alias.strip(" ") if is_trimmed else alias + terminator)
        )
    predicates = {
        level: [Predicate(text, "IN", f"({', '.join(dict.fromkeys(literals))})")]
        for level, literals in literals_by_level.items()
    }

    for number, level in levels.category_by_number.items():
        if isinstance(number, float):  # match every double that rounds to the same float32
            neighbors = np.nextafter(np.float32(number), np.array([-np.inf, np.inf], np.float32))
            low, high = map(dialect.format_number, (neighbors.astype(float) + number) / 2)
            predicates[level].append(Predicate(column.number, "BETWEEN", f"{low} AND {high}"))
        elif abs(number) < 2**53:
            predicates[level].append(Predicate(column.number, "=", str(number)))
    for level in levels.categories:
        if (time := parse_iso_time(level)) is not None:
            instant = dialect.format_call("INSTANT", dialect.format_string(str(time)))
            predicates[level].append(Predicate(column.time, "=", instant))
    return predicates


def build_segment_cases(
    segments: SegmentEncoder, columns: list[str], trace: TraceContext
) -> ConditionalIndex:
    """Return a branch for each segment, with one level of nested CASE for each crossed column."""
    dialect, predicates = trace.dialect, []
    for levels, column in zip(segments.category_indexes, columns, strict=True):
        has_times = any(map(parse_iso_time, levels.categories))
        parsed_column = _parse_column(
            column, dialect, "LEVEL_NUMBER", trim=_is_trimmed(levels), has_times=has_times
        )
        predicates.append(_build_level_predicates(levels, segments.aliases, parsed_column, dialect))

    def build_cases(
        codes: Iterable[int], column_index: int, *inner_indices: int
    ) -> ConditionalIndex:
        level_predicates = predicates[column_index]
        codes_by_level = defaultdict[str, list[int]](list)
        for code in codes:
            codes_by_level[format_category(segments.names[code][column_index])].append(code)
        if not inner_indices:
            branches = [(level_predicates[level], i) for level, (i,) in codes_by_level.items()]
            return _build_lookup(branches, trace)
        conditions = [
            (" OR ".join(map(str, level_predicates[level])), build_cases(subset, *inner_indices))
            for level, subset in codes_by_level.items()
        ]
        return ConditionalIndex(conditions, trace)

    # Each outer level repeats the SQL of the inner columns, so those with few levels go outside.
    column_order = sorted(range(len(columns)), key=lambda index: len(predicates[index]))
    return build_cases(range(len(segments)), *column_order)


def _build_lookup(
    branches: list[tuple[list[Predicate], int]], trace: TraceContext
) -> ConditionalIndex:
    """Return the cases of one column. Text is compared first, since it needs no parsing."""
    conditions = [(str(predicates[0]), code) for predicates, code in branches]
    lookups = defaultdict[str, list[tuple[str, int]]](list)
    for predicates, code in branches:
        for predicate in predicates[1:]:
            if predicate.operator == "=":
                lookups[predicate.subject].append((predicate.operand, code))
            else:
                conditions.append((str(predicate), code))
    return ConditionalIndex(conditions, trace, lookups)


def build_feature_expression(
    feature_map: FeatureCorrectionMap,
    score: str,
    dialect: Dialect,
    apply_correction: Callable[[str, str], str],
) -> str:
    """Return SQL for ``apply_correction(score, correction)``.

    The result is NULL in the rows where a numeric or date feature cannot be parsed.
    """
    if dialect.name not in SCOPE_WRITERS:
        raise ExportError(
            f"dialect={dialect.name!r} is not supported for a calibrator with features; use "
            f"one of {', '.join(SCOPE_WRITERS)}, or export with to_onnx"
        )
    value_scope, code_scope, total_scope = (Scope(name, dialect) for name in ("v", "c", "t"))
    score = value_scope.bind("s", score)
    code_expressions = [
        _format_feature_code(feature, _bind_feature(feature, index, value_scope), dialect)
        for index, feature in enumerate(feature_map.features.encoders)
    ]
    code_expressions.append(_format_bin_index(feature_map.score_encoder, score, dialect))
    code_names = [code_scope.bind(f"c{index}", code) for index, code in enumerate(code_expressions)]

    # A NULL code matches no WHEN of its table, which makes the sum NULL. Unlike a bin edge, a term
    # tolerates an error in its last bit, so the shortest digits suffice in every dialect.
    tables, trees = feature_map.correction.tables, feature_map.correction.trees
    terms = [
        format_case_expression(
            [(str(code), format_shortest_double(value)) for code, value in enumerate(table)],
            subject=name,
        )
        for name, table in zip(code_names, tables, strict=True)
    ]
    terms += [_format_tree(tree, code_names, list(map(len, tables))) for tree in trees]
    # One line per term, since indentation could exceed the database's limit on query size.
    terms = [re.sub(f"{LINE_BREAK} *", " ", term) for term in terms]
    groups = batched(terms, _MAX_TERMS_PER_GROUP, strict=False)
    separator = f"{LINE_BREAK}+ "
    total = dialect.cast_to_double(separator.join(f"({separator.join(group)})" for group in groups))
    score = total_scope.bind("s", code_scope.bind("s", score))
    correction = total_scope.bind("c", total)
    result = format_case_expression(
        [(f"{correction} IS NOT NULL", apply_correction(score, correction))]
    )
    return SCOPE_WRITERS[dialect.name]([value_scope, code_scope, total_scope], result)


def _bind_feature(feature: FeatureEncoder, index: int, scope: Scope) -> ParsedColumn:
    """Add the parses that the feature's code needs to `scope`, and return their references."""
    if feature.kind == "duration":
        raise ExportError(
            f"the feature {feature.name!r} is a duration, which has no portable SQL "
            "representation; convert it to a number of days, and fit again"
        )
    if feature.is_formatted:
        raise ExportError(
            f"the feature {feature.name!r} was fitted to {feature.kind}s in a text format that SQL "
            "cannot parse as transform does; convert it to "
            f"{'ISO 8601 dates' if feature.kind == 'date' else 'plain numbers'}, and fit again"
        )
    column = scope.dialect.format_identifier(feature.name, "a feature name", strict=True)
    has_times = feature.kind == "date" or any(map(parse_iso_time, feature.levels))
    number_function = "FINITE_NUMBER" if feature.is_ordered else "LEVEL_NUMBER"
    text, number, time = _parse_column(
        column, scope.dialect, number_function, trim=True, has_times=has_times
    )
    if feature.decimal == ",":
        with_point = f"REPLACE({text}, ',', '.')"
        comma_number = scope.dialect.format_call(number_function, with_point, with_point)
        number = f"COALESCE({number}, {comma_number})"
    if has_times:
        time = scope.bind(f"d{index}", time, "time")
    if feature.kind in ("number", "boolean") or feature.category_index.category_by_number:
        boolean_clauses = "WHEN 'true' THEN 1 WHEN 'false' THEN 0"
        number = scope.bind(f"x{index}", f"CASE LOWER({text}) {boolean_clauses} ELSE {number} END")
    return ParsedColumn(scope.bind(f"t{index}", text, "text"), number, time)


def _format_feature_code(feature: FeatureEncoder, column: ParsedColumn, dialect: Dialect) -> str:
    """Return SQL for the index of the feature's bin or level, or for its `missing_code`."""
    tokens = NUMERIC_MISSING_TOKENS if feature.is_ordered else feature.missing_tokens
    literals = ", ".join(map(dialect.format_string, tokens))
    text = f"LOWER({column.text})" if feature.is_ordered else column.text
    when_clauses = [(f"{column.text} IS NULL OR {text} IN ({literals})", str(feature.missing_code))]
    if feature.is_ordered:
        when_clauses += [
            (f"{column.text} = {dialect.format_string(level)}", str(code))
            for code, level in enumerate(feature.levels, feature.bin_count)
        ]
        value = column.time if feature.kind == "date" else column.number
        return format_case_expression(
            [*when_clauses, (f"{value} IS NOT NULL", _format_bin_index(feature, value, dialect))]
        )
    # The last predicate is on the level's number or time, if any, and so matches all its aliases.
    predicates = _build_level_predicates(feature.category_index, feature.aliases, column, dialect)
    when_clauses += [
        (str(predicates[level][-1]), str(code)) for code, level in enumerate(feature.levels)
    ]
    return format_case_expression(when_clauses, str(len(feature.levels)))


def _format_bin_index(feature: FeatureEncoder, value: str, dialect: Dialect) -> str:
    """Return SQL for the index of the feature's bin that contains the expression `value`."""
    if feature.kind == "date":
        dates = map(feature.format_edge, range(len(feature.edges)))
        edges = [dialect.format_call("INSTANT", dialect.format_string(date)) for date in dates]
    else:
        edges = list(map(dialect.format_number, feature.thresholds))
    when_clauses = [(f"{value} < {edge}", str(code)) for code, edge in enumerate(edges)]
    return format_case_expression(when_clauses, str(len(edges)))


def _format_tree(
    tree: DecisionTree, code_names: list[str], code_counts: list[int], leaf: int = 0
) -> str:
    """Return SQL for the value of `tree` in the rows that reach `leaf`, with one WHEN per split."""
    when_clauses = [
        (
            _format_membership(code_names[column], codes, code_counts[column]),
            _format_tree(tree, code_names, code_counts, child_leaf),
        )
        for child_leaf, (parent_leaf, column, codes) in enumerate(tree.splits, 1)
        if parent_leaf == leaf and len(codes)
    ]
    return format_case_expression(when_clauses, format_shortest_double(tree.leaf_values[leaf]))


def _format_membership(code_name: str, codes: np.ndarray, code_count: int) -> str:
    """Return SQL that tests whether `code_name` is in `codes`, with a range for each run."""
    codes = np.unique(codes).astype(int)
    conditions = []
    for run in np.split(codes, np.flatnonzero(np.diff(codes) > 1) + 1):
        if len(run) == 1:
            conditions.append(f"{code_name} = {run[0]}")
        elif run[0] == 0:
            conditions.append(f"{code_name} <= {run[-1]}")
        elif run[-1] == code_count - 1:
            conditions.append(f"{code_name} >= {run[0]}")
        else:
            conditions.append(f"{code_name} BETWEEN {run[0]} AND {run[-1]}")
    return " OR ".join(conditions)
