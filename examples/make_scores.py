"""Write a CSV of held-out scores from a miscalibrated model.

    python examples/make_scores.py scores.csv

A shallow random forest predicts whether a handwritten digit is odd. It ranks the images well, but
averaging many weak trees shrinks every score towards 0.5, so it is underconfident.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak, from the UCI Machine Learning Repository.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_predict


def compute_held_out_scores() -> pl.DataFrame:
    """Return each image's out-of-fold score from 5-fold cross-validation, with its label."""
    pixels, digit = load_digits(return_X_y=True)
    is_odd = digit % 2
    forest = RandomForestClassifier(n_estimators=60, max_depth=2, random_state=0)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    score = cross_val_predict(forest, pixels, is_odd, cv=folds, method="predict_proba")[:, 1]
    total_intensity = pixels.sum(axis=1)
    return pl.DataFrame(
        {
            "image": [f"{index:04}" for index in range(len(digit))],
            "stroke": np.where(total_intensity > np.median(total_intensity), "thick", "thin"),
            "score": score.round(6),
            "odd": np.where(is_odd, "yes", "no"),
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, nargs="?", default=Path("scores.csv"))
    output_path = parser.parse_args().output
    output_path.parent.mkdir(parents=True, exist_ok=True)
    table = compute_held_out_scores()
    table.write_csv(output_path)
    print(f"Wrote {table.height:,} held-out scores to {output_path}")
