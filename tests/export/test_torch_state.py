"""Tests of `load_state_dict` on the module that `to_torch` returns."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import make_binary_data, parametrize_methods, parametrize_tasks

import calibrant as cb


@parametrize_tasks
@parametrize_methods
def test_load_state_dict_is_atomic(make_calibrator, make_data):
    p, _ = make_data()
    target_calibrator, source_calibrator = (
        make_calibrator().fit(*make_data()),
        make_calibrator().fit(*make_data(seed=1)),
    )
    model = torch.nn.Sequential(target_calibrator.to_torch())
    try:
        model.load_state_dict(torch.nn.Sequential(source_calibrator.to_torch()).state_dict())
        expected_calibrator = source_calibrator
    except RuntimeError:
        expected_calibrator = target_calibrator
    assert_allclose(model(torch.tensor(p)), expected_calibrator.transform(p), atol=1e-9)


def test_load_state_dict_accepts_compatible_calibrator():
    p, y = make_binary_data()
    module, source_calibrator = (
        cb.PlattScaling().fit(p, y).to_torch(),
        cb.PlattScaling().fit(p**2, y),
    )
    module.half().load_state_dict(source_calibrator.to_torch().state_dict())
    assert_allclose(module(torch.tensor(p)), source_calibrator.transform(p), atol=1e-9)


@pytest.mark.parametrize("strict", [True, False])
def test_load_state_dict_rejects_different_scale_settings_or_segments(strict):
    p, y = make_binary_data()
    groups = np.arange(len(p)) % 2
    calibrator_pairs = [
        [cb.PlattScaling(scale=scale).fit(p, y) for scale in ("probability", "logit")],
        [cb.IsotonicCalibration(out_of_bounds).fit(p, y) for out_of_bounds in ("clip", "nan")],
        [cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=groups + offset) for offset in (0, 1)],
    ]
    for target_calibrator, source_calibrator in calibrator_pairs:
        with pytest.raises(RuntimeError, match=r"calibrant\.load"):
            target_calibrator.to_torch().load_state_dict(
                source_calibrator.to_torch().state_dict(), strict=strict
            )


def test_state_dict_without_form_key_loads_only_into_same_fit():
    cal = cb.PlattScaling().fit(*make_binary_data())
    state = cal.to_torch().state_dict()
    del state["form"]
    assert cal.to_torch().load_state_dict(state) == ([], [])
    with pytest.raises(RuntimeError, match="different method"):
        cb.PlattScaling().fit(*make_binary_data(seed=1)).to_torch().load_state_dict(state)
