"""scikit-learn's multilayer perceptrons, trained and run by Kestrel.

The classes inherit scikit-learn's constructors, with their limits and tags, and replace all fitting and prediction.
"""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from typing import Any

import numpy as np
from scipy import optimize
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from kestrel import checks, functions
from kestrel.estimators.descent import Descent, Objective
from kestrel.estimators.rows import Data, blocks, checked_weights, dense, network_outputs
from kestrel.graph.node import Array, Node
from kestrel.network import Network

FLOAT_ROWS = {"accept_sparse": "csr", "dtype": np.float32, "order": "C"}  # which the kernels read in place
ACTIVATIONS: dict[str, Any] = {"identity": "linear", "logistic": "sigmoid", "exp": functions.exp}  # where names differ
REGRESSION_OUTPUTS = {"squared_error": "identity", "poisson": "exp"}


def _poisson(output: Node, target: Node) -> Node:
    """Half the deviance. The output is an exponential, whose argument is still exact where it underflows."""
    return target * (functions.log(functions.maximum(target, 1e-30)) - output.inputs[0] - 1) + output


class _Mirror:
    """A network that follows an estimator's weight arrays, which a user may replace or write to at any time."""

    def __init__(self) -> None:
        self.held: tuple[Any, Network, list[Array]] | None = None  # one attribute, so that threads see it whole

    def of(self, weights: list[Array], activation: str, output: str) -> Network:
        sizes = [np.shape(weights[0])[0], *(np.shape(matrix)[-1] for matrix in weights[::2])]
        key, held = (sizes, activation, output), self.held
        if held is None or held[0] != key:
            network = Network(sizes, *(ACTIVATIONS.get(name, name) for name in (activation, output)), seed=0)
        elif all(map(np.array_equal, weights, held[2])):
            return held[1]
        else:
            network = held[1]
        self._hold(key, network, weights)
        return network

    def store(self, weights: list[Array]) -> None:
        """Set the weights of a network that training has moved."""
        if self.held is not None:
            self._hold(*self.held[:2], weights)

    def _hold(self, key: Any, network: Network, weights: list[Array]) -> None:
        network.set_weights(weights)
        self.held = key, network, [np.array(array) for array in weights]


