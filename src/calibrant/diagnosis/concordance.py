"""Uno's concordance index, computed on a grid of scores and times.

A pair is comparable if one subject has the event by the horizon, and the other has it later or
never. Each pair is weighted by the inverse probability that neither was censored first: Uno et al.
(2011), doi:10.1002/sim.4154, and for competing events Wolbers et al. (2014),
doi:10.1093/biostatistics/kxt059. That probability is estimated in each quantile band of the score.
"""

import numpy as np

from calibrant.numerics.bins import find_bin_indices
from calibrant.numerics.quantiles import assign_quantile_blocks
from calibrant.stats.intervals import Estimate, compute_logit_interval, compute_wilson_interval
from calibrant.stats.means import estimate_mean_and_variance
from calibrant.stats.strata import StratifiedSample
from calibrant.validation.follow_up import CENSORED, COMPETING_EVENT, EVENT, EVENT_FREE, FollowUp

_GRID_SIZE = 128  # more distinct scores or event times are merged, which moves C by about 1e-4
_MEAN_BAND_AT_RISK = 16  # wider bands leave more bias if censoring depends on the risk


def estimate_concordance(data: StratifiedSample) -> Estimate | None:
    """Estimate Uno's C with a 95% interval, or None without comparable pairs or follow-up."""
    follow_up, counts = data.sample.follow_up, data.sample.weights.counts
    if follow_up is None or not (follow_up.status == EVENT).any():
        return None
    if follow_up.has_borrowed_timing:
        return None
    data, status = data.uncensored, follow_up.status
    cells = assign_quantile_blocks(data.sample.scores, counts, _GRID_SIZE)
    steps = _assign_time_steps(follow_up, counts)
    shape = (4, int(cells.max()) + 1, int(steps.max()) + 1)
    keys = np.ravel_multi_index((status, cells, steps), shape)
    grid = np.bincount(keys, data.weight, np.prod(shape)).reshape(shape)
    band_count = follow_up.sum_by_status(counts)[EVENT_FREE] // _MEAN_BAND_AT_RISK
    cell_bands = assign_quantile_blocks(
        np.arange(shape[1]), np.bincount(cells, counts), max(int(band_count), 1)
    )

    at_risk = grid.sum(axis=0)[:, ::-1].cumsum(axis=1)[:, ::-1]
    ipcw = _compute_inverse_censoring_probabilities(grid, at_risk, cell_bands)
    cases, competing = grid[EVENT] * ipcw, grid[COMPETING_EVENT] * ipcw
    controls = (at_risk - grid[EVENT]).clip(0) * ipcw + competing.cumsum(axis=1) - competing
    lower_controls, total_controls = controls.cumsum(axis=0) - controls / 2, controls.sum(axis=0)
    if (pair_weight := cases.sum(axis=0) @ total_controls) < 1e-9:
        return None
    value = float(np.clip((cases * lower_controls).sum() / pair_weight, 0, 1))

    # A row is a control at each step until its follow-up ends or, after a competing event, at all.
    as_control = (1 - value) * cases.sum(axis=0) - cases.cumsum(axis=0) + cases / 2
    influence = np.tile((as_control * ipcw).cumsum(axis=1), (4, 1, 1))
    influence[EVENT] += (lower_controls - value * total_controls - as_control) * ipcw
    later_steps = as_control.sum(axis=1, keepdims=True) - as_control.cumsum(axis=1)
    influence[COMPETING_EVENT] += later_steps * ipcw
    row_influence = influence.take(keys) * (data.sample.total_weight / pair_weight)
    variance = estimate_mean_and_variance(row_influence, data)[1].inflate().item()
    if 1e-9 < value < 1 - 1e-9:
        return compute_logit_interval(value, variance)
    event_count = np.array(grid[EVENT].sum())
    return Estimate(value, *compute_wilson_interval(np.array(value), event_count).tolist())


def _assign_time_steps(follow_up: FollowUp, counts: np.ndarray | None) -> np.ndarray:
    """Number the intervals that start at 0 and at event times. The event-free rows come last."""
    is_event = follow_up.status == EVENT
    times = follow_up.duration[is_event]
    blocks = assign_quantile_blocks(times, None if counts is None else counts[is_event], _GRID_SIZE)
    edges = np.append(-1.0, np.full(blocks.max() + 1, np.inf))
    np.minimum.at(edges, blocks + 1, times)
    steps = find_bin_indices(edges, follow_up.duration)
    return np.where(follow_up.status == EVENT_FREE, len(edges), steps)


def _compute_inverse_censoring_probabilities(
    grid: np.ndarray, at_risk: np.ndarray, cell_bands: np.ndarray
) -> np.ndarray:
    """Invert each band's Kaplan-Meier probability of no censoring before each step."""
    starts = np.flatnonzero(np.diff(cell_bands, prepend=-1))
    censored, exposed = (
        np.add.reduceat(x, starts)
        for x in (grid[CENSORED], at_risk - grid[EVENT] - grid[COMPETING_EVENT])
    )
    probability = np.ones_like(exposed)
    probability[:, 1:] = (1 - censored / exposed.clip(1e-12)).clip(1e-12).cumprod(axis=1)[:, :-1]
    return np.asarray(np.where(probability > 1e-9, 1 / probability.clip(1e-9), 0)[cell_bands])
