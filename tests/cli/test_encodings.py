"""Tests that text in a legacy encoding is output correctly, or is rejected with working advice."""

import json
from pathlib import Path

import polars as pl
import pytest

import calibrant as cb

CITIES = {"cp1250": "Łódź", "cp1252": "Genève", "cp1251": "Москва", "shift_jis": "東京"}
COLUMNS = "--score p --label y"


def write_rows(encoding, header="p,y,city", path="data.csv"):
    """Write 40 rows whose third column alternates between Oslo and the city of `encoding`."""
    rows = [
        f"0.{i % 9 + 1},{int(i % 3 == 0)},{CITIES[encoding] if i % 2 else 'Oslo'}"
        for i in range(40)
    ]
    Path(path).write_bytes("\r\n".join([header, *rows, ""]).encode(encoding))


@pytest.fixture
def saved_calibrator(cli):
    cb.PlattScaling().fit(pl.DataFrame({"p": [0.2, 0.4, 0.6, 0.8]}), [0, 1, 0, 1]).save("p.json")


@pytest.mark.parametrize("encoding", CITIES)
def test_conversion_requires_encoding(cli, saved_calibrator, encoding):
    write_rows(encoding)
    result = cli("apply p.json data.csv -o out.jsonl")
    assert (result.exit_code, Path("out.jsonl").exists()) == (2, False)
    assert "line 3" in result.err
    assert "--encoding" in result.err
    assert cli(f"apply p.json data.csv -o out.jsonl --encoding {encoding}").exit_code == 0
    assert pl.read_ndjson("out.jsonl")["city"][1] == CITIES[encoding]


@pytest.mark.parametrize("encoding", CITIES)
@pytest.mark.parametrize(
    "command_line",
    [
        f"check data.csv {COLUMNS} --by city --json",
        f"monitor data.csv {COLUMNS} --time t --by city --json",
        f"check data.csv {COLUMNS} --grades city --json",
        f"fit data.csv {COLUMNS} --by city --method platt -o -",
        "fit data.csv --score p --label city --pos-label Oslo --method platt -o -",
        "fit scores.csv --labels data.csv --score p --label city --pos-label Oslo -o -",
    ],
)
def test_output_names_require_encoding(cli, encoding, command_line):
    write_rows(encoding)
    Path("data.csv").write_bytes(
        Path("data.csv").read_bytes().replace(b"\r", b",1\r").replace(b"city,1", b"city,t")
    )
    Path("scores.csv").write_text("p\n" + "0.3\n0.6\n0.7\n0.4\n" * 10)
    result = cli(command_line)
    assert (result.exit_code, result.out) == (2, "")
    assert "column 'city'" in result.err
    assert "--encoding" in result.err
    output = json.loads(cli(f"{command_line} --encoding {encoding}").out)
    assert CITIES[encoding] in json.dumps(output, ensure_ascii=False)


def test_encoding_is_not_required_for_text_that_is_not_output(cli, saved_calibrator):
    write_rows("cp1252", header="Güte,y,city")
    result = json.loads(cli("check data.csv --score Güte --label y --groups city --json").out)
    assert (result["rows"], result["n_groups"]) == (40, 2)
    assert cli("apply p.json data.csv --score Güte -o out.csv").exit_code == 0
    assert "Genève" in Path("out.csv").read_text("cp1252")


@pytest.mark.parametrize("name", ["ocena_ś", "ocena*"])
def test_column_name_requires_encoding(cli, name):
    write_rows("cp1250", header="ocena_ś,y,city")
    command_line = f"fit data.csv --score {name} --label y --method platt"
    assert "--encoding" in cli(command_line).err
    assert cli(f"{command_line} --encoding cp1250").exit_code == 0
    assert cb.load("cal.json").feature_names_in_.tolist() == ["ocena_ś"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "UTF-16", "utf-16-be", "utf-32", "latin1"])
def test_apply_preserves_explicit_encoding(cli, saved_calibrator, encoding):
    Path("data.csv").write_text("p,city\n0.5,Genève\n", encoding)
    assert cli(f"apply p.json data.csv -o out.csv --encoding {encoding}").exit_code == 0
    assert Path("out.csv").read_text(encoding).startswith("p,city,p_calibrated\n0.5,Genève,0.")


def test_valid_replacement_character_is_a_segment_name(cli):
    Path("data.csv").write_text("p,y,city\n0.2,0,a\ufffd\n0.7,1,b\n", "utf-8")
    result = json.loads(cli(f"check data.csv {COLUMNS} --by city --json").out)
    assert {segment["name"] for segment in result["segments"]} == {"a\ufffd", "b"}


@pytest.mark.parametrize("name", ["klingon", "hex"])
def test_unknown_encoding_name_is_rejected(cli, name):
    assert "name of a text encoding" in cli(f"check data.csv {COLUMNS} --encoding {name}").err


def test_feature_levels_require_encoding(cli):
    write_rows("cp1250")
    command_line = f"check data.csv {COLUMNS} --features city"
    assert "--encoding" in cli(command_line).err
    assert cli(f"{command_line} --encoding cp1250").exit_code == 0


@pytest.mark.parametrize(
    "content",
    ["p|name\n0.1|ポイント\n", '{"p": 0.1, "name": "表"}\n', '[{"p": 0.1, "name": "表"}]'],
)
def test_parse_error_in_unrecognized_encoding_names_option(cli, saved_calibrator, content):
    Path("data.txt").write_bytes(content.encode("shift_jis"))  # trail bytes are "|" and "\\"
    assert "--encoding" in cli("apply p.json data.txt -o out.parquet").err
    assert cli("apply p.json data.txt -o out.parquet --encoding shift_jis").exit_code == 0
    assert pl.read_parquet("out.parquet")["name"][0] in content
