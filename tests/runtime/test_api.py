"""Tests that `calibrant.runtime` matches the calibrators and requires only NumPy."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from export_data import make_multilabel_data
from numpy.testing import assert_allclose, assert_array_equal
from support import make_binary_data, make_multiclass_data, parametrize_methods, parametrize_tasks

import calibrant as cb
from calibrant import runtime
from calibrant.exceptions import InvalidInputError, RowError

REPOSITORY_ROOT = Path(__file__).parents[2]

SERVING_SCRIPT = """
import json, sys
import numpy
initial_modules = set(sys.modules)
from calibrant import runtime

for name, case in json.load(open("expected.json")).items():
    cal, groups = runtime.load(name + ".json"), case.get("groups")
    groups = groups if "per-group" in name else None
    p = cal.transform(case["scores"], groups, features=case.get("features"))
    assert numpy.allclose(p, case["probabilities"], rtol=1e-12, atol=0), name
runtime.load("version-1/auto.json").transform(numpy.linspace(0, 1, 10**6))
print(json.dumps(sorted({name.split(".")[0] for name in set(sys.modules) - initial_modules})))
"""


def run_serving_script(python_path):
    """Run `SERVING_SCRIPT` and return the top-level modules that it imports after NumPy."""
    command = [python_path, "-W", "ignore", "-c", SERVING_SCRIPT]
    process = subprocess.run(
        command, cwd=REPOSITORY_ROOT / "tests/saved", capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return {name for name in json.loads(process.stdout) if not name.startswith("_")}


def test_runtime_imports_only_numpy_and_reproduces_released_files():
    assert run_serving_script(sys.executable) - sys.stdlib_module_names <= {"calibrant", "numpy"}


@pytest.mark.slow
def test_runtime_works_with_numpy_only_install(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    python_path = tmp_path / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    for packages in (["numpy"], ["--no-deps", REPOSITORY_ROOT]):
        subprocess.run([python_path, "-m", "pip", "install", "--quiet", *packages], check=True)
    assert "calibrant" in run_serving_script(python_path)


@parametrize_tasks
@parametrize_methods
def test_batch_and_single_row_results_match_calibrator(make_calibrator, make_data):
    p, y = make_data()
    cal = make_calibrator().fit(p, y)
    runtime_cal = runtime.load(cal.to_bytes())
    for method_name in ("transform", "predict_proba", "predict"):
        expected = getattr(cal, method_name)(p)
        assert_array_equal(getattr(runtime_cal, method_name)(p), expected)
        assert_allclose(getattr(runtime_cal, method_name)(p[3].tolist()), expected[3], rtol=1e-12)


def test_transform_returns_float_for_scalar():
    runtime_cal = runtime.load(cb.PlattScaling().fit(*make_binary_data()).to_bytes())
    for score in (1, 0.3, np.float32(0.5), np.array(0.5)):
        assert type(runtime_cal.transform(score)) is float
    assert runtime_cal.transform([0.3]).shape == (1,)


def test_single_row_scores_are_matched_by_name():
    p, y = make_multiclass_data(n_classes=3)
    frame = pd.DataFrame(p, columns=["a", "b", "c"])
    cal = cb.VectorScaling().fit(frame, y)
    runtime_cal, row = runtime.load(cal.to_bytes()), frame.iloc[0, ::-1]
    for named_scores in (row, row.to_dict() | {"id": "x"}):
        assert_allclose(runtime_cal.transform(named_scores), cal.transform(frame)[0])
    with pytest.raises(InvalidInputError, match="lacks 'c'"):
        runtime_cal.transform({"a": 0.5, "b": 0.5})


def test_flat_list_is_one_row_for_multicolumn_calibrator():
    p, y = make_binary_data()
    cal = cb.PlattScaling().fit(np.column_stack([1 - p, p]), y)
    runtime_cal = runtime.load(cal.to_bytes())
    assert_allclose(runtime_cal.transform([0.2, 0.8]), cal.transform([[0.2, 0.8]])[0])
    with pytest.raises(InvalidInputError, match="one row of 3"):
        runtime_cal.transform([0.2, 0.3, 0.5])
    multilabel_scores, multilabel_y = make_multilabel_data()
    cal = cb.PerLabel().fit(multilabel_scores, multilabel_y)
    assert_allclose(
        runtime.load(cal.to_bytes()).transform(multilabel_scores[0]),
        cal.transform(multilabel_scores)[0],
    )


@pytest.mark.parametrize(
    "invalid_scores", [[0.5, 1.2], [np.nan], [[0.1, 0.2, 0.7]], ["x"], [[[0.5]]]]
)
def test_runtime_raises_same_error_as_calibrator(invalid_scores):
    cal = cb.PlattScaling().fit(*make_binary_data())
    with pytest.raises(InvalidInputError) as expected_error:
        cal.transform(invalid_scores)
    with pytest.raises(InvalidInputError) as actual_error:
        runtime.load(cal.to_bytes()).transform(invalid_scores)
    assert str(actual_error.value) == str(expected_error.value)


@pytest.mark.parametrize("invalid_scores", [None, float("nan"), 1.2, "x"])
def test_transform_rejects_invalid_scalar(invalid_scores):
    with pytest.raises(RowError, match="scores"):
        runtime.load(cb.PlattScaling().fit(*make_binary_data()).to_bytes()).transform(
            invalid_scores
        )
