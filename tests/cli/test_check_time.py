"""Tests of `calibrant check --time`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import calibrant as cb

CHECK_COMMAND = "check days.csv --score p --label y"


@pytest.fixture
def days(cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"day": pd.date_range("2022-01-01", periods=900)})
    frame["p"] = rng.uniform(0.3, 0.6, 900).round(6)
    frame["y"] = (rng.random(900) < frame.p + rng.normal(0, 0.3, 90).repeat(10)).astype(int)
    frame["rival"], frame["season"] = (frame.p**1.2).round(6), frame.day.dt.quarter
    frame.to_csv("days.csv", index=False, date_format="%d/%m/%Y")
    return frame


def test_json_matches_library(cli, days):
    actual = json.loads(cli(f"{CHECK_COMMAND} --time day --json").out)
    expected = cb.diagnose(days.y, days.p, time=days.day)
    assert actual["intercept"] == pytest.approx(expected.intercept._asdict())
    assert actual["n_times"] == 900
    assert json.loads(cli(f"{CHECK_COMMAND} --time day --period month --json").out)["n_times"] == 30


def test_every_analysis_allows_for_the_times(cli, days):
    command = f"{CHECK_COMMAND} --versus rival --grades 3 --features season --json"
    timed, untimed = (json.loads(cli(command + option).out) for option in (" --time day", ""))
    assert timed["backtest"]["total"]["effective_rows"] < 450
    assert timed["audit"]["detectable"] > untimed["audit"]["detectable"]
    assert timed["differences"][0]["brier"]["high"] > untimed["differences"][0]["brier"]["high"]


def test_report_names_the_method(cli, days):
    cli(f"{CHECK_COMMAND} --time day --report r.html")
    assert "Newey and West" in Path("r.html").read_text(encoding="utf-8")


def test_period_requires_time(cli, days):
    assert "need --time" in cli(f"{CHECK_COMMAND} --period month").err
