"""Tests that the reference implementation of docs/file-format.md matches calibrant."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from export_data import SCALES, make_export_case, parametrize_map_kinds, supports_scale
from support import make_binary_data, make_multiclass_data

from calibrant import runtime
from calibrant.runtime.schema import MAP_SCHEMAS
from calibrant.validation import scales

ROOT = Path(__file__).parents[1]
TEST_VECTORS = json.loads((ROOT / "docs" / "test-vectors.json").read_text("utf-8"))
apply_with_reference = runpy.run_path(str(ROOT / "examples" / "apply_saved.py"))["apply"]


def apply_with_runtime(document, scores, segment=None, features=None):
    columns = features and {name: [value] for name, value in features.items()}
    cal = runtime.load(json.dumps(document).encode())
    try:
        (p,) = cal.transform(np.array([scores]), groups=segment, features=columns)
    except ValueError:
        return None
    return None if np.isnan(p).any() else p


@pytest.mark.filterwarnings("ignore:.*not seen in fit:calibrant.exceptions.InputWarning")
@pytest.mark.parametrize(
    "apply_calibrator", [apply_with_reference, apply_with_runtime], ids=["reference", "runtime"]
)
@pytest.mark.parametrize("case", TEST_VECTORS, ids=lambda case: case["name"])
def test_implementation_matches_test_vectors(case, apply_calibrator):
    for row in case["rows"]:
        scores = [float(score) for score in row["scores"]]
        p = apply_calibrator(case["calibrator"], scores, row.get("segment"), row.get("features"))
        if row["probabilities"] is None:
            assert p is None, row
        else:
            np.testing.assert_allclose(p, row["probabilities"], rtol=0, atol=1e-12)


def test_vectors_cover_all_map_kinds_and_scales():
    documents = [case["calibrator"] for case in TEST_VECTORS]
    assert {document["map"]["kind"] for document in documents} == set(MAP_SCHEMAS)
    assert {document["intake"]["scale"] for document in documents} == set(scales.SCALES)


@parametrize_map_kinds
@pytest.mark.parametrize("make_data", [make_binary_data, make_multiclass_data])
def test_reference_matches_transform_at_knots_and_extreme_scores(make_calibrator, make_data):
    for scale in (scale for scale in SCALES if supports_scale(make_calibrator, scale)):
        cal, x = make_export_case(make_calibrator, scale, lambda: make_data(150))
        document, rows = json.loads(cal.to_bytes()), x.reshape(len(x), -1)
        rows = rows[~np.isin(rows, document["intake"]["missing_codes"]).any(axis=1)]
        p = [apply_with_reference(document, row) for row in rows.tolist()]
        np.testing.assert_allclose(p, cal.transform(rows, scale=scale), rtol=0, atol=1e-12)
