"""Time imports and CLI commands, each in a new process: python benchmarks/start_speed.py."""

import subprocess
import sys
import tempfile

import polars as pl
from timing import HEADER, compare_speed, simulate_binary

SCRIPT_PREFIX = "import pandas as pd, pickle; table = pd.read_csv('scores.csv'); "
FIT_SCRIPT = SCRIPT_PREFIX + (
    "from sklearn.isotonic import IsotonicRegression; "
    "model = IsotonicRegression(out_of_bounds='clip').fit(table.p, table.y); "
    "pickle.dump(model, open('model.pickle', 'wb'))"
)
APPLY_SCRIPT = SCRIPT_PREFIX + (
    "table['q'] = pickle.load(open('model.pickle', 'rb')).predict(table.p); "
    "table.to_csv('peer_output.csv', index=False)"
)
CHECK_SCRIPT = SCRIPT_PREFIX + (
    "from sklearn import calibration, metrics; calibration.calibration_curve(table.y, table.p); "
    "metrics.log_loss(table.y, table.p); metrics.roc_auc_score(table.y, table.p)"
)
COMPARE_SCRIPT = SCRIPT_PREFIX + (
    "import probcal; probcal.CalibratorSelector().fit(table.p.values, table.y.values)"
)
RUNTIME_SCRIPT = "from calibrant import runtime; runtime.load('cal.json').transform(0.3)"


def time_processes(directory, row_counts=(1000, 1_000_000)):
    """Print a table row for each job. The processes use `directory` as their working directory."""

    def make_python_call(*arguments):
        command = [sys.executable, *arguments]
        return lambda: subprocess.run(command, cwd=directory, check=True, capture_output=True)

    def make_cli_call(command_line):
        return make_python_call("-m", "calibrant", *command_line.split())

    scipy_baseline = {"`import scipy.optimize`": make_python_call("-c", "import scipy.optimize")}
    compare_speed("`import calibrant`", make_python_call("-c", "import calibrant"), scipy_baseline)
    compare_speed("`calibrant --help`", make_cli_call("--help"), scipy_baseline)
    input_arguments = "scores.csv --score p --label y"
    for n in row_counts:
        p, y = simulate_binary(n)
        pl.DataFrame({"p": p, "y": y}).write_csv(f"{directory}/scores.csv")
        sklearn_peer = "pandas and scikit-learn"
        jobs = [
            (f"fit {input_arguments} -o cal.json", sklearn_peer, FIT_SCRIPT),
            ("apply cal.json scores.csv -o output.csv", sklearn_peer, APPLY_SCRIPT),
            (f"check {input_arguments}", sklearn_peer, CHECK_SCRIPT),
        ]
        if n == 1000:
            jobs.append((f"compare {input_arguments}", "pandas and probcal", COMPARE_SCRIPT))
        for command_line, peer_name, peer_script in jobs:
            compare_speed(
                f"`calibrant {command_line.split()[0]}`, {n:,} rows",
                make_cli_call(command_line),
                {peer_name: make_python_call("-c", peer_script)},
                time_budget=6,
            )
    compare_speed(
        "`runtime`: import, load, one row",
        make_python_call("-c", RUNTIME_SCRIPT),
        {"`import numpy`": make_python_call("-c", "import numpy")},
        time_budget=3,
    )


if __name__ == "__main__":
    print(HEADER)
    with tempfile.TemporaryDirectory() as directory:
        time_processes(directory)
