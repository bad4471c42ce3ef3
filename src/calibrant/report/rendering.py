"""Render plots as SVG data URIs, and Jinja templates as HTML files."""

import base64
import io
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from datetime import date
from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from calibrant.formatting import values
from calibrant.runtime.atomic_write import replace_atomically
from calibrant.runtime.document import FilePath

ReportMetadata = Sequence[tuple[str, str]]
"""(title, text) pairs that describe the input data and how it was interpreted."""

_TEXT_COLOR = "#33404d"
_RC_PARAMS = {
    "svg.hashsalt": "calibrant",  # makes the output deterministic
    "svg.fonttype": "none",  # the browser's fonts have glyphs that Matplotlib's lack
    "font.size": 9.5,
    "axes.edgecolor": "#8a949e",
    "axes.labelcolor": _TEXT_COLOR,
    "text.color": _TEXT_COLOR,
    "xtick.color": _TEXT_COLOR,
    "ytick.color": _TEXT_COLOR,
}
# Matplotlib's rcParams are global. Concurrent style contexts would overwrite each other, and the
# last to exit would restore this module's style instead of the user's.
_STYLE_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child process must not inherit an acquired lock
    os.register_at_fork(
        before=_STYLE_LOCK.acquire,
        after_in_parent=_STYLE_LOCK.release,
        after_in_child=_STYLE_LOCK.release,
    )


def render_svg(
    draw: Callable[[Axes], object], width_inches: float = 4.2, aspect: float = 0.95
) -> str:
    """Call `draw` on a new figure, and return an SVG data URI. The user's style is ignored.

    `aspect` is the ratio of height to width.
    """
    with _STYLE_LOCK, style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure = Figure(figsize=(width_inches, width_inches * aspect), layout="constrained")
        draw(figure.subplots())
        buffer = io.BytesIO()
        figure.savefig(
            buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def write_html(
    path: FilePath,
    template_name: str,
    title: str,
    notes: str | None,
    metadata: ReportMetadata,
    **context: object,
) -> None:
    """Render a template that extends base.html with `context`, and write it atomically."""
    environment = Environment(
        loader=PackageLoader("calibrant.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["formatting"] = values
    html = environment.get_template(template_name).render(
        title=title,
        notes=notes,
        metadata=metadata,
        today=date.today().isoformat(),
        version=version("calibrant"),
        **context,
    )
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="backslashreplace")
