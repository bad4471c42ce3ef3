"""Named intermediate values in one SQL expression, for which SQL has no standard syntax.

Each `Scope` is one row of named values. It is a lambda's argument where the dialect has lambdas,
because a correlated subquery is a join there and may reorder rows. Elsewhere it is a table.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from calibrant.export.sql.dialect import LINE_BREAK, Dialect, indent_sql

type ValueType = Literal["text", "number", "time"]

_MYSQL_TYPES: dict[ValueType, str] = {
    "text": "LONGTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin",
    "number": "DOUBLE",
    "time": "DATETIME(6)",
}
_SNOWFLAKE_TYPES: dict[ValueType, str] = {
    "text": "VARCHAR",
    "number": "DOUBLE",
    "time": "TIMESTAMP_NTZ",
}


@dataclass
class Scope:
    """Values that are computed once. Only the first scope of an expression may read the table."""

    name: str
    dialect: Dialect
    expressions: dict[str, str] = field(default_factory=dict)
    types: dict[str, ValueType] = field(default_factory=dict)

    @property
    def alias(self) -> str:
        """The row's name in SQL. Scopes that share one FROM clause need distinct names."""
        return f"_r{self.name}" if self.dialect.name in ("bigquery", "mysql") else "_r"

    def bind(self, name: str, expression: str, value_type: ValueType = "number") -> str:
        """Add a value, and return the SQL by which the next scope reads it."""
        self.expressions[name], self.types[name] = expression, value_type
        match self.dialect.name:
            case "clickhouse":  # tuple elements are indexed from 1
                return f"{self.alias}.{len(self.expressions)}"
            case "mysql":  # JSON_TABLE's columns have the prefix, so that they shadow no feature
                return f"{self.alias}{name}"
            case "snowflake":  # an object's values are VARIANTs
                return f"{self.alias}:{name}::{_SNOWFLAKE_TYPES[value_type]}"
        return f"{self.alias}.{name}"

    def format_values(self, template: str) -> str:
        """Return `template` for each value, with ``{0}`` as its name and ``{1}`` as its SQL."""
        values = (LINE_BREAK + template.format(*item) for item in self.expressions.items())
        return indent_sql(",".join(values))


@dataclass(frozen=True)
class _LambdaWriter:
    """A writer that maps a one-row array through one lambda per scope. Fields are templates."""

    value: str
    row: str
    array: str
    map: str
    first_element: str

    def __call__(self, scopes: list[Scope], result: str) -> str:
        first_row, *rows = (self.row.format(scope.format_values(self.value)) for scope in scopes)
        array = self.array.format(first_row)
        for scope, body in zip(scopes, [*rows, result], strict=True):
            array = self.map.format(array=array, alias=scope.alias, body=body)
        return self.first_element.format(array)


def _write_unnested_structs(scopes: list[Scope], result: str) -> str:
    """Write each scope as a table that is unnested from an array of one struct."""
    tables = f",{LINE_BREAK}".join(
        f"UNNEST([STRUCT({scope.format_values('{1} AS {0}')})]) AS {scope.alias}"
        for scope in scopes
    )
    return f"(SELECT {result}{LINE_BREAK}FROM {tables})"


def _write_subqueries(scopes: list[Scope], result: str) -> str:
    """Write each scope as a subquery that selects from the previous one."""
    source = ""
    for scope in scopes:
        # OFFSET stops the planner from inlining each value at every use.
        select = f"SELECT{scope.format_values('{1} AS {0}')}{source} LIMIT 1 OFFSET 0"
        source = f"{LINE_BREAK}FROM ({select}) AS {scope.alias}"
    return f"(SELECT {result}{source})"


def _write_json_tables(scopes: list[Scope], result: str) -> str:
    """Write each scope as a JSON_TABLE. MariaDB forbids outer references in a derived table."""
    tables = []
    for scope in scopes:
        columns = ", ".join(
            f"{scope.alias}{name} {_MYSQL_TYPES[value_type]} PATH '$[{index}]'"
            for index, (name, value_type) in enumerate(scope.types.items())
        )
        array = f"JSON_ARRAY({scope.format_values('{1}')})"
        tables.append(f"JSON_TABLE({array}, '$' COLUMNS ({columns})) AS {scope.alias}")
    # RAND disables MariaDB's subquery cache, whose keys are compared under each column's own
    # collation: a row with 'A' would get the cached result of 'a'.
    return LINE_BREAK.join(
        [f"(SELECT {result}", f"FROM {f',{LINE_BREAK}'.join(tables)}", "WHERE RAND() < 2)"]
    )


_TRANSFORM_TEMPLATE = "TRANSFORM({array}, {alias} -> {body})"
_SPARK_WRITER = _LambdaWriter(
    "{1} AS {0}", "STRUCT({})", "ARRAY({})", _TRANSFORM_TEMPLATE, "ELEMENT_AT({}, 1)"
)
SCOPE_WRITERS: dict[str, Callable[[list[Scope], str], str]] = {
    "bigquery": _write_unnested_structs,
    "clickhouse": _LambdaWriter(
        "{1}", "tuple({})", "[{}]", "arrayMap({alias} -> {body}, {array})", "{}[1]"
    ),
    "databricks": _SPARK_WRITER,
    "duckdb": _LambdaWriter(
        "{0} := {1}", "STRUCT_PACK({})", "[{}]", "[{body} FOR {alias} IN {array}]", "{}[1]"
    ),
    "mysql": _write_json_tables,
    "postgres": _write_subqueries,
    "snowflake": _LambdaWriter(
        "'{0}', {1}",
        "OBJECT_CONSTRUCT({})",
        "ARRAY_CONSTRUCT({})",
        _TRANSFORM_TEMPLATE,
        "GET({}, 0)::DOUBLE",
    ),
    "spark": _SPARK_WRITER,
    "sqlite": _write_subqueries,
}
"""By dialect, a function that computes each scope in order, and `result` from the last."""
