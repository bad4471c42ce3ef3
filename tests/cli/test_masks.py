"""Tests of the commands on log probabilities that are padded with a sentinel."""

import json
from pathlib import Path

import polars as pl
import pytest


@pytest.mark.parametrize("sentinel", ["-9999.0", "-100", "-inf"])
@pytest.mark.parametrize("options", ["", "--scale logprob"])
def test_fit_and_apply_omit_sentinel(cli, sentinel, options):
    lines = []
    for top in range(3):
        scores = ["-0.1054", "-2.3026", sentinel]
        row = ",".join(scores[-top:] + scores[:-top])
        lines += [f"{row},{'ABC'[top]}"] * 30 + [f"{row},{'BCA'[top]}"] * 10
    lines.append(lines[0][:-1] + "C")
    Path("rows.csv").write_text("\n".join(["A,B,C,gold", *lines]))
    result = cli(
        f"fit rows.csv --score A --score B --score C --label gold {options}",
        "--method",
        "temperature",
    )
    assert result.exit_code == 0
    assert "1 row(s) whose true class is masked" in result.out
    assert json.loads(Path("cal.json").read_text())["intake"]["masks"]["masked_labels"] == 1
    assert cli("apply cal.json rows.csv -o output.csv").exit_code == 0
    assert pl.read_csv("output.csv").row(0)[-3:] == pytest.approx((0.75, 0.25, 0), abs=1e-6)
