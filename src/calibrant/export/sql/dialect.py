"""SQL templates, identifiers, literals and line layout for each dialect.

The templates cover the operations whose syntax or semantics differ between databases. ``<0>`` and
``<1>`` in a template are placeholders for its arguments.

TEXT(column)
    The column as text with a binary collation, regardless of its type and its own collation.
ISO_TEXT(column)
    Like TEXT, with dates and times in ISO 8601. Defined where TEXT depends on session settings.
LEVEL_NUMBER(text, column), FINITE_NUMBER(text, column)
    `text` parsed as a double, or NULL; for a segment or category, and for a numeric feature.
    Both default to NUMBER with their regular expression in place of ``<2>``. They never raise.
UTC(text)
    ISO 8601 `text` parsed as a UTC timestamp, or NULL. It never raises an error.
INSTANT(literal)
    A timestamp that is comparable with the result of UTC.
IS_NUMBER(column)
    A guard for the score, in databases that cast any text to a number.

A dialect without TEXT cannot match segments, and one without UTC cannot match dates.
"""

import math
import re
from collections.abc import Iterable
from typing import SupportsFloat

from calibrant.exceptions import ExportError, ExportWarning, InvalidParameterError, emit_warning
from calibrant.validation.categories import ISO_TIME_PATTERN, TIME_ZONE_PATTERN
from calibrant.validation.errors import check_choice, import_extra
from calibrant.validation.number_parsing import PLAIN_NUMBER_PATTERN

# The line separator until `finalize_sql`. An identifier or a literal may contain a newline, which
# must not be indented, but is never allowed to contain NUL.
LINE_BREAK = "\0"

# SQL Server parses 5e-324 as 0, and the numeric range of Oracle and Snowflake ends near 1e±126.
MIN_PORTABLE_MAGNITUDE, MAX_PORTABLE_MAGNITUDE = 1e-120, 1e120

# The lenient casts of databases accept '1_0', '1d' or '2024/1/5', and the strict ones raise an
# error on '2024-02-30'. So only text that matches one of these patterns is cast.
_MANTISSA = "[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)"
_NUMBER_PATTERNS = {
    # The exponent has at most two digits, since `transform` treats '1E100' as a text label.
    "LEVEL_NUMBER": f"{_MANTISSA}([eE][+-]?[0-9][0-9]?)?",
    "FINITE_NUMBER": f"{_MANTISSA}([eE](-[0-9]{{1,3}}|[+]?0?([12]?[0-9][0-9]?|30[0-8])))?",
}
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MONTH_AND_DAY = (
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_LEAP_DAY = f"([0-9][0-9]{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29"
_TIME_OF_DAY = "[T ](([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]+)?)?|24:00(:00)?)"
_OFFSET = "(Z|[+-](0[0-9]|1[0-5])(:?[0-5][0-9])?)"
_TIMESTAMP = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_DAY})({_TIME_OF_DAY}{_OFFSET}?)?"
_WITH_OFFSET = ".{16,}[Z+-].*"


def _build_guard(match_template: str, pattern: str, result: str) -> str:
    """Return SQL that is `result` where the text matches `pattern`, and NULL elsewhere.

    `match_template` is the dialect's full match of a regular expression, written as ``<pattern>``.
    """
    return f"CASE WHEN {match_template.replace('<pattern>', pattern)} THEN {result} END"


def _build_utc_template(match_template: str, naive_cast: str, offset_cast: str) -> str:
    """Return the UTC template, given the casts of text without and with a UTC offset."""
    has_offset = match_template.replace("<pattern>", _WITH_OFFSET)
    timestamp = f"CASE WHEN {has_offset} THEN {offset_cast} ELSE {naive_cast} END"
    return _build_guard(match_template, _TIMESTAMP, timestamp)


