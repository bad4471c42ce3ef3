"""Tests of the public API's docstrings, type annotations and HTML representations."""

import inspect
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from support import CALIBRATOR_CLASSES, make_binary_data

import calibrant as cb
import calibrant.torch

PUBLIC_OBJECTS = {
    name: getattr(module, name)
    for module in (cb, cb.metrics, cb.plot, cb.runtime, calibrant.torch)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
} | {"cb.load": cb.load}
RESULT_CLASS_NAMES = {
    "Comparison",
    "Decomposition",
    "Diagnosis",
    "Estimate",
    "IsotonicCurve",
    "MethodResult",
}
RESULT_CLASS_NAMES |= {"Audit", "AuditSegment", "RowSample", "SavedCalibrator", "Summary"}
RESULT_CLASS_NAMES |= {"SampleSizeCriterion", "SampleSizePlan"}
RESULT_CLASS_NAMES |= {"Alarm", "Cohort", "Monitor", "Period", "VintageCurves"}
RESULT_CLASS_NAMES |= {"Abstention", "Backtest", "DecisionCurve", "DecisionCurves", "Grade"}
RESULT_CLASS_NAMES |= {"FollowUpSummary"}
RESULT_CLASS_NAMES |= {"Difference", "HypothesisTest", "Pooled", "SideBySide", "Stretch"}


def assert_docstring_matches_signature(public_object, docstring):
    section = re.search(r"Parameters\n-+\n(.*?)(\n\n\w+\n-+|$)", docstring, re.S)
    entries = re.findall(r"(?m)^(\S.*?)(?: :.*)?$", section[1] if section else "")
    documented_names = {name.strip(" *") for entry in entries for name in entry.split(",")}
    assert documented_names == set(inspect.signature(public_object).parameters) - {"self"}, (
        public_object
    )
    return_annotation = inspect.signature(public_object).return_annotation
    assert return_annotation is None or "Returns\n---" in docstring, public_object


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_object_has_numpydoc_docstring(name):
    public_object = PUBLIC_OBJECTS[name]
    docstring = inspect.cleandoc(public_object.__doc__)
    assert "Examples\n--------\n" in docstring
    assert not re.search(r"(?m)^ *\{.*\}$", docstring)
    if name not in {*RESULT_CLASS_NAMES, "Calibrator"}:
        assert_docstring_matches_signature(public_object, docstring)
    if inspect.isclass(public_object):
        for member_name, member in inspect.getmembers(public_object):
            function = getattr(member, "fget", member)
            if not member_name.startswith("_") and getattr(function, "__module__", "").startswith(
                "calibrant."
            ):
                assert inspect.getdoc(member), member_name
                if callable(member):
                    assert_docstring_matches_signature(member, inspect.getdoc(member))


def test_calibrator_classes_are_public_and_document_scale():
    for calibrator_class in CALIBRATOR_CLASSES.values():
        assert getattr(cb, calibrator_class.__name__) is calibrator_class
        assert "The scale of the scores" in calibrator_class.__doc__


TYPE_CHECK_SCRIPT = """
import numpy as np
import calibrant as cb
from calibrant import runtime

p, y = np.array([0.2, 0.8]), [0, 1]
cal = cb.PlattScaling(scale="logit").fit(p, y)
q: np.ndarray = cal.set_output(transform="default").transform(p)
diagnosis: cb.Diagnosis = cb.diagnose(y, q, by=["a", None])
total: float = diagnosis.ici.value + diagnosis.segments[0].ece + cb.metrics.log_loss(y, [0.2, 0.8])
best_cal: cb.Calibrator = cb.compare(p, y, methods=["platt", cb.PerGroup()]).best
probability: float = runtime.load("cal.json").transform(0.5)
cb.PlatScaling()  # expect-error
cal.trnsform(p)  # expect-error
cb.HistogramBinning(strategy="quantil")  # expect-error
cb.metrics.expected_calibration_error(y, p, strategy="quantil")  # expect-error
cb.AutoCalibration(scale="logits")  # expect-error
diagnosis.slop  # expect-error
text: str = cb.load("cal.json").transform(p)  # expect-error
cb.CalibratedClassifier(None).predct(p)  # expect-error
""" + "".join(f"cb.{name}\n" for name in cb.__all__)


@pytest.mark.slow
def test_mypy_accepts_valid_usage_and_rejects_typos(tmp_path):
    (tmp_path / "script.py").write_text(TYPE_CHECK_SCRIPT)
    command = [sys.executable, "-m", "mypy", "script.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    expected_lines = {
        str(line_number)
        for line_number, line in enumerate(TYPE_CHECK_SCRIPT.splitlines(), 1)
        if "# expect-error" in line
    }
    assert set(re.findall(r"(?m)^\S+?:(\d+): error", output)) == expected_lines, output


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_repr_html_renders_table_and_escapes_user_text():
    p, y = make_binary_data()
    html_label = "<img src=x>"
    labels = [html_label if label else "ok" for label in y]
    cal = cb.AutoCalibration(pos_label=html_label).fit(p, labels)
    for result in (
        cal,
        cb.diagnose(y, p, by=[html_label] * 400),
        cb.compare(p, labels, methods={html_label: cal}, pos_label=html_label),
    ):
        page = ParsedPage(result._repr_html_())
        assert "table" in page.tags and "img" not in page.tags and html_label in page.text
    assert cal.description_[1:] in ParsedPage(cal._repr_mimebundle_()["text/html"]).text
    assert "not fitted" in cb.PerGroup()._repr_html_()
    assert "Miscalibration" in cb.metrics.decompose(y, p)._repr_html_()
