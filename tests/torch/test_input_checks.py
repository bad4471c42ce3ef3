"""The scalers and the metric on probabilities, invalid labels and mismatched shapes."""

import json

import pytest
import torch
from torch.nn.functional import interpolate, one_hot

import calibrant as cb
import calibrant.torch as ct
from calibrant.exceptions import InvalidInputError, ScaleMismatchError

SCALER_CLASSES = [
    getattr(ct, name) for name in ct.__all__ if name.endswith("Scaler") and name != "Scaler"
]
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def make_maps(class_count, size=20):
    """Return calibrated logits of shape (2, k, size, size), and labels without the class axis."""
    generator = torch.Generator().manual_seed(0)
    z = 2 * torch.randn(2, class_count, size, size, generator=generator)
    if class_count == 1:
        return z, z[:, 0].sigmoid().bernoulli(generator=generator).long()
    gumbel_noise = -torch.empty_like(z).exponential_(generator=generator).log()
    return z, (z + gumbel_noise).argmax(dim=1)


def to_probabilities(z):
    return z.sigmoid() if z.shape[1] == 1 else z.softmax(dim=1)


def compute_ece(z, y, **options):
    metric = ct.CalibrationError(**options)
    for batch in zip(z.chunk(2), y.chunk(2), strict=True):
        metric.update(*batch)
    return metric.compute().item()


def fit_scaler(z, y, **options):
    return ct.TemperatureScaler(**options).fit(z, y).temperature[0].mean().item()


CONSUMERS = pytest.mark.parametrize("consume", [compute_ece, fit_scaler])


@CONSUMERS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("class_count", [1, 2, 5])
def test_probability_maps_require_explicit_scale(consume, class_count, dtype):
    z, y = make_maps(class_count)
    p = to_probabilities(z).to(dtype)
    with pytest.raises(ScaleMismatchError, match="pass scale='probability'"):
        consume(p, y)
    tolerance = 1e-5 if dtype.itemsize > 2 else 0.03
    assert consume(p, y, scale="probability") == pytest.approx(consume(z, y), abs=tolerance)
    assert consume(p, y, scale="logit") != pytest.approx(consume(z, y), abs=0.05)
    with pytest.raises(ScaleMismatchError, match="pass scale='logit'"):
        consume(z, y, scale="probability")


def test_calibrated_sigmoid_map_has_no_error():
    p = torch.tensor([0.1, 0.9]).repeat_interleave(100).reshape(2, 1, 10, 10)
    y = torch.tensor([1] * 10 + [0] * 100 + [1] * 90).reshape(2, 1, 10, 10)
    with pytest.raises(ScaleMismatchError):
        compute_ece(p, y)
    assert compute_ece(p, y, scale="probability") == pytest.approx(0, abs=1e-6)


@CONSUMERS
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda z: (10 * z).sigmoid(), id="overconfident"),
        pytest.param(lambda z: (z / 10).sigmoid(), id="underconfident"),
        pytest.param(lambda z: (z - 6).sigmoid(), id="biased"),
        pytest.param(lambda z: z > 0, id="boolean"),
        pytest.param(lambda z: (z > 0).to(torch.uint8), id="integer"),
    ],
)
def test_miscalibrated_probabilities_are_not_read_as_logits(consume, convert):
    z, y = make_maps(1)
    with pytest.raises(ScaleMismatchError):
        consume(convert(z), y)


@pytest.mark.parametrize("scaler_class", SCALER_CLASSES)
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_every_scaler_calibrates_probabilities_like_its_calibrator(scaler_class, task):
    z, y = make_maps(3 if task == "multiclass" else 1)
    p, y = to_probabilities(z).movedim(1, -1).flatten(0, 2).double(), y.flatten()
    if task == "multilabel":
        p, y = p.reshape(-1, 4), y.reshape(-1, 4)
    with pytest.raises(ScaleMismatchError):
        scaler_class().fit(p, y)
    scaler, loaded = scaler_class(scale="probability").fit(p, y), scaler_class()
    loaded.load_state_dict(scaler.state_dict())
    output = loaded(p)
    actual = output.softmax(dim=1) if task == "multiclass" else output.sigmoid()
    torch.testing.assert_close(actual, scaler.calibrator_.transform(p), rtol=0, atol=1e-5)
    with pytest.raises(ScaleMismatchError):
        loaded(p - 1)


