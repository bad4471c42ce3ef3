"""Tests of output destinations, and of cleanup and exit codes after a write failure."""

import gzip
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import pytest
import support

import calibrant as cb
from calibrant.cli.output import run_command

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="requires sh, /dev/full and /proc"
)
FIT_COMMAND = "fit --score p --label y --method platt"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    p, y = support.make_binary_data()
    cb.PlattScaling().fit(pl.DataFrame({"p": p}), y).save("cal.json")
    pl.DataFrame({"p": p, "y": y}).write_csv("in.csv")


def run_shell(command_line):
    script = f'calibrant() {{ "$0" -B -m calibrant "$@"; }}; {command_line}'
    return subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, text=True)


def list_files():
    return sorted(str(path) for path in Path().rglob("*"))


@requires_linux
@pytest.mark.parametrize(
    "redirection",
    [
        "- >> log",
        "/dev/stdout >> log",
        "/proc/self/fd/1 >> log",
        "/dev/stderr 2>> log",
        "/dev/fd/3 3>> log",
        "link.sql >> log",
    ],
)
def test_export_appends_to_open_file_descriptor(cli, redirection):
    Path("log").write_text("earlier\n")
    Path("link.sql").symlink_to("/dev/stdout")
    assert run_shell(f"calibrant export cal.json --to sql -o {redirection}").returncode == 0
    assert Path("log").read_text() == "earlier\n" + cli("export cal.json --to sql").out
    assert not Path("-").exists()


@requires_linux
@pytest.mark.parametrize("output_path", ["-", "/dev/stdout"])
@pytest.mark.slow
def test_report_appends_to_stdout(output_path):
    Path("log").write_text("earlier\n")
    result = run_shell(f"calibrant check in.csv --score p --label y --report {output_path} >> log")
    assert result.returncode == 0
    assert Path("log").read_text().lower().startswith("earlier\n<!doctype html>")
    assert Path("log").read_text().rstrip().endswith("</html>")
    assert not Path("-").exists()


@requires_linux
def test_save_to_stdout_preserves_print_order():
    code = "from calibrant import load; print(1); load('cal.json').save('/dev/stdout'); print(2)"
    run_shell(f'"$0" -c "{code}" > log')
    assert Path("log").read_text() == f"1\n{Path('cal.json').read_text()}2\n"


@requires_linux
@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        (f"{FIT_COMMAND} - -o in.csv < in.csv", "is also an input file"),
        (f"{FIT_COMMAND} in.csv -o - >> in.csv", "redirected to an input file"),
        ("check - --score p --label y --report in.csv < in.csv", "is also an input file"),
    ],
)
def test_redirected_input_is_not_overwritten(command_line, message):
    original_content = Path("in.csv").read_bytes()
    result = run_shell(f"calibrant {command_line}")
    assert (result.returncode, message in result.stderr) == (2, True)
    assert Path("in.csv").read_bytes() == original_content


@requires_linux
def test_apply_can_overwrite_file_redirected_to_stdin():
    assert run_shell("calibrant apply cal.json - -o in.csv < in.csv").returncode == 0
    assert pl.read_csv("in.csv").columns == ["p", "y", "p_calibrated"]


@pytest.mark.parametrize(
    "suffix", ["xls", "XLSM", "csv.zst", "csv.bz2", "feather", "ods.gz", "npy", "sas7bdat", "7z"]
)
def test_apply_rejects_unsupported_output_suffix(cli, suffix):
    original_files = list_files()
    exit_code, _, err = cli(f"apply cal.json in.csv -o out.{suffix}")
    assert (exit_code, err.count("\n"), "use one of the suffixes .csv" in err) == (2, 1, True)
    assert list_files() == original_files


@pytest.mark.parametrize(
    "output_path", ["out", "out.tmp", "out.2024-01", "tmp.aB3dE6gH9j", "out.own"]
)
def test_apply_uses_input_format_for_unknown_suffix(cli, output_path):
    Path("in.csv").rename("in.own")
    assert cli(f"apply cal.json in.own -o {output_path}").exit_code == 0
    assert Path(output_path).read_text() == cli("apply cal.json in.own").out


