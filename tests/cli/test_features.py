"""Tests that the `--features` option matches the library."""

import html
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from feature_data import (
    make_feature_data,
    make_formatted_feature_data,
    make_rapid_test_data,
    make_special_code_table,
)
from numpy.testing import assert_allclose

import calibrant as cb
from calibrant.exceptions import InputWarning

P, Y, FEATURES = make_feature_data(3000)
TABLE = FEATURES.assign(p=P, y=Y, id=np.arange(3000))
INPUT_OPTIONS = f"--score p --label y --features {','.join(FEATURES)},id"
WRITERS = {
    "plain.csv": lambda table, path: table.to_csv(path, index=False),
    "comma.csv": lambda table, path: table.to_csv(
        path, index=False, sep=";", decimal=",", na_rep="NA"
    ),
    "rows.parquet": lambda table, path: table.astype({"ratio": "float32"}).to_parquet(path),
    "rows.jsonl": lambda table, path: table.to_json(
        path, orient="records", lines=True, double_precision=15
    ),
}


@pytest.fixture(scope="module")
def expected_probabilities():
    return cb.Multicalibration().fit_transform(P, Y, features=FEATURES)


@pytest.mark.parametrize("filename", WRITERS)
def test_check_features_matches_audit(cli, filename):
    WRITERS[filename](TABLE, filename)
    actual = json.loads(cli(f"check {filename} {INPUT_OPTIONS} --json").out)["audit"]
    audit = cb.audit(Y, P, TABLE.drop(columns=["p", "y"]))
    assert actual["verdict"] == audit.verdict and actual["left_out"] == {"id": "an id"}
    assert audit.segments[-1].rule in cli(f"check {filename} {INPUT_OPTIONS}").out


@pytest.mark.parametrize("filename", WRITERS)
def test_fit_and_apply_with_features_match_library(cli, filename, expected_probabilities):
    WRITERS[filename](TABLE, filename)
    fit_result = cli(f"fit {filename} {INPUT_OPTIONS} -o cal.json")
    assert (
        fit_result.exit_code == 0 and "'country'" in fit_result.out and "better" in fit_result.out
    )
    cal = cb.load("cal.json")
    p = cal.transform(P, features=FEATURES)
    # to_json rounds the scores, so the JSON Lines fit differs.
    assert_allclose(p, expected_probabilities, atol=0.25 if filename.endswith("jsonl") else 1e-12)
    WRITERS[filename](TABLE.drop(columns=["id", "y"]).iloc[:, ::-1], filename)
    assert cli(f"apply cal.json {filename} -o out.parquet").exit_code == 0
    assert_allclose(pd.read_parquet("out.parquet").p_calibrated, p, atol=1e-12)


@pytest.mark.slow
def test_features_work_with_compare_report_mean_and_export(cli):
    TABLE.to_csv("rows.csv", index=False)
    assert (
        json.loads(cli(f"compare rows.csv {INPUT_OPTIONS} --json").out)["best"]
        == "auto by features"
    )
    assert (
        cli(f"fit rows.csv {INPUT_OPTIONS} --mean 0.2 --report r.html -o cal.json").exit_code == 0
    )
    assert cb.load("cal.json").transform(P, features=FEATURES).mean() == pytest.approx(0.2)
    assert '"country"' in cli("export cal.json --to sql").out
    assert cli("export cal.json --to onnx -o cal.onnx").exit_code == 0
    assert "no cut-off" in cli("cutoff cal.json --probability 0.5").err


