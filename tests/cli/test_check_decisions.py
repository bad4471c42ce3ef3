"""Tests of `calibrant check` with `--grades`, `--thresholds` and `--abstain`."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import calibrant as cb

CHECK_COMMAND = "check loans.csv --score pd --label bad"


@pytest.fixture
def loans(cli):
    rng = np.random.default_rng(0)
    points = rng.normal(650, 50, 2000).round(1)
    p = expit((570 - points) / 35).round(4)
    rating = np.array(["C", "B", "A"])[np.digitize(points, [600, 680])]
    frame = pd.DataFrame({"points": points, "pd": p, "rating": rating, "who": np.arange(2000) // 2})
    frame["bad"] = (rng.random(2000) < p).astype(int)
    frame.to_csv("loans.csv", index=False)
    return frame


def test_check_json_matches_library_decision_metrics(cli, loans):
    y, p = loans.bad, loans.pd
    actual = json.loads(
        cli(f"{CHECK_COMMAND} --grades 5 --thresholds 5%,0.1 --abstain 0.05 --json").out
    )
    assert actual["backtest"] == cb.backtest(y, p, 5).to_dict()
    assert actual["decision_curve"] == cb.decision_curve(y, p, [0.05, 0.1]).to_dict()
    assert actual["abstention"] == cb.abstention(y, p).to_dict()
    assert "status" in actual


@pytest.mark.parametrize("grades", ["rating", "pd", "0.01,0.1", "0.05", "600,680"])
def test_grades_accepts_column_or_edges_with_decimal_comma_file(cli, loans, grades):
    loans.to_csv("loans.csv", index=False, sep=";", decimal=",")
    actual = json.loads(cli(f"{CHECK_COMMAND} --grades {grades} --points points --json").out)[
        "backtest"
    ]
    grade_spec = loans[grades] if grades in loans else [float(edge) for edge in grades.split(",")]
    assert actual == cb.backtest(loans.bad, loans.pd, grade_spec, scores=loans.points).to_dict()


def test_check_prints_backtest_net_benefit_and_abstention(cli, loans):
    out = cli(f"{CHECK_COMMAND} --grades rating --by rating --thresholds auto --abstain 0.05").out
    assert "Jeffreys" in out and "Net benefit" in out and "Answer where" in out


def test_asset_correlation_and_alternative_reach_json_and_report(cli, loans):
    options = "--asset-correlation 0.03 --alternative two-sided --report r.html --json"
    actual = json.loads(cli(f"{CHECK_COMMAND} {options}").out)["backtest"]
    expected = cb.backtest(loans.bad, loans.pd, asset_correlation=0.03, alternative="two-sided")
    assert actual == expected.to_dict()
    assert (actual["asset_correlation"], actual["alternative"]) == (0.03, "two-sided")
    with open("r.html") as file:
        assert "too many or too few events, with an asset correlation of 3%" in file.read()


def test_probability_of_repayment_with_excess_defaults_is_red(cli):
    with open("a.csv", "w") as file:
        file.write("p_good,outcome,n\n0.98,good,950\n0.98,bad,50\n0.9,good,750\n0.9,bad,250\n")
    command_line = "check a.csv --score p_good --label outcome --pos-label good --counts n"
    result = json.loads(cli(f"{command_line} --grades p_good --json").out)["backtest"]
    assert [grade["light"] for grade in result["grades"]] == ["red", "red"]


def test_abstain_with_predicted_class_is_one_sided(cli):
    rows = "cat,cat,0.9,500\ncat,dog,0.1,500\ndog,dog,0.5,100\ndog,cat,0.5,100\n"
    with open("a.csv", "w") as file:
        file.write("said,truth,sure,n\n" + rows)
    command_line = (
        "check a.csv --score sure --label truth --predicted said --counts n --abstain 0.05 --json"
    )
    assert json.loads(cli(command_line).out)["abstention"]["coverage"] == 500 / 1200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--grades 0", "from 1 to"),
        ("--grades 1,5,10", "probabilities such as 0.05"),
        ("--grades nowhere", "nowhere"),
        ("--grades 5 --points rating", "line 2"),
        ("--grades 5 --asset-correlation 3", "--asset-correlation 3 must be"),
        ("--points points", "add --grades"),
        ("--thresholds five", "--thresholds must be"),
        ("--thresholds 5,10", "such as 0.05"),
        ("--abstain 5", "between 0 and 1"),
        ("--abstain 0.05 --weight points", "importance weights"),
    ],
)
def test_check_rejects_invalid_decision_options(cli, loans, options, message):
    result = cli(f"{CHECK_COMMAND} {options}")
    assert result.exit_code == 2 and message in result.err


@pytest.mark.parametrize("scale", ["percent", "logit", "logprob"])
@pytest.mark.parametrize("options", ["--label correct --top-label", "--label y --predicted answer"])
def test_abstain_threshold_is_on_input_scale(cli, scale, options):
    rng = np.random.default_rng(0)
    z = rng.normal(1, 2, 2000)
    scores = {"percent": 100 * expit(z), "logit": z, "logprob": np.log(expit(z))}[scale].round(3)
    correct = rng.random(2000) < expit(z)
    columns = {"s": scores, "correct": correct, "answer": "a", "y": np.where(correct, "a", "b")}
    pd.DataFrame(columns).to_csv("a.csv", index=False)
    command_line = f"check a.csv --score s --scale {scale} {options} --abstain 0.1"
    actual = json.loads(cli(f"{command_line} --json").out)["abstention"]
    assert actual == cb.abstention(correct, scores, 0.1, top_label=True, scale=scale).to_dict()
    assert 0 < (scores >= actual["threshold"]).mean() == actual["coverage"] < 1
    text = cli(f"{command_line} --report report.html").out
    with open("report.html", encoding="utf-8") as file:
        for output in (text, file.read()):
            assert f"is at least {actual['threshold']}," in " ".join(output.split())
