"""Fitting Kestrel's estimators and scikit-learn's, with the same parameters."""

import warnings
from typing import Any, NamedTuple

import numpy as np

import kestrel as ks

from ..options import Options
from ..results import KESTREL, Row, Table
from ..timing import Call, race
from ..workloads import Array, Model, mnist

PEER = "scikit-learn"
HIDDEN = 100  # scikit-learn's default
SCORE_TOLERANCE = 0.02  # the two draw different weights and shuffles; on the 450 held-out digits, one is 0.002
NOTE = (
    "Default parameters and float32 rows, but a fixed number of epochs, so that both do the same work. "
    "The score is accuracy, or R² for the regression, on held-out rows."
)


class Problem(NamedTuple):
    estimator: str
    epochs: int
    x: Array
    x_test: Array
    y: Array
    y_test: Array


def _problem(name: str, options: Options) -> Problem:
    from sklearn import datasets, model_selection

    if name == "MNIST":
        train, test = mnist(options.data)
        train = train.head(12_000) if options.quick else train
        return Problem("MLPClassifier", 5, train.x, test.x, train.labels, test.labels)
    if name == "digits":
        x, y = datasets.load_digits(return_X_y=True)
        estimator, epochs, x = "MLPClassifier", 200, x / 16
    else:
        x, y = datasets.make_friedman1(20_000, noise=1, random_state=options.seed)
        estimator, epochs, x, y = "MLPRegressor", 50, (x - x.mean(0)) / x.std(0), np.float32((y - y.mean()) / y.std())
    return Problem(estimator, epochs, *model_selection.train_test_split(np.float32(x), y, random_state=options.seed))


def _row(name: str, problem: Problem, options: Options) -> Row:
    from sklearn import neural_network

    epochs, calls = problem.epochs, {}
    for who, module in ((KESTREL, ks), (PEER, neural_network)):
        parameters: dict[str, Any] = {"max_iter": epochs, "n_iter_no_change": epochs, "random_state": options.seed}
        estimator = getattr(module, problem.estimator)(hidden_layer_sizes=(HIDDEN,), **parameters)
        warmup = [(problem.x[:1000], problem.y[:1000])]
        calls[who] = Call("y = estimator.fit(*x)", {"estimator": estimator}, [(problem.x, problem.y)], warmup=warmup)
    fitted = {who: call.result() for who, call in calls.items()}
    scores = {who: estimator.score(problem.x_test, problem.y_test) for who, estimator in fitted.items()}
    if scores[KESTREL] < scores[PEER] - SCORE_TOLERANCE or any(each.n_iter_ != epochs for each in fitted.values()):
        raise AssertionError(f"on {name}, the scores are {scores} after {[e.n_iter_ for e in fitted.values()]} epochs")
    model = Model((problem.x.shape[1], HIDDEN, fitted[PEER].n_outputs_))
    remarks = {"Score": f"{scores[KESTREL]:.4f}", f"{PEER}'s score": f"{scores[PEER]:.4f}"}
    flops = epochs * len(problem.x) * model.training_flops
    return Row(f"{name}, {model}, {epochs} epochs", race(calls, options.quick), flops, remarks=remarks)


def fitting(options: Options) -> Table:
    from sklearn.exceptions import ConvergenceWarning

    warnings.simplefilter("ignore", ConvergenceWarning)
    names = filter(options.wants, ("MNIST", "digits", "Friedman regression"))
    return Table(
        "Fitting an estimator, one thread", [_row(name, _problem(name, options), options) for name in names], NOTE
    )