_CLICKHOUSE_MATCH = "match(<0>, '^(<pattern>)$')"
_CLICKHOUSE = {
    "TEXT": "toString(<0>)",
    # toString alone prints a DateTime in its own time zone, with no offset.
    "ISO_TEXT": "IF(toTypeName(<0>) LIKE '%DateTime%', toString(toDateTime64(<0>, 6, 'UTC')), "
    "toString(<0>))",
    # A CASE distinguishes −0 from 0, so adding 0 removes the sign.
    "NUMBER": _build_guard(_CLICKHOUSE_MATCH, "<2>", "toFloat64OrNull(<0>) + 0"),
    "UTC": _build_guard(
        _CLICKHOUSE_MATCH, _TIMESTAMP, "parseDateTime64BestEffortOrNull(<0>, 6, 'UTC')"
    ),
    "INSTANT": "toDateTime64(<0>, 6, 'UTC')",
}

_DUCKDB_MATCH = r"REGEXP_FULL_MATCH(<0>, '\s*(<pattern>)\s*')"
# DuckDB and Spark parse an offset only after the seconds.
_DUCKDB_WITH_SECONDS = r"REGEXP_REPLACE(<0>, '([T ]\d\d:\d\d)([Z+-])', '\1:00\2')"
_DUCKDB = {
    "TEXT": '(CAST(<0> AS TEXT) COLLATE "binary")',
    "NUMBER": _build_guard(_DUCKDB_MATCH, "<2>", "TRY_CAST(<0> AS DOUBLE)"),
    "UTC": _build_utc_template(
        _DUCKDB_MATCH,
        "TRY_CAST(<0> AS TIMESTAMP)",
        f"TIMEZONE('UTC', TRY_CAST({_DUCKDB_WITH_SECONDS} AS TIMESTAMPTZ))",
    ),
}

_MYSQL_MATCH = "<0> REGEXP '^(<pattern>)$'"
# Unlike a cast, adding the time of day to the date accepts 24:00.
_MYSQL_LOCAL_TIME = (
    "TIMESTAMP(LEFT(<0>, 10), "
    "CAST(CONCAT('0', REGEXP_SUBSTR(SUBSTR(<0>, 12), '^[0-9:.]*')) AS TIME(6)))"
)
# '+05', '+0530', '+05:30' and 'Z' become '+05:00', '+05:30', '+05:30' and 'Z00:00'.
_MYSQL_OFFSET = (
    "INSERT(RPAD(REPLACE(REGEXP_SUBSTR(<0>, '[Z+-][0-9:]*$'), ':', ''), 5, '0'), 4, 0, ':')"
)
# COALESCE widens FLOAT, which prints only six digits, and BIT, which prints bytes, to DOUBLE. It
# leaves an ENUM as its label, where a cast would give its index.
_MYSQL_NUMBER_TEXT = "TRIM(CAST(COALESCE(<1>, CAST(NULL AS DOUBLE)) AS CHAR))"
_MYSQL = {
    "TEXT": "(CAST(<0> AS CHAR CHARACTER SET utf8mb4) COLLATE utf8mb4_bin)",
    "NUMBER": _build_guard(
        f"{_MYSQL_NUMBER_TEXT} REGEXP '^(<pattern>)$'",
        "<2>",
        f"CAST({_MYSQL_NUMBER_TEXT} AS DOUBLE)",
    ),
    "UTC": _build_utc_template(
        _MYSQL_MATCH,
        _MYSQL_LOCAL_TIME,
        f"{_MYSQL_LOCAL_TIME} - INTERVAL {_MYSQL_OFFSET} HOUR_MINUTE",
    ),
    "INSTANT": "CAST(<0> AS DATETIME(6))",
    "IS_NUMBER": f"CAST(<0> AS CHAR) REGEXP '^ *{PLAIN_NUMBER_PATTERN}[[:space:]]*$'",
}

_POSTGRES_MATCH = "<0> ~ '^(<pattern>)$'"
_POSTGRES = {
    "TEXT": '(CAST(<0> AS TEXT) COLLATE "C")',
    # JSON ignores DateStyle.
    "ISO_TEXT": """((TO_JSON(<0>) #>> '{}') COLLATE "C")""",
    # A cast to DOUBLE PRECISION raises an error on overflow and underflow, and NUMERIC is slow.
    "NUMBER": _build_guard(
        _POSTGRES_MATCH,
        "<2>",
        "CASE WHEN <0> !~* 'e|.{99}' THEN CAST(<0> AS DOUBLE PRECISION) ELSE CAST("
        "LEAST(GREATEST(ROUND(CAST(<0> AS NUMERIC), 99), -1e99), 1e99) AS DOUBLE PRECISION) END",
    ),
    "UTC": _build_utc_template(
        _POSTGRES_MATCH, "CAST(<0> AS TIMESTAMP)", "CAST(<0> AS TIMESTAMPTZ) AT TIME ZONE 'UTC'"
    ),
}

