"""Tests of `calibrant fit --time` and `calibrant update`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss
from support import make_multiclass_data

import calibrant as cb
from calibrant.cli.locking import lock_file
from calibrant.comparison import walk_forward
from calibrant.io import timed_loader

FIT_COMMAND = "fit --score p --label y --time day --period month"


@pytest.fixture
def rows(cli):
    """Write January to March to old.csv and April to new.csv, and return all rows."""
    rng = np.random.default_rng(0)
    day = pd.date_range("2024-01-01", "2024-04-12").repeat(10)
    z = rng.normal(-1, 1.2, len(day))
    y = (rng.random(len(z)) < expit(z + day.month / 2)).astype(int)
    rows = pd.DataFrame({"day": day, "p": expit(z), "y": y, "w": day.month + y})
    formatted_rows = rows.assign(day=day.strftime("%d/%m/%Y"), y=np.where(y, "Yes", "No"))
    formatted_rows[day.month < 4].to_csv("old.csv", index=False)
    formatted_rows[day.month == 4].to_csv("new.csv", index=False)
    return rows


def fit_reference_calibrator(rows, sample_weight=None):
    return cb.OnlineCalibration("month").fit(rows.p, rows.y, sample_weight, time=rows.day)


@pytest.mark.parametrize("use_weights", [False, True])
def test_update_matches_single_fit_and_reuses_input_options(cli, rows, use_weights):
    assert cli(f"{FIT_COMMAND} old.csv" + " --weight w" * use_weights).exit_code == 0
    result = cli("update cal.json new.csv")  # the date order of new.csv alone is ambiguous
    assert result.exit_code == 0 and "4 periods, up to 2024-04" in result.out
    expected = fit_reference_calibrator(rows, rows.w if use_weights else None).transform(rows.p)
    np.testing.assert_allclose(cb.load("cal.json").transform(rows.p), expected, rtol=1e-7)


@pytest.mark.parametrize("method", ["auto", "platt"])
def test_fit_time_evaluates_log_loss_on_later_periods(cli, rows, method):
    result = cli(f"{FIT_COMMAND} old.csv --method {method} --report r.html")
    month = rows.day.dt.month
    if method == "auto":
        test_rows = rows[month.isin([2, 3])]
        p = np.concatenate(
            [
                fit_reference_calibrator(rows[month < m]).transform(rows.p[month == m])
                for m in (2, 3)
            ]
        )
    else:
        test_rows = rows[month == 3]
        p = cb.PlattScaling().fit(rows.p[month < 3], rows.y[month < 3]).transform(test_rows.p)
    printed_losses = re.search(r"([\d.]+) before, ([\d.]+) after", result.out).groups()
    np.testing.assert_allclose(
        [*map(float, printed_losses)],
        [log_loss(test_rows.y, test_rows.p), log_loss(test_rows.y, p)],
        rtol=2e-4,
    )
    assert "after the fit" in Path("r.html").read_text()


def test_update_new_only_handles_delayed_labels(cli, rows):
    rows.assign(y=rows.y.mask(rows.day > "2024-03-20")).to_parquet("log.parquet")
    result = cli(f"{FIT_COMMAND} log.parquet")
    assert "skipped 430 rows of the periods 2024-03, 2024-04 because of missing" in result.err
    assert "600 learnt; 430 skipped until" in result.out
    original_content = Path("cal.json").read_bytes()
    result = cli("update cal.json log.parquet --new-only")
    assert result.exit_code == 0 and "nothing new; 600 skipped as learnt before; 430" in result.out
    assert cli("update cal.json log.parquet --new-only -o copy.json").exit_code == 0
    assert Path("cal.json").read_bytes() == Path("copy.json").read_bytes() == original_content
    rows.to_parquet("log.parquet")
    assert "--new-only" in cli("update cal.json log.parquet").err
    assert cli("update cal.json log.parquet --new-only").exit_code == 0
    expected = fit_reference_calibrator(rows).transform(rows.p)
    np.testing.assert_array_equal(cb.load("cal.json").transform(rows.p), expected)


@pytest.mark.parametrize("is_aggregated", [False, True])
def test_update_new_only_learns_rest_of_period_and_late_rows(cli, rows, monkeypatch, is_aggregated):
    if is_aggregated:
        monkeypatch.setattr(timed_loader, "get_max_in_memory_rows", lambda _: 100)
    rows = rows.assign(day=rows.day + pd.to_timedelta(rows.index % 10, "h"))
    is_learnt = (rows.day < "2024-03-19 05:00") & (rows.index % 10 > 0)
    rows[is_learnt].to_csv("log.csv", index=False)
    cli(f"{FIT_COMMAND} log.csv --weight w")
    rows.to_csv("log.csv", index=False)
    cli(f"{FIT_COMMAND} log.csv --weight w -o expected.json")
    result = cli("update cal.json log.csv --new-only --json")
    counts = {"learnt": 324, "late": 60, "repeated": 706, "pending": 0, "unmatched": 0}
    assert json.loads(result.out) == {"rows": counts, "dropped_rows": {}, "saved": True}
    assert "324 learnt, of which 60 are late" in result.err
    actual, expected = (cb.load(name).transform(rows.p) for name in ("cal.json", "expected.json"))
    np.testing.assert_allclose(actual, expected, rtol=1e-7)
    assert not json.loads(cli("update cal.json log.csv --new-only --json").out)["saved"]


def test_update_json_counts_rows_without_score(cli, rows):
    cli(f"{FIT_COMMAND} old.csv")
    rows[-120:].assign(p=rows.p.mask(rows.index % 40 == 0)).to_csv("gaps.csv", index=False)
    content = json.loads(cli("update cal.json gaps.csv --json").out)
    assert content["rows"]["learnt"] == 117 and content["dropped_rows"] == {"missing_score": 3}


def test_update_rejects_inverted_labels_unless_append(cli, rows):
    rows[:500].to_csv("old.csv", index=False)
    rows[500:].assign(y=1 - rows.y).to_csv("new.csv", index=False)
    cli(f"{FIT_COMMAND} old.csv")
    original_content = Path("cal.json").read_bytes()
    result = cli("update cal.json new.csv")
    assert result.exit_code == 2 and re.search(r"inverted.*--append", result.err, re.DOTALL)
    assert Path("cal.json").read_bytes() == original_content
    assert "530 learnt" in cli("update cal.json new.csv --append").out


def test_update_new_only_learns_tied_row_and_skips_learnt_subset(cli, rows):
    rows = rows.assign(p=rows.p.round(2))
    rows[:-1].to_csv("old.csv", index=False)
    cli(f"{FIT_COMMAND} old.csv")
    rows[-1:].to_csv("new.csv", index=False)
    for options in ("", "", "--new-only"):
        assert "1 learnt" in cli(f"update cal.json new.csv {options}").out
    rows[:900:3].to_csv("subset.csv", index=False)
    result = cli("update cal.json subset.csv --new-only")
    assert "nothing new; 300 skipped as unmatched" in result.out and "--append" in result.err


def test_update_rejects_repeated_file_unless_append(cli, rows):
    cli(f"{FIT_COMMAND} old.csv")
    cli("update cal.json new.csv")
    result = cli("update cal.json new.csv")
    assert result.exit_code == 2 and "--append" in result.err
    assert "120 learnt" in cli("update cal.json new.csv --append").out


@pytest.mark.parametrize("command", ["update cal.json", f"{FIT_COMMAND} -o cal.json"])
def test_mistyped_year_is_rejected_unless_allow_gaps(cli, rows, command):
    cli(f"{FIT_COMMAND} old.csv")
    original_content, new_rows = Path("cal.json").read_bytes(), rows[-30:].copy()
    new_rows.loc[new_rows.index[:4], "day"] += pd.DateOffset(years=1)
    new_rows.to_csv("typo.csv", index=False)
    result = cli(f"{command} typo.csv")
    assert result.exit_code == 2 and "4 rows of the period 2025-04" in result.err
    assert "--allow-gaps" in result.err and Path("cal.json").read_bytes() == original_content
    assert "up to 2025-04" in cli(f"{command} typo.csv --allow-gaps").out


def test_update_waits_for_lock_and_learns_earlier_period(cli, rows):
    month = rows.day.dt.month
    for name, mask in ("first", month < 3), ("march", month == 3), ("april", month == 4):
        rows[mask].to_parquet(f"{name}.parquet")
    cli(f"{FIT_COMMAND} first.parquet")
    cli("update cal.json april.parquet -o next.json")
    Path("link.json").symlink_to("cal.json")
    expected_files = set(os.listdir()) - {"next.json"}
    # The child process reports that it has found the lock held, and then waits for it.
    script = """if True:
        import logging, sys
        from calibrant.cli import main
        logging.getLogger("filelock").addHandler(logging.StreamHandler(sys.stdout))
        logging.getLogger("filelock").setLevel(logging.DEBUG)
        main(["update", "link.json", "march.parquet"])
    """
    with lock_file(Path("cal.json")):
        process = subprocess.Popen(
            [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True
        )
        assert any("waiting" in line for line in process.stdout)
        os.replace("next.json", "cal.json")
    assert "4 periods" in process.communicate()[0] and process.returncode == 0
    expected = fit_reference_calibrator(rows).transform(rows.p)
    np.testing.assert_allclose(cb.load("cal.json").transform(rows.p), expected, rtol=1e-7)
    assert set(os.listdir()) == expected_files and Path("link.json").is_symlink()


def test_update_removes_lock_of_killed_process(cli, rows):
    cli(f"{FIT_COMMAND} old.csv")
    original_files = set(os.listdir())
    script = """if True:
        import os, pathlib
        from calibrant.cli.locking import lock_file
        with lock_file(pathlib.Path("cal.json")):
            os._exit(9)
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert cli("update cal.json new.csv").exit_code == 0 and set(os.listdir()) == original_files


