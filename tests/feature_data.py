"""Test data whose miscalibration depends on the features."""

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import calibrant as cb


def make_feature_data(n_rows=4000, seed=0, effect_size=1.0):
    """Return (p, y, features). `p` is too low where age < 35 and country is FR."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 70, n_rows),
            "country": rng.choice(["DE", "FR", "UK", "it's \\ far"], n_rows),
            "new": rng.random(n_rows) < 0.3,
            "ratio": np.where(rng.random(n_rows) < 0.1, np.nan, rng.integers(0, 11, n_rows) / 10),
            "noise": rng.normal(size=n_rows),
        }
    )
    z = rng.normal(-0.7, 1, n_rows)
    logit_shift = 2 * ((frame.age < 35) & (frame.country == "FR")) - 0.7 * frame.new
    logit_shift += (frame.ratio >= 0.7) - 1.0 * frame.ratio.isna()
    y = rng.random(n_rows) < expit(z + effect_size * logit_shift.to_numpy())
    return expit(z), y.astype(int), frame


def make_drifting_feature_data(compute_effect, n_rows=8000, seed=0):
    """Return a frame of p, y, x and day. The effect of x is a function of the time in [0, 1]."""
    rng = np.random.default_rng(seed)
    time, z, x = np.arange(n_rows) / n_rows, rng.normal(-0.5, 1, n_rows), rng.normal(size=n_rows)
    y = rng.random(n_rows) < expit(z + compute_effect(time) * x)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta((400 * time).astype(int), unit="D")
    return pd.DataFrame({"p": expit(z), "y": y.astype(int), "x": x, "day": day})


def make_mixed_type_feature_data(n, seed):
    """Return `make_feature_data` with informative date and integer-categorical features added."""
    p, y, frame = make_feature_data(n, seed)
    rng = np.random.default_rng([seed, 1])
    day_offsets, store = rng.integers(0, 90, n), rng.integers(5, 9, n)
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day_offsets, unit="D")
    frame["store"] = pd.Categorical(store)
    return p, y | (rng.random(n) < 0.3 * (day_offsets > 60) + 0.2 * (store == 7)), frame


def make_feature_edge_case():
    """Return (calibrator, p, features, expected probabilities).

    The rows include missing values, an unseen level, and values on the bin edges.
    """
    p, y, frame = make_mixed_type_feature_data(6000, 0)
    cal = cb.Multicalibration().fit(p, y, features=frame).with_prior(0.3)
    assert cal.map_.correction.trees and len(cal.features_) == 7
    p, _, frame = make_mixed_type_feature_data(400, 1)
    edges = cal.map_.context.encoders[cal.features_.index("noise")].edges
    frame.loc[: len(edges) - 1, "noise"] = edges
    p[: len(cal.map_.score_encoder.edges)], p[-2:] = cal.map_.score_encoder.edges, [0, 1]
    frame.loc[100:105, "country"], frame.loc[106:110, "country"] = None, "new"
    frame.loc[111, "noise"], frame.loc[112, "day"] = np.inf, pd.NaT
    return cal, p, frame, cal.transform(p, features=frame)


def make_formatted_feature_data():
    """Return (p, y, typed features, the same features as formatted text)."""
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 360, 3000), "D")
    opened = days[::-1]
    amount, fee = rng.integers(50, 5000, 3000), rng.integers(500, 3000, 3000)
    logit_shift = 1.0 * (days.month > 8) + (opened.month < 4) - (amount > 3000) - (fee < 1500)
    p = rng.uniform(0.2, 0.5, 3000)
    y = (rng.random(3000) < expit(logit(p) + 1.5 * logit_shift)).astype(int)
    text_columns = {
        "day": days.strftime("%d %b %Y"),
        "opened": opened.strftime("%d/%m/%Y"),
        "amount": [f"${value:,.2f}" for value in amount],
        "fee": [f"{value:,} €".replace(",", ".") for value in fee],
    }
    text_columns["fee"][-1] = f"{fee[-1]},00 €"
    typed_columns = {"day": days, "opened": opened, "amount": amount, "fee": fee}
    return p, y, pd.DataFrame(typed_columns), pd.DataFrame(text_columns)


def make_rapid_test_data():
    """Return (p, y, the result of a test that is correct in 98% of the rows)."""
    rng = np.random.default_rng(0)
    p = rng.uniform(0.3, 0.7, 3000)
    y = rng.random(3000) < p
    return p, y.astype(int), np.where(y ^ (rng.random(3000) < 0.02), "positive", "negative")


def make_special_code_table():
    """Return a table of counts in which the codes -9, -8 and -7 have their own event rates."""
    table = pd.DataFrame({"months": [-9, -8, -7, *range(120)], "p": 0.2})
    table["n"], table["bad"] = [900] * 3 + [140] * 120, [450, 45, 450] + [28] * 120
    return table.assign(rate=table.bad / table.n)
