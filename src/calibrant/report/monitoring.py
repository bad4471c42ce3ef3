"""The HTML report of a `Monitor`."""

from functools import partial
from typing import get_args

from calibrant.monitoring import text
from calibrant.monitoring.result import Monitor
from calibrant.plot.monitoring import TimelineStatistic, timeline, vintage_curves
from calibrant.report.rendering import ReportMetadata, render_svg, write_html
from calibrant.runtime.document import FilePath

_MAX_TABLE_ROWS = 400
_MAX_SEGMENT_PLOTS = 6
_STATUS_CSS_CLASSES = {"alarm": "off", "no alarm": "fine", "waiting": "too-little-data"}


def write_monitor_report(
    path: FilePath,
    monitor: Monitor,
    metadata: ReportMetadata,
    title: str | None = None,
    notes: str | None = None,
) -> None:
    """Write the report of `monitor` to `path` atomically."""
    write_html(
        path,
        "monitor.html",
        title or "Calibration over time",
        notes,
        metadata,
        monitor=monitor,
        status_class=_STATUS_CSS_CLASSES[monitor.status],
        headline=text.format_headline(monitor),
        details=text.format_details(monitor),
        timelines={
            statistic: _render_timeline(monitor, statistic)
            for statistic in get_args(TimelineStatistic)
        },
        vintages=monitor.vintages and render_svg(partial(vintage_curves, monitor), 8.5, 0.45),
        segment_timelines=[
            (segment, _render_timeline(segment, "observed_expected"))
            for segment in monitor.segments[:_MAX_SEGMENT_PLOTS]
        ],
        periods_table=text.build_periods_table(monitor, _MAX_TABLE_ROWS),
        incomplete_periods_table=text.build_incomplete_periods_table(monitor, _MAX_TABLE_ROWS),
        segments_table=text.build_segments_table(monitor, _MAX_TABLE_ROWS),
    )


def _render_timeline(monitor: Monitor, statistic: TimelineStatistic) -> str:
    return render_svg(partial(timeline, monitor, statistic), 8.5, 0.3)