_SPARK_MATCH = r"<0> RLIKE '^\\s*(<pattern>)\\s*$'"
_SPARK_WITH_SECONDS = "REGEXP_REPLACE(<0>, '([T ][0-9]{2}:[0-9]{2})([Z+-])', '$1:00$2')"
_SPARK_TEXT = "(CAST(<0> AS STRING) COLLATE UTF8_BINARY)"
_SPARK = {
    "TEXT": _SPARK_TEXT,
    # A cast prints a TIMESTAMP in the session's time zone, with no offset. DATE_FORMAT would fail
    # the analysis for columns of other types.
    "ISO_TEXT": "IF(TYPEOF(<0>) = 'timestamp', GET_JSON_OBJECT(TO_JSON(ARRAY(<0>), "
    "MAP('timestampFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSSXXX', 'timeZone', 'UTC')), '$[0]'), "
    f"{_SPARK_TEXT})",
    "NUMBER": _build_guard(_SPARK_MATCH, "<2>", "TRY_CAST(<0> AS DOUBLE)"),
    "UTC": _build_utc_template(
        _SPARK_MATCH,
        "TRY_CAST(<0> AS TIMESTAMP_NTZ)",
        f"TIMESTAMPADD(MICROSECOND, UNIX_MICROS(TRY_CAST({_SPARK_WITH_SECONDS} AS TIMESTAMP)), "
        "TIMESTAMP_NTZ '1970-01-01')",
    ),
    "INSTANT": "CAST(<0> AS TIMESTAMP_NTZ)",
}

# SQLite has no regular expressions. Its date functions turn 30 February into 1 March, and read an
# offset only as ±hh:mm.
_SQLITE_IS_DATE = (
    "<0> >= '0001' AND DATE(SUBSTR(<0>, 1, 10), '+0 days') = SUBSTR(<0>, 1, 10) "
    "AND (LENGTH(<0>) = 10 OR <0> GLOB '??????????[T ][0-9]*')"
)
_SQLITE_NORMALIZED = (
    "CASE WHEN <0> GLOB '*:*[+-]??' THEN <0> || ':00' "
    "WHEN <0> GLOB '*:*[+-]????' THEN SUBSTR(<0>, 1, LENGTH(<0>) - 2) || ':' || SUBSTR(<0>, -2) "
    "ELSE <0> END"
)
_SQLITE_NUMBER = "CASE WHEN CAST(<0> AS REAL) = <0> THEN CAST(<0> AS REAL) END"
_SQLITE = {
    "GREATEST": "MAX(<0>, <1>)",
    "LEAST": "MIN(<0>, <1>)",
    "TEXT": "(CAST(<0> AS TEXT) COLLATE BINARY)",
    "NUMBER": _SQLITE_NUMBER,
    "LEVEL_NUMBER": f"CASE WHEN NOT <0> GLOB '*[eE]*[0-9][0-9][0-9]' THEN {_SQLITE_NUMBER} END",
    "UTC": f"CASE WHEN {_SQLITE_IS_DATE} THEN JULIANDAY({_SQLITE_NORMALIZED}) END",
    "INSTANT": "JULIANDAY(<0>)",
    # This also rejects a misspelt column name, which SQLite reads as a string.
    "IS_NUMBER": "CAST(<0> AS REAL) = <0>",
}

TESTED_DIALECTS = {
    "clickhouse": _CLICKHOUSE,
    "duckdb": _DUCKDB,
    "mysql": _MYSQL,
    "postgres": _POSTGRES,
    "spark": _SPARK,
    "sqlite": _SQLITE,
}
"""The dialects that the tests run on a real engine."""