def test_failed_update_leaves_saved_file_unchanged(cli, rows, monkeypatch):
    cli(f"{FIT_COMMAND} old.csv")
    csv_text = Path("new.csv").read_text()
    Path("bad.csv").write_text(csv_text + "13/04/2024,7,Yes,1\n")
    Path("late.csv").write_text(csv_text + "13/04/2024,0.5,,1\n")
    original_content, original_files = Path("cal.json").read_bytes(), set(os.listdir())

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    for arguments, message in [
        ("old.csv", "may have been learnt already"),
        ("bad.csv", "line 122"),
        ("late.csv", "missing in 1 row of the period 2024-04"),
        ("new.csv --period day", "the fitted period, 'month'"),
        ("new.csv -o new.csv", "is also an input file"),
        ("new.csv", "No space"),
    ]:
        result = cli(f"update cal.json {arguments}")
        assert result.exit_code == 2 and message in result.err
        assert (
            Path("cal.json").read_bytes() == original_content
            and set(os.listdir()) == original_files
        )


def test_update_detects_concurrent_modification(cli, rows, monkeypatch):
    cli(f"{FIT_COMMAND} old.csv")
    original_fit_online, concurrent_calibrator = (
        walk_forward.fit_online,
        fit_reference_calibrator(rows),
    )
    monkeypatch.setattr(
        walk_forward,
        "fit_online",
        lambda *args: concurrent_calibrator.save("cal.json") or original_fit_online(*args),
    )
    assert "was modified during the update" in cli("update cal.json new.csv").err
    assert Path("cal.json").read_bytes() == concurrent_calibrator.to_bytes()