@pytest.mark.slow
def test_check_reports_miscalibrated_segments_without_lightgbm(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    TABLE.to_csv("rows.csv", index=False)
    result = cli(f"check rows.csv {INPUT_OPTIONS} --report r.html --fail-on off")
    rule = cb.audit(Y, P, FEATURES).segments[0].rule
    assert result.exit_code == 1 and rule in result.err
    assert html.escape(rule) in Path("r.html").read_text("utf-8")
    assert '".[features]"' in cli(f"fit rows.csv {INPUT_OPTIONS}").err


def test_fit_and_apply_reject_invalid_features(cli):
    TABLE.assign(paid=1 - Y).to_csv("rows.csv", index=False)
    TABLE.assign(age=["old" if i == 7 else 30 for i in TABLE.id]).to_csv("bad.csv", index=False)
    TABLE.drop(columns="age").to_csv("short.csv", index=False)
    np.save("p.npy", P)
    cb.Multicalibration().fit(TABLE.p, Y, features=FEATURES).save("cal.json")
    fit_command = "fit rows.csv --score p --label y -o new.json --features"
    for command_line, message in [
        (f"{fit_command} age,paid", "'paid' alone explains 100%"),
        (f"{fit_command} age,Y", "'Y' is also the --label"),
        (f"{fit_command} age,p", "is also the --score"),
        (f"{fit_command} aeg", "aeg"),
        (f"{fit_command} age --by country", "remove --method"),
        ("apply cal.json bad.csv -o out.csv", "line 9, column 'age': 'old' is not a number"),
        ("apply cal.json short.csv -o out.csv", "age"),
        ("apply cal.json p.npy -o out.npy", "pass a table"),
    ]:
        result = cli(command_line)
        assert result.exit_code == 2 and message in result.err, (command_line, result.err)


def test_apply_warns_once_on_unknown_category(cli):
    cb.Multicalibration().fit(TABLE.p, Y, features=FEATURES).save("cal.json")
    TABLE.assign(country="fr").to_csv("rows.csv", index=False)
    assert (
        cli("apply cal.json rows.csv -o out.csv").err.count("'country' has values that were absent")
        == 1
    )


def test_commands_read_formatted_features_and_apply_saved_format(cli):
    p, y, typed_frame, text_frame = make_formatted_feature_data()
    table = text_frame.assign(p=p, y=y)
    table.to_csv("rows.csv", index=False)
    options = f"rows.csv --score p --label y --features {','.join(text_frame)}"
    audit = json.loads(cli(f"check {options} --json").out)["audit"]
    assert audit["verdict"] == cb.audit(y, p, typed_frame).verdict
    comparison = json.loads(cli(f"compare {options} --method auto --json").out)
    assert comparison["best"] == "auto by features"
    assert cli(f"fit {options} -o cal.json").exit_code == 0
    expected = cb.Multicalibration().fit_transform(p, y, features=typed_frame)
    is_ambiguous = (typed_frame.opened.dt.day <= 12) & (typed_frame.fee >= 1000)
    table[is_ambiguous][:5].to_csv("batch.csv", index=False)
    assert cli("apply cal.json batch.csv -o out.csv").exit_code == 0
    assert_allclose(pd.read_csv("out.csv").p_calibrated, expected[is_ambiguous][:5])


@pytest.mark.parametrize("command", ["check", "compare --method auto", "fit -o cal.json"])
@pytest.mark.parametrize(
    ("values", "option"),
    [(["01/02/2024", "03/04/2024"], "--date-order dmy"), (["1,200", "3,400"], "--decimal")],
)
def test_ambiguous_feature_error_names_option_that_resolves_it(cli, command, values, option):
    columns = {"p": 10 * (P > 0.3) + 40, "y": Y, "x": np.array(values)[1 * FEATURES.new]}
    pd.DataFrame(columns).to_csv("rows.csv", index=False)
    command_line = f"{command} rows.csv --score p --scale percent --label y --features x"
    result = cli(command_line)
    assert result.exit_code == 2 and option in result.err
    assert cli(f"{command_line} {option.replace('--decimal', '--decimal .')}").exit_code == 0


def test_apply_reads_words_among_numbers_and_reports_one_unseen_level(cli):
    table = TABLE.assign(age=TABLE.age.astype(object).where(TABLE.id % 9 > 0, "unknown"))
    table.to_csv("rows.csv", index=False)
    assert cli(f"fit rows.csv {INPUT_OPTIONS} -o cal.json").exit_code == 0
    table.loc[1, "country"] = "Fr"
    table[:3].to_csv("batch.csv", index=False)
    result = cli("apply cal.json batch.csv -o out.csv")
    assert result.exit_code == 0 and "('Fr') in 1 of 3 rows" in result.err
    with pytest.warns(InputWarning, match="'Fr'"):
        expected = cb.load("cal.json").transform(P[:3], features=table[:3])
    assert_allclose(pd.read_csv("out.csv").p_calibrated, expected)


@pytest.mark.parametrize("outcome", ["--events bad", "--label rate"])
def test_frequent_codes_in_table_of_counts_keep_their_rates(cli, outcome):
    make_special_code_table().to_csv("rows.csv", index=False)
    options = f"rows.csv --score p --counts n {outcome} --features months"
    segments = json.loads(cli(f"check {options} --json").out)["audit"]["segments"]
    assert_allclose(sorted(segment["observed"] for segment in segments), [0.05, 0.5, 0.5])
    assert cli(f"fit {options} -o cal.json").exit_code == 0
    p = cb.load("cal.json").transform([0.2] * 4, features={"months": [-9, -8, -7, 50]})
    assert_allclose(p, [0.5, 0.05, 0.5, 0.2], atol=0.05)


@pytest.mark.parametrize("command", ["fit -o cal.json", "compare --method auto"])
def test_leakage_error_names_option_that_allows_the_feature(cli, command):
    p, y, result = make_rapid_test_data()
    pd.DataFrame({"p": p, "y": y, "test": result, "paid": 1 - y}).to_csv("rows.csv", index=False)
    options = "rows.csv --score p --label y --features test"
    assert cli(f"check {options},paid").exit_code == 0
    assert "pass --trusted-features test" in cli(f"{command} {options}").err
    assert cli(f"{command} {options} --trusted-features test").exit_code == 0
    result = cli(f"{command} {options},paid --trusted-features test")
    assert result.exit_code == 2 and "'paid' alone explains 100%" in result.err


def test_compare_names_excluded_features(cli):
    TABLE.assign(version="v1").to_csv("rows.csv", index=False)
    result = cli("compare rows.csv --score p --label y --features new,id,version --method auto")
    assert result.err.count("'id' (an id) and 'version' (one value)") == 1


@pytest.mark.parametrize("path", ["plain.csv", "rows.parquet"])
def test_apply_rejects_percent_feature_without_percent_sign(cli, path):
    rng = np.random.default_rng(0)
    x = rng.choice([12.5, 62.5, 112.5], len(P))
    table = pd.DataFrame({"p": P, "y": rng.random(len(P)) < P * np.where(x == 62.5, 0.2, 1)})
    table.assign(ratio=[f"{value}%" for value in x]).to_csv("percent.csv", index=False)
    assert cli("fit percent.csv --score p --label y --features ratio").exit_code == 0
    assert cli("apply cal.json percent.csv -o out.csv").exit_code == 0
    WRITERS[path](table.assign(ratio=x), path)
    result = cli(f"apply cal.json {path} -o rejected.csv")
    assert result.exit_code == 2 and "no percent sign" in result.err
