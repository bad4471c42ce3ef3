"""Execute the code blocks of the tutorial and the guides, and capture their output.

A `text` block that follows a `python` block is its output. A `console` block contains commands and
their output. `python tests/manual.py [PAGE...]` regenerates those outputs and the images.
"""

import contextlib
import io
import re
import shlex
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

from matplotlib import pyplot

from calibrant.cli import main

DOCS = Path(__file__).parents[1] / "docs"
GUIDES = [DOCS / "tutorial.md", *sorted(DOCS.glob("guides/*.md"))]

_LINE_WIDTH = 98
_CODE_BLOCK_PATTERN = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n.*?^```\n)?|^```console\n(?P<commands>.*?)^```\n",
    re.M | re.S,
)


def render_page_outputs(page: Path, directory: Path) -> str:
    """Run the code blocks of `page` in `directory`, and return its text with their outputs."""
    namespace = {"__name__": "__main__"}

    def render_block(block: re.Match[str]) -> str:
        if block["commands"]:
            commands = re.findall(r"^\$ (calibrant .*)", block["commands"], re.M)
            return "```console\n" + "".join(map(_run_command, commands)) + "```\n"
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            exec(compile(block["code"], page.name, "exec"), namespace)
        output = f"\n```text\n{_wrap_lines(stdout.getvalue())}```\n" if stdout.getvalue() else ""
        return f"```python\n{block['code']}```\n{output}"

    pyplot.switch_backend("agg")
    try:
        with contextlib.chdir(directory):
            return _CODE_BLOCK_PATTERN.sub(render_block, page.read_text("utf-8"))
    finally:
        pyplot.close("all")


def _run_command(command: str) -> str:
    """Run `command`, check its exit code, and return the command line followed by its output."""
    arguments, redirect_operator, _ = command.partition(" > ")
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8")
    try:
        with contextlib.redirect_stdout(stdout):
            main(shlex.split(arguments, comments=True)[1:])
    except SystemExit as system_exit:
        assert system_exit.code == ("# exits with 1" in command), command
    stdout.seek(0)
    return f"$ {command}\n{'' if redirect_operator else _wrap_lines(stdout.read())}"


def _wrap_lines(output: str) -> str:
    """Wrap each line of `output` at `_LINE_WIDTH` characters."""
    lines = (
        textwrap.fill(line, _LINE_WIDTH, break_on_hyphens=False) for line in output.splitlines()
    )
    return "".join(f"{line}\n" for line in lines)


def list_image_names(page: Path) -> list[str]:
    """Return the names of the PNG files that `page` embeds, which its code blocks generate."""
    return re.findall(r"!\[.*?\]\(([\w-]+\.png)\)", page.read_text("utf-8"))


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or GUIDES:
        with tempfile.TemporaryDirectory() as directory:
            page.write_text(render_page_outputs(page, Path(directory)), "utf-8")
            for name in list_image_names(page):
                shutil.copy(Path(directory) / name, page.parent)
