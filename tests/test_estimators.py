"""The estimators, against scikit-learn's own in float64."""

import importlib
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("sklearn")

from scipy import sparse
from sklearn import datasets, neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import kestrel as ks
from kestrel import estimators
from kestrel.estimators import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(120, 5))
WEIGHT = np.random.default_rng(1).integers(0, 5, len(X))
TASKS = {
    "binary": (MLPClassifier, {}, np.where(X[:, 0] > X[:, 1], "yes", "no")),
    "multiclass": (MLPClassifier, {}, X[:, :3].argmax(1) * 10 - 3),
    "multilabel": (MLPClassifier, {}, (X[:, :3] > 0).astype(int)),
    "regression": (MLPRegressor, {}, X[:, 0] * X[:, 1] + X[:, 2]),
    "multioutput": (MLPRegressor, {}, X[:, :3] + X[:, 2:] ** 2),
    "poisson": (MLPRegressor, {"loss": "poisson"}, np.floor(np.exp(X[:, :2]))),
}
every_task = pytest.mark.parametrize("task", TASKS)


def pair(task, **changes):
    """Kestrel's estimator, scikit-learn's, and the targets. Unshuffled, they take the same steps."""
    kind, fixed, y = TASKS[task]
    settings = {"hidden_layer_sizes": (7, 6), "activation": "tanh", "alpha": 0.5, "learning_rate_init": 0.01}
    settings |= {"shuffle": False, "max_iter": 8, "random_state": 0, **fixed, **changes}
    return kind(**settings), getattr(neural_network, kind.__name__)(**settings), y


def answers(model, x=X):
    return getattr(model, "predict_proba", model.predict)(x)


def assert_same_model(ours, theirs, tolerance=2e-4):
    for mine, expected in zip(ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True):
        assert_allclose(mine, expected, atol=tolerance)
    assert_allclose(answers(ours), answers(theirs), atol=5 * tolerance)
    assert_allclose(ours.loss_curve_, theirs.loss_curve_, rtol=2e-3)
    for name in ("n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_", "n_features_in_"):
        assert getattr(ours, name) == getattr(theirs, name), name


@estimator_checks.parametrize_with_checks([MLPClassifier(max_iter=100), MLPRegressor(max_iter=100)])
def test_scikit_learn_check(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # the array API check skips without it
    if check.func is estimator_checks.check_classifiers_multilabel_output_format_decision_function:
        assert not hasattr(estimator, "decision_function")  # as in scikit-learn's, so the check has nothing to call
    else:
        check(estimator)


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_column_names_are_checked(kind):
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind(max_iter=2))


def test_scikit_learn_has_no_parameter_that_is_unknown_here():
    known = """activation alpha batch_size beta_1 beta_2 early_stopping epsilon hidden_layer_sizes learning_rate
        learning_rate_init max_fun max_iter momentum n_iter_no_change nesterovs_momentum power_t random_state shuffle
        solver tol validation_fraction verbose warm_start"""
    assert set(MLPClassifier().get_params()) == set(known.split())
    assert set(MLPRegressor().get_params()) == {*known.split(), "loss"}


@every_task
@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_training_follows_scikit_learn(task, solver):
    ours, theirs, y = pair(task, solver=solver, batch_size=40)
    assert_same_model(ours.fit(X, y), theirs.fit(X, y))
    assert ours.predict(X).shape == theirs.predict(X).shape
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y), abs=1e-3)
    assert {name for name in vars(ours) if name[-1] == "_"} == {name for name in vars(theirs) if name[-1] == "_"}


@pytest.mark.parametrize(
    "changes",
    [
        {"activation": "relu", "hidden_layer_sizes": 9},
        {"activation": "logistic"},
        {"activation": "identity"},
        {"hidden_layer_sizes": ()},
        {"beta_1": 0.5, "beta_2": 0.9},
        {"beta_2": 0.0, "beta_1": 0.0, "epsilon": 0.1},
        {"solver": "sgd", "momentum": 0.0},
        {"solver": "sgd", "momentum": 0.7, "nesterovs_momentum": False},
        {"tol": 0.05, "n_iter_no_change": 3, "max_iter": 100},
        {"tol": 10.0, "n_iter_no_change": np.inf},
        {"learning_rate": "invscaling"},
        {"solver": "sgd", "learning_rate": "adaptive", "momentum": 0.0, "tol": 0.1, "max_iter": 200},
    ],
    ids=str,
)
def test_parameters_mean_what_they_do_in_scikit_learn(changes):
    ours, theirs, y = pair("multioutput", **changes)
    assert_same_model(ours.fit(X, y), theirs.fit(X, y))
    assert ours.best_loss_ == pytest.approx(theirs.best_loss_, rel=1e-4)


