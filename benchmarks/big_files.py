"""Measure the time and peak memory of CLI commands on large files, each in a new process.

    python benchmarks/big_files.py DIRECTORY [--rows 30000000] [--only fit,peer] [--repeats 3]

The input files are generated once and cached in DIRECTORY: 13 bytes per row as Parquet, 31 as CSV.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

WIDE_COLUMN_COUNT = 50_000
PEER_SCRIPT = """
import sys, pandas
from sklearn.isotonic import IsotonicRegression
table = pandas.read_parquet(sys.argv[1], columns=["score", "clicked"])
IsotonicRegression(out_of_bounds="clip").fit(table["score"], table["clicked"])
"""


def write_click_log(path: Path, row_count: int) -> None:
    """Write overconfident scores and click labels, in row groups of 1,000,000 as pandas does."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet
    from scipy.special import expit

    rng = np.random.default_rng(0)
    schema = pa.schema({"id": pa.int64(), "score": pa.float64(), "clicked": pa.int64()})
    temporary_path = path.with_suffix(".part")
    writer_class = parquet.ParquetWriter if path.suffix == ".parquet" else csv.CSVWriter
    with writer_class(temporary_path, schema) as writer:
        for start in range(0, row_count, 1_000_000):
            z = rng.normal(-3, 1.5, min(1_000_000, row_count - start))
            is_clicked = rng.random(len(z)) < expit(0.7 * z - 0.5)
            columns = [np.arange(start, start + len(z)), expit(z), is_clicked.astype(int)]
            writer.write_table(pa.table(columns, schema=schema))
    temporary_path.rename(path)


def write_wide_csv(path: Path, column_count: int) -> None:
    """Write 40 rows of two-decimal numbers, with `score` first. 50,000 columns take 10 MB."""
    header = ",".join(["score", *(f"c{i}" for i in range(1, column_count))])
    rows = (",".join(f"0.{(row + i) % 100:02}" for i in range(column_count)) for row in range(40))
    path.write_text("\n".join([header, *rows, ""]))


def measure_process(arguments: list[object]) -> tuple[float, float, float]:
    """Run Python with `arguments`; return wall seconds, CPU seconds and peak RSS in megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(
            f"`python {' '.join(map(str, arguments))}` exited with status "
            f"{os.waitstatus_to_exitcode(status)}. Run it directly to see its error output."
        )
    rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
    return (
        time.perf_counter() - start,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss * rss_unit_bytes / 1e6,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=30_000_000)
    parser.add_argument("--only", default="", help="the jobs to run, separated by commas")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    directory = options.directory
    directory.mkdir(parents=True, exist_ok=True)

    calibrator_path, cli = directory / "cal.json", ["-m", "calibrant"]
    column_options = ["--score", "score", "--label", "clicked"]
    fit_command, apply_command = [*cli, "fit", *column_options], [*cli, "apply", calibrator_path]
    jobs = {
        "peer": (".parquet", ["-c", PEER_SCRIPT]),
        "fit": (".parquet", [*fit_command, "-o", calibrator_path]),
        "fit-isotonic": (".parquet", [*fit_command, "--method", "isotonic", "-o", calibrator_path]),
        "fit-csv": (".csv", [*fit_command, "-o", calibrator_path]),
        "check": (".parquet", [*cli, "check", *column_options]),
        "apply": (".parquet", [*apply_command, "-o", directory / "out.parquet"]),
        "apply-csv": (".csv", [*apply_command, "-o", directory / "out.csv"]),
        "apply-wide": (".csv", [*apply_command, "-o", directory / "out.parquet"]),
    }
    print(f"{options.rows:,} rows, {os.cpu_count()} cores, best time of {options.repeats}")
    for job_name in options.only.split(",") if options.only else jobs:
        suffix, arguments = jobs[job_name]
        if job_name == "apply-wide":
            write_input, prefix, size = write_wide_csv, "wide", WIDE_COLUMN_COUNT
        else:
            write_input, prefix, size = write_click_log, "clicks", options.rows
        input_path = directory / f"{prefix}-{size}{suffix}"
        if not input_path.exists():
            # Write in a separate process, because a child inherits its parent's peak RSS.
            writer_process = multiprocessing.Process(target=write_input, args=(input_path, size))
            writer_process.start()
            writer_process.join()
        runs = [measure_process([*arguments, input_path]) for _ in range(options.repeats)]
        (wall_time, cpu_time, _), peak_megabytes = min(runs), max(run[2] for run in runs)
        print(
            f"{job_name:<14}{wall_time:8.2f} s{cpu_time:8.2f} s of CPU{peak_megabytes:8.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
