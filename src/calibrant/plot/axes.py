"""Helpers that all plots share: probability axes, series styles and legends."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, cast

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis, YAxis
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, Locator, NullLocator

from calibrant.numerics.arrays import logit, sigmoid

LegendLocation = Literal["upper left", "upper right", "best"]


class SeriesStyle(NamedTuple):
    """The Matplotlib line properties that distinguish one series."""

    color: str
    linestyle: str
    marker: str


# The colours are from Okabe and Ito's palette, which is designed for colour blindness.
BLUE_STYLE, VERMILION_STYLE = SeriesStyle("#0072B2", "-", "o"), SeriesStyle("#D55E00", "--", "s")
REFERENCE_COLOR = "#767676"
_SERIES_STYLES = (
    BLUE_STYLE,
    VERMILION_STYLE,
    SeriesStyle("#009E73", "-.", "^"),
    SeriesStyle("#CC79A7", ":", "D"),
    SeriesStyle("#E69F00", "-", "v"),
    SeriesStyle("#56B4E9", "--", "P"),
    SeriesStyle("#000000", "-.", "X"),
    SeriesStyle("#999933", ":", "*"),
)
_SERIES_ID_PREFIX = "_calibrant-series"  # also the label of an unlabelled series

_MAX_INNER_LEGEND_ROWS, _MAX_LEGEND_ROWS = 5, 25
_MAX_RARE_RATE, _TAIL_WIDTH = 0.1, 0.05
_MAX_ABS_LOGIT = 27.6  # a logit axis extends to 1e-12 from 0 and 1
_MIN_PERCENT_TICK = 0.99e-6  # a tick that is closer to 0 or 1 is written as a power of 10
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_DECADES = 10.0 ** np.arange(-1, -14, -1)
_LOGIT_TICK_CANDIDATES = [  # from dense to sparse; each is mirrored around 0.5
    np.outer(_DECADES, [1, 2, 5]).ravel(),
    np.outer(_DECADES, [1, 3]).ravel(),
    *(np.append(_DECADES[step - 1 :: step], 0.5) for step in (1, 2, 3, 4, 6, 8, 12)),
]


class ProbabilityAxis(NamedTuple):
    """The limits of a probability axis, and whether it has a logit scale."""

    low: float = 0.0
    high: float = 1.0
    is_logit: bool = False

    @classmethod
    def from_probabilities(cls, p: np.ndarray) -> ProbabilityAxis:
        """Create a logit axis that covers `p`, up to `_MAX_ABS_LOGIT`, with a margin."""
        interior_p = p[(p > 0) & (p < 1)]
        z = logit(interior_p if len(interior_p) else np.array([0.01, 0.99]))
        z = z.clip(-_MAX_ABS_LOGIT, _MAX_ABS_LOGIT)
        margin = max(0.3, 0.03 * np.ptp(z), (2.5 - np.ptp(z)) / 2)
        low, high = sigmoid(np.array([z.min() - margin, z.max() + margin])).tolist()
        return cls(low, high, True)

    def clip(self, p: np.ndarray) -> np.ndarray:
        """Clip `p` to the axis limits."""
        return p.clip(self.low, self.high)

    def compute_bin_edges(self, edge_count: int) -> np.ndarray:
        """Compute `edge_count` probabilities that are evenly spaced along the axis."""
        if not self.is_logit:
            return np.linspace(self.low, self.high, edge_count)
        low, high = logit(np.array([self.low, self.high]))
        return sigmoid(np.linspace(low, high, edge_count))

    def configure_axes(self, ax: Axes, *, square: bool = True) -> None:
        """Apply this to the y axis. If `square`, apply it to the x axis too, with a diagonal."""
        limits = self.low, self.high
        ax.set(yscale="logit" if self.is_logit else "linear", ylim=limits)
        self._set_tick_format(ax.yaxis)
        if square:
            self.configure_x_axis(ax)
            ax.plot(limits, limits, color=REFERENCE_COLOR, linewidth=1, linestyle=":", zorder=1.5)
        ax.set_box_aspect(1)
        apply_grid_style(ax)

    def configure_x_axis(self, ax: Axes) -> None:
        """Apply this to the x axis alone."""
        ax.set(xscale="logit" if self.is_logit else "linear", xlim=(self.low, self.high))
        self._set_tick_format(ax.xaxis)

    def _set_tick_format(self, axis: Axis) -> None:
        axis.set_major_locator(
            _LogitPercentLocator() if self.is_logit else FixedLocator(np.linspace(0, 1, 5).tolist())
        )
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(lambda tick, _: _format_percent_tick(tick)))


def prefers_logit_axis(p: np.ndarray, weight: np.ndarray, event_rate: float) -> bool:
    """Return whether an outcome is rare, or most of the `weight` is where `p` is near 0 or 1.

    Probabilities of exactly 0 and 1 are ignored, since a logit axis cannot separate them.
    """
    distance = np.minimum(p, 1 - p)
    interior_weight = weight[distance > 0].sum()
    tail_weight = weight[(distance > 0) & (distance < _TAIL_WIDTH)].sum()
    is_rare = min(event_rate, 1 - event_rate) < _MAX_RARE_RATE
    return bool(interior_weight > 0 and (is_rare or tail_weight > interior_weight / 2))


class _LogitPercentLocator(Locator):
    """Select the densest round percentages whose labels do not overlap on a logit axis."""

    def __call__(self) -> list[float]:
        axis = cast(XAxis | YAxis, self.axis)
        limits, is_horizontal = np.sort(axis.get_view_interval()), axis.axis_name == "x"
        axis_pixels = axis.axes.bbox.width if is_horizontal else axis.axes.bbox.height
        font_points = float(axis.get_major_ticks(1)[0].label1.get_fontsize())
        font_pixels = font_points * axis.figure.dpi / 72
        for lower_locations in _LOGIT_TICK_CANDIDATES:
            locations = np.union1d(lower_locations, 1 - lower_locations)
            locations = locations[(locations >= limits[0]) & (locations <= limits[1])]
            lengths = np.array([len(_format_percent_tick(tick)) for tick in locations])
            min_spacing_em = 0.32 * (lengths[1:] + lengths[:-1]) + 0.7 if is_horizontal else 2
            spacing_pixels = np.diff(logit(locations)) / np.ptp(logit(limits)) * axis_pixels
            if (spacing_pixels >= min_spacing_em * font_pixels).all():
                break
        return locations.tolist()


def _format_percent_tick(probability: float) -> str:
    """Format a tick as a percentage or, very close to 0 or 1, with a power of 10.

    >>> [_format_percent_tick(tick) for tick in (0.999, 3e-7, 1 - 1e-9)]
    ['99.9%', '3×10⁻⁷', '1−10⁻⁹']
    """
    if 0 < (distance := min(probability, 1 - probability)) < _MIN_PERCENT_TICK:
        mantissa, exponent = f"{distance:.0e}".split("e")
        power = f"{mantissa}×10{str(int(exponent)).translate(_SUPERSCRIPTS)}".removeprefix("1×")
        return power if probability < 0.5 else f"1−{power}"
    return f"{100 * probability:.5f}".rstrip("0").rstrip(".") + "%"


def get_or_create_axes(ax: Axes | None, figsize: tuple[float, float] = (5, 5)) -> Axes:
    """Return `ax` or, if it is None, the Axes of a new figure of `figsize` inches."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=figsize, layout="constrained")[1]


