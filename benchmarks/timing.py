"""Time calibrant and peer libraries in one process, and print the results as a Markdown table."""

import time
import tracemalloc
import warnings

import numpy as np
from scipy.special import expit, softmax

HEADER = "| job | calibrant | fastest peer | its time | ratio |\n|---|---:|---|---:|---:|"
MAX_CALLS = 2000


def measure_min_time(function, time_budget=0.4):
    """Return the minimum wall time of `function()`, in seconds.

    It is called at least twice, and then until the calls after the first total `time_budget`.
    """
    times = []
    while len(times) < 2 or (sum(times[1:]) < time_budget and len(times) < MAX_CALLS):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def format_duration(seconds):
    for unit, unit_seconds in (("s", 1), ("ms", 1e-3)):
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def compare_speed(job_name, calibrant_call, peer_calls, time_budget=0.4):
    """Print a table row that compares `calibrant_call` with the fastest peer; return the speedup.

    `peer_calls` maps each peer's name to a function without arguments.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        calibrant_time = measure_min_time(calibrant_call, time_budget)
        peer_time, peer_name = min(
            (measure_min_time(call, time_budget), name) for name, call in peer_calls.items()
        )
    speedup = peer_time / calibrant_time
    print(
        f"| {job_name} | {format_duration(calibrant_time)} | {peer_name} "
        f"| {format_duration(peer_time)} | {speedup:.1f}× |",
        flush=True,
    )
    return speedup


def measure_peak_memory(function):
    """Return the peak number of bytes that tracemalloc records during `function()`."""
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def simulate_binary(n, dtype=np.float64, seed=0):
    """Return `n` overconfident probabilities and their binary labels."""
    rng = np.random.default_rng(seed)
    z = rng.normal(-1, 2, n)
    return expit(z).astype(dtype), (rng.random(n) < expit(0.7 * z + 0.2)).astype(int)


def simulate_multiclass(n, k, dtype=np.float32, seed=0):
    """Return overconfident logits of shape (n, k), their softmax, and the class labels."""
    rng = np.random.default_rng(seed)
    z = (3 * rng.standard_normal((n, k), dtype=np.float32)).astype(dtype)
    y = (z / 1.5 + rng.gumbel(size=(n, k))).argmax(axis=1)
    return z, softmax(z, axis=1), y
