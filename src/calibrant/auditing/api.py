"""The public `audit` function."""

from calibrant.auditing.result import Audit
from calibrant.auditing.search import compute_audit
from calibrant.formatting.docstrings import fill_docstring
from calibrant.stats.tolerance import DEFAULT_TOLERANCE
from calibrant.validation.containers import ArrayLike
from calibrant.validation.features import FeaturesLike
from calibrant.validation.options import Label, ScaleOption
from calibrant.validation.validators import validate_evaluation_input


@fill_docstring
def audit(
    y: ArrayLike,
    p: ArrayLike,
    features: FeaturesLike,
    sample_weight: ArrayLike | None = None,
    *,
    counts: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    pos_label: Label = None,
    classes: ArrayLike | None = None,
    scale: ScaleOption = "probability",
) -> Audit:
    """Find segments, defined by feature values, in which probabilities are miscalibrated.

    A beam search proposes rules on up to three features, such as "age < 25 and country is FR". Each
    gets a likelihood ratio test of a shift in log odds. P-values and intervals have a weighted
    Bonferroni correction over all possible rules. With more than two classes, the top-label
    probability is evaluated.

    Parameters
    ----------
    y : array-like of shape (n,) or (n, k), or TimeToEvent
        The outcomes: labels, event rates in [0, 1], or one-hot or soft label rows.
    p : array-like of shape (n,) or (n, k)
        The positive class's probability, or a column for each class.
    features : data frame or dict of columns
        Text, categorical, numeric, boolean or date columns, which may have missing values.
        Identifier and constant columns are skipped, and the verdict names them.
    {sample_weight}
    {counts}
    {dependent groups}
    tolerance : float, default 0.1
        The largest acceptable relative error in the odds.
    {pos_label, classes}
    {scale of p}

    Returns
    -------
    Audit

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> age, country = rng.integers(18, 70, 20_000), rng.choice(["DE", "FR", "UK"], 20_000)
    >>> y = rng.random(20_000) < np.where((age < 25) & (country == "FR"), 0.3, 0.1)
    >>> audit(y, np.full(20_000, 0.1), {"age": age, "country": country}).segments[0].rule
    'age < 25 and country is FR'
    """
    sample = validate_evaluation_input(y, p, sample_weight, counts, pos_label, classes, scale)
    return compute_audit(sample.with_groups(groups).with_features(features), tolerance)