@pytest.mark.parametrize("k", [2, 3])
def test_update_accepts_calibrator_fitted_in_python_without_times(cli, k):
    p, y = make_multiclass_data(n_classes=k)
    class_names = ["yes", "no", "perhaps"][:k]
    frame = pd.DataFrame(p, columns=class_names).assign(answer=np.take(class_names, y))
    cal = cb.OnlineCalibration().fit(frame[class_names], frame.answer)
    cal.save("cal.json")
    frame[frame.answer == "no"].iloc[:, ::-1].to_parquet("new.parquet")
    assert cli("update cal.json new.parquet -o next.json").exit_code == 0
    assert Path("cal.json").read_bytes() == cal.to_bytes()
    cal.partial_fit(frame[frame.answer == "no"][class_names], frame.answer[frame.answer == "no"])
    np.testing.assert_allclose(cb.load("next.json").transform(p), cal.transform(p))


def test_update_time_none_appends_next_period(cli, rows):
    cli(f"{FIT_COMMAND} old.csv")
    rows[["p", "y"]][-50:].to_csv("next.csv", index=False)
    assert cli("update cal.json next.csv").exit_code == 2
    assert "up to 2024-04" in cli("update cal.json next.csv --time none").out


def test_fit_and_update_reject_invalid_time_options(cli, rows):
    cli("fit old.csv --score p --label y -o plain.json")
    assert "fit --time" in cli("update plain.json new.csv").err
    assert "need --time" in cli("fit old.csv --score p --label y --period day").err
    assert "--by cannot be combined with --time" in cli(f"{FIT_COMMAND} old.csv --by w").err
