"""Apply a saved calibrator to one row, using only Python's standard library.

    python examples/apply_saved.py cal.json 0.3

This is a reference implementation of docs/file-format.md (format version 3) for ports to other
languages, and its single-letter variables are the symbols of that page. It does not validate the
file, and matches segments and categories only by their exact saved values. In Python, use
`calibrant.runtime` instead.
"""

import json
import sys
from bisect import bisect_right
from ctypes import c_float
from datetime import date
from math import exp, inf, isnan, log, log1p, nan

MIN_SUBNORMAL = 2.0**-1074
MIN_NORMAL = 2.0**-1022
MAX_ABS_SCORE = 1e150
OPEN_INTERVAL_KINDS = ("curve", "adjusted-softmax")  # their output is clipped to exclude 0 and 1


def clip(value, low, high):
    return min(max(value, low), high)


def sigmoid(z):
    return 1 / (1 + exp(-max(z, -708)))


def log_sigmoid(z):
    return min(z, 0) - log1p(exp(-abs(z)))


def logit(p):
    return log(max(p, MIN_SUBNORMAL) / max(1 - p, 2.0**-54))


def subtract_max(z):
    max_logit = max(z)
    return [v - max_logit for v in z]


def log_softmax(z):
    g = subtract_max(z)
    log_normalizer = log(sum(map(exp, g)))
    return [v - log_normalizer for v in g]


def softmax(z):
    return [exp(v) for v in log_softmax(z)]


def dot(a, b):
    return sum(u * v for u, v in zip(a, b, strict=True))


def normalize(q):
    total = sum(q)
    return [v / total for v in q]


def find_last_index(keys, value):
    """Return the index of the last of the sorted `keys` that is at most `value`."""
    return bisect_right(keys, value) - 1


def interpolate(spec, v):
    knots, values = spec["knots"], spec["values"]
    v = clip(v, knots[0], knots[-1])
    i = find_last_index(knots, v)
    if i == len(knots) - 1:
        return values[i]
    return values[i] + (values[i + 1] - values[i]) / (knots[i + 1] - knots[i]) * (v - knots[i])


def apply_binary_map(spec, x):
    """Return the probability p and the calibrated logit s of score `x` under the map `spec`."""
    kind = spec["kind"]
    z = logit(x) if spec["scale"] == "probability" else x
    z = clip(z, spec.get("low", -inf), spec.get("high", inf))
    if kind in ("affine-curve", "beta"):
        eta = spec["left"] * log_sigmoid(z) - spec["right"] * log_sigmoid(-z) + spec["intercept"]
        if kind == "affine-curve":
            return sigmoid(eta), eta
        w = spec["ceiling"] - spec["floor"]
        p = spec["floor"] + w * sigmoid(eta)
        return p, log(p) - log(1 - spec["ceiling"] + w * sigmoid(-eta))
    if kind == "line":
        s = spec["slope"] * z + spec["intercept"]
    elif kind == "curve":
        s = interpolate(spec, z)
    elif kind == "tilted-curve":
        s = spec["slope"] * apply_binary_map(spec["inner"], x)[1] + spec["intercept"]
    else:
        p = apply_piecewise_map(spec, clip(x, -MAX_ABS_SCORE, MAX_ABS_SCORE))
        return p, logit(p)
    return sigmoid(s), s


def apply_piecewise_map(spec, x):
    """Return the probability of `x` under a piecewise linear or piecewise constant map."""
    if spec["kind"] == "knots":
        is_out_of_bounds = spec["bounded"] and not spec["knots"][0] <= x <= spec["knots"][-1]
        return nan if is_out_of_bounds else interpolate(spec, x)
    if spec["kind"] == "steps" and spec["scale"] == "logit":
        x = sigmoid(x + 2.0**-36)
    return spec["values"][find_last_index(spec["starts"], x)]


def compute_class_logits(spec, x):
    """Return the calibrated logits s of a multiclass row `x`. The probabilities are softmax(s)."""
    kind, is_probability = spec["kind"], spec["scale"] == "probability"
    if kind == "softmax":
        z = [log(max(v, spec["floor"], MIN_SUBNORMAL)) for v in x] if is_probability else x
        return [spec["slope"] * g for g in subtract_max(z)]
    if kind == "tilted-softmax":
        inner_logits = compute_class_logits(spec["inner"], x)
        return [spec["slope"] * s + b for s, b in zip(inner_logits, spec["intercept"], strict=True)]
    if kind == "one-vs-rest":
        return [log(max(p, MIN_SUBNORMAL)) for p in apply_one_vs_rest(spec, x)]
    if is_probability:
        z = [log(max(v, 1e-300)) if v > 0 else -MAX_ABS_SCORE for v in x]
    else:
        z = [clip(v, -MAX_ABS_SCORE, MAX_ABS_SCORE) for v in x]
    if kind == "affine-softmax":
        return compute_affine_logits(spec, z)
    return [log(p) for p in apply_adjusted_softmax(spec, x, z)]


