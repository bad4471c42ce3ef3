"""Tests of ONNX opset selection, and of appending a calibrator to a model with `after=`."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from export_data import make_export_case, make_segment_data, parametrize_map_kinds
from numpy.testing import assert_allclose
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC, LinearSVC
from support import import_onnxruntime, make_binary_data, make_multiclass_data, parametrize_tasks
from torch import nn

import calibrant as cb
from calibrant.exceptions import ExportError, InvalidParameterError

onnxruntime = import_onnxruntime()
# skl2onnx reads these attributes of every SVC.
pytestmark = pytest.mark.filterwarnings("ignore:Attribute `prob[AB]_`:FutureWarning")


def run_onnx(model, **inputs):
    onnx.checker.check_model(model, full_check=True)
    (p,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    return p


def get_opset(model):
    return next(entry.version for entry in model.opset_import if entry.domain == "")


@parametrize_map_kinds
@parametrize_tasks
def test_to_onnx_matches_transform_at_each_opset(make_calibrator, make_data):
    cal, x = make_export_case(make_calibrator, "logit", make_data)
    for opset in (17, 18, 20, 28):
        model = cal.to_onnx(opset=opset)
        assert get_opset(model) == opset
        assert_allclose(run_onnx(model, scores=x), cal.transform(x), rtol=0, atol=1e-9)


def test_opset_17_model_has_ir_version_8_and_metadata():
    p, y, groups = make_segment_data()
    cal = cb.PerGroup(cb.PlattScaling(pos_label="é")).fit(p, np.where(y, "é", "b"), groups=groups)
    model = cal.to_onnx(opset=17)
    assert (model.ir_version, [entry.version for entry in model.opset_import]) == (8, [17, 2])
    assert "If" not in {node.op_type for node in model.graph.node}
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["calibrant.classes"]) == ["b", "é"]
    assert metadata["calibrant.scale"] == "probability"
    with pytest.raises(InvalidParameterError, match="opset=16"):
        cal.to_onnx(opset=16)


def test_to_onnx_rejects_opset_unsupported_by_onnxruntime():
    cal = cb.PlattScaling().fit(*make_binary_data())
    with pytest.raises(InvalidParameterError, match=r"opset=29.* from 17 to 28"):
        cal.to_onnx(opset=29)
    model = cal.to_onnx()
    model.ClearField("metadata_props")
    model.opset_import[0].version = 29
    with pytest.raises(ExportError, match=r"has opset 29.*opset 28 or lower"):
        cal.to_onnx(after=model)


def test_multicalibration_exports_at_opset_17():
    p, y, groups = make_segment_data()
    features = pd.DataFrame({"region": groups.astype(str), "size": np.round(9 * p)})
    cal = cb.Multicalibration().fit(p, y, features=features)
    assert cal.map_.correction.trees
    inputs = {name: features[name].to_numpy() for name in cal.features_}
    actual = run_onnx(cal.to_onnx(opset=17), scores=p, **inputs)
    assert_allclose(actual, cal.transform(p, features=features), rtol=0, atol=1e-9)


def make_classification_data(k):
    X, y = make_classification(300, 6, n_informative=4, n_classes=k, flip_y=0.2, random_state=0)
    return X.astype(np.float32), np.array(["fraud", "ok", "other"])[y]


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LogisticRegression(), {}),
        (LogisticRegression(), {"target_opset": 13, "options": {"zipmap": False}}),
        (RandomForestClassifier(5, max_depth=3, random_state=0), {"target_opset": 15}),
        (GaussianNB(), {"options": {"zipmap": False}}),
        (LinearSVC(), {}),
        (SVC(), {}),
        (SGDClassifier(alpha=0.1, random_state=0), {}),
    ],
    ids=str,
)
def test_to_onnx_after_sklearn_classifier_matches_predict_proba(model, options, k):
    X, y = make_classification_data(k)
    cal = cb.CalibratedClassifier(model, cb.PlattScaling(), cv=2).fit(X, y)
    base_model = to_onnx(cal.estimator_, X[:1], **options)
    original_bytes = base_model.SerializeToString()
    p = run_onnx(cal.calibrator_.to_onnx(after=base_model), X=X)
    assert_allclose(p, cal.predict_proba(X)[:, -p.shape[1] :], atol=1e-5)
    assert base_model.SerializeToString() == original_bytes


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("estimator_class", [LogisticRegression, GaussianNB])
def test_output_columns_follow_score_classes(estimator_class, zipmap):
    X, y = make_classification_data(2)
    model = estimator_class().fit(X, y)
    fraud_probability = model.predict_proba(X)[:, 0]
    cal = cb.PlattScaling(pos_label="fraud").fit(fraud_probability, y)
    combined_model = cal.to_onnx(after=to_onnx(model, X[:1], options={"zipmap": zipmap}))
    assert cal.score_classes_.tolist() == ["ok", "fraud"]
    p = cal.transform(fraud_probability)
    assert_allclose(run_onnx(combined_model, X=X), np.column_stack([1 - p, p]), atol=1e-5)


def test_groups_input_is_prefixed_on_name_collision():
    X, y = make_classification_data(2)
    frame = pd.DataFrame({"scores": X[:, 0], "groups": np.where(X[:, 1] > 0, "x", "y")})
    transformer = make_column_transformer(
        (OneHotEncoder(), ["groups"]), ("passthrough", ["scores"])
    )
    model = make_pipeline(transformer, SVC()).fit(frame, y)
    margin, groups = model.decision_function(frame), frame["groups"].to_numpy(object)
    cal = cb.PerGroup(cb.PlattScaling(pos_label="ok")).fit(margin, y, groups=groups)
    inputs = {"scores": X[:, :1], "groups": groups[:, None], "calibrator/groups": groups}
    p = run_onnx(cal.to_onnx(after=to_onnx(model, frame[:1])), **inputs)
    assert_allclose(p[:, 0], cal.transform(margin, groups=groups), atol=1e-5)


def make_network_case(k, *final_layers):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, k)), 9 * torch.randn(300, 5)
    z = model(x).detach()
    y = z.softmax(1).multinomial(1)[:, 0] if k > 1 else z[:, 0].sigmoid().bernoulli()
    return nn.Sequential(model, *final_layers).eval(), x, z.numpy(), y.numpy()


def export_torch_model(model, x, path):
    export_options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    with pytest.deprecated_call():  # only this exporter writes an opset as low as 14
        torch.onnx.export(model, (x[:3],), path, dynamo=False, opset_version=14, **export_options)
    return path


@pytest.mark.parametrize(("k", "final_layers"), [(1, ()), (1, [nn.Flatten(0)]), (2, ()), (4, ())])
def test_to_onnx_after_torch_model_matches_transform(k, final_layers, tmp_path):
    model, x, z, y = make_network_case(k, *final_layers)
    cal, path = (
        cb.AutoCalibration().fit(z, y),
        export_torch_model(model, x, tmp_path / "model.onnx"),
    )
    expected = cal.transform(model(x).detach().numpy())
    for after, opset in ((path, None), (path.read_bytes(), 19)):
        combined_model = cal.to_onnx(after=after, opset=opset)
        assert get_opset(combined_model) == (opset or 17)
        assert_allclose(run_onnx(combined_model, x=x.numpy()), expected, atol=1e-5, strict=True)


@pytest.mark.slow
def test_to_onnx_after_dynamo_export_works_in_api_and_cli(tmp_path):
    model, x, z, y = make_network_case(4)
    program = torch.onnx.export(model, (x[:3],), input_names=["x"], dynamic_shapes=({0: "n"},))
    cal = cb.AutoCalibration().fit(z, y)
    assert_allclose(run_onnx(cal.to_onnx(after=program), x=x.numpy()), cal.transform(z), atol=1e-5)

    program.save(tmp_path / "model.onnx", external_data=True)
    cal.save(tmp_path / "cal.json")
    command = "-m calibrant export cal.json --to onnx --after model.onnx --opset 21 -o out.onnx"
    subprocess.run([sys.executable, *command.split()], cwd=tmp_path, check=True)
    combined_model = onnx.load(tmp_path / "out.onnx", load_external_data=False)
    assert_allclose(run_onnx(combined_model, x=x.numpy()), cal.transform(z), atol=1e-5)


def test_to_onnx_rejects_incompatible_after_model(tmp_path):
    model, x, z, y = make_network_case(4)
    logit_model_path = export_torch_model(model, x, tmp_path / "logits.onnx")
    softmax_model_path = export_torch_model(
        nn.Sequential(model, nn.Softmax(1)), x, tmp_path / "softmax.onnx"
    )
    logit_calibrator, probability_calibrator = (
        cb.AutoCalibration().fit(z, y),
        cb.AutoCalibration().fit(*make_multiclass_data()),
    )
    X, labels = make_classification_data(2)
    forest = RandomForestClassifier(3, random_state=0).fit(X, labels)
    svm = LinearSVC().fit(X, labels)
    fraud_calibrator = cb.PlattScaling(pos_label="fraud").fit(-svm.decision_function(X), labels)
    for cal, after, error_class, message in [
        (logit_calibrator, softmax_model_path, ExportError, "the model outputs probabilities"),
        (fraud_calibrator, to_onnx(forest, X[:1]), ExportError, "the model outputs probabilities"),
        (fraud_calibrator, to_onnx(svm, X[:1]), ExportError, "pos_label='ok'"),
        (probability_calibrator, logit_model_path, ExportError, "fitted to probabilities"),
        (fraud_calibrator, logit_model_path, ExportError, "scores of shape"),
        (
            probability_calibrator,
            logit_calibrator.to_onnx(after=logit_model_path),
            InvalidParameterError,
            "already calibrated",
        ),
        (logit_calibrator, model, InvalidParameterError, "convert it"),
        (logit_calibrator, b"", InvalidParameterError, "not an ONNX model"),
        (logit_calibrator, b"not a model", InvalidParameterError, "not an ONNX model"),
    ]:
        with pytest.raises(error_class, match=message):
            cal.to_onnx(after=after)


@pytest.mark.parametrize("tree_count", [10, 50])
def test_after_accepts_forest_that_rounds_below_zero(tree_count):
    X, y = make_classification(1000, class_sep=2, random_state=0)
    X = X.astype(np.float32)
    forest = RandomForestClassifier(tree_count, random_state=0).fit(X[:500], y[:500])
    model = to_onnx(forest, X[:1], options={"zipmap": False})
    cal = cb.PlattScaling().fit(forest.predict_proba(X[500:]), y[500:])
    joined_model, min_score = cal.to_onnx(after=model), 0
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for batch in (X[:40], X):  # the order of summation depends on the batch size
        scores = session.run(None, {"X": batch})[1]
        assert_allclose(run_onnx(joined_model, X=batch), cal.transform(scores), atol=1e-6)
        min_score = min(min_score, scores.min())
    assert min_score < 0