@pytest.mark.parametrize("class_count", [1, 2, 3])
def test_scaler_fitted_to_logits_rejects_probabilities(class_count):
    z, y = make_maps(class_count)
    scaler = ct.TemperatureScaler().fit(z, y)
    expected = scaler(z)
    with pytest.raises(ScaleMismatchError, match=r"set scaler\.scale='probability'"):
        scaler(to_probabilities(z))
    scaler.scale = "probability"
    torch.testing.assert_close(scaler(to_probabilities(z)), expected, rtol=0, atol=1e-3)


def test_fitted_scaler_accepts_slices_of_logits():
    z, y = (tensor.flatten() for tensor in make_maps(1, size=60))
    scaler = ct.TemperatureScaler().fit(z, y)
    is_inside = (z.sigmoid() >= 0.5) & (z.sigmoid() <= 0.7)
    for batch in (z[is_inside], *z[is_inside].split(100), *z.sort().values.split(100)):
        torch.testing.assert_close(scaler(batch), batch / scaler.temperature[0])


@CONSUMERS
def test_logits_in_unit_interval_are_accepted(consume):
    z, y = (tensor.flatten() for tensor in make_maps(1, size=40))
    is_inside = (z.sigmoid() >= 0.5) & (z.sigmoid() <= 0.7)
    order = is_inside.argsort(descending=True)
    for rows in (order, is_inside, order[:5]):  # in the first batches, in all, and in a small one
        assert consume(z[rows], y[rows]) == consume(z[rows], y[rows], scale="logit")
    assert compute_ece(torch.zeros(100), torch.arange(100) < 10) == pytest.approx(0.4)


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize("batch_size", [4, 800])
def test_metric_rejects_one_vs_rest_probabilities(class_count, batch_size):
    z, y = make_maps(class_count)
    p, y = z.movedim(1, -1).flatten(0, 2).sigmoid(), y.flatten()

    def accumulate_batches(x, labels, **options):
        metric = ct.CalibrationError(**options)
        for batch in zip(x.split(batch_size), labels.split(batch_size), strict=True):
            metric.update(*batch)
        return metric.compute().item()

    with pytest.raises(ScaleMismatchError, match="divide each row by its sum"):
        accumulate_batches(p, y)
    normalized = p / p.sum(dim=1, keepdim=True)
    expected = cb.metrics.expected_calibration_error(y.numpy(), normalized.numpy())
    actual = accumulate_batches(normalized, y, scale="probability")
    assert actual == pytest.approx(expected, abs=1e-5)
    # Unrelated labels, as for an untrained model, do not contradict logits.
    assert accumulate_batches(p, y.flip(0)) == pytest.approx(
        accumulate_batches(p, y.flip(0), scale="logit")
    )


def test_metric_infers_scale_from_all_batches():
    metric = ct.CalibrationError()
    metric.update(torch.linspace(0, 1, 50), torch.zeros(50))
    metric.update(torch.tensor([-1.0]), torch.zeros(1))
    metric.update(torch.linspace(0, 1, 50), torch.zeros(50))
    assert metric.compute() > 0.6


def test_scaler_trusts_scale_of_calibrator_and_loads_state_without_scale():
    z, y = make_maps(1)
    scaler = ct.Scaler(cb.TemperatureScaling(scale="logit")).fit(z.sigmoid(), y)
    state = json.dumps([None, 1]).encode() + b"\n" + scaler.calibrator_.to_bytes()
    loaded = ct.TemperatureScaler()
    loaded.load_state_dict({"_extra_state": torch.tensor(list(state), dtype=torch.uint8)})
    assert torch.equal(loaded(z), scaler(z))