class _Perceptron:
    """What the two estimators share. Parameters and fitted attributes have scikit-learn's names and meanings."""

    _mirror: _Mirror

    def to_network(self) -> Network:
        """A copy of the fitted model, to save, export or call without scikit-learn's checks on the input.

        >>> MLPRegressor(tol=1, random_state=0).fit([[0], [1]], [1, 3]).to_network().predict([0.5]).shape
        (1,)
        """
        return self._network(_Mirror())

    def fit(self: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Train until the loss or validation score stops improving, for at most `max_iter` epochs."""
        return self._learn(X, y, sample_weight, incremental=False)

    def _is_stochastic(self: Any) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError("partial_fit needs solver='adam' or 'sgd', not 'lbfgs'")
        return True

    def _network(self: Any, mirror: _Mirror | None = None) -> Network:
        check_is_fitted(self, "coefs_")
        weights = [array for layer in zip(self.coefs_, self.intercepts_, strict=True) for array in layer]
        mirror = mirror or vars(self).setdefault("_mirror", _Mirror())
        return mirror.of(weights, self.activation, self.out_activation_)

    def _forward(self, x: Any) -> Array:
        network = self._network()
        with np.errstate(over="ignore", invalid="ignore"):  # what overflows is then refused as infinite
            x = validate_data(self, x, reset=False, **FLOAT_ROWS)
        return network_outputs(network, x)

    def _learn(self: Any, x: Any, y: Any, sample_weight: Any, incremental: bool, classes: Any = None) -> Any:
        self._validate_params()
        if self.solver == "sgd" and self.learning_rate == "invscaling":
            raise ValueError("learning_rate='invscaling' is not supported; use 'constant' or 'adaptive'")
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        widths = self.hidden_layer_sizes if np.iterable(self.hidden_layer_sizes) else [self.hidden_layer_sizes]
        hidden = [checks.whole(width, "each of hidden_layer_sizes") for width in widths]
        fresh = not (hasattr(self, "coefs_") and (incremental or self.warm_start))
        with np.errstate(over="ignore", invalid="ignore"):
            x, y = validate_data(self, x, y, reset=fresh, multi_output=True, **FLOAT_ROWS)
        weight = checked_weights(sample_weight, x.shape[0])
        y = column_or_1d(dense(y), warn=True) if y.shape[1:] == (1,) else dense(y)
        targets, outputs, output = self._encode(y, fresh, incremental, classes)
        random = check_random_state(self.random_state)
        if fresh:
            self._start([x.shape[1], *hidden, outputs], output, random)
        else:
            self._check_continues([x.shape[1], *hidden, outputs], output)
        data = Data(x, targets, weight)
        if self.solver == "lbfgs":
            self._minimise(data)
        else:
            Descent(self, data, random, incremental).run()
        return self

    def _start(self: Any, sizes: list[int], output: str, random: np.random.RandomState) -> None:
        """Glorot's uniform weights, drawn in scikit-learn's order so that a seed gives the same start in both."""
        drawn = []
        for inputs, outputs in itertools.pairwise(sizes):
            bound = math.sqrt((2 if self.activation == "logistic" else 6) / (inputs + outputs))
            drawn += [random.uniform(-bound, bound, shape).astype(np.float32) for shape in ((inputs, outputs), outputs)]
        self._mirror = _Mirror()
        self._publish(drawn)
        self.n_layers_, self.n_outputs_, self.out_activation_ = len(sizes), sizes[-1], output
        self.n_iter_ = self.t_ = 0
        for name in Descent.RECORDS:
            vars(self).pop(name, None)

    def _check_continues(self: Any, sizes: list[int], output: str) -> None:
        fitted = [len(self.coefs_[0]), *map(len, self.intercepts_)]
        if (sizes, output) != (fitted, self.out_activation_):
            raise ValueError(
                f"X, hidden_layer_sizes, y and the loss call for layers {sizes} with output {output!r}, but training "
                f"continues from {fitted} with {self.out_activation_!r}; call fit with warm_start=False to start again"
            )

    def _publish(self, weights: list[Array]) -> None:
        self.coefs_, self.intercepts_ = weights[::2], weights[1::2]
        self._mirror.store(weights)

    def _objective(self: Any) -> Objective:
        outputs = self.n_outputs_
        return {
            "softmax": Objective("cross_entropy", 1, 1),
            "logistic": Objective("binary_cross_entropy", outputs, outputs),
            "identity": Objective("mse", 1 / 2, outputs / 2),
            "exp": Objective(_poisson, outputs, outputs),
        }[self.out_activation_]

    def _minimise(self: Any, data: Data) -> None:
        """SciPy's L-BFGS over Kestrel's loss and gradients on all of the data."""
        network, objective = self._network(), self._objective()
        data, total_weight = data.normalised()
        start, decay = network.get_weights(), self.alpha / total_weight
        ends = np.cumsum([array.size for array in start])
        penalised = np.repeat([array.ndim == 2 for array in start], [array.size for array in start])

        def unflatten(flat: Array) -> list[Array]:
            parts = np.split(flat.astype(np.float32), ends[:-1])
            return [part.reshape(array.shape) for part, array in zip(parts, start, strict=True)]

        def cost_and_gradient(flat: Array) -> tuple[float, Array]:
            network.set_weights(unflatten(flat))
            gradient = decay * penalised * flat
            cost = float(gradient @ flat) / 2
            for x, y, weight in map(data.take, blocks(data.x)):
                x, share = dense(x), objective.descended * len(y) / len(data.y)
                cost += share * network.evaluate(x, y, loss=objective.loss, sample_weight=weight).loss
                found = network.gradients(x, y, loss=objective.loss, sample_weight=weight)
                gradient += share * np.concatenate(found, axis=None)
            return cost, gradient

        self._mirror = _Mirror()  # the search moves the old one's weights
        options = {"maxiter": self.max_iter, "maxfun": self.max_fun, "gtol": self.tol}
        flat = np.concatenate(start, axis=None, dtype=np.float64)
        result = optimize.minimize(cost_and_gradient, flat, method="L-BFGS-B", jac=True, options=options)
        if not math.isfinite(result.fun):
            raise ValueError(f"the loss is {result.fun} in float32; scale the data")
        self._publish(unflatten(result.x))
        self.n_iter_, self.loss_ = min(result.nit, self.max_iter), float(result.fun)
        if not result.success:
            message = f"lbfgs failed to converge after {result.nit} iterations: {result.message}"
            warnings.warn(message, ConvergenceWarning, stacklevel=4)


class MLPClassifier(_Perceptron, neural_network.MLPClassifier):  # type: ignore[misc]
    """scikit-learn's `MLPClassifier`, with the same parameters. docs/estimators.md lists the differences.

    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "differ", "differ", "same"]
    >>> MLPClassifier(learning_rate_init=0.05, random_state=0).fit(x, y).predict([[1, 0]]).tolist()
    ['differ']
    """

    classes_: Array

    @available_if(_Perceptron._is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Any:
        """Train for one epoch. The first call needs `classes`: every label that any call will bring."""
        return self._learn(X, y, sample_weight, incremental=True, classes=classes)

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row; after a multi-label fit, a row of zeros and ones."""
        chosen = self._choose(self._forward(X))
        if self.out_activation_ == "logistic" and chosen.shape[1] > 1:
            return chosen
        labels: Array = np.take(self.classes_, chosen.ravel(), mode="clip")  # a lone class also has two sides
        return labels

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, for each row."""
        outputs = self._forward(X)
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs

    def _choose(self, outputs: Array) -> Array:
        """Decisions, in the form of the encoded targets."""
        chosen: Array = outputs.argmax(1) if self.out_activation_ == "softmax" else (outputs > 0.5).astype(int)
        return chosen

    def _judge(self, outputs: Array, data: Data) -> float:
        """Accuracy, without the checks that make scikit-learn's metric cost more than a small epoch."""
        right = (self._choose(outputs) == data.y).reshape(len(outputs), -1).all(1)
        return float(np.average(right, weights=data.weight))

    def _encode(self, y: Array, fresh: bool, incremental: bool, classes: Any) -> tuple[Array, int, str]:
        """The targets for the network, its number of outputs, and their activation."""
        found = unique_labels(y)
        if fresh and incremental and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit")
        declared = None if classes is None else unique_labels(classes)
        known = self.classes_ if not fresh else found if declared is None else declared
        if declared is not None and not np.array_equal(declared, known):
            raise ValueError(f"classes={classes!r} is not the same as on the last call to partial_fit: {known!r}")
        if not incremental and not np.array_equal(found, known):
            raise ValueError(f"warm_start needs the same classes as the last fit, {known}, but y has {found}")
        if not set(found) <= set(known) or (y.ndim == 2 and len(found) != len(known)):
            raise ValueError(f"y has the classes {found}, which do not fit classes_, {known}")
        self.classes_ = known
        if y.ndim == 2:
            return (y == 1).astype(np.float32), y.shape[1], "logistic"
        indices = np.searchsorted(known, y).astype(np.float32)
        return (indices, len(known), "softmax") if len(known) > 2 else (indices[:, None], 1, "logistic")


