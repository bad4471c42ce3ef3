"""Tests of reading and writing delimited text, and of the locations in its error messages."""

import gzip
from compression import bz2, lzma, zstd

import polars as pl
import pytest

from calibrant.exceptions import DataFileError
from calibrant.io.formats import base, delimited

BASE_CSV = "id,p,y,note\n007,0.25,0,a\n008,0.5,1,b\n009,0.75,1,c\n"
EXPECTED_ROWS = [(0.25, 0), (0.5, 1), (0.75, 1)]
NON_ASCII_CSV = BASE_CSV.replace(",a", ",Zürich €")
CSV_VARIANTS = {
    "semicolons": BASE_CSV.replace(",", ";"),
    "tabs": BASE_CSV.replace(",", "\t"),
    "pipes": BASE_CSV.replace(",", "|"),
    "spaces after commas": BASE_CSV.replace(",", ", "),
    "decimal commas": BASE_CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'p,y\n"0,25",0\n"0,5",1\n"0,75",1\n',
    "percent": "p;y\n25%;0\n50,0\xa0%;1\n75 %;1\n",
    "exponents": "p,y\n2.5E-01,0\n+.5,1\n75e-2,1\n",
    "bom": "\ufeff" + '"p",y\n.25,0\n.5,1\n.75,1\n',
    "utf-16": ("\ufeff" + NON_ASCII_CSV).encode("utf-16-le"),
    "utf-16 big-endian": ("\ufeff" + NON_ASCII_CSV).encode("utf-16-be"),
    "windows-1252": NON_ASCII_CSV.encode("cp1252"),
    "unknown encoding": BASE_CSV.replace(",a", ",東京、大阪").encode("shift_jis"),
    "crlf": BASE_CSV.replace("\n", "\r\n"),
    "cr": BASE_CSV.replace("\n", "\r"),
    "crcrlf": BASE_CSV.replace("\n", "\r\r\n"),
    "mixed line terminators": BASE_CSV.replace("a\n", "a\r").replace("b\n", "b\r\n"),
    "no trailing newline": BASE_CSV.rstrip(),
    "preamble": 'sep=,\nScores; "draft, of p\n\n,,,\n' + BASE_CSV,
    "empty rows": BASE_CSV.replace("\n", '\n\n  \n,,,\n"",""\n'),
    "header case": BASE_CSV.replace("id,p,y", "ID, P ,Y\xa0"),
    "newline in header": BASE_CSV.replace("id,", '"i\nd",'),
    "unused duplicate column": BASE_CSV.replace("note", "id"),
    "yes and no": "p,y\n.25,No\n.5,YES\n.75, yes\n",
    "true and false": "p,y\n.25,FALSE\n.5,True\n.75,true\n",
    "letters and numbers": "p,y\n.25,n\n.5,Y\n.75,1.0\n",
    "newlines in cells": BASE_CSV.replace(",a", ',"a\n010,0.1,0,""x""\r\n"'),
    "quotes in unquoted cells": BASE_CSV.replace(",a", ',5" nail').replace(",b", ',6" nail'),
    "partially quoted cells": BASE_CSV.replace(",a", ',"Big" Joe').replace(",b", ', "b, c" '),
    "control characters": BASE_CSV.replace(",a", ",\x1f\x1e\0"),
    "unclosed quote in preamble": ',"\n' + BASE_CSV.replace("id", '"id"'),
    "gzip": gzip.compress(BASE_CSV.encode(), mtime=0),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_yield_same_rows(workspace, variant):
    assert workspace.read_rows(CSV_VARIANTS[variant]) == EXPECTED_ROWS


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_wide_table_parser_matches_default_parser(workspace, variant, monkeypatch):
    expected = workspace.append_half_column(CSV_VARIANTS[variant])
    monkeypatch.setattr(delimited, "MIN_WIDE_TABLE_COLUMNS", 1)
    assert workspace.read_rows(CSV_VARIANTS[variant]) == EXPECTED_ROWS
    assert workspace.append_half_column(CSV_VARIANTS[variant]) == expected


def test_wide_csv_converts_to_parquet_losslessly(workspace, monkeypatch):
    monkeypatch.setattr(base, "MAX_BLOCK_BYTES", 40_000)
    names = [f"c{i}" for i in range(delimited.MIN_WIDE_TABLE_COLUMNS)]
    rows = [[f'{row},"{name}' if row != 3 else None for name in names] for row in range(5)]
    table = pl.DataFrame(rows, names, orient="row").with_columns(p=pl.lit("0.5"))
    actual = pl.read_parquet(
        workspace.append_half_column(table.write_csv().replace("\n", "\r\n\n"), "out.parquet")
    )
    assert actual.equals(table.with_columns(half=0.25))


@pytest.mark.parametrize("missing_value", ["", "NA", "n/a", "NaN", "#N/A", "NULL", "None", " - "])
def test_rows_with_missing_cells_are_dropped_and_counted(workspace, missing_value):
    dataset = workspace.read(BASE_CSV + f"1,{missing_value},1,d\n2,0.5,{missing_value},e\n")
    assert (dataset.row_count, dataset.dropped_rows.excluded_row_count) == (3, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BASE_CSV.replace("0.5", "high"), r"line 3, column 'p': 'high' is not a number"),
        (BASE_CSV.replace("0.5", "#DIV/0!"), r"line 3, column 'p': '#DIV/0!'"),
        (BASE_CSV.replace("0.5", "0.5.1"), r"line 3, column 'p': '0.5.1'"),
        (BASE_CSV.replace("0.5", "\x1b[2J"), r"line 3, column 'p': '\\x1b\[2J'"),
        ('Title\n\np,y,z\n1,0,"a\nb"\n\nx,1,\n', r"line 7, column 'p': 'x'"),
        (
            BASE_CSV + "1,0.5,maybe,d\n",
            r"line 5, column 'y': 'maybe' is not a numeric or boolean label",
        ),
        (BASE_CSV + BASE_CSV, r"line 5, column 'p': 'p'"),
        (BASE_CSV + "Total,1.5,2,x\n", r"line 5, column 'id': 'Total' marks a row of totals"),
        (BASE_CSV + "Average:,0.5,0.67,x", r"line 5, column 'id': 'Average:'"),
        (
            "p,y\n" + "0.1,0\n0.2,0\n0.7,1\n" * 4 + "0.33,0.333\n",
            r"line 14, column 'p': '0.33' aggregates the rows above",
        ),
        (BASE_CSV + "TOTAL,,,\n\n", r"line 5, column 'id': 'TOTAL'"),
        (BASE_CSV.replace("note", "p"), r"line 1: the name 'p' is duplicated in columns 2 and 4"),
        (BASE_CSV.replace("0.5,1,b", "0,5,1,b"), r"line 3: .* 5 cells, .* has 4; 'b' follows"),
        (BASE_CSV.replace(",1,b", ",1"), r"line 3: .* 3 cells, .* '1' in column 'y'"),
        (BASE_CSV.replace(",b", ',"b'), r"line 3: the opening quote of '\"b' is not closed"),
        (BASE_CSV.replace(",a", ',"a').replace(",b", ',"b'), r"line 2: the opening quote"),
        ("p;y\n25%;0\n50;1\n", r"line 3, column 'p': '50' has no percent sign"),
        ("p;y\n1,250;0\n2,500;1\n", r"line 2, column 'p': '1,250' is ambiguous.* --decimal"),
        ("Report\nid,pp,y\n1,2,3\n", r"no column 'p'; similar names are: 'pp'"),
        ("Report\nid,score,y\n1,2,3\n", r"no column 'p'; its columns are: 'id', 'score', 'y'"),
        (BASE_CSV.encode("utf-16-le"), "save it as UTF-8"),
        ("", "is empty"),
        ("p,y\n", "no rows follow the header"),
        ("p,y\nNA,1\n", "each of its 1 rows lacks"),
        (gzip.compress(BASE_CSV.encode(), mtime=0)[:-12], "corrupt or truncated"),
    ],
)
def test_invalid_csv_error_reports_location(workspace, content, message):
    with pytest.raises(DataFileError, match=message):
        workspace.read(content)


