"""Time `partial_fit` at several points of a stream, and the commands that group a file by day.

python benchmarks/online_speed.py [ROWS]
"""

import copy
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from timing import format_duration, measure_min_time, simulate_binary

import calibrant as cb


def time_updates():
    print("| period | an update of 500 rows | saved file |\n|---:|---:|---:|")
    cal, snapshots = cb.OnlineCalibration(), {}
    for period in range(1, 1001):
        if period in (10, 100, 1000):
            snapshots[period] = copy.copy(cal)
        cal.partial_fit(*simulate_binary(500, seed=period))
    batch = simulate_binary(500)
    for period, snapshot in snapshots.items():
        seconds = measure_min_time(
            lambda snapshot=snapshot: copy.copy(snapshot).partial_fit(*batch)
        )
        kilobytes = len(snapshot.to_bytes()) / 1000
        print(f"| {period:,} | {format_duration(seconds)} | {kilobytes:.0f} kB |")


def time_commands(row_count):
    print(f"| {row_count:,} rows over 730 days | time | peak memory |\n|---|---:|---:|")
    with tempfile.TemporaryDirectory() as directory:
        path, writer = Path(directory, "log.parquet"), None
        for start in range(0, row_count, 10**6):
            p, y = simulate_binary(min(10**6, row_count - start), seed=start)
            offset_seconds = (start + np.arange(len(p))) * 730 * 86400 // row_count
            timestamps = np.datetime64("2024-01-01T00:00:00") + offset_seconds.astype(
                "timedelta64[s]"
            )
            table = pa.table({"p": p, "y": y, "t": timestamps})
            writer = writer or pq.ParquetWriter(path, table.schema)
            writer.write_table(table)
        writer.close()
        for command in ("monitor", "fit"):
            options = ["--score", "p", "--label", "y", "--time", "t", "--period", "day"]
            start_time = time.perf_counter()
            arguments = [sys.executable, "-m", "calibrant", command, path, *options]
            process = subprocess.Popen(arguments, cwd=directory, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            # `monitor` exits with status 1, because the scores are miscalibrated.
            assert os.waitstatus_to_exitcode(status) == (command == "monitor")
            seconds, peak_megabytes = time.perf_counter() - start_time, usage.ru_maxrss / 1024
            print(f"| `{command}` | {format_duration(seconds)} | {peak_megabytes:.0f} MB |")


if __name__ == "__main__":
    # The commands run first, because a child process inherits its parent's peak RSS.
    time_commands(int(sys.argv[1]) if sys.argv[1:] else 30_000_000)
    print()
    time_updates()