@CONSUMERS
@pytest.mark.parametrize("class_count", [1, 2, 5])
@pytest.mark.parametrize(
    ("label", "dtype"),
    [(255, torch.uint8), (255, torch.float32), (-1, torch.int64), (7, torch.int64)],
)
def test_unlabeled_marker_error_names_ignore_index(consume, class_count, label, dtype):
    z, y = make_maps(class_count)
    expected = consume(z[:, :, 12:], y[:, 12:])
    y[:, :12] = label  # it is more frequent than any class
    with pytest.raises(InvalidInputError, match=f"contains {label}, .* pass ignore_index={label}$"):
        consume(z, y.to(dtype))
    assert consume(z, y.to(dtype), ignore_index=label) == pytest.approx(expected, abs=1e-6)


@CONSUMERS
def test_second_unlabeled_marker_error_keeps_ignore_index(consume):
    z, y = make_maps(3)
    y[:, 0], y[:, 1] = 255, -100
    with pytest.raises(InvalidInputError, match="give all unlabeled rows the label -100"):
        consume(z, y)
    expected = consume(z[:, :, 2:], y[:, 2:])
    assert consume(z, y.masked_fill(y == 255, -100)) == pytest.approx(expected, abs=1e-6)


@CONSUMERS
def test_one_based_labels_error_advises_subtraction(consume):
    z, y = make_maps(3)
    with pytest.raises(InvalidInputError, match="numbered from 1 to 3, subtract 1"):
        consume(z, y + 1)


@pytest.mark.parametrize("classes", [(-1, 1), (1, 2), (0, 255)])
def test_scaler_accepts_other_pairs_of_binary_labels(classes):
    z, y = make_maps(1)
    assert fit_scaler(z, torch.tensor(classes)[y]) == fit_scaler(z, y)


def test_multilabel_marker_error_names_ignore_index():
    z, y = (tensor.reshape(-1, 4) for tensor in make_maps(1))
    y[::3, 1] = 255
    with pytest.raises(InvalidInputError, match="pass ignore_index=255"):
        fit_scaler(z, y)
    assert fit_scaler(z, y, ignore_index=255) == fit_scaler(z, y.masked_fill(y == 255, -100))


@CONSUMERS
@pytest.mark.parametrize("options", [{}, {"class_axis": 1}])
@pytest.mark.parametrize("label_shape", [(2, 20, 20), (2, 1, 20, 20)])
@pytest.mark.parametrize("class_count", [1, 3])
def test_low_resolution_error_names_shapes(consume, class_count, label_shape, options):
    z, y = make_maps(class_count)
    z, y = z[..., ::4, ::4], y.reshape(label_shape)
    with pytest.raises(InvalidInputError) as caught:
        consume(z, y, **options)
    for part in (
        str(label_shape[1:])[1:],
        f"{class_count}, 5, 5)",
        "interpolate(logits, size=(20, 20), mode='bilinear')",
    ):
        assert part in str(caught.value)
    assert consume(interpolate(z, size=(20, 20), mode="bilinear"), y, **options) > 0


@pytest.mark.parametrize("shape", [(200, 4), (2, 20, 20), (2, 4, 10, 10)])
def test_metric_multilabel_error_names_class_axis(shape):
    z, y = make_maps(1)
    with pytest.raises(InvalidInputError, match="pass class_axis=None"):
        compute_ece(z.reshape(shape), y.reshape(shape))
    actual = compute_ece(z.reshape(shape), y.reshape(shape), class_axis=None)
    assert actual == pytest.approx(compute_ece(z, y))
    assert compute_ece(z, y, class_axis=None) == compute_ece(z[:, 0], y[:, None], class_axis=None)


def test_metric_one_hot_error_advises_argmax():
    z, y = make_maps(3)
    with pytest.raises(InvalidInputError, match="argmax over the class axis"):
        compute_ece(z, one_hot(y).movedim(-1, 1))


def test_binary_mask_error_advises_comparison():
    z, y = make_maps(1)
    mask = (255 * y).byte()
    with pytest.raises(InvalidInputError, match="positive class, pass labels == 255"):
        compute_ece(z, mask)
    assert compute_ece(z, mask == 255) == compute_ece(z, y)
