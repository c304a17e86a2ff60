"""scikit-learn's multilayer perceptrons, read from their fitted attributes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kestrel import functions, layers
from kestrel.extras import require
from kestrel.graph.model import Graph
from kestrel.graph.node import Node
from kestrel.interop.simplify import two_classes
from kestrel.model import Model
from kestrel.network import Network

ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "identity": lambda x: x,
    "logistic": functions.sigmoid,
    "tanh": functions.tanh,
    "relu": functions.relu,
    "softmax": functions.softmax,
    "exp": functions.exp,
}


def _steps(estimator: Any) -> Iterator[Any]:
    from sklearn.pipeline import Pipeline

    if isinstance(estimator, Pipeline):
        for _, step in estimator.steps:
            yield from _steps(step)
    elif estimator not in (None, "passthrough"):
        yield estimator


def _standardised(x: Node, centre: Any, scale: Any) -> Node:
    x = x if centre is None else x - centre
    return x if scale is None else x / scale


def _clipped(x: Node, scaler: Any, low: float, high: float) -> Node:
    return x.apply("maximum", low).apply("minimum", high) if getattr(scaler, "clip", False) else x


SCALERS: dict[str, Callable[[Node, Any], Node]] = {
    "StandardScaler": lambda x, s: _standardised(x, s.mean_ if s.with_mean else None, s.scale_ if s.with_std else None),
    "RobustScaler": lambda x, s: _standardised(
        x, s.center_ if s.with_centering else None, s.scale_ if s.with_scaling else None
    ),
    "MinMaxScaler": lambda x, s: _clipped(x * s.scale_ + s.min_, s, *s.feature_range),
    "MaxAbsScaler": lambda x, s: _clipped(x / s.scale_, s, -1, 1),
}


def from_sklearn(estimator: Any) -> Network:
    """A fitted MLPClassifier or MLPRegressor, alone or in a pipeline behind scalers, as a network.

    `predict` gives a classifier's probabilities, whose labels are in `classes`, or a column for each regression target.

    >>> from sklearn.neural_network import MLPClassifier
    >>> fitted = MLPClassifier([4], solver="lbfgs", random_state=0).fit([[0.0], [1.0]], ["no", "yes"])
    >>> net = from_sklearn(fitted)
    >>> net.classes[net.predict([[0.0], [1.0]]).argmax(1)].tolist()
    ['no', 'yes']
    """
    require("sklearn", "sklearn")
    from sklearn import neural_network, preprocessing
    from sklearn.utils.validation import check_is_fitted

    *scalers, mlp = list(_steps(estimator)) or [estimator]
    known = {getattr(preprocessing, name): rule for name, rule in SCALERS.items()}  # a subclass may transform otherwise
    refused = [step for step in scalers if type(step) not in known]
    refused += [] if isinstance(mlp, neural_network.MLPClassifier | neural_network.MLPRegressor) else [mlp]
    if refused:
        raise TypeError(
            f"from_sklearn takes scikit-learn's MLPClassifier or MLPRegressor, behind any of {', '.join(SCALERS)}; "
            f"got {', '.join(type(step).__name__ for step in refused)}"
        )
    for step in (*scalers, mlp):
        check_is_fitted(step)

    first: Node = layers.Input(len(mlp.coefs_[0]))
    x = first
    for scaler in scalers:
        x = known[type(scaler)](x, scaler)
    for i, bias in enumerate(mlp.intercepts_):
        x = layers.Dense(len(bias))(ACTIVATIONS[mlp.activation](x) if i else x)
    classes = np.asarray(getattr(mlp, "classes_", [])).tolist()
    if len(classes) == 1:
        raise ValueError(f"the classifier was fitted on one class, {classes[0]!r}, so it has nothing to tell apart")
    binary = x.shape[-1] == 1 and len(classes) == 2
    graph = layers.connect(first, two_classes(x) if binary else ACTIVATIONS[mlp.out_activation_](x))
    weights = [array for layer in zip(mlp.coefs_, mlp.intercepts_, strict=True) for array in layer]
    return Network._of(Model(Graph(graph.inputs, graph.outputs, graph.parameters, classes), weights))