@every_task
def test_sample_weights_follow_scikit_learn_and_count_as_repeats(task):
    ours, theirs, y = pair(task, solver="sgd")
    assert_same_model(ours.fit(X, y, WEIGHT), theirs.fit(X, y, WEIGHT))
    repeated = pair(task, solver="sgd", batch_size=WEIGHT.sum())[0].fit(X.repeat(WEIGHT, 0), y.repeat(WEIGHT, 0))
    assert_allclose(answers(repeated), answers(ours), atol=1e-5)
    assert_allclose(answers(ours.fit(sparse.csr_array(X), y, WEIGHT)), answers(repeated), atol=1e-5)


@every_task
def test_early_stopping_keeps_the_weights_that_scikit_learn_keeps(task):
    ours, theirs, y = pair(task, early_stopping=True, validation_fraction=0.25, n_iter_no_change=3, tol=0.01)
    for model in ours, theirs:
        model.set_params(max_iter=60).fit(X, y, WEIGHT + 1)
    assert_same_model(ours, theirs)
    assert_allclose(ours.validation_scores_, theirs.validation_scores_, atol=1e-4)
    assert (ours.best_validation_score_, ours.best_loss_) == (max(ours.validation_scores_), None)


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_partial_fit_keeps_its_moments_through_pickling_and_batches_of_any_size(task, solver):
    ours, theirs, y = pair(task, solver=solver)
    classes = {"classes": np.unique(y) if y.ndim == 1 else range(3)} if task != "regression" else {}
    for rows in np.split(np.arange(len(X)), [1, 41, 81, 90]):
        ours = pickle.loads(pickle.dumps(ours.partial_fit(X[rows], y[rows], **classes)))
        theirs.partial_fit(X[rows], y[rows], **classes)
    assert_same_model(ours, theirs)


def test_warm_start_and_partial_fit_continue_and_a_plain_fit_starts_again():
    ours, theirs, y = pair("multiclass", warm_start=True)
    for model in ours, theirs:
        model.fit(X, y).set_params(alpha=0.1).fit(X, y).partial_fit(X, y)
    assert_same_model(ours, theirs)
    assert_same_model(ours.set_params(warm_start=False).fit(X, y), theirs.set_params(warm_start=False).fit(X, y))


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "poisson"])
def test_lbfgs_reaches_the_minimum_of_a_convex_problem(task, monkeypatch):
    ours, theirs, y = pair(task, solver="lbfgs", hidden_layer_sizes=(), max_iter=200)
    assert ours.fit(X, y, WEIGHT).loss_ == pytest.approx(theirs.fit(X, y, WEIGHT).loss_, rel=1e-4)
    assert_allclose(answers(ours), answers(theirs), rtol=5e-3, atol=5e-3)
    monkeypatch.setattr(estimators.rows, "BLOCK_VALUES", 250)
    assert ours.fit(sparse.csr_array(X), y, WEIGHT).loss_ == pytest.approx(theirs.loss_, rel=1e-4)
    assert not hasattr(ours, "partial_fit")


def test_predictions_and_training_follow_edited_weights():
    ours, theirs, y = pair("regression")
    for model in ours, theirs:
        model.fit(X, y).predict(X)
        model.coefs_[0][2] = 0
        model.intercepts_ = [bias + 0.5 for bias in model.intercepts_]
    assert_same_model(ours, theirs)
    assert_same_model(ours.partial_fit(X, y), theirs.partial_fit(X, y))


def test_to_network_gives_an_independent_copy():
    model, _, y = pair("multiclass")
    before, network = answers(model.fit(X, y)), model.to_network()
    assert_array_equal(network.predict(X), before)
    network.set_weights([0 * array for array in network.get_weights()])
    assert_array_equal(answers(model), before)


def test_weights_can_be_assigned_without_a_fit():
    ours, theirs, y = pair("binary")
    vars(ours).update({name: value for name, value in vars(theirs.fit(X, y)).items() if name[-1] == "_"})
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert_allclose(ours.predict_log_proba(X), theirs.predict_log_proba(X), atol=1e-5)
    assert ours.partial_fit(X, y).loss_ < theirs.loss_curve_[0]


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_matrix])
def test_a_seed_fixes_the_shuffle(form):
    y = TASKS["regression"][2]
    first, again, ordered = (
        pair("regression", shuffle=shuffle, batch_size=16)[0].fit(form(X), y) for shuffle in (True, True, False)
    )
    assert first.loss_curve_ == again.loss_curve_ != ordered.loss_curve_


def test_a_sparse_matrix_is_never_dense_all_at_once():
    x, y = sparse.eye_array(6000, format="csr"), np.arange(6000) % 2
    tracemalloc.start()
    try:
        labels = MLPClassifier(2, max_iter=1, random_state=0).fit(x, y).predict(x)
        assert tracemalloc.get_traced_memory()[1] < 6000 * 6000  # a quarter of the dense matrix
    finally:
        tracemalloc.stop()
    assert labels.shape == y.shape