@pytest.mark.parametrize(
    ("content", "decimal", "expected"),
    [
        ("p;y\n1.250;0\n0,5;1\n", None, [1250, 0.5]),
        ("p;y\n1,250;0\n0,5;1\n", None, [1.25, 0.5]),
        ("p;y\n1,250;0\n0.5;1\n", None, [1250, 0.5]),
        ("p;y\n1.250;0\n2.500;1\n", None, [1.25, 2.5]),
        ("p;y;rate\n1.250;0;0,5\n950;1;1,5\n", None, [1250, 950]),
        ("p;y\n1,250;0\n2,500;1\n", ",", [1.25, 2.5]),
        ("p;y\n1,250;0\n2,500;1\n", ".", [1250, 2500]),
        ("p;y\n1\u202f234,5;0\n−1.234.567,5;1\n", None, [1234.5, -1234567.5]),
        ("p;y\n1'234.5;0\n-inf;1\n", None, [1234.5, -float("inf")]),
    ],
)
def test_thousands_and_decimal_separators_are_parsed(workspace, content, decimal, expected):
    assert workspace.read(content, decimal=decimal).scores["p"].to_list() == expected


def test_non_aggregate_row_named_total_is_retained(workspace):
    assert workspace.read("firm,p,y\nBP,0.1,1\nEni,0.2,1\nTotal,0.9,0\n").row_count == 3


