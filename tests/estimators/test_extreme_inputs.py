"""Tests that extreme inputs give valid probabilities or a known error, without NumPy warnings."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import parametrize_methods

import calibrant as cb
from calibrant.exceptions import CalibrantError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:scores is uninformative or negatively associated"),
]


@st.composite
def generate_problems(draw):
    bit_width = draw(st.sampled_from([16, 32, 64]))
    scale = draw(st.sampled_from(["probability", "logit", "score"]))
    n, k = draw(st.integers(2, 12)), draw(st.sampled_from([1, 1, 2, 3]))
    score_strategy = st.floats(0, 1, width=bit_width)
    if scale != "probability":
        score_strategy = st.floats(width=bit_width, allow_nan=False) | st.floats(
            -8, 8, width=bit_width
        )
    scores, test_scores = (
        draw(arrays(f"float{bit_width}", (n, k), elements=score_strategy)) for _ in range(2)
    )
    y = draw(arrays(int, n, elements=st.integers(0, max(k, 2) - 1)))
    y[:2] = 0, 1
    weights = draw(st.none() | arrays(float, n, elements=st.floats(0, 1e300) | st.floats(0.5, 2)))
    counts = draw(st.none() | arrays(int, n, elements=st.sampled_from([1, 2, 10**9])))
    return scale, scores, y, weights, counts, test_scores


EXPECTED_ERROR_PATTERN = (
    "classes=|only one class|zero in every row|too large|replace it with a finite value"
    "|every logit|needs probab|[;,] pass (pos_label|scale)=|far from the scores seen in fit"
)


@parametrize_methods
@settings(max_examples=100, phases=[Phase.generate])
@given(generate_problems())
def test_extreme_inputs_give_valid_probabilities_or_known_error(make_calibrator, problem):
    scale, scores, y, weights, counts, test_scores = problem
    try:
        cal = make_calibrator(scale=scale).fit(scores, y, weights, counts=counts)
        batch = np.concatenate([scores, test_scores])
        p = cal.predict_proba(batch)
    except CalibrantError as error:
        with pytest.raises(CalibrantError, match=EXPECTED_ERROR_PATTERN):
            raise error
        return
    assert ((p >= 0) & (p <= 1)).all()
    np.testing.assert_allclose(p.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(cb.load(cal.to_bytes()).predict_proba(batch), p)
