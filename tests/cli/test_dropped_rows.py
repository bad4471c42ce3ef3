"""Tests that every command reports the rows that it drops, in its text, its JSON and its report."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

COLUMNS = "--score p --label y"
JOIN = "--labels labels.csv --on id"


@pytest.fixture(autouse=True)
def table(cli):
    """Write 1,000 rows to data.csv, of which 3 have no score and 7 others have no label."""
    rng = np.random.default_rng(0)
    p, ids = rng.uniform(0.1, 0.9, 1000), pl.int_range(1000, eager=True)
    y = (rng.random(1000) < p).astype(int)
    complete_table = pl.DataFrame({"id": ids, "p": p, "q": p**2, "y": y, "t": ids // 250})
    complete_table.with_columns(
        p=pl.when(ids >= 3).then("p"), y=pl.when((ids > 0) & (ids < 993)).then("y"), z="y"
    ).with_columns(r=pl.col("p") ** 2).write_csv("data.csv")
    complete_table.drop("y").write_csv("scores.csv")
    return complete_table


@pytest.mark.parametrize(
    "command_line",
    [
        f"check data.csv {COLUMNS}",
        f"check data.csv {COLUMNS} --versus r",
        f"check data.csv {COLUMNS} --by t --groups id",
        "check data.csv --score p,q --label y,z --multilabel",
        f"compare data.csv {COLUMNS} --method platt",
    ],
)
def test_verdict_and_json_count_missing_values(cli, command_line):
    result = json.loads(cli(f"{command_line} --json").out)
    sentence = "10 of 1,000 rows (1.0%) were left out: 3 for a missing score, 7 for a missing label"
    assert result["dropped_rows"] == {"missing_score": 3, "missing_label": 7}
    assert result["verdict"].count(sentence) == 1
    assert sentence in " ".join(cli(command_line).out.split())


def test_each_analysis_counts_dropped_rows(cli):
    options = "--features t --grades 3 --thresholds 0.5 --abstain 0.3"
    result = json.loads(cli(f"check data.csv {COLUMNS} {options} --json").out)
    for key in ("audit", "backtest", "decision_curve", "abstention"):
        assert result[key]["dropped_rows"] == {"missing_score": 3, "missing_label": 7}
        assert "10 of 1,000 rows" in result[key]["verdict"]


def test_join_reports_unmatched_rows_of_both_files(cli, table):
    labels = table["id", "y"].head(550)
    pl.concat([labels, pl.DataFrame({"id": [-1, -2], "y": [0, 1]})]).write_csv("labels.csv")
    result = json.loads(cli(f"check scores.csv {COLUMNS} {JOIN} --json").out)
    assert (result["rows"], result["left_out"]) == (550, 0.45)
    assert result["dropped_rows"] == {"unmatched_id": 450, "unmatched_label": 2}
    assert "450 of 1,000 rows (45.0%) were left out for a missing label" in result["verdict"]
    assert "No score matches 2 rows of the label file." in result["verdict"]


@pytest.mark.parametrize("command", ["check", "fit", "compare --method platt"])
def test_report_verdict_counts_unmatched_rows(cli, table, command):
    table["id", "y"].head(550).write_csv("labels.csv")
    assert "450 more left out" in cli(f"{command} scores.csv {COLUMNS} {JOIN} --report r.html").out
    assert "<li>450 of 1,000 rows (45.0%)" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize("options", ["", "--by t"])
def test_monitor_drops_missing_scores_and_waits_for_labels(cli, options):
    result = json.loads(cli(f"monitor data.csv {COLUMNS} --time t {options} --json").out)
    assert result["dropped_rows"] == {"missing_score": 3}
    assert "3 of 1,000 rows (0.30%) were left out for a missing score" in result["verdict"]
    assert result["periods"][-1]["waiting"] == 7


def test_apply_counts_missing_scores_for_any_output(cli):
    cli(f"fit data.csv {COLUMNS} --method platt")
    assert "3 of 1,000 rows have no score" in cli("apply cal.json data.csv").err
    assert "3 with no score" in cli("apply cal.json data.csv -o out.csv").out


def test_complete_file_has_no_dropped_rows(cli):
    result = json.loads(cli("check data.csv --score q --label z --json").out)
    assert (result["dropped_rows"], result["left_out"]) == ({}, 0)
    assert "left out" not in result["verdict"]


def test_label_file_of_only_positives_is_rejected(cli, table):
    table.filter(y=1)["id", "y"].write_csv("labels.csv")
    result = cli(f"check scores.csv {COLUMNS} {JOIN}")
    assert result.exit_code == 2
    assert "all other rows have the same outcome" in result.err


def test_groups_allows_several_scores_per_label(cli, table):
    table["id", "y"].head(900).write_csv("labels.csv")
    pl.concat([table, table]).drop("y").write_csv("scores.csv")
    assert "pass --groups id" in cli(f"check scores.csv {COLUMNS} {JOIN}").err
    result = json.loads(cli(f"check scores.csv {COLUMNS} {JOIN} --groups id --json").out)
    assert (result["rows"], result["n_groups"]) == (1800, 900)
    assert result["dropped_rows"] == {"unmatched_id": 200}