def test_exact_column_name_precedes_case_insensitive_match(workspace):
    assert workspace.read_rows("P,p,y\n1,0.5,0\n") == [(0.5, 0)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("id,p\n007,0.50\n1e3,NA", "id,p,half\n007,0.50,0.25\n1e3,NA,"),
        ("T\r\n\r\nP ;x\r\n0,5;1\r\n\r\n;\r\n", "T\r\n\r\nP ;x;half\r\n0,5;1;0,25\r\n\r\n;;\r\n"),
        ("p;x\n3;0,5\n", "p;x;half\n3;0,5;1,5\n"),
        ('x,p\na,"0,5"\n', 'x,p,half\na,"0,5","0,25"\n'),
        ('"p","x"\r"1","a\rb"\r', '"p","x","half"\r"1","a\rb","0.5"\r'),
        ('"p","x"\n1,"a"\n', '"p","x","half"\n1,"a",0.5\n'),
        ("p\tx\n7%\t1\n", "p\tx\thalf\n7%\t1\t3.5%\n"),
        ("p\n0.5\n\n1\n", "p,half\n0.5,0.25\n\n1,0.5\n"),
        ("p\n0,5\n", "p;half\n0,5;0,25\n"),
        ("p,x\n", "p,x,half\n"),
        ("p,x", "p,x,half"),
    ],
)
def test_appended_cells_match_input_dialect(workspace, content, expected):
    assert workspace.append_half_column(content).decode() == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_output_preserves_encoding(workspace, encoding):
    content, expected = "Größe,p\r\nœuf €,1\r\n", "Größe,p,half\r\nœuf €,1,0.5\r\n"
    if encoding == "utf-16-be":
        content, expected = "\ufeff" + content, "\ufeff" + expected
    assert workspace.append_half_column(content.encode(encoding)) == expected.encode(encoding)


def test_invalid_utf8_in_later_block_is_copied_but_rejected_as_segment(workspace, small_blocks):
    content = b"p,y,city\n" + b"1,0,Paris\n" * 20 + b"1,1,Z\xfcrich\n"
    assert workspace.append_half_column(content).endswith(b"1,1,Z\xfcrich,0.5\n")
    with pytest.raises(DataFileError, match=r"line 22, column 'city'.* UTF-8"):
        workspace.read(content, by=["city"])


def test_tsv_suffix_selects_tab_separator(workspace):
    assert workspace.append_half_column("x;p\n007;1\n", "out.tsv") == b"x\tp\thalf\n007\t1\t0.5\n"


def test_gz_suffix_selects_gzip_compression(workspace):
    assert (
        gzip.decompress(workspace.append_half_column("p\n1\n", "out.csv.gz")) == b"p,half\n1,0.5\n"
    )


def test_writer_rejects_existing_column_name(workspace):
    with pytest.raises(DataFileError, match="line 1 already has a column 'Half'"):
        workspace.append_half_column("p,Half\n1,2\n")


