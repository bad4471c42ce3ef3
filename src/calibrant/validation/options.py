"""Types of option values, and their CLI flags.

``--help`` imports this module, so it must not import an array library.
"""

from collections.abc import Hashable
from contextvars import ContextVar
from typing import Literal, get_args

ScaleName = Literal["probability", "percent", "logit", "logprob", "score"]
ScaleOption = Literal["auto", ScaleName]
SCALE_OPTIONS = get_args(ScaleOption)
BinningStrategy = Literal["uniform", "quantile"]
MetricKind = Literal["top-label", "classwise"]
PeriodName = Literal["hour", "day", "week", "month", "quarter", "year"]
Alternative = Literal["auto", "greater", "less", "two-sided"]
DateOrder = Literal["dmy", "mdy", "ymd"]
type Label = Hashable
"""A class label or a column name: a string, a number or a boolean."""

CLI_FLAGS = {
    "scale": "--scale",
    "pos_label": "--pos-label",
    "classes": "--classes",
    "sample_weight": "--weight",
    "counts": "--counts",
    "groups": "--groups",
    "by": "--by",
    "features": "--features",
    "trusted_features": "--trusted-features",
    "bands": "--bands",
    "tolerance": "--tolerance",
    "time": "--time",
    "period": "--period",
    "horizon": "--horizon",
    "event_of_interest": "--event-of-interest",
    "censored": "--censored",
    "asset_correlation": "--asset-correlation",
    "oe_width": "--oe-width",
    "slope_width": "--slope-width",
    "auc_width": "--auc-width",
    "after": "--after",
    "opset": "--opset",
}
"""The CLI flag that corresponds to each keyword parameter."""
CLI_MODE = ContextVar("cli_mode", default=False)
"""Whether messages name CLI flags instead of keyword parameters."""
