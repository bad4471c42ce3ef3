"""Subprocess tests of the CLI: imports, pipes, signals, and file size and memory limits."""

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

BASE_COMMAND = [sys.executable, "-m", "calibrant"]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires POSIX signals and limits")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    p, y = support.make_binary_data()
    cb.PlattScaling().fit(pl.DataFrame({"p": p}), y).save("cal.json")
    Path("in.csv").write_text("p\n" + "0.5\n" * 100_000)
    Path("out.csv").write_text("earlier")


def assert_files_unchanged():
    assert sorted(os.listdir()) == ["cal.json", "in.csv", "out.csv"]
    assert Path("out.csv").read_text() == "earlier"


def test_help_imports_no_heavy_dependencies():
    command = [sys.executable, "-X", "importtime", "-m", "calibrant", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {
        "numpy",
        "polars",
        "pyarrow",
        "scipy",
        "sklearn",
        "matplotlib",
        "rich",
    }


@pytest.mark.parametrize(
    ("command_line", "allowed_modules"),
    [
        ("apply cal.json rows.csv", ""),
        ("apply cal.json rows.parquet -o new.parquet", "pyarrow"),
        ("apply cal.json rows.xlsx -o new.xlsx", "fastexcel pyarrow xlsxwriter"),
        ("export cal.json --to sql", ""),
        ("check rows.csv --score p --label y --by g", "scipy"),
        ("fit rows.csv --score p --label y --by g -o new.json", "scipy"),
        ("fit rows.parquet --score p --label y -o new.json", "scipy pyarrow"),
        ("compare rows.csv --score p --label y --groups g --report r.html", "scipy matplotlib"),
    ],
)
@pytest.mark.slow
def test_command_imports_only_required_dependencies(command_line, allowed_modules):
    rows = pl.DataFrame(
        dict(zip("py", support.make_binary_data(), strict=True)) | {"g": [*"abcd"] * 100}
    )
    for suffix, write_file in (
        ("csv", rows.write_csv),
        ("parquet", rows.write_parquet),
        ("xlsx", rows.write_excel),
    ):
        write_file(f"rows.{suffix}")
    command = [sys.executable, "-X", "importtime", *BASE_COMMAND[1:], *command_line.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    heavy_modules = {
        "sklearn",
        "pandas",
        "scipy",
        "pyarrow",
        "fastexcel",
        "xlsxwriter",
        "matplotlib",
        "narwhals",
    }
    assert imported_modules & heavy_modules <= set(allowed_modules.split())


def test_apply_reads_stdin_and_handles_broken_pipe():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*BASE_COMMAND, "apply", "cal.json", "-"], **pipes) as process:
        process.stdin.write(gzip.compress(Path("in.csv").read_bytes()))
        process.stdin.close()
        assert process.stdout.readline() == b"p,p_calibrated\n"
        process.stdout.close()
        assert process.stderr.read() == b""


@requires_posix
def test_write_failure_preserves_existing_output():
    ulimit_command = [
        "sh",
        "-c",
        'ulimit -f 200; exec "$@"',
        "sh",
        sys.executable,
        "-B",
        *BASE_COMMAND[1:],
    ]
    command = [*ulimit_command, "apply", "cal.json", "in.csv", "-o", "out.csv"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (2, "error: out.csv: File too large\n")
    assert_files_unchanged()


@requires_posix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_preserves_existing_output(signal_number):
    Path("in.csv").write_bytes(gzip.compress(b"p\n") + gzip.compress(b"0.5\n" * 10**6) * 200)
    command = [*BASE_COMMAND, "apply", "cal.json", "in.csv", "-o", "out.csv"]
    restore_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=restore_sigint) as process:
        while process.poll() is None and not any(path.stat().st_size for path in Path().glob(".*")):
            time.sleep(0.01)
        process.send_signal(signal_number)
        assert (process.wait(), process.stderr.read()) == (128 + signal_number, b"")
    assert_files_unchanged()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_oversized_line_is_rejected_with_bounded_memory():
    Path("in.csv").write_bytes(gzip.compress(b'p\n"') + gzip.compress(b"0," * 5_000_000) * 1000)
    script = (
        "import atexit, resource; from calibrant.cli import main\n"
        "resource.setrlimit(resource.RLIMIT_CPU, (60, 60))\n"
        "atexit.register(lambda: print(open('/proc/self/status').read())); main()"
    )
    command = [sys.executable, "-c", script, "apply", "cal.json", "in.csv", "-o", "out.csv"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "line 2: the line exceeds the limit of 16 MB" in result.stderr
    assert int(result.stdout.split("VmHWM:")[1].split()[0]) < 600_000
    assert_files_unchanged()