def apply_grid_style(ax: Axes) -> None:
    """Hide the top and right spines of `ax`, and draw a light grid."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color=REFERENCE_COLOR, alpha=0.15, linewidth=0.6)


def get_series_lines(ax: Axes) -> list[Line2D]:
    """Return the lines of `ax` that `register_series` has marked, one per series."""
    return [line for line in ax.lines if (line.get_gid() or "").startswith(_SERIES_ID_PREFIX)]


def get_next_style(ax: Axes, color: str | None = None) -> SeriesStyle:
    """Return the style of the next series on `ax`. `color` overrides its colour."""
    cycle, index = divmod(len(get_series_lines(ax)), len(_SERIES_STYLES))
    # Each cycle through the colours pairs them with other line styles and markers.
    style = _SERIES_STYLES[(index + cycle) % len(_SERIES_STYLES)]
    return style._replace(color=_SERIES_STYLES[index].color if color is None else color)


def register_series(ax: Axes, line: Line2D) -> Line2D:
    """Mark `line` as the representative of a new series on `ax`, and return it."""
    line.set_gid(f"{_SERIES_ID_PREFIX}-{len(get_series_lines(ax))}")
    return line


def set_series_label(ax: Axes, label: str | None, location: LegendLocation = "upper left") -> None:
    """Set the `label` of the last series, and redraw the legend of the labelled series."""
    get_series_lines(ax)[-1].set_label(_SERIES_ID_PREFIX if label is None else label)
    if handles := [line for line in get_series_lines(ax) if line.get_label() != _SERIES_ID_PREFIX]:
        draw_legend(ax, handles, location)


def draw_legend(ax: Axes, handles: Sequence[Artist], location: LegendLocation) -> None:
    """Draw a legend that displays the labels of `handles` verbatim.

    By default, Matplotlib omits a label that starts with "_", and parses one with two "$" as math.
    A long legend is placed beside `ax`, where it covers no data.
    """
    is_long = len(handles) > _MAX_INNER_LEGEND_ROWS
    legend = ax.legend(
        handles,
        [" "] * len(handles),
        frameon=False,
        handlelength=3,
        loc="upper left" if is_long else location,
        bbox_to_anchor=(1.12, 1) if is_long else None,
        fontsize="small" if is_long else None,
        ncols=1 + (len(handles) - 1) // _MAX_LEGEND_ROWS,
    )
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False, usetex=False)