def compute_affine_logits(spec, z):
    g = [spec["floor"] if v <= -spec["max_gap"] else v for v in subtract_max(z)]
    offset = max(z) if abs(max(z)) < 1e30 else 0
    u = log_softmax(g) if spec["normalised"] else [v + offset for v in g]
    return [
        spec["biases"][j] + (dot(w, u) if isinstance(w, list) else w * u[j])
        for j, w in enumerate(spec["weights"])
    ]


def apply_adjusted_softmax(spec, x, z):
    k = len(z)
    t = log_softmax([spec["slope"] * max(g, spec["floor"]) for g in subtract_max(z)])
    m = [max(v, spec["lowest"]) for v in t]
    u = [v / (1 - v / 40) for v in m]
    d = clip((sum(u) / k - spec["depth_centre"]) * spec["depth_unit"], -3, 3)

    inputs = [1]
    if spec["pair_limits"] is not None:
        u_centered = [u[j] - spec["centre"][j] for j in range(k)]
        a = [dot(u_centered, axis) for axis in zip(*spec["axes"], strict=True)]
        b = [clip(a[r], -limit, limit) for r, limit in enumerate(spec["pair_limits"])]
        inputs += a + [b[i] * b[j] for i in range(len(b)) for j in range(i, len(b))]

    h = []
    for j in range(k):
        spline_terms = [clip(m[j], *bounds) for bounds in [(-1, 0), (-3, -1), (-7, -3), (-inf, -7)]]
        shared_terms = [m[j], *spline_terms, u[j] * d, log(spec["shares"][j])]
        class_coefficients = [row[j] for row in spec["per_class"]]
        class_effect = dot(class_coefficients, [u[j] - spec["own_centre"][j], *inputs])
        h.append(dot(spec["shared"], shared_terms) + class_effect + (t[j] - m[j]))
    p = [v * (1 - spec["smoothing"]) + spec["smoothing"] / k for v in softmax(h)]

    if not spec["keep_top_class"]:
        return p
    c = x.index(max(x))
    top_p = max(p[c], (p[c] + 1.01 * max(p[:c] + p[c + 1 :])) / 2)
    return normalize([top_p if j == c else min(v, top_p / 1.01) for j, v in enumerate(p)])


def get_column_map(stacked_map, j):
    """Return the binary map of column `j` of a stacked map."""
    spec = {
        key: value[j] if isinstance(value, list) else value for key, value in stacked_map.items()
    }
    return spec | {"inner": get_column_map(spec["inner"], j)} if "inner" in spec else spec


def apply_stacked_map(stacked_map, fitted_mask, scores, fallback_p):
    """Calibrate each column of `scores`. Columns where `fitted_mask` is 0 get `fallback_p`."""
    return [
        fallback_p[j]
        if fitted_mask and not fitted_mask[j]
        else apply_binary_map(get_column_map(stacked_map, j), score)[0]
        for j, score in enumerate(scores)
    ]


def apply_one_vs_rest(spec, x):
    scores = x
    if spec["scale"] == "logit":
        g = [max(v, -MAX_ABS_SCORE) for v in subtract_max(x)]
        scores = [v - log(max(sum(map(exp, g[:j] + g[j + 1 :])), 1e-300)) for j, v in enumerate(g)]
    z = [log(max(v, MIN_SUBNORMAL)) for v in x] if spec["scale"] == "probability" else x
    uncalibrated_p = softmax(z)
    q = apply_stacked_map(spec["curves"], spec["seen"], scores, uncalibrated_p)
    return uncalibrated_p if sum(q) == 0 else normalize(q)


def get_segment_map(spec, segment, kind):
    """Return the map of `segment`: its separately fitted map, or else a wrapper of type `kind`."""
    names = spec["segments"]["names"]
    i = names.index(segment) if segment in names else len(names)
    if i < len(spec["own"]):
        return spec["own"][i]
    return spec | {"kind": kind, "slope": spec["slopes"][i], "intercept": spec["intercepts"][i]}


def encode_feature(feature, value):
    """Return the integer code of `value`: its bin index, its level index, or the missing code."""
    edges, levels = feature["edges"], feature["levels"]
    if value is None:
        return 1 + len(edges) + len(levels)
    if feature["kind"] == "category":
        return levels.index(value) if value in levels else len(levels)
    if value in levels:
        return 1 + len(edges) + levels.index(value)
    if feature["kind"] == "date":
        return bisect_right(edges, (date.fromisoformat(value) - date(1970, 1, 1)).days)
    value_float32 = c_float(value).value
    return sum(
        edge <= value if abs(edge) > 2**24 else c_float(edge).value <= value_float32
        for edge in edges
    )