@pytest.mark.parametrize("suffix", ["jsonl", "xlsx", "csv"])
@pytest.mark.parametrize("cell", [b"\xff", [b"\xff"], {"a": [b"\xff"]}])
def test_apply_rejects_binary_column_in_non_parquet_output(cli, suffix, cell):
    pl.DataFrame({"p": [0.5], "blob": [cell]}).write_parquet("in.parquet")
    original_files = list_files()
    exit_code, _, err = cli(f"apply cal.json in.parquet -o out.{suffix}")
    assert (exit_code, err.count("\n"), "'blob'; use -o OUT.parquet" in err) == (2, 1, True)
    assert list_files() == original_files
    assert cli("apply cal.json in.parquet -o out.parquet").exit_code == 0


@requires_linux
@pytest.mark.parametrize(
    ("input_path", "max_blocks"), [("in.csv", 2), ("in.csv", 90), ("in.xlsx", 2), ("in.xlsx", 20)]
)
@pytest.mark.slow
def test_xlsx_write_failure_leaves_no_temporary_files(input_path, max_blocks):
    pl.read_csv("in.csv").write_excel("in.xlsx")
    original_files = list_files()
    result = run_shell(f"ulimit -f {max_blocks}; calibrant apply cal.json {input_path} -o out.xlsx")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert result.stderr.startswith("error: out.xlsx: File too large")
    assert list_files() == original_files


@requires_linux
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("temporary_file_count", [1, 2], ids=["writing_rows", "compressing"])
@pytest.mark.slow
def test_signal_during_xlsx_write_leaves_no_temporary_files(signal_number, temporary_file_count):
    Path("in.csv").write_bytes(gzip.compress(b"p\n" + b"0.5\n" * 100_000))
    original_files = list_files()
    command = [sys.executable, "-m", "calibrant", "apply", "cal.json", "in.csv", "-o", "out.xlsx"]
    restore_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=restore_sigint) as process:
        while process.poll() is None and len([*Path("scratch").glob("*/*")]) < temporary_file_count:
            time.sleep(0.002)
        process.send_signal(signal_number)
        assert (process.wait(), process.stderr.read()) == (128 + signal_number, b"")
    assert list_files() == original_files


@requires_linux
def test_output_failure_does_not_exit_1():
    result = run_shell("calibrant export cal.json --to sql > /dev/full")
    assert (result.returncode, result.stderr) == (2, "error: No space left on device\n")
    assert run_shell("calibrant export none.json --to sql 2> /dev/full").returncode == 2
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command = [sys.executable, "-m", "calibrant", "export", "cal.json", "--to", "sql"]
    result = subprocess.run(command, stdout=write_fd, stderr=subprocess.PIPE)
    os.close(write_fd)
    assert (result.returncode, result.stderr) == (141, b"")


class SimulatedPanic(BaseException):
    pass


@pytest.mark.parametrize(
    "error", [KeyError("a"), SimulatedPanic("a\nb"), EOFError("a"), SystemExit(1)]
)
def test_unexpected_error_prints_one_line_and_exits_2(cli, monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr("calibrant.export.sql.api.to_sql", raise_error)
    exit_code, _, err = cli("export cal.json --to sql")
    assert (exit_code, err.strip().count("\n")) == (2, 0)
    assert f"error: unexpected {type(error).__name__}" in err


def test_cleanup_error_does_not_mask_keyboard_interrupt():
    def raise_during_cleanup():
        try:
            raise KeyboardInterrupt
        finally:
            raise ValueError("can't close")

    assert run_command(raise_during_cleanup) == 130


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="chown requires root")
def test_overwrite_preserves_owner_group_and_mode(cli):
    os.chown("in.csv", 1234, 5678)
    os.chmod("in.csv", 0o640)
    os.utime("in.csv", (0, 0))
    assert cli("apply cal.json in.csv -o in.csv").exit_code == 0
    file_stat = os.stat("in.csv")
    assert (file_stat.st_uid, file_stat.st_gid, file_stat.st_mode & 0o777) == (1234, 5678, 0o640)
    assert file_stat.st_mtime > 0
