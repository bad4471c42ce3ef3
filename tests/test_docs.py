"""Tests of the code examples, printed outputs and relative links in the README and the docs."""

import os
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from manual import GUIDES, list_image_names, render_page_outputs
from support import import_onnxruntime, make_multiclass_data

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
NUMBER_PATTERN = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?")


def extract_code_blocks(page, language):
    matches = re.findall(rf"^( *)```{language}\n(.*?)^\1```", page.read_text("utf-8"), re.M | re.S)
    return [textwrap.dedent(block) for _, block in matches]


def require_onnxruntime_if_used(page):
    if "onnxruntime" in "".join(extract_code_blocks(page, "python")):
        import_onnxruntime()


def make_parametrize_mark(language):
    pages = [page for page in PAGES if page not in GUIDES and extract_code_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@make_parametrize_mark("python")
def test_python_examples_run_without_error(page, tmp_path, monkeypatch):
    require_onnxruntime_if_used(page)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    script = tmp_path / "example.py"
    script.write_text("\n".join(extract_code_blocks(page, "python")), "utf-8")
    runpy.run_path(str(script), run_name="__main__")


@make_parametrize_mark("console")
def test_console_commands_run_without_error(page, tmp_path):
    def run_python(*arguments):
        environment = os.environ | {"PYTHONUTF8": "1"}
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "encoding": "utf-8"}
        process = subprocess.run([sys.executable, *arguments], check=False, **options)
        context = (arguments, process.stderr)
        assert process.returncode in (0, 1) and "Traceback" not in process.stderr, context

    run_python(ROOT / "examples" / "make_scores.py", "scores.csv")
    p, y = make_multiclass_data()
    np.save(tmp_path / "logits.npy", np.log(p))
    np.save(tmp_path / "labels.npy", y)
    console_text = "".join(extract_code_blocks(page, "console"))
    for command in re.findall(r"^\$ (calibrant .*)", console_text, re.M):
        run_python("-m", *shlex.split(command, comments=True))


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_guide_output_matches_page(page, tmp_path):
    require_onnxruntime_if_used(page)
    expected, actual = page.read_text("utf-8"), render_page_outputs(page, tmp_path)
    hint = "the output differs from the page; if that is intended, run `make pages` and review it"
    actual_words = NUMBER_PATTERN.sub("0", actual).split()
    assert actual_words == NUMBER_PATTERN.sub("0", expected).split(), hint
    for actual_number, expected_number in zip(
        NUMBER_PATTERN.findall(actual), NUMBER_PATTERN.findall(expected), strict=True
    ):
        # Allow for platform rounding: one unit in the last digit, or a relative error of 1e-6.
        value = Decimal(expected_number.replace(",", ""))
        tolerance = max(Decimal(10) ** value.as_tuple().exponent, abs(value) / 10**6)
        assert abs(Decimal(actual_number.replace(",", "")) - value) <= tolerance, hint
    assert [name for name in list_image_names(page) if not (tmp_path / name).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
