"""Tests of the HTML reports of diagnoses and comparisons."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from html import unescape

import matplotlib
import numpy as np
import pytest
from scipy.special import expit, logit
from support import make_binary_data, make_multiclass_data

import calibrant as cb

SPECIAL_NAMES = ["<b id=bold>R&D</b>", '"quoted" {{ 1 + 1 }}', "x" * 150, "東京"]
# The report's content security policy blocks scripts, so a parent page measures it in an iframe.
MEASUREMENT_TEMPLATE = """<iframe src="report.html" style="width: {width}px; border: 0" onload="
const page = this.contentDocument;
document.body.textContent = JSON.stringify({{
  width: page.documentElement.scrollWidth,
  images: [...page.images].map(image => image.naturalWidth),
  resourceCount: this.contentWindow.performance.getEntriesByType('resource').length,
  injectedElementCount: page.querySelectorAll('#bold, script').length,
  text: page.body.innerText,
}})"></iframe>"""


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    p, y = make_binary_data(2000)
    path = tmp_path_factory.mktemp("report") / "report.html"
    comparison = cb.compare(p, y, methods=["platt", "isotonic"])
    cb.diagnose(y, p, by=SPECIAL_NAMES * 500).to_html(path, comparison)
    return path


@pytest.fixture
def chromium(unavailable, tmp_path):
    executable_names = ("chromium", "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, executable_names)), None)
    if executable is None:
        unavailable("Chromium was not found on PATH")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--allow-file-access-from-files", "--hide-scrollbars", f"--user-data-dir={tmp_path}"]

    def run_chromium(*arguments):
        command = [executable, *flags, *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()

    return run_chromium


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.slow
def test_report_fits_viewport_and_escapes_names(report_path, chromium, width):
    wrapper_path = report_path.with_name(f"{width}.html")
    wrapper_path.write_text(MEASUREMENT_TEMPLATE.format(width=width))
    body = re.search("<body>(.*)</body>", chromium("--dump-dom", wrapper_path.as_uri()), re.S)[1]
    measurements = json.loads(unescape(body))
    assert measurements["width"] <= width
    assert len(measurements["images"]) == 8
    assert min(measurements["images"]) > 0
    assert measurements["resourceCount"] == measurements["injectedElementCount"] == 0
    for text in [
        *SPECIAL_NAMES,
        "Off, by",
        "Before and after",
        "Methods compared",
        "How this was computed",
    ]:
        assert text in measurements["text"]


def test_report_prints_on_two_to_five_pages(report_path, chromium, tmp_path):
    chromium(f"--print-to-pdf={tmp_path / 'report.pdf'}", report_path.as_uri())
    assert 2 <= len(re.findall(rb"/Type /Page\b", (tmp_path / "report.pdf").read_bytes())) <= 5


def test_report_has_no_external_references(report_path):
    html = report_path.read_text(encoding="utf-8")
    assert set(re.findall(r'(?:src|href)="(\w*)', html)) == {"data"}
    assert not re.search(r"https?:|url\(|@import", html)


def test_report_is_deterministic(tmp_path):
    p, y = make_binary_data()
    for file_name in "ab":
        cb.diagnose(y, p).to_html(tmp_path / file_name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_report_supports_ranking_scores_and_multiclass(tmp_path):
    path, (p, y) = tmp_path / "report.html", make_binary_data()
    cb.compare(np.round(600 + 50 * logit(p)), y, methods=["platt"]).to_html(path)
    assert "These scores only rank" in path.read_text(encoding="utf-8")
    cb.compare(*make_multiclass_data(n_classes=3), methods=["temperature"]).to_html(path)
    assert "Classes, each against the rest" in path.read_text(encoding="utf-8")


@pytest.mark.slow
def test_to_html_is_thread_safe_and_preserves_rc_params(tmp_path):
    diagnosis = cb.diagnose(*make_binary_data()[::-1])
    diagnosis.to_html(tmp_path / "single_threaded")
    with matplotlib.rc_context({"font.size": 20}), ThreadPoolExecutor(4) as executor:
        initial_rc_params = matplotlib.rcParams.copy()
        list(executor.map(diagnosis.to_html, [tmp_path / str(index) for index in range(8)]))
        assert dict.__eq__(matplotlib.rcParams, initial_rc_params)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_report_includes_metadata_extra_results_formula_and_table(tmp_path):
    path, (p, y) = tmp_path / "report.html", make_binary_data(2000)
    diagnosis, comparison = cb.diagnose(y, p), cb.compare(p, y, methods=["platt"])
    extra_results = [cb.backtest(y, p, 4), cb.decision_curve(y, p), cb.abstention(y, p, error=0.2)]
    diagnosis.to_html(path, comparison, title="<i>PD</i>", notes="a & b", include=extra_results)
    html = path.read_text(encoding="utf-8")
    for text in [
        "&lt;i&gt;PD",
        "a &amp; b",
        diagnosis.sha256,
        cb.__version__,
        "Jeffreys",
        "Net benefit",
    ]:
        assert text in html
    assert re.search(r"Written on \d{4}-\d\d-\d\d", html)

    formula = re.search("probability = (.*)</code>", html)[1]
    formula = formula.replace("×", "*").replace("−", "-")
    formula_p = eval(formula, {"exp": np.exp, "ln": np.log, "p": p})
    np.testing.assert_allclose(formula_p, comparison.best.transform(p), atol=1e-5)
    table = html.partition("The map as a table")[2].partition("</table>")[0]
    raw_percent, calibrated_percent = np.array(
        re.findall(r">([\d.]+)%</th>\s*<td>([\d.]+)%", table), float
    ).T
    np.testing.assert_allclose(
        100 * comparison.best.transform(raw_percent / 100), calibrated_percent, atol=0.051
    )


def test_sha256_depends_on_values_and_order_but_not_container():
    p, y = make_binary_data()
    variants = [(y, p), (y[::-1], p[::-1]), (y, p * 0.999), (1 - y, p), (y, p, p)]
    assert len({cb.diagnose(*args).sha256 for args in variants}) == len(variants)
    assert cb.diagnose(y == 1, list(p)).sha256 == cb.diagnose(y, p).sha256


@pytest.mark.parametrize(("shift", "is_recommended"), [(0.14, False), (0.8, True)])
def test_recalibration_advice_matches_comparison(tmp_path, shift, is_recommended):
    z = np.linspace(-3, 0, 30)
    options = {"y": expit(z + shift), "counts": [120] * 30}
    diagnosis, comparison = (
        cb.diagnose(p=expit(z), **options),
        cb.compare(expit(z), **options, methods=["platt"]),
    )
    diagnosis.to_html(tmp_path / "report.html", comparison)
    assert (diagnosis.status, comparison.helps) == ("off", is_recommended)
    assert (
        "Recalibrate" in (tmp_path / "report.html").read_text(encoding="utf-8")
    ) == is_recommended


def test_two_model_report_is_paired_and_escapes_names(tmp_path):
    p, y = make_binary_data()
    cb.diagnose(y, {SPECIAL_NAMES[0]: p, SPECIAL_NAMES[3]: p / 2}).to_html(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert SPECIAL_NAMES[3] in html
    assert SPECIAL_NAMES[0] not in html
    assert "Paired by row" in html