_TRINO_TIMESTAMP = "REGEXP_REPLACE(<0>, '^(.{10})T', '$1 ')"
UNTESTED_DIALECTS = {
    "bigquery": {
        "TEXT": "COLLATE(CAST(<0> AS STRING), '')",
        "NUMBER": "SAFE_CAST(<0> AS FLOAT64)",
        "UTC": "SAFE_CAST(<0> AS TIMESTAMP)",
        "INSTANT": "CAST(<0> AS TIMESTAMP)",
    },
    "databricks": _SPARK,
    # Oracle prints dates in the session's NLS_DATE_FORMAT, so it has no UTC template.
    "oracle": {
        "TEXT": "(TO_CHAR(<0>) COLLATE BINARY)",
        "NUMBER": "CAST(<0> AS BINARY_DOUBLE DEFAULT NULL ON CONVERSION ERROR)",
    },
    "redshift": {
        "TEXT": "COLLATE(CAST(<0> AS VARCHAR(MAX)), 'case_sensitive')",
        "NUMBER": _build_guard(_POSTGRES_MATCH, "<2>", "TRY_CAST(<0> AS DOUBLE PRECISION)"),
        "UTC": f"CASE WHEN <0> ~ '^{ISO_TIME_PATTERN}$' THEN TRY_CAST(<0> AS TIMESTAMP) "
        f"WHEN <0> ~ '^{ISO_TIME_PATTERN}{TIME_ZONE_PATTERN}$' "
        "THEN TIMEZONE('UTC', TRY_CAST(<0> AS TIMESTAMPTZ)) END",
    },
    "snowflake": {
        "TEXT": "COLLATE(TO_VARCHAR(<0>), '')",
        "NUMBER": "TRY_CAST(<0> AS DOUBLE)",
        # An unguarded cast would read an integer as an epoch time.
        "UTC": f"CASE WHEN <0> RLIKE '{ISO_TIME_PATTERN}' "
        "THEN TRY_CAST(<0> AS TIMESTAMP_NTZ) "
        f"WHEN <0> RLIKE '{ISO_TIME_PATTERN} ?{TIME_ZONE_PATTERN}' "
        "THEN CAST(CONVERT_TIMEZONE('UTC', TRY_CAST(<0> AS TIMESTAMP_TZ)) AS TIMESTAMP_NTZ) END",
        "INSTANT": "CAST(<0> AS TIMESTAMP_NTZ)",
    },
    "trino": {
        "TEXT": "CAST(<0> AS VARCHAR)",
        "NUMBER": _build_guard(
            "REGEXP_LIKE(<0>, '^(<pattern>)$')", "<2>", "TRY_CAST(<0> AS DOUBLE)"
        ),
        "UTC": f"CASE WHEN REGEXP_LIKE(<0>, '^{ISO_TIME_PATTERN}$') "
        f"THEN WITH_TIMEZONE(TRY_CAST({_TRINO_TIMESTAMP} AS TIMESTAMP(6)), 'UTC') "
        f"ELSE TRY_CAST({_TRINO_TIMESTAMP} AS TIMESTAMP(6) WITH TIME ZONE) END",
        "INSTANT": "WITH_TIMEZONE(CAST(<0> AS TIMESTAMP(6)), 'UTC')",
    },
    "tsql": {
        "TEXT": "(CONVERT(NVARCHAR(4000), <0>, 126) COLLATE Latin1_General_BIN2)",
        "NUMBER": "TRY_CAST(NULLIF(<0>, '') AS FLOAT)",
        "UTC": "CASE WHEN <0> LIKE '____-__-__%' THEN TRY_CAST(<0> AS DATETIMEOFFSET) END",
        "INSTANT": "CAST(<0> AS DATETIMEOFFSET)",
    },
}
"""The dialects whose templates were checked against their vendors' documentation, and never run."""

_DIALECT_ALIASES = {"mariadb": "mysql", "postgresql": "postgres"}
_TEMPLATES = TESTED_DIALECTS | UNTESTED_DIALECTS
_TEMPLATE_PURPOSES = {"TEXT": "segments", "UTC": "segments that are dates or times"}


