"""Tests that the CLI interprets ambiguous input correctly, or suggests an option that does."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import logit

from calibrant import runtime
from calibrant.io.formats import base

# Exactly calibrated: the 100 rows at each p have an event rate of p.
P = np.repeat([0.1, 0.3, 0.6, 0.9], 100)
Y = (np.tile(np.arange(100), 4) < (100 * P).round()).astype(int)
MULTICLASS_Y = (
    np.concatenate([np.repeat([0, 1, 2], [7, 2, 1]) + shift for shift in range(3)] * 10) % 3
)
MULTICLASS_P = np.repeat([np.roll([0.7, 0.2, 0.1], shift) for shift in range(3)] * 10, 10, axis=0)


def make_three_class_columns(names, labels):
    return dict(zip(names, MULTICLASS_P.T, strict=True)) | {"y": np.array(labels)[MULTICLASS_Y]}


CHURN_COLUMNS = {".pred_Yes": P, ".pred_No": 1 - P, "y": np.array(["No", "Yes"])[Y]}
LAYOUTS = {
    "label of first column": ({"a": P, "b": 1 - P, "y": Y}, "a,b", True),
    "unsorted classes": (
        make_three_class_columns(["c0", "c1", "c2"], ["water", "a, b", "desert"]),
        "c*",
        True,
    ),
    "initials as labels": (
        make_three_class_columns(["home", "draw", "away"], [*"HDA"]),
        "home,draw,away",
        True,
    ),
    "numbered columns": (make_three_class_columns(["p0", "p1", "p2"], [2, 0, 1]), "p*", True),
    "spaces in labels": (
        make_three_class_columns(
            ["p_Stage_II", "p_Well", "p_Stage_I"], ["Stage II", "Well", "Stage I"]
        ),
        "p*",
        False,
    ),
    "positive and negative columns": ({"p_positive": P, "p_negative": 1 - P, "y": Y}, "p*", False),
    "negative class score": (CHURN_COLUMNS, ".pred_No", False),
    "positive class first": (CHURN_COLUMNS, ".pred* --pos-label Yes", False),
    "labels 1 and 2": ({"p": P, "y": 2 - Y}, "p", True),
    "one versus rest": (
        make_three_class_columns(["P(low)", "P(mid)", "P(hi)"], ["low", "mid", "hi"]),
        "P(low) --pos-label low",
        False,
    ),
    "log probabilities": ({"p": np.log(P), "y": Y}, "p", True),
    "percent signs": ({"p": [f"{p:.0%}" for p in P], "y": Y}, "p --scale percent", False),
}


def run_with_suggested_option(cli, command_line, *extra_args):
    """Run a command and, on error, rerun it with the option that the message suggests."""
    result = cli(command_line, *extra_args)
    if result.exit_code != 2:
        return result, []
    suggested_args = shlex.split(re.search(r"pass (--\S+ ('.*?'|[\w,]*\w))", result.err)[1])
    return cli(command_line, *extra_args, *suggested_args), suggested_args


@pytest.mark.parametrize(
    ("columns", "score_options", "expects_error"), LAYOUTS.values(), ids=LAYOUTS
)
def test_calibrated_scores_pass_check_and_are_unchanged_by_apply(
    columns, score_options, expects_error, cli
):
    pl.DataFrame(columns).write_csv("data.csv")
    options = f"data.csv --label y --score {score_options}"
    check_result, suggested_args = run_with_suggested_option(cli, f"check {options} --json")
    assert bool(suggested_args) == expects_error
    assert json.loads(check_result.out)["ece"] < 1e-9
    assert (
        run_with_suggested_option(cli, f"fit {options} --method temperature -o cal.json")[
            0
        ].exit_code
        == 0
    )
    assert cli("apply cal.json data.csv -o out.parquet").exit_code == 0
    output = pl.read_parquet("out.parquet")
    for name in (name for name in output.columns if name.endswith("_calibrated")):
        expected = columns[name.removesuffix("_calibrated")]
        expected = P if "percent" in score_options or "logprob" in suggested_args else expected
        np.testing.assert_allclose(output[name], expected, atol=1e-6)


def test_pos_label_sets_observed_event_rate(cli):
    pl.DataFrame(CHURN_COLUMNS).write_csv("data.csv")
    out = cli("check data.csv --label y --score .pred* --pos-label Yes --json").out
    assert json.loads(out)["observed"] == pytest.approx(Y.mean())


@pytest.mark.parametrize("command", ["check", "fit"])
@pytest.mark.parametrize("positive_class", ["Yes", "No"])
def test_summary_prints_class_to_column_mapping(command, positive_class, cli):
    pl.DataFrame(CHURN_COLUMNS).write_csv("data.csv")
    out = cli(f"{command} data.csv --label y --score .pred* --pos-label {positive_class}").out
    assert "yes for .pred_Yes, no for .pred_No" in out


def test_reversed_scores_are_reported_by_check_and_rejected_by_fit(cli):
    pl.DataFrame({"p": 1 - P, "y": Y}).write_csv("data.csv")
    assert "point the wrong way" in " ".join(cli("check data.csv --score p --label y").out.split())
    assert "pass --pos-label 0" in cli("fit data.csv --score p --label y").err


def test_check_suggests_percent_scale_for_integer_percentages(cli):
    pl.DataFrame({"p": (100 * P).round(), "y": Y}).write_csv("data.csv")
    check_result, suggested_args = run_with_suggested_option(
        cli, "check data.csv --score p --label y --json"
    )
    assert suggested_args == ["--scale", "percent"] and json.loads(check_result.out)["ece"] < 1e-9


def test_apply_and_export_reject_column_of_other_class(cli):
    pl.DataFrame(CHURN_COLUMNS).write_csv("data.csv")
    cli("fit data.csv --label y --score .pred_No")
    for command_line in ("apply cal.json data.csv", "export cal.json --to sql"):
        assert "is named for the class" in cli(f"{command_line} --score .pred_Yes").err


def test_apply_checks_scale_over_entire_file(cli, monkeypatch):
    monkeypatch.setattr(base, "MAX_BLOCK_BYTES", 512)
    z = np.random.default_rng(0).normal(0, 2, 3000)
    pl.DataFrame({"p": logit(P), "y": Y}).write_csv("data.csv")
    cli("fit data.csv --score p --label y")
    pl.DataFrame({"p": np.sort(z)}).write_csv("sorted.csv")  # many batches lie within [0, 1]
    assert cli("apply cal.json sorted.csv -o out.csv").exit_code == 0
    Path("out.csv").unlink()
    pl.DataFrame({"p": P}).write_csv("new.csv")
    np.save("new.npy", P)
    for suffix in ("csv", "npy"):
        command_line = f"apply cal.json new.{suffix} -o out.{suffix}"
        assert "fitted on the logit scale" in cli(command_line).err
        assert not Path(f"out.{suffix}").exists()
        assert run_with_suggested_option(cli, command_line)[0].exit_code == 0


def test_fit_suggests_class_order_for_nfl_data(cli, shared):
    options = "--score prob1,prob2 --label prob1_outcome"
    fit_result, suggested_args = run_with_suggested_option(
        cli, f"fit {options}", shared / "files/nfl_games.csv"
    )
    assert suggested_args == ["--classes", "1,0"] and "better" not in fit_result.out


def test_apply_preserves_json_array_and_headerless_layouts(cli):
    pl.DataFrame({"p": P, "y": Y}).write_json("data.json")
    cli("fit data.json --score p --label y")
    cli("apply cal.json data.json -o out.json")
    assert len(json.loads(Path("out.json").read_text())) == 400
    pl.DataFrame({"p": P, "y": Y}).write_csv("bare.csv", include_header=False)
    cli("apply cal.json bare.csv --no-header --score 1 -o out.tsv")
    assert len(Path("out.tsv").read_text().splitlines()) == 400


def test_unsupported_output_paths_are_rejected(cli):
    pl.DataFrame({"p": P, "y": Y}).write_csv("data.csv")
    options = "data.csv --score p --label y"
    assert "pass a file name to --report" in cli(f"check {options} --json --report -").err
    assert "remove the suffix .gz" in cli(f"fit {options} -o cal.json.gz").err


def test_saved_calibrator_preserves_score_column_order(cli):
    pl.DataFrame(CHURN_COLUMNS).write_csv("data.csv")
    cli("fit data.csv --label y --score .pred* --pos-label Yes --method temperature")
    rows = [[0.9, 0.1], [0.3, 0.7]]
    np.testing.assert_allclose(runtime.load("cal.json").transform(rows), rows, atol=1e-6)


def test_apply_accepts_second_score_column_alone(cli):
    pl.DataFrame({"a": P, "b": 1 - P, "y": Y}).write_csv("data.csv")
    cli("fit data.csv --label y --score a,b --classes 1,0 --method temperature")
    assert cli("apply cal.json data.csv --score b -o out.csv").exit_code == 0
    np.testing.assert_allclose(pl.read_csv("out.csv")["b_calibrated"], 1 - P, atol=1e-6)


def test_positional_join_rejects_ambiguous_file_order(cli):
    table = pl.DataFrame({"id": range(400), "p": P, "y": Y})
    Path("parts").mkdir()
    for index, part in enumerate(table.drop("y").iter_slices(34)):
        part.write_csv(f"parts/{index}.csv")
    table.select("y").write_csv("y.csv")
    table.drop("p").write_csv("ids.csv")
    command_line = "check parts --score p --label y --json --labels"
    assert "sort differently by name and by number" in cli(f"{command_line} y.csv").err
    assert json.loads(cli(f"{command_line} ids.csv --on id").out)["ece"] < 1e-9


def test_positional_join_detects_reordered_ids_under_other_name(cli):
    pl.DataFrame({"id": range(400), "p": P}).write_csv("p.csv")
    labels, command_line = (
        pl.DataFrame({"patient": range(400), "y": Y}),
        "check p.csv --score p --label y",
    )
    labels.write_csv("y.csv")
    assert json.loads(cli(f"{command_line} --labels y.csv --json").out)["ece"] < 1e-9
    labels.reverse().write_csv("y.csv")
    assert "rename it and join them with --on id" in cli(f"{command_line} --labels y.csv").err


def test_predicted_matches_label_n_names_to_class_indices(cli):
    predicted_labels = [f"LABEL_{int(p > 0.5)}" for p in P]
    pl.DataFrame({"score": np.maximum(P, 1 - P), "label": predicted_labels, "y": Y}).write_csv(
        "data.csv"
    )
    command_line = "check data.csv --score score --label y --json"
    assert "--predicted label" in cli(command_line).err
    assert json.loads(cli(f"{command_line} --predicted label").out)["ece"] < 1e-9


def test_check_rejects_odds_inferred_as_logits(cli):
    rng = np.random.default_rng(0)
    p = rng.uniform(0, 0.8, 2000)
    pl.DataFrame({"odds": p / (1 - p), "y": rng.random(2000) < p}).write_csv("data.csv")
    assert "bounded at 0" in cli("check data.csv --score odds --label y").err


def test_check_rejects_labels_that_are_only_1_or_missing(cli):
    pl.DataFrame({"p": P, "y": [y or None for y in Y.tolist()]}).write_csv("data.csv")
    assert (
        "210 rows have no label, and all other rows"
        in cli("check data.csv --score p --label y").err
    )


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx"])
def test_apply_rejects_period_column_in_non_parquet_output(suffix, cli):
    pd.DataFrame({"p": P, "y": Y, "month": pd.Period("2024-01")}).to_parquet("data.parquet")
    cli("fit data.parquet --score p --label y --method platt")
    assert (
        "cannot store the column 'month'" in cli(f"apply cal.json data.parquet -o o.{suffix}").err
    )


def test_apply_checks_scale_per_file_and_accepts_sorted_partitions(cli):
    z = np.sort(np.random.default_rng(0).normal(0, 2, 3000))
    pl.DataFrame({"p": logit(P), "y": Y}).write_csv("data.csv")
    cli("fit data.csv --score p --label y")
    parts = {"low": z[z < 0], "mid": z[(z > 0) & (z < 1)], "all": z, "other": P}
    for name, scores in parts.items():
        pl.DataFrame({"p": scores}).write_csv(f"{name}.csv")
    assert cli("apply cal.json low.csv mid.csv -o out.csv").exit_code == 0
    assert "other.csv: these scores" in cli("apply cal.json all.csv other.csv -o o.csv").err
    assert not Path("o.csv").exists()


def test_check_suggests_pos_label_from_score_column_name(cli):
    pl.DataFrame({"prob_0": 1 - P[:100], "y": Y[:100]}).write_csv("data.csv")
    check_result, suggested_args = run_with_suggested_option(
        cli, "check data.csv --score prob_0 --label y --json"
    )
    assert suggested_args == ["--pos-label", "0"] and json.loads(check_result.out)["ece"] < 1e-9


def test_apply_rejects_infinity_in_json_lines_output(cli):
    pl.DataFrame({"p": P, "y": Y, "ratio": np.inf}).write_parquet("data.parquet")
    cli("fit data.parquet --score p --label y --method platt")
    assert "infinities in 'ratio'" in cli("apply cal.json data.parquet -o out.jsonl").err


def test_percent_signs_after_fit_to_plain_percentages(cli):
    percentages = 100 * P + np.arange(len(P)) % 20 / 10
    rows = pd.DataFrame({"p": percentages.round(1), "y": Y, "week": 0})
    rows.to_csv("old.csv", index=False)
    rows.assign(week=1).to_csv("plain.csv", index=False)
    rows.assign(p=rows.p.astype(str) + "%", week=1).to_csv("signed.csv", index=False)
    assert cli("fit old.csv --score p --label y --time week -o cal.json").exit_code == 0
    for name in ("plain", "signed"):
        assert cli(f"apply cal.json {name}.csv -o {name}.parquet").exit_code == 0
        assert cli(f"update cal.json {name}.csv -o {name}.json").exit_code == 0
    plain, signed = (pl.read_parquet(f"{name}.parquet") for name in ("plain", "signed"))
    assert plain["p_calibrated"].equals(signed["p_calibrated"])
    assert Path("plain.json").read_bytes() == Path("signed.json").read_bytes()


def test_apply_rejects_percent_signs_that_a_feature_lacked_in_fit(cli):
    rng = np.random.default_rng(0)
    rate = rng.uniform(0, 30, 2000).round(1)
    rows = pd.DataFrame({"p": 0.3, "y": rng.random(2000) < rate / 30, "rate": rate})
    rows.to_csv("rows.csv", index=False)
    rows.assign(rate=rows.rate.astype(str) + "%").to_csv("signed.csv", index=False)
    assert cli("fit rows.csv --score p --label y --features rate -o cal.json").exit_code == 0
    result = cli("apply cal.json signed.csv")
    assert result.exit_code == 2
    assert "has a percent sign" in result.err
