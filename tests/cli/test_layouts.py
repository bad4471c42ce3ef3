"""Tests that each supported file layout gives the same results as a standard CSV file."""

import io
import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

RNG = np.random.default_rng(0)
P = RNG.integers(1, 20, 300) / 20
Y = (RNG.random(300) < P**2).astype(int)
ROWS = list(zip(P.tolist(), Y.tolist(), strict=True))
MULTICLASS_P = RNG.multinomial(4, [0.4, 0.3, 0.3], 300) / 4
MULTICLASS_Y = np.array([RNG.choice(3, p=row) for row in MULTICLASS_P])
SPARK_VECTOR_TYPE = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def format_rows(header, row_template):
    return header + "".join(row_template.format(p=p, y=y, i=i) for i, (p, y) in enumerate(ROWS, 1))


def to_json_lines(objects):
    return "".join(json.dumps(item) + "\n" for item in objects)


def to_parquet_bytes(table):
    buffer = io.BytesIO()
    pq.write_table(pa.table(table), buffer)
    return buffer.getvalue()


def to_npz_bytes(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def to_xlsx_bytes(rows):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        worksheet = workbook.add_worksheet()
        for row_index, row in enumerate(rows):
            worksheet.write_row(row_index, 0, row)
    return buffer.getvalue()


def to_spark_vector(row):
    if row.all():
        return {"type": 1, "values": row.tolist()}
    indices = np.flatnonzero(row)
    return {"type": 0, "size": 3, "indices": indices.tolist(), "values": row[indices].tolist()}


def write_file(content, path="data"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def run_calibration_commands(cli, path, options):
    """Run check, compare, fit and apply on `path`, and return the calibrated columns."""
    for command in ("check", "compare --method temperature", "fit --method temperature -o c.json"):
        result = cli(f"{command} {path} {options}")
        assert result.exit_code == 0, result.err
    header_option = "--no-header" if "--no-header" in options else ""
    result = cli(f"apply c.json {path} -o out.parquet {header_option}")
    assert result.exit_code == 0, result.err
    return pl.read_parquet("out.parquet").select("^.*_calibrated$").to_numpy()


def compute_expected_probabilities(cli, scores, labels):
    names = [f"p{i}" for i in range(scores.shape[1])] if scores.ndim == 2 else ["p"]
    pl.DataFrame(scores, names).with_columns(y=labels).write_csv("clean.csv")
    cli(f"fit clean.csv --score {','.join(names)} --label y --method temperature -o clean.json")
    stdout = cli("apply clean.json clean.csv").out
    return pl.read_csv(stdout.encode()).select("^.*_calibrated$").to_numpy()


HEADER_OPTIONS, NO_HEADER_OPTIONS = "--score p --label y", "--no-header --score 2 --label 1"
BINARY_LAYOUTS = {
    "no header": (format_rows("", "{y},{p}\n"), NO_HEADER_OPTIONS),
    "no header, BOM, decimal comma": (
        format_rows("\ufeff", "{y};{p}\r\n").replace(".", ","),
        NO_HEADER_OPTIONS,
    ),
    "no header, spaces": (format_rows("\n", " {y}  {p}\n"), NO_HEADER_OPTIONS),
    "no header, xlsx": (to_xlsx_bytes([(y, p) for p, y in ROWS]), NO_HEADER_OPTIONS),
    "pandas integer header": (format_rows("0,1\n", "{p},{y}\n"), "--score 0 --label 1"),
    "pandas index column": (format_rows(",0,1\n", "{i},{y},{p}\n"), "--score 1 --label 0"),
    "years as header": (format_rows("2023,2024\n", "{p},{y}\n"), "--score 2023 --label 2024"),
    "mixed numeric and text header": (format_rows("1,y\n", "{p},{y}\n"), "--score 1 --label y"),
    "space-delimited": (format_rows("id p y\n", "{i} {p} {y}\n"), HEADER_OPTIONS),
    "fixed width": (
        format_rows("Scores p and y\n\n  id    p  y \n", "{i:4} {p:5} {y}  \r\n"),
        HEADER_OPTIONS,
    ),
    "savetxt": (format_rows("# p y\n", "{p:.18e} {y:.18e}\n"), HEADER_OPTIONS),
    "row names": (format_rows('"p"\t"y"\n', '"{i}"\t{p}\t{y}\n'), HEADER_OPTIONS),
    "row names, spaces": (
        format_rows('"a b" "p" "y"\n', '"r {i}" "x y" {p} {y}\n'),
        HEADER_OPTIONS,
    ),
    "row names, commas": (format_rows("p,y\n", "{i},{p},{y}\n"), HEADER_OPTIONS),
    "duplicate column": (format_rows("p,y,p\n", "{p},{y},{p}0\n"), HEADER_OPTIONS),
    "duplicate column, xlsx": (
        to_xlsx_bytes([("p", "y", "p")] + [(p, y, p) for p, y in ROWS]),
        HEADER_OPTIONS,
    ),
    "wildcard in column name": (format_rows("p*,p2,y\n", "{p},0,{y}\n"), "--score p* --label y"),
    "json array": (json.dumps([{"p": p, "y": y} for p, y in ROWS]), HEADER_OPTIONS),
    "indented json": (
        json.dumps([{"p": p, "s": "}\n,", "y": y} for p, y in ROWS], indent=1),
        HEADER_OPTIONS,
    ),
    "nested json fields": (
        to_json_lines({"a": {"b": {"p": p}, "y": y}} for p, y in ROWS),
        "--score a.b.p --label a.y",
    ),
    "dot in column name": (
        to_json_lines({"a": {"p": 0}, "a.p": p, "y": y} for p, y in ROWS),
        "--score a.p --label y",
    ),
    "parquet struct": (
        to_parquet_bytes({"a": [{"p": p} for p in P], "y": Y}),
        "--score a.p --label y",
    ),
    "list element": (
        to_json_lines({"a": [1 - p, p], "y": y} for p, y in ROWS),
        "--score a[1] --label y",
    ),
    "npz": (to_npz_bytes(p=P.astype(">f8"), y=Y.astype(bool)), HEADER_OPTIONS),
    "npz, single-column arrays": (to_npz_bytes(p=P[:, None], y=Y[:, None]), HEADER_OPTIONS),
}
MULTICLASS_LAYOUTS = {
    "json lines": to_json_lines(
        {"p": p, "y": y} for p, y in zip(MULTICLASS_P.tolist(), MULTICLASS_Y.tolist(), strict=True)
    ),
    "json vectors": to_json_lines(
        {"p": to_spark_vector(p), "y": y}
        for p, y in zip(MULTICLASS_P, MULTICLASS_Y.tolist(), strict=True)
    ),
    "struct fields": to_parquet_bytes(
        {"p": [dict(zip("012", p, strict=True)) for p in MULTICLASS_P], "y": MULTICLASS_Y}
    ),
    "lists": to_parquet_bytes({"p": MULTICLASS_P.tolist(), "y": MULTICLASS_Y}),
    "fixed lists": to_parquet_bytes(
        {"p": pa.array(MULTICLASS_P.tolist(), pa.list_(pa.float64(), 3)), "y": MULTICLASS_Y}
    ),
    "vectors": to_parquet_bytes(
        {"p": pa.array(map(to_spark_vector, MULTICLASS_P), SPARK_VECTOR_TYPE), "y": MULTICLASS_Y}
    ),
    "npz": to_npz_bytes(p=MULTICLASS_P, y=MULTICLASS_Y, classes=np.arange(3)),
    "npz, one-hot": to_npz_bytes(p=MULTICLASS_P, y=np.eye(3)[MULTICLASS_Y]),
    "npz, string labels": to_npz_bytes(
        p=MULTICLASS_P, y=np.array([b"ant", b"bee", b"cat"])[MULTICLASS_Y]
    ),
}


@pytest.mark.parametrize("layout", BINARY_LAYOUTS)
def test_binary_layout_matches_standard_csv(cli, layout):
    content, options = BINARY_LAYOUTS[layout]
    write_file(content)
    np.testing.assert_array_equal(
        run_calibration_commands(cli, "data", options), compute_expected_probabilities(cli, P, Y)
    )


@pytest.mark.parametrize("layout", MULTICLASS_LAYOUTS)
def test_list_column_expands_to_one_score_per_class(cli, layout):
    write_file(MULTICLASS_LAYOUTS[layout])
    np.testing.assert_array_equal(
        run_calibration_commands(cli, "data", HEADER_OPTIONS),
        compute_expected_probabilities(cli, MULTICLASS_P, MULTICLASS_Y),
    )


def test_vector_length_is_inferred_after_empty_partition(cli):
    write_file(
        to_parquet_bytes({"p": pa.array([], SPARK_VECTOR_TYPE), "y": MULTICLASS_Y[:0]}),
        "out/part-0.parquet",
    )
    write_file(MULTICLASS_LAYOUTS["vectors"], "out/part-1.parquet")
    np.testing.assert_array_equal(
        run_calibration_commands(cli, "out", HEADER_OPTIONS),
        compute_expected_probabilities(cli, MULTICLASS_P, MULTICLASS_Y),
    )


def test_wildcard_sorts_columns_numerically(cli):
    scores = np.random.default_rng(1).dirichlet(np.ones(12), 300)
    labels = scores.argmax(axis=1)
    labels[::3] = np.arange(100) % 12
    frame = pl.DataFrame(scores, [f"p_{i}" for i in range(12)])
    frame = frame.select(sorted(frame.columns)).with_columns(y=np.array([*"abcdefghijkl"])[labels])
    write_file("P results\n" + frame.write_csv())
    result = run_calibration_commands(cli, "data", "--score p_* --label y")
    np.testing.assert_array_equal(result, compute_expected_probabilities(cli, scores, labels))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            format_rows("", "{y},{p}\n") + "1,0\n0,0.5\n",
            "--score 0 --label 1",
            "line 301: .*--no-header",
        ),
        (
            format_rows("0,1\n", "{y},{p}\n") + "1,1\n",
            "--score 1 --label 0",
            "line 1: .*--no-header",
        ),
        (format_rows("1,0,a\n", "{y},{p},a\n"), "--score 0 --label 1", "line 1: .*--no-header"),
        (to_xlsx_bytes([(1, 0), *ROWS]), "--score 1 --label 0", "looks like a row of data"),
        (format_rows("", "{y},{p}\n"), HEADER_OPTIONS, "no column 'p'.*--no-header"),
        (format_rows("", "{y},{p}\n"), "--no-header --score 1 --label 0", "columns are 1 to 2"),
        (format_rows("p,y\n", "{p},{y},\n"), HEADER_OPTIONS, "3 cells, but the header has 2"),
        (format_rows("id,p,y\n", "{i},{p},{y}\n").replace(".", ","), HEADER_OPTIONS, "4 cells"),
        (format_rows("id p y\n", "{i} {p} {y} 1\n"), HEADER_OPTIONS, "4 cells"),
        (
            format_rows("p,y,p\n", "{p},{y},0.5\n"),
            HEADER_OPTIONS,
            "'p' is duplicated .* differ at line 2",
        ),
        (format_rows("p,y\n", "{p},{y}\n"), "--score q* --label y", r"no column 'q\*'"),
        (
            MULTICLASS_LAYOUTS["json lines"] + '{"p": [1, 0], "y": 0}',
            HEADER_OPTIONS,
            "line 301, .* has 2 values",
        ),
        (MULTICLASS_LAYOUTS["json lines"] + '{"p": {"a": 1}, "y": 0}', HEADER_OPTIONS, "line 301"),
        (MULTICLASS_LAYOUTS["lists"], "--score p[3] --label y", "no element 3"),
        (MULTICLASS_LAYOUTS["lists"], "--score p[0],p[1] --label y", "lists of length 3, but 2"),
        (BINARY_LAYOUTS["indented json"][0][:-30], HEADER_OPTIONS, "is not a single JSON array"),
        ('[{"p": 0.5, "y": 1}, 3]', HEADER_OPTIONS, "object 2: '3' is not a JSON object"),
        (json.dumps({"p": P.tolist(), "y": Y.tolist()}), HEADER_OPTIONS, "orient='records'"),
        (to_npz_bytes(p=P, y=Y.astype(object)), HEADER_OPTIONS, "'y' contains Python objects"),
        (to_npz_bytes(p=P, y=Y)[:200], HEADER_OPTIONS, "corrupt or truncated"),
        (to_npz_bytes(p=P, y=Y[1:]), HEADER_OPTIONS, "'p' has 300, 'y' has 299"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_check_rejects_malformed_layouts(cli, content, options, message):
    write_file(content)
    result = cli(f"check data {options}")
    assert result.exit_code == 2
    assert re.fullmatch(f"error: .*{message}.*\n", result.err)


@pytest.fixture
def apply_to_content(cli):
    """Return a function that runs `apply` and replaces each calibrated value with 'P'."""
    write_file(format_rows("p,y\n", "{p},{y}\n"), "clean.csv")
    cli("fit clean.csv --score p --label y --method platt -o c.json")

    def run_apply(content, options=""):
        write_file(content)
        result = cli(f"apply c.json data {options}")
        return re.sub(r"0[.,]\d{6,}", "P", result.out or result.err)

    return run_apply


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a,0.5\r\nb,\r\n", "--no-header --score 2", "a,0.5,P\r\nb,,\r\n"),
        ("0.5\n0.25", "--no-header --score 1", "0.5,P\n0.25,P"),
        ("0,5\n0,25\n", "--no-header --score 1 --decimal ,", "0,5;P\n0,25;P\n"),
        ('"p"\t"x"\n"1"\t0.5\tNA\n', "", '"p"\t"x"\t"p_calibrated"\n"1"\t0.5\tNA\tP\n'),
        (" x   p \n a 0.5 \n b  NA\n", "", " x   p p_calibrated \n a 0.5  P\n b  NA NA\n"),
        (
            '[\n {\n  "p": 0.50\n },\n {}\n]\n',
            "",
            '[\n {\n  "p": 0.50, "p_calibrated": P\n },\n {"p_calibrated": null}\n]\n',
        ),
    ],
)
def test_apply_preserves_input_bytes(apply_to_content, content, options, expected):
    assert apply_to_content(content, options) == expected


def test_single_column_with_commas_requires_decimal_option(apply_to_content):
    assert "pass --decimal" in apply_to_content("0,5\n0,25\n", "--no-header --score 1")


def test_apply_concatenates_headerless_files(apply_to_content):
    write_file("\ufeffb,0.5\n", "more")
    assert apply_to_content("a,0.5", "more --no-header --score 2") == "a,0.5,P\nb,0.5,P\n"


def test_apply_adds_no_header_to_headerless_worksheet(apply_to_content):
    apply_to_content(to_xlsx_bytes([["a", 0.5], ["b", 0.5]]), "--no-header --score 2 -o out.xlsx")
    first_row, second_row = pl.read_excel("out.xlsx", has_header=False).rows()
    assert first_row == ("a", 0.5, second_row[2])


def test_apply_preserves_npz_arrays(apply_to_content):
    apply_to_content(to_npz_bytes(p=P, classes=np.arange(2)), "-o out.npz")
    with np.load("out.npz") as arrays:
        shapes = {name: array.shape for name, array in arrays.items()}
    assert shapes == {"p": (300,), "classes": (2,), "p_calibrated": (300,)}