def indent_sql(text: str) -> str:
    """Indent each line of `text` after the first by two spaces."""
    return text.replace(LINE_BREAK, LINE_BREAK + "  ")


def finalize_sql(text: str) -> str:
    """Replace each `LINE_BREAK` in `text` with a newline."""
    return text.replace(LINE_BREAK, "\n")


def format_case_expression(
    when_clauses: Iterable[tuple[str, str]], default: str | None = None, subject: str = ""
) -> str:
    """Format a CASE with one line per (condition, result) pair, and `default` as its ELSE."""
    lines = [f"WHEN {condition} THEN {result}" for condition, result in when_clauses]
    if not lines and default is not None:
        return default
    lines += [] if default is None else [f"ELSE {default}"]
    return indent_sql(LINE_BREAK.join([f"CASE {subject}".rstrip(), *lines])) + f"{LINE_BREAK}END"


def format_shortest_double(value: SupportsFloat) -> str:
    """Format `value` with the shortest digits, and an exponent so that it is not a DECIMAL."""
    text = repr(float(value))
    return text if "e" in text else text.removesuffix(".0") + "e0"


class Dialect:
    """A formatter of function calls, identifiers and literals for the dialect `name`.

    Expressions are assembled as strings, because a large syntax tree takes seconds in sqlglot.

    Attributes
    ----------
    ignores_trailing_spaces : bool
        True if ``'a' = 'a '`` even under a binary collation.
    has_limited_range : bool
        True if nonzero magnitudes must be in [`MIN_PORTABLE_MAGNITUDE`, `MAX_PORTABLE_MAGNITUDE`].
    raises_on_underflow : bool
        True if floating-point underflow raises an error instead of returning 0.
    exp_limits : tuple
        The bounds to which the argument of EXP is clipped.
    """

    def __init__(self, name: str, *, quote: bool = True) -> None:
        sqlglot = import_extra("sqlglot", "sql")
        self.name = _DIALECT_ALIASES.get(name, name) if isinstance(name, str) else name
        other_names = {dialect.value for dialect in sqlglot.Dialects} - {"", *TESTED_DIALECTS}
        check_choice("dialect", self.name, (*TESTED_DIALECTS, *sorted(other_names)))
        self.quote = quote
        self.is_spark = self.name in ("databricks", "spark")
        self.ignores_trailing_spaces = self.name in ("mysql", "redshift", "tsql")
        self.has_limited_range = self.name not in TESTED_DIALECTS
        self.raises_on_underflow = self.name == "postgres"
        self.exp_limits: tuple[float | None, float | None] = (
            (-276.0, 276.0) if self.has_limited_range else (-708.0, 709.0)
        )
        if self.name == "sqlite":  # its EXP never raises, and its parser limits nesting depth
            self.exp_limits = None, None
        if self.name not in TESTED_DIALECTS:
            emit_warning(
                f"the dialect {name!r} is untested; compare the SQL's results with transform's",
                ExportWarning,
            )
        self._expressions = exp = sqlglot.exp
        a, b = exp.var("<0>"), exp.var("<1>")
        nodes = {
            "ABS": exp.Abs(this=a),
            "EXP": exp.Exp(this=a),
            "LN": exp.Ln(this=a),
            "SQRT": exp.Sqrt(this=a),
            "DOUBLE": exp.Cast(this=a, to=exp.DataType.build("double")),
            "TRIM": exp.Trim(this=a),
            "INSTANT": exp.Cast(this=a, to=exp.DataType.build("timestamp")),
        }
        overrides = _TEMPLATES.get(self.name, {})
        self._templates = {
            key: node.sql(self.name) for key, node in nodes.items() if key not in overrides
        }
        # Their arguments are never NULL, so use the NULL semantics that sqlglot need not emulate.
        for key, node_type in (("GREATEST", exp.Greatest), ("LEAST", exp.Least)):
            variants = (
                node_type(this=a, expressions=[b], ignore_nulls=ignore_nulls).sql(self.name)
                for ignore_nulls in (True, False)
            )
            self._templates[key] = min(variants, key=len)
        self._templates |= {
            key: overrides["NUMBER"].replace("<2>", pattern)
            for key, pattern in _NUMBER_PATTERNS.items()
            if "NUMBER" in overrides
        } | overrides

    def supports_function(self, function: str) -> bool:
        """Return whether the dialect has a template for `function`."""
        return function in self._templates

    def format_call(self, function: str, *arguments: str) -> str:
        """Substitute `arguments` into the template of `function`, or raise ExportError."""
        if not self.supports_function(function):
            names = sorted(name for name, templates in _TEMPLATES.items() if function in templates)
            raise ExportError(
                f"dialect={self.name!r} cannot match {_TEMPLATE_PURPOSES[function]} as transform "
                f"does; use a dialect that the database accepts ({', '.join(names)}), or apply "
                "the calibrator in Python"
            )
        return re.sub(r"<(\d)>", lambda match: arguments[int(match[1])], self._templates[function])

    def cast_to_double(self, text: str) -> str:
        """Wrap the expression `text` in a cast to double precision."""
        return self.format_call("DOUBLE", text)

    def format_identifier(self, name: object, parameter_name: str, *, strict: bool = False) -> str:
        """Quote the column name `name`, or validate it as a bare identifier if quoting is off.

        With `strict`, SQLite cannot parse the name of a missing column as a string literal.
        """
        if not isinstance(name, str) or not name or "\0" in name:
            raise InvalidParameterError(f"{parameter_name} must be a column name, got {name!r}")
        if not self.quote:
            is_identifier = re.fullmatch(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", name, re.ASCII)
            if not is_identifier or name.lower() in ("null", "true", "false"):
                raise InvalidParameterError(
                    f"{parameter_name} is {name!r}, which is not a valid unquoted identifier; "
                    "enable quoting, or rename the column"
                )
            return name
        if "\\" in name and self.name not in TESTED_DIALECTS:
            raise InvalidParameterError(
                f"{parameter_name} is {name!r}, but {self.name} may parse a backslash as an "
                "escape character; rename the column"
            )
        if "${" in name and self.is_spark:
            raise InvalidParameterError(
                f"{parameter_name} is {name!r}, but Spark parses '${{' as a variable; rename the "
                "column"
            )
        if strict and self.name == "sqlite":
            return "`" + name.replace("`", "``") + "`"
        return self._expressions.to_identifier(name, quoted=True).sql(self.name)

    def format_string(self, value: str) -> str:
        """Format `value` as a string literal."""
        if LINE_BREAK in value:
            raise ExportError(
                f"the string {value!r} contains NUL, which an SQL literal cannot represent; "
                "remove the character, and fit again"
            )
        text = self._expressions.convert(value).sql(self.name)
        if self.is_spark:  # it substitutes ${name} even within quotes
            return text.replace("${", "$\\{")
        if self.name == "mysql" and "\\" in text:  # the meaning of an escape depends on sql_mode
            return f"_utf8mb4 X'{value.encode().hex()}'"
        if self.name == "tsql":  # without N, text is converted to the database's code page
            return "N" + re.sub(r"\\(?=\r?\n)", r"\\' + N'", text)  # no line continuation
        return text

    def format_number(self, value: SupportsFloat) -> str:
        """Format `value` as a double literal within the dialect's range, or NaN as NULL."""
        value = float(value)
        if math.isnan(value):
            return "NULL"
        if self.has_limited_range:
            value = (
                0.0
                if abs(value) < MIN_PORTABLE_MAGNITUDE
                else min(max(value, -MAX_PORTABLE_MAGNITUDE), MAX_PORTABLE_MAGNITUDE)
            )
        # SQLite can round the shortest digits to an adjacent double, which would shift a bin edge.
        if self.name == "sqlite":
            digits, exponent = f"{value:.17e}".split("e")
            return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
        return format_shortest_double(value)

    def format_clip_bound(self, value: float) -> str:
        """Format a clip bound without flushing it to 0, since it may guard a logarithm."""
        return self.format_number(
            max(value, MIN_PORTABLE_MAGNITUDE) if self.has_limited_range and value > 0 else value
        )
