"""Write a simulated year of predictions from a model whose calibration drifts.

    python examples/make_log.py log.csv

The model predicts whether a visitor buys. It is calibrated until prices fall on 1 July, and
underestimates the probability afterwards. Labels are missing from 20 December.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl


def simulate_log() -> pl.DataFrame:
    """Return 100 predictions per day, with a null label where the outcome is not yet known."""
    rng = np.random.default_rng(0)
    day = np.datetime64("2025-01-01") + (np.arange(36_500) // 100).astype("timedelta64[D]")
    p = rng.beta(2, 8, len(day))
    odds = p / (1 - p) * np.where(day < np.datetime64("2025-07-01"), 1, 1.5)
    y = rng.random(len(day)) < odds / (1 + odds)
    table = pl.DataFrame({"day": day, "p": p.round(6), "bought": y})
    return table.with_columns(bought=pl.when(pl.col("day") < pl.date(2025, 12, 20)).then("bought"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, nargs="?", default=Path("log.csv"))
    output_path = parser.parse_args().output
    output_path.parent.mkdir(parents=True, exist_ok=True)
    table = simulate_log()
    table.write_csv(output_path)
    print(f"Wrote {table.height:,} predictions to {output_path}")