def test_only_running_out_of_epochs_warns(recwarn, capsys):
    model, _, y = pair("binary", verbose=True)
    with pytest.warns(ConvergenceWarning, match=r"Maximum iterations \(8\)"):
        model.fit(X, y)
    assert capsys.readouterr().out.splitlines()[-1] == f"Iteration 8, loss = {model.loss_:.8f}"
    model.set_params(tol=1.0, n_iter_no_change=2).fit(X, y).partial_fit(X, y)
    assert not recwarn


def test_an_interrupt_leaves_the_model_trained_so_far(monkeypatch):
    def interrupt(line):
        if line.startswith("Iteration 3"):
            raise KeyboardInterrupt

    ours, theirs, y = pair("binary", verbose=True)
    monkeypatch.setattr(estimators.descent, "print", interrupt, raising=False)
    with pytest.warns(UserWarning, match="interrupted"):
        ours.fit(X, y)
    assert_same_model(ours, theirs.set_params(max_iter=3).fit(X, y))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"solver": "sgd", "learning_rate": "invscaling"}, "learning_rate='invscaling' is not supported"),
        ({"solver": "sgd", "momentum": 1.0}, "momentum"),
        ({"activation": "gelu"}, "activation"),
        ({"hidden_layer_sizes": (4, 0)}, "hidden_layer_sizes"),
        ({"early_stopping": True, "validation_fraction": 0.001}, "validation_fraction"),
        ({"loss": "poisson"}, "loss='poisson' needs targets of at least 0"),
        ({"solver": "sgd", "activation": "identity", "learning_rate_init": 1e6}, "learning_rate_init"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(changes, message):
    model, _, y = pair("regression", **changes)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)


def test_data_that_does_not_continue_the_fit_is_refused_and_changes_nothing():
    model, _, y = pair("multiclass", warm_start=True)
    with pytest.raises(ValueError, match="classes must be passed"):
        model.partial_fit(X, y)
    before = answers(model.fit(X, y))
    for message, call in {
        "do not fit classes_": lambda: model.partial_fit(X, y + 1),
        "not the same as on the last call": lambda: model.partial_fit(X, y, classes=[1, 2]),
        "warm_start needs the same classes": lambda: model.fit(X, y > 0),
        "Negative values": lambda: model.fit(X, y, -WEIGHT),
        "too large": lambda: model.fit(X * 1e300, y),
        "hidden_layer_sizes": lambda: model.set_params(hidden_layer_sizes=3).fit(X, y),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
        assert_array_equal(answers(model), before)


def test_grid_search_over_a_pipeline_on_a_data_frame_with_string_labels():
    iris = datasets.load_iris(as_frame=True)
    y = pd.Series(iris.target_names[iris.target], dtype="category")
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), MLPClassifier(random_state=0))
    search = GridSearchCV(pipeline, {"mlpclassifier__alpha": [1e3, 1e-4]}, cv=3, error_score="raise").fit(iris.data, y)
    assert search.best_params_ == {"mlpclassifier__alpha": 1e-4}
    assert (search.predict(iris.data) == y).mean() > 0.95
    assert list(search.best_estimator_[-1].feature_names_in_) == list(iris.data)


def test_digits_are_learnt_as_well_as_by_scikit_learn():
    x, y = datasets.load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x / 16, y, random_state=0)
    ours, theirs = (
        kind(max_iter=50, random_state=0).fit(x, y) for kind in (MLPClassifier, neural_network.MLPClassifier)
    )
    assert ours.score(x_test, y_test) > theirs.score(x_test, y_test) - 0.01
    assert ours.loss_ == pytest.approx(theirs.loss_, rel=0.1)


def test_a_missing_scikit_learn_names_the_extra():
    code = "import sys; sys.modules['scipy'] = sys.modules['sklearn'] = None; import kestrel; kestrel.MLPClassifier"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "'sklearn' extra" in result.stderr.splitlines()[-1]


def test_dask_workers_search_and_score_as_one_process_does(monkeypatch):
    distributed, da = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    example = importlib.import_module("dask_search")
    x, x_test, y, y_test = example.digits()
    with example.local_cluster() as cluster, distributed.Client(cluster) as client:
        assert len({os.getpid(), *client.run(os.getpid).values()}) == 3
        found = example.search(x, y)
        assert any(client.run(lambda: "kestrel.estimators" in __import__("sys").modules).values())
        labels = example.predict(found.best_estimator_, da.from_array(x_test, chunks=(100, 32))).compute()
    alone = example.grid_search().set_params(n_jobs=1).fit(x, y)
    assert isinstance(found.best_estimator_, ks.MLPClassifier)
    assert_array_equal(found.cv_results_["mean_test_score"], alone.cv_results_["mean_test_score"])
    assert_array_equal(labels, alone.predict(x_test))
    assert (labels == y_test).mean() > 0.95
