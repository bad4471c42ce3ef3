"""Tests that calls survive a fork, and that overlapping calls restore process-wide state."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from support import make_binary_data
from threadpoolctl import threadpool_info, threadpool_limits

import calibrant as cb
from calibrant.numerics.blas import limit_blas_threads

# Each call runs in the parent, which starts any thread pool, and then in a forked child.
FORK_SCRIPT = """
import os, signal, sys
from unittest import mock
import numpy as np, pandas as pd, pyarrow as pa, threadpoolctl
import calibrant as cb
from calibrant.methods.features import multicalibration
from calibrant.numerics.blas import limit_blas_threads
from sklearn.linear_model import LogisticRegression

rng = np.random.default_rng(0)
n = 3000
p, x = rng.random(n), rng.normal(size=n)
y = (rng.random(n) < p ** (1 + 2 * (x > 0))).astype(int)
day = np.arange(n) // 100
dates = np.datetime64("2024-01-01") + day.astype("m8[D]")
stamps = pd.Series(pd.to_datetime(dates)) + pd.to_timedelta(np.arange(n), "s")
zoned = stamps.dt.tz_localize("America/New_York")
segment = np.array(["a", "b", "c"])[np.arange(n) % 3]
times = {
    "integers": day, "floats": day / 2, "numeric text": day.astype(str), "datetime64": dates,
    "compact dates": 20240101 + day, "date objects": dates.tolist(), "ISO dates": dates.astype(str),
    "ISO timestamps": stamps.astype(str), "text": stamps.dt.strftime("%d/%m/%Y %I:%M %p").tolist(),
    "pandas": stamps, "zoned": zoned, "zoned objects": zoned.tolist(),
    "periods": stamps.dt.to_period("D"), "categorical": pd.Categorical(dates.astype(str)),
    "Arrow-backed": zoned.convert_dtypes(dtype_backend="pyarrow"),
    "Arrow-backed text": stamps.astype(str).convert_dtypes(dtype_backend="pyarrow"),
}
frame = pd.DataFrame({"p": p, "q": 1 - p, "y": y, "segment": segment, "x": x, "date": dates})
frame["text"] = stamps.dt.strftime("%d %b %Y")
features = frame[["segment", "x", "date", "text"]]
lists = pd.DataFrame({"p": np.c_[1 - p, p].tolist(), "y": y})
lists["p"] = lists["p"].astype(pd.ArrowDtype(pa.list_(pa.float64())))
large_p, large_y = np.tile(p, 100), np.tile(y, 100)

def monitor(time):
    is_number = np.asarray(time).dtype.kind in "if" or str(np.asarray(time)[0]) == "0"
    return cb.monitor(y, p, time=time, period=None if is_number else "day", by=segment)

def fit_online():
    return cb.OnlineCalibration().fit(p, y, time=dates.tolist())

def fit_features(**options):
    return cb.Multicalibration().fit(p, y, features=features, **options)

def fit_single_fold():  # as for millions of rows, for which LightGBM uses several threads
    with mock.patch.object(multicalibration, "_compute_fold_count", return_value=1):
        return fit_features()

calls = {f"monitor, {name}": lambda time=time: monitor(time) for name, time in times.items()}
calls |= {
    "online": fit_online,
    "update": lambda: fit_online().partial_fit(p, y, time="2024-01-31"),
    "compare": lambda: cb.compare(p, y, by=segment, methods=["platt"]),
    "large": lambda: cb.AutoCalibration().fit(large_p, large_y).transform(large_p),
    "segments": lambda: cb.PerGroup().fit(p, y, groups=segment).transform(p, segment),
    "diagnose": lambda: cb.diagnose(y, p, by=frame[["segment"]], groups=day).to_html(os.devnull),
    "decisions": lambda: (cb.backtest(y, p, segment), cb.decision_curve(y, p), cb.abstention(y, p)),
    "audit": lambda: cb.audit(y, p, features),
    "features": lambda: fit_features().transform_frame(frame, "p"),
    "features by time": lambda: fit_features(time=dates.astype(str)),
    "single fold": fit_single_fold,
    "classifier": lambda: cb.CalibratedClassifier(LogisticRegression()).fit(frame[["p"]], y),
    "summary": lambda: cb.diagnose(cb.summarize(frame, "p", "y", by="segment")),
    "timed summary": lambda: cb.monitor(cb.summarize(frame, "p", "y", by="text"), time="text"),
    "row sample": lambda: cb.diagnose(cb.summarize(frame, ["q", "p"], "y")),
    "list column": lambda: cb.PlattScaling().fit(cb.summarize(lists, "p", "y")),
    "list frame": lambda: cb.PlattScaling().fit(p, y).transform_frame(lists, "p"),
    "exports": lambda: cb.load(cb.PlattScaling().fit(p, y).to_bytes()).to_sql("p"),
}

def run_in_child(call):
    if not (pid := os.fork()):
        signal.alarm(int(sys.argv[1]))
        call()
        os._exit(0)
    return os.waitpid(pid, 0)[1] == 0

for call in calls.values():
    call()
failures = [name for name, call in calls.items() if not run_in_child(call)]

def check_blas_threads():
    assert threadpoolctl.threadpool_info() == initial_info

initial_info = threadpoolctl.threadpool_info()
with limit_blas_threads():  # as if another thread were fitting
    failures += [] if run_in_child(check_blas_threads) else ["BLAS limit"]
print(failures)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="fork is unsafe or absent on other platforms")
def test_entry_points_work_after_fork():
    pytest.importorskip("lightgbm")
    timeout_seconds = "30"
    result = subprocess.run(
        [sys.executable, "-c", FORK_SCRIPT, timeout_seconds], capture_output=True, text=True
    )
    assert result.stdout == "[]\n", result.stderr


def get_blas_thread_counts():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


@pytest.fixture
def two_blas_threads():
    """Set BLAS to two threads from another thread, so that this one does not own the setting."""
    with ThreadPoolExecutor(1) as pool:
        limits = pool.submit(threadpool_limits, 2, "blas").result()
    yield
    limits.restore_original_limits()


@pytest.mark.usefixtures("two_blas_threads")
def test_blas_limit_is_removed_by_last_of_two_threads():
    first_limit, second_limit = limit_blas_threads(), limit_blas_threads()
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first_thread.submit(first_limit.__enter__).result()
        second_thread.submit(second_limit.__enter__).result()
        first_thread.submit(first_limit.__exit__, None, None, None).result()
        assert second_thread.submit(get_blas_thread_counts).result() == {1}
        second_thread.submit(second_limit.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == {2}


@pytest.mark.usefixtures("two_blas_threads")
@pytest.mark.parametrize("operation", ["transform", "fit", "compare"])
def test_concurrent_calls_restore_blas_threads_and_warning_filters(operation):
    p, y = make_binary_data(6000)
    calibrator, large_p = cb.PlattScaling().fit(p, y), np.tile(p, 60)
    call = {
        "transform": lambda: calibrator.transform(large_p),
        "fit": lambda: cb.AutoCalibration().fit(p, y),
        "compare": lambda: cb.compare(p, y, methods=["platt", "isotonic"]),
    }[operation]
    call()  # an import may add filters
    filters, barrier = list(warnings.filters), Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: (barrier.wait(), call()), range(24)))
    assert get_blas_thread_counts() == {2}
    assert warnings.filters == filters
