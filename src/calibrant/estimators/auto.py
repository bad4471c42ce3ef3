"""The default calibrator."""

from dataclasses import dataclass

from calibrant.estimators.base import Calibrator
from calibrant.formatting.docstrings import fill_docstring
from calibrant.methods.auto import AutoMethod


@fill_docstring
@dataclass(eq=False, repr=False)
class AutoCalibration(Calibrator, method_class=AutoMethod):
    """The recommended default calibrator. It has no hyperparameters to tune.

    For two classes, it fits one strictly monotone curve by Bayesian model averaging, which
    preserves the ranking and the AUC. For more classes, it fits a temperature, terms shared by all
    classes, and per-class terms, with empirical Bayes shrinkage. See docs/default.md.

    Parameters
    ----------
    keep_top_class : bool, default False
        If True, preserve the predicted class of each row. A binary curve then passes through 0.5.
        ``scale="score"`` raises an error, since such scores do not predict a class.
    {scale}
    {pos_label, classes}

    Attributes
    ----------
    description_ : str
        A one-sentence description of the fitted map, including any shift by `with_prior`.
    {fitted}

    Examples
    --------
    >>> y = [0, 0, 0, 1] * 100 + [0, 1, 1, 1] * 100
    >>> cal = AutoCalibration().fit([0.1] * 400 + [0.9] * 400, y)
    >>> cal.transform([0.1, 0.9]).round(2)
    array([0.25, 0.75])
    """

    keep_top_class: bool = False

    @property
    def description_(self) -> str:
        """A one-sentence description of the fitted map."""
        return self.fitted_.description or ""
