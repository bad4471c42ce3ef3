"""Render paragraphs and tables as terminal text or notebook HTML."""

import textwrap
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

ProgressCallback = Callable[[float], None]
"""A function that receives the completed fraction of a task, from 0 to 1."""

_LINE_WIDTH = 80


class TextTable(NamedTuple):
    """A table of formatted cells with a footnote. The first column contains the row labels."""

    header: Sequence[str]
    rows: list[list[str]]
    note: str = ""


def render_text(paragraphs: Sequence[str], tables: Sequence[TextTable]) -> str:
    """Render wrapped `paragraphs`, followed by `tables` with left-aligned columns."""
    from rich.cells import cell_len  # wide characters occupy two terminal columns

    blocks = [textwrap.fill(text, _LINE_WIDTH, break_on_hyphens=False) for text in paragraphs]
    for header, rows, note in tables:
        widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]
        lines = []
        for row in (header, ["-" * width for width in widths], *rows):
            padded_cells = (
                cell + " " * (width - cell_len(cell))
                for cell, width in zip(row, widths, strict=True)
            )
            lines.append("  ".join(padded_cells).rstrip())
        blocks.append("\n".join(lines + textwrap.wrap(note, _LINE_WIDTH)))
    return "\n\n".join(blocks)


def render_html(paragraphs: Sequence[str], tables: Sequence[TextTable]) -> str:
    """Render escaped HTML that inherits the notebook's style, and that MathJax does not typeset."""

    def render_row(tag: str, cells: Sequence[str]) -> str:
        start_tag = f'<{tag} style="text-align: left; white-space: pre-wrap">'
        return "<tr>" + "".join(f"{start_tag}{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    blocks = [f"<p>{escape(text)}</p>" for text in paragraphs]
    for header, rows, note in tables:
        body = "".join(render_row("td", row) for row in rows)
        blocks += [
            f"<table><thead>{render_row('th', header)}</thead><tbody>{body}</tbody></table>",
            f"<p><small>{escape(note)}</small></p>",
        ]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'
