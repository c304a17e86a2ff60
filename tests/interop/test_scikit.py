"""scikit-learn's perceptrons, directly and through skl2onnx."""

import numpy as np
import pytest

import kestrel as ks

pytest.importorskip("sklearn")

from sklearn import preprocessing
from sklearn.exceptions import NotFittedError
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(3, 2, (60, 4)).astype(np.float32)
TARGETS = {
    "binary": np.where(X[:, 0] > 3, "yes", "no"),
    "binary integers": np.where(X[:, 0] > 3, 7, -1),
    "classes": X[:, :3].argmax(1) * 10 + 5,
    "string classes": np.array(["ant", "bee", "cicada"])[X[:, :3].argmax(1)],
    "multi-label": X[:, :3] > 3,
    "regression": X[:, 0] / 2,
}


def fitted(y, *scalers, **options):
    kind = MLPRegressor if y.dtype.kind == "f" else MLPClassifier
    mlp = kind(hidden_layer_sizes=(8, 5), max_iter=10, learning_rate_init=0.01, random_state=0, **options)
    return (make_pipeline(*scalers, mlp) if scalers else mlp).fit(X, y)


def assert_same(estimator):
    x = X * 2 - 4  # partly outside the range that the scalers saw
    expected = getattr(estimator, "predict_proba", estimator.predict)(x).reshape(len(x), -1)
    net = ks.from_sklearn(estimator)
    np.testing.assert_allclose(net.predict(x), expected, atol=1e-5, rtol=1e-5)
    assert [w.shape[-1] for w in net.get_weights()[:4]] == [8, 8, 5, 5]
    return net


@pytest.mark.parametrize("y", [*TARGETS.values(), X[:, :2]], ids=[*TARGETS, "two targets"])
def test_predictions_and_classes_are_the_estimators(y):
    estimator = fitted(y)
    np.testing.assert_array_equal(assert_same(estimator).classes, getattr(estimator, "classes_", None))


@pytest.mark.parametrize("activation", ["identity", "logistic", "tanh"])
def test_each_activation(activation):
    assert_same(fitted(TARGETS["classes"], activation=activation))


@pytest.mark.parametrize(
    "scaler",
    [
        preprocessing.StandardScaler(),
        preprocessing.StandardScaler(with_mean=False),
        preprocessing.StandardScaler(with_std=False),
        preprocessing.MinMaxScaler((-1, 2), clip=True),
        preprocessing.MaxAbsScaler(),
        preprocessing.RobustScaler(with_centering=False),
        make_pipeline(preprocessing.RobustScaler(), "passthrough", preprocessing.MinMaxScaler()),
    ],
    ids=repr,
)
def test_each_scaler(scaler):
    assert_same(fitted(TARGETS["classes"], scaler))


def test_other_steps_and_unfitted_estimators_are_refused():
    with pytest.raises(TypeError, match="got PolynomialFeatures"):
        ks.from_sklearn(fitted(TARGETS["classes"], preprocessing.PolynomialFeatures()))
    with pytest.raises(NotFittedError):
        ks.from_sklearn(MLPClassifier())


def test_a_classifier_of_one_class_is_refused():
    with pytest.raises(ValueError, match="fitted on one class, 'yes'"):
        ks.from_sklearn(fitted(np.full(len(X), "yes")))


@pytest.fixture
def exported(tmp_path):
    def export(y, **options):
        model = pytest.importorskip("skl2onnx").to_onnx(fitted(y, preprocessing.StandardScaler()), X, **options)
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "model.onnx"

    return export


@pytest.mark.parametrize("y", TARGETS.values(), ids=TARGETS)
def test_skl2onnx_file_matches_onnx_runtime_and_survives_saving_and_export(y, exported, agrees, tmp_path):
    path = exported(y)
    ks.load(path).save(tmp_path / "model.safetensors")
    net = ks.load(tmp_path / "model.safetensors")
    agrees(net, path, (40, 4))
    ks.export_onnx(net, tmp_path / "again.onnx")
    pytest.importorskip("onnx").checker.check_model(tmp_path / "again.onnx", full_check=True)
    agrees(net, tmp_path / "again.onnx", (40, 4))
    again = ks.load(tmp_path / "again.onnx")
    agrees(again, path, (40, 4))
    np.testing.assert_array_equal(again.classes, net.classes)


def test_skl2onnx_file_without_zipmap(exported, agrees):
    path = exported(TARGETS["string classes"], options={"zipmap": False})
    agrees(ks.load(path), path, (40, 4))


@pytest.mark.parametrize("name", ["binary", "classes"])
@pytest.mark.parametrize("through_onnx", [False, True])
def test_classifier_fine_tunes_on_its_own_labels(name, through_onnx, exported):
    y = TARGETS[name]
    net = ks.load(exported(y)) if through_onnx else ks.from_sklearn(fitted(y, preprocessing.StandardScaler()))
    net.fit(X, y, epochs=100, optimizer=ks.Adam(0.02), progress=False)
    labels = net.predict(X)[0] if through_onnx else net.classes[net.predict(X).argmax(1)]
    assert (labels == y).mean() > 0.95
