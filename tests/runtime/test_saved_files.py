"""Tests of saved files: backward compatibility, corruption, atomic writes and resource limits."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import make_binary_data

import calibrant as cb
from calibrant.exceptions import SavedFileError
from calibrant.runtime.schema import MAP_SCHEMAS
from calibrant.validation import constants

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
SAVED_PATHS = sorted(SAVED_DIRECTORY.glob("version-*/*.json"))
parametrize_saved_files = pytest.mark.parametrize(
    "path", SAVED_PATHS, ids=lambda p: f"{p.parent.name}/{p.stem}"
)


def compute_actual_and_expected(cal, path):
    case = json.loads((SAVED_DIRECTORY / "expected.json").read_text())[
        f"{path.parent.name}/{path.stem}"
    ]
    groups = {"groups": case["groups"]} if isinstance(cal, cb.PerGroup) else {}
    p = cal.transform(case["scores"], **groups, features=case.get("features"))
    return p, case["probabilities"]


@parametrize_saved_files
def test_released_file_reproduces_recorded_probabilities(path):
    np.testing.assert_allclose(*compute_actual_and_expected(cb.load(path), path), rtol=1e-12)


def test_every_map_kind_has_released_file():
    text = "".join(path.read_text() for path in SAVED_PATHS)
    assert [kind for kind in MAP_SCHEMAS if f'"kind": "{kind}"' not in text] == []


def iter_key_paths(node, key_path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node[:2])
    for key, child in children:
        yield (*key_path, key)
        if isinstance(child, dict | list):
            yield from iter_key_paths(child, (*key_path, key))


DELETE_KEY = object()
CORRUPT_VALUES = [
    DELETE_KEY,
    None,
    True,
    "x",
    -1,
    0,
    7,
    1e308,
    -1e308,
    10**400,
    float("nan"),
    [],
    [[1], []],
    {},
]


@parametrize_saved_files
@pytest.mark.filterwarnings("ignore:.*(were not seen in fit|check that column)")
@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_corrupted_file_is_rejected_or_gives_valid_probabilities(path):
    original_document = json.loads(path.read_text())
    for key_path in iter_key_paths(original_document):
        for corrupt_value in CORRUPT_VALUES:
            document = node = copy.deepcopy(original_document)
            for key in key_path[:-1]:
                node = node[key]
            if corrupt_value is DELETE_KEY:
                del node[key_path[-1]]
            else:
                node[key_path[-1]] = corrupt_value
            try:
                cal = cb.load(json.dumps(document).encode())
            except SavedFileError as error:
                assert str(error).startswith("the data is "), (key_path, corrupt_value)
                continue
            if key_path[-1] == "name":  # the recorded inputs lack the renamed feature
                continue
            p, _ = compute_actual_and_expected(cal, path)
            p = p[~np.isnan(p)] if key_path[-1] == "bounded" else p  # out_of_bounds="nan"
            assert ((p >= 0) & (p <= 1)).all(), (key_path, corrupt_value)


@pytest.fixture
def saved_path(tmp_path):
    cb.IsotonicCalibration().fit(*make_binary_data(30)).save(tmp_path / "cal.json")
    return tmp_path / "cal.json"


def test_load_rejects_truncated_file(saved_path):
    data = saved_path.read_bytes().rstrip()
    for length in range(len(data)):
        with pytest.raises(SavedFileError, match="truncated"):
            cb.load(data[:length])


@pytest.mark.parametrize("data", [b"score,y\n1,2", b"\x80\x04\x95pickle", b"[1]", b'{"a": 1}'])
def test_load_rejects_other_file_formats(data):
    with pytest.raises(SavedFileError, match="not a calibrator saved by calibrant"):
        cb.load(data)


def test_load_rejects_newer_format_version(saved_path):
    with pytest.raises(SavedFileError, match=r"newer calibrant.*upgrade"):
        cb.load(saved_path.read_bytes().replace(b'"version": 3', b'"version": 99'))


def test_load_rejects_unsorted_knots(saved_path):
    document = json.loads(saved_path.read_text())
    document["map"]["knots"].reverse()
    with pytest.raises(SavedFileError, match=r"damaged.*ascending"):
        cb.load(json.dumps(document).encode())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_accepts_bom_and_crlf(saved_path, encoding):
    reencoded_bytes = saved_path.read_text().replace("\n", "\r\n").encode(encoding)
    assert cb.load(reencoded_bytes).transform([0.4]) == cb.load(saved_path).transform([0.4])


def test_failed_save_preserves_existing_file(saved_path, monkeypatch):
    original_bytes = saved_path.read_bytes()

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        cb.PlattScaling().fit(*make_binary_data()).save(saved_path)
    assert saved_path.read_bytes() == original_bytes
    assert list(saved_path.parent.iterdir()) == [saved_path]


LIMITS_SCRIPT = """
import resource, sys
import numpy as np, pytest
import calibrant as cb
from calibrant.exceptions import InvalidInputError, InvalidParameterError, SavedFileError
from calibrant.validation import constants

cb.HistogramBinning, cb.PerGroup, cb.diagnose, cb.metrics
page_count = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (page_count * resource.getpagesize() + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(0)[:2])) + 20,) * 2)
p, y, ids = [0.2, 0.8], [0, 1], np.arange(constants.MAX_SEGMENTS + 1)
for call, error_class, message in [
    (lambda: cb.load(sys.argv[1]), SavedFileError, "size limit"),
    (lambda: cb.load(sys.argv[2]), SavedFileError, "nesting limit"),
    (lambda: cb.load(sys.argv[3]), SavedFileError, "nesting limit"),
    (lambda: cb.HistogramBinning(10**12).fit(p, y), InvalidParameterError, "n_bins"),
    (lambda: cb.BayesianBinning(10**12).fit(p, y), InvalidParameterError, "max_bins"),
    (lambda: cb.metrics.expected_calibration_error(y, p, 10**12), InvalidParameterError, "n_bins"),
    (
        lambda: cb.TemperatureScaling().fit(np.zeros((2, constants.MAX_CLASSES + 1)), y),
        InvalidInputError,
        "limit",
    ),
    (lambda: cb.PerGroup().fit(ids / ids.max(), ids % 2, groups=ids), InvalidInputError, "100,000"),
    (lambda: cb.diagnose(ids % 2, ids / ids.max(), by=ids), InvalidInputError, "100,000"),
]:
    pytest.raises(error_class, call).match(message)
cb.HistogramBinning(constants.MAX_BINS).fit(p, y).transform(p)
cb.BayesianBinning(constants.MAX_BINS).fit(p, y).transform(p)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory and CPU limits require Linux")
def test_oversized_input_is_rejected_within_memory_and_cpu_limits(saved_path):
    huge_path, deep_path, deeper_path = (
        saved_path.with_name(name) for name in ("huge", "deep", "deeper")
    )
    with huge_path.open("wb") as file:
        file.truncate(20 * constants.MAX_SAVED_BYTES)
    for path, depth in ((deep_path, 100), (deeper_path, 10**6)):
        path.write_text(saved_path.read_text().replace("null", "[" * depth + "]" * depth, 1))
    command = [sys.executable, "-c", LIMITS_SCRIPT, huge_path, deep_path, deeper_path]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert process.returncode == 0, process.stderr