@pytest.mark.parametrize(
    ("prefix", "line_number"),
    [("", 1), ("p,y\n1,0\n", 3), ('p,y\n1,"' + "\n" * 300_000, 2), ('{"p": 1, "y": 0}\n', 2)],
    ids=["header", "row", "unclosed quote", "json"],
)
def test_oversized_line_is_rejected_before_end_of_file(workspace, monkeypatch, prefix, line_number):
    monkeypatch.setattr(base, "MAX_BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(base, "MAX_LINE_BYTES", 1 << 19)
    # The gzip stream is truncated, so reading it to the end would raise a different error.
    content = gzip.compress(prefix.encode() + b"7" * (1 << 22))[:-9]
    with pytest.raises(DataFileError, match=f"line {line_number}: the line exceeds the limit"):
        workspace.read(content)


def test_reader_rejects_too_many_columns(workspace):
    with pytest.raises(DataFileError, match="limit of 100,000 columns"):
        workspace.read("p,y" + "," * 100_000)


@pytest.mark.parametrize(
    "content",
    [
        "p;y;n\n600;0;9.000\n700;1;2.000\n",
        "p\ty\tn\n600\t0\t9.000\n700\t1\t2.000\n",
        "p;y;n\n0.25;0;9.000\n0.5;1;2000\n",
    ],
)
def test_ambiguous_point_in_counts_requires_decimal_option(workspace, content):
    with pytest.raises(DataFileError, match=r"line 2, column 'n': '9\.000' .* --decimal ,"):
        workspace.read(content, counts="n")
    dataset = workspace.read(content, counts="n", decimal=",")
    assert dataset.counts.tolist() == [9000, 2000]
    assert dataset.scores["p"].to_list() in ([600, 700], [0.25, 0.5])
    assert workspace.read(content, counts="n", decimal=".").counts[0] == 9


def test_decimal_separator_of_counts_is_inferred_from_scores(workspace):
    assert workspace.read("p;y;n\n0,25;0;9.000\n", counts="n").counts.tolist() == [9000]
    assert workspace.read("p;y;n\n0.250;0;9.000\n", counts="n").counts.tolist() == [9]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("東京", "shift_jis"), ("大阪", "shift_jis"), ("テスト", "shift_jis"), ("Москва", "cp1251")],
)
@pytest.mark.parametrize("template", ["p,city\n1,a\n1,%s\n", '\n\n{"p": 1, "city": "%s"}\n'])
def test_unknown_encoding_is_copied_but_not_converted(workspace, word, encoding, template):
    content = (template % word).encode(encoding)
    assert word.encode(encoding) in workspace.append_half_column(content)
    with pytest.raises(DataFileError, match=r"line 3: .* save the file as UTF-8"):
        workspace.append_half_column(content, "out.parquet")


COMPRESSORS = {
    "zstd": zstd.compress,
    "zstd frames": lambda data: zstd.compress(data[:9]) + zstd.compress(data[9:]),
    "zstd skippable frame": lambda data: b"\x50\x2a\x4d\x18\0\0\0\0" + zstd.compress(data),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
@pytest.mark.parametrize("content", ["p,y\n0.25,0\n0.5,1\n", '{"p":0.25,"y":0}\n{"p":0.5,"y":1}\n'])
def test_compressed_text_is_read_and_truncated_file_is_rejected(workspace, compress, content):
    compressed_bytes = compress(content.encode())
    assert workspace.read_rows(compressed_bytes) == [(0.25, 0), (0.5, 1)]
    assert workspace.append_half_column(compressed_bytes) == workspace.append_half_column(content)
    with pytest.raises(DataFileError, match="corrupt or truncated"):
        workspace.read_rows(compressed_bytes[:-5])


@pytest.mark.parametrize("separator", ["\t", ",", " "])
@pytest.mark.parametrize(
    "content",
    [
        'p,y,text\n0.1,0,"Great\n0.2,1,ok\n\nNA,0,end"\n0.4,1,x\n',
        'p,y,text\r\n0.1,0,"Great\r\n0.2,1,end"',
        'text,p,y\n"Great,0.1,0\nend",0.2,1\n',
    ],
)
def test_rows_between_literal_quotes_are_rejected(workspace, content, separator):
    content = content.replace(",", separator)
    with pytest.raises(DataFileError, match=r"line 2: a quoted cell spans \d lines"):
        workspace.read(content)
    escaped_content = content.replace('"Great', '"""Great"').replace('end"', '"end"""')
    assert workspace.read_rows(escaped_content)[:2] == [(0.1, 0), (0.2, 1)]


@pytest.mark.parametrize(
    "record", ['0.1,0,"Dear Sir,\n0.2,1,ok"', '0.1,0,"Hi\none, two, three"', '"0.1","0","a\n2,1,b"']
)
def test_multiline_cell_with_separators_is_one_row(workspace, record):
    assert workspace.read_rows(f"p,y,text\n{record}\n0.4,1,x\n") == [(0.1, 0), (0.4, 1)]
