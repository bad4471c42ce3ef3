"""Numpydoc descriptions of the parameters and attributes that many public names share."""

import re
import textwrap

_SHARED_DESCRIPTIONS = {
    "scale": """\
scale : {"auto", "probability", "percent", "logit", "logprob", "score"}, default "auto"
    The scale of the scores: probabilities in [0, 1] or in [0, 100], log odds or softmax inputs,
    natural logs of probabilities, or ranking scores such as credit points. "auto" infers the scale
    once, from all the scores, and raises an error if it is ambiguous.""",
    "explicit scale": """\
scale : str, optional
    Pass the value of ``scale_`` to accept a batch whose scores resemble another scale.""",
    "scale of p": """\
scale : {"probability", "percent", "logit", "logprob", "auto"}, default "probability"
    The scale of `p`.""",
    "pos_label, classes": """\
pos_label : label, optional
    The positive class of a single score column, if it cannot be inferred from names.
classes : sequence of labels, optional
    The class of each score column, in order, if it cannot be inferred from names. If neither
    `pos_label` nor `classes` is passed, an inferred mapping that the outcomes strongly contradict
    raises an error.""",
    "scores": """\
scores : array-like of shape (n,) or (n, k)
    One score per row, or one column per class. Named columns are matched by name.""",
    "scores, y": """\
scores : array-like of shape (n,) or (n, k), or Summary
    A model's scores on rows that it was not trained on: one per row, or one column per class.
    A `Summary` also contains the labels and the weights.
y : array-like of shape (n,) or (n, k), or TimeToEvent
    The outcomes: class labels, event proportions in [0, 1], or one-hot or soft labels.""",
    "y, p": """\
y : array-like of shape (n,) or (n, k), TimeToEvent or Summary
    The outcomes: class labels, event proportions in [0, 1], or one-hot or soft labels. A `Summary`
    also contains the probabilities and the weights.
p : array-like of shape (n,) or (n, k)
    The predicted probability of the positive class, or one column per class.""",
    "sample_weight": """\
sample_weight : array-like of shape (n,), optional
    Importance weights. Results are invariant to multiplying all weights by a constant.""",
    "counts": """\
counts : array-like of shape (n,), optional
    Frequency weights: the number of observations in each row, equivalent to repeating the row.""",
    "groups": """\
groups : array-like of shape (n,) or (n, c), optional
    The segment of each row. `PerGroup` requires it, and other calibrators raise an error.""",
    "dependent groups": """\
groups : array-like of shape (n,), optional
    Cluster identifiers of dependent rows, such as a customer or a study centre.""",
    "features": """\
features : data frame or dict of columns, optional
    Covariates, matched by column name. `Multicalibration` requires them, and other calibrators
    raise an error.""",
    "period": """\
period : {"hour", "day", "week", "month", "quarter", "year"}, optional
    The calendar unit by which dates are grouped into periods. Weeks start on Monday. By default,
    each distinct time is a period.""",
    "fitted": """\
classes_ : ndarray of shape (k,)
    The class of each column of `predict_proba`, sorted as in scikit-learn.
score_classes_ : ndarray of shape (k,)
    The class of each column of the scores and of `transform`, and the order of every other
    attribute with one value per class. For one score per row, it is [negative, positive].
prior_ : ndarray of shape (k,)
    The proportion of each of ``score_classes_`` in the calibration data.
scale_ : str
    The scale of the scores, as passed or inferred.""",
    "kind": """\
kind : {"top-label", "classwise"}, optional
    Evaluate the confidence in the predicted class, or each class one-vs-rest (Kull et al., 2019,
    arXiv:1910.12656). The default is the positive class for binary data, and the top label for
    multiclass data.""",
    "bins": """\
n_bins : int, default 10
    The number of bins. Each is [low, high), except that the last is closed. Ties can reduce the
    number.
strategy : {"uniform", "quantile"}, default "uniform"
    Equal-width bins, or equal-frequency bins.""",
    "ax": """\
ax : matplotlib.axes.Axes, optional
    The Axes to draw on. By default, a new figure is created.""",
    "label, color": """\
label, color : str, optional
    The model's legend label and its colour. Another call with the same Axes adds a model.""",
    "report options": """\
title, notes : str, optional
    The report's heading, and plain text below it, such as the model's name and the data source.
include : sequence, optional
    Additional results for the same rows, such as those of `backtest` and `decision_curve`.""",
    "logit": """\
logit : bool, optional
    Use a logit scale for probabilities. The default is True if either outcome has under 10% of the
    rows, or if most probabilities are within 0.05 of 0 or 1.""",
    "model": """\
model : torch.nn.Module, optional
    A module that returns a tensor of logits, a tuple that starts with one, or an object with a
    ``logits`` attribute. By default, the inputs are the logits.""",
    "eps, device": """\
eps : float, optional
    Clip probabilities to [eps, 1 − eps]. The default is 1e-6 for methods that can output 0 or 1.
device : torch.device or str, optional
    The device to which the scaler and its model are moved.""",
    "scaler options": """\
**options
    The other keyword arguments of `Scaler`.""",
}


def fill_docstring[T](target: T) -> T:
    """Replace each line such as ``{scale}`` in the docstring of `target` with its description."""
    target.__doc__ = target.__doc__ and re.sub(
        r"(?m)^(?P<indent> *)\{(?P<key>[\w, ]+)\}$",
        lambda match: textwrap.indent(_SHARED_DESCRIPTIONS[match["key"]], match["indent"]),
        target.__doc__,
    )
    return target