def build_feature_map(spec, x, features):
    """Return the binary map of one row, with the correction for `features` in its intercept."""
    codes = [
        encode_feature(feature, features[feature["name"]]) for feature in spec["features"]["each"]
    ]
    codes.append(encode_feature(spec["score"], x))
    tables = spec["correction"]["tables"]
    correction = sum(table[code] for table, code in zip(tables, codes, strict=True))
    for tree in spec["correction"]["trees"]:
        leaf = 0
        for i, split_codes in enumerate(tree["moved"]):
            if leaf == tree["leaves"][i] and codes[tree["columns"][i]] in split_codes:
                leaf = i + 1
        correction += tree["values"][leaf]
    return spec | {"kind": "tilted-curve", "intercept": spec["intercept"] + correction}


def replace_sentinels(scores, gap):
    """Replace each score that is at least `gap` below both 0 and the row's maximum with -inf."""
    if gap is None:
        return scores
    top = min(max(scores), 0)
    return [-inf if top - v >= gap else v for v in scores]


def convert_scores(schema, scores, is_class_row):
    """Return `scores` on the map's scale, or None if any score is invalid or missing."""
    scale = schema["scale"]
    low, high = {
        "probability": (-0.0001, 1.0001),
        "percent": (-0.01, 100.01),
        "logprob": (-inf, 0.0001),
    }.get(scale, (-inf, inf))
    if not all(low <= v <= high and v not in schema["missing_codes"] for v in scores):
        return None
    if scale == "score" and max(map(abs, scores)) >= MAX_ABS_SCORE:
        return None
    if is_class_row and abs(max(scores)) >= MAX_ABS_SCORE:
        return None
    if scale == "logprob":
        return softmax(scores) if is_class_row else [exp(min(v, 0)) for v in scores]
    if scale in ("probability", "percent"):
        return [clip(v / 100 if scale == "percent" else v, 0, 1) for v in scores]
    return scores


def to_binary_score(spec, a, b):
    """Reduce the scores `a` and `b` of two classes to one score for the second class."""
    if spec["scale"] != "probability":
        return b - a
    return b if abs(a + b - 1) <= 0.03 else b / (a + b) if a + b else 0.5


def should_clip_output(spec):
    if "inner" in spec:
        return should_clip_output(spec["inner"])
    return spec["kind"] in OPEN_INTERVAL_KINDS


def apply(document, scores, segment=None, features=None):
    """Return a probability for each of one row's `scores`, or None if the row is invalid.

    `document` is the parsed JSON of a saved calibrator.
    """
    spec, schema = document["map"], document["intake"]
    is_class_row = len(scores) > 1 and spec["kind"] != "per-label"
    if is_class_row:
        scores = replace_sentinels(scores, schema["masks"]["gap"])
    if (x := convert_scores(schema, scores, is_class_row)) is None:
        return None

    if spec["kind"] == "per-label":
        uncalibrated_p = x if spec["scale"] == "probability" else [sigmoid(v) for v in x]
        p = apply_stacked_map(spec["inner"], spec["seen"], x, uncalibrated_p)
    elif len(document["classes"]) == 2:
        score = to_binary_score(spec, *x) if is_class_row else x[0]
        if spec["kind"] == "per-group":
            spec = get_segment_map(spec, segment, "tilted-curve")
        elif spec["kind"] == "by-features":
            spec = build_feature_map(spec, score, features)
        positive_p = apply_binary_map(spec, score)[0]
        p = [1 - positive_p, positive_p] if is_class_row else [positive_p]
    else:
        if spec["kind"] == "per-group":
            spec = get_segment_map(spec, segment, "tilted-softmax")
        p = softmax(compute_class_logits(spec, x))
    if any(map(isnan, p)):
        return None

    if should_clip_output(document["map"]):
        p = [clip(v, MIN_NORMAL, 1 - 2.0**-53) for v in p]
    mask = [v <= 0 if schema["scale"] in ("probability", "percent") else v == -inf for v in scores]
    if is_class_row and schema["masks"]["enabled"] and all(mask):
        p = [1 / len(p)] * len(p)
    elif is_class_row and schema["masks"]["enabled"] and any(mask):
        p = normalize([0 if m else max(q, MIN_NORMAL) for m, q in zip(mask, p, strict=True)])
    return p


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as file:
        print(apply(json.load(file), [float(score) for score in sys.argv[2:]]))