class MLPRegressor(_Perceptron, neural_network.MLPRegressor):  # type: ignore[misc]
    """scikit-learn's `MLPRegressor`, with the same parameters. docs/estimators.md lists the differences.

    >>> x = np.linspace(-1, 1, 50).reshape(-1, 1)
    >>> MLPRegressor(learning_rate_init=0.01, random_state=0).fit(x, x[:, 0] ** 2).score(x, x[:, 0] ** 2) > 0.95
    True
    """

    @available_if(_Perceptron._is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Train for one epoch."""
        return self._learn(X, y, sample_weight, incremental=True)

    def predict(self, X: Any) -> Array:
        """A value for each row, or a row of them if there are several targets."""
        outputs = self._forward(X)
        return outputs.ravel() if outputs.shape[1] == 1 else outputs

    def _judge(self, outputs: Array, data: Data) -> float:
        """R squared, averaged over the targets. A constant target scores 1 if it is met exactly, and otherwise 0."""
        mean = functools.partial(np.average, axis=0, weights=data.weight)
        y = data.y.astype(np.float64)
        error, spread = mean((outputs - y) ** 2), mean((y - mean(y)) ** 2)
        return 1 - float(np.divide(error, spread, out=np.sign(error), where=spread > 0).mean())

    def _encode(self, y: Array, *_: object) -> tuple[Array, int, str]:
        with np.errstate(over="ignore", invalid="ignore"):
            targets = check_array(y.reshape(len(y), -1), dtype=np.float32, order="C", input_name="y")
        if self.loss == "poisson" and targets.min() < 0:
            raise ValueError(f"loss='poisson' needs targets of at least 0, but y holds {targets.min()}")
        return targets, targets.shape[1], checks.choice(self.loss, "loss", REGRESSION_OUTPUTS)
