"""An estimator's epochs of SGD or Adam, with scikit-learn's records and rules for stopping."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split

from kestrel.errors import DivergenceError
from kestrel.estimators.rows import BLOCK_VALUES, Data, network_outputs
from kestrel.graph.node import Array
from kestrel.losses import Loss
from kestrel.network import Network
from kestrel.optimizers import SGD, Adam, Optimizer

AUTO_BATCH = 200  # scikit-learn's batch_size="auto"
ADAPTIVE_DIVISOR, LEAST_ADAPTIVE_RATE = 5, 1e-6  # scikit-learn's learning_rate="adaptive"


def _squared_norm(weights: Sequence[Array]) -> float:
    """Of the matrices in [W0, b0, W1, b1, ...]; the biases have no penalty."""
    return sum(float(np.vdot(matrix, matrix)) for matrix in weights[::2])


class Objective(NamedTuple):
    """A Kestrel loss, and the factors that turn its mean over the outputs into scikit-learn's figures."""

    loss: Loss
    reported: float
    descended: float  # differs for squared error, whose gradient scikit-learn sums over the outputs


class Descent:
    """One call of `fit` or `partial_fit` with SGD or Adam. It keeps the estimator's records, and says when to stop."""

    RECORDS = ("loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_", "_stalled", "_rate")

    def __init__(self, estimator: Any, data: Data, random: np.random.RandomState, incremental: bool) -> None:
        self.estimator, self.incremental = estimator, incremental
        self.network: Network = estimator._network()
        self.objective: Objective = estimator._objective()
        self.validation: Data | None = None
        if estimator.early_stopping:
            data, self.validation = self._split(data, random)
        self.rows = len(data.y)
        if estimator.batch_size != "auto" and estimator.batch_size > self.rows:
            message = f"batch_size={estimator.batch_size} is clipped to the {self.rows} training rows"
            warnings.warn(message, stacklevel=4)
        self.batch_size = min(AUTO_BATCH if estimator.batch_size == "auto" else estimator.batch_size, self.rows)
        self.batches = math.ceil(self.rows / self.batch_size)
        # With one batch the order of the rows is free, and fixing it makes a weight of k give the bits of k copies.
        if self.batches == 1 and not incremental and math.prod(data.x.shape) <= BLOCK_VALUES:
            data = data.merged()
        self.data, total_weight = data.normalised()
        # scikit-learn divides alpha by each mini-batch's weight. This is the mean of that over the rows.
        self.decay = estimator.alpha * self.batches / total_weight
        self.seed = int(random.randint(2**31))
        self.continues = incremental and hasattr(estimator, "_rate")
        self.best = self.network.get_weights()
        self.norm = _squared_norm(self.best)
        self.epochs = 1 if incremental else estimator.max_iter

    def _split(self, data: Data, random: np.random.RandomState) -> tuple[Data, Data]:
        fraction = self.estimator.validation_fraction
        if fraction * len(data.y) <= 1:
            raise ValueError(
                f"The validation set is too small: validation_fraction={fraction} of {len(data.y)} rows is under 2"
            )
        binary = self.estimator.out_activation_ == "logistic" and self.estimator.n_outputs_ == 1
        kept, held = train_test_split(
            np.arange(len(data.y)), test_size=fraction, random_state=random, stratify=data.y[:, 0] if binary else None
        )
        if data.weight is not None and not data.weight[held].any():
            raise ValueError("sample_weight is zero for all of the validation rows; raise validation_fraction")
        return data.take(kept), data.take(held)

    def _optimizer(self) -> Optimizer:
        """Kestrel's gradient is scikit-learn's over `scale`. These settings make up for that."""
        e, scale = self.estimator, self.objective.descended
        decay: dict[str, Any] = {"weight_decay": self.decay / scale, "decay_biases": False}
        if e.solver == "sgd":
            return SGD(e._rate * scale, e.momentum, nesterov=e.nesterovs_momentum, **decay)
        return Adam(e._rate, beta1=e.beta_1, beta2=e.beta_2, epsilon=e.epsilon / scale, **decay)

    def _open_records(self) -> None:
        e = self.estimator
        if not hasattr(e, "loss_curve_"):
            e.loss_curve_ = []
        if not hasattr(e, "_stalled") or e.early_stopping != (e.validation_scores_ is not None):
            e._stalled = 0
            e.validation_scores_, e.best_validation_score_, e.best_loss_ = (
                ([], -math.inf, None) if e.early_stopping else (None, None, math.inf)
            )
        if not self.continues:
            e._rate = e.learning_rate_init
        e.n_iter_ = 0

    def run(self) -> None:
        e = self.estimator
        self._open_records()
        try:
            converged = self._descend()
            if not converged and not self.incremental:
                message = f"Stochastic Optimizer: Maximum iterations ({e.max_iter}) reached before convergence."
                warnings.warn(message, ConvergenceWarning, stacklevel=4)
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=4)
        except DivergenceError as error:
            raise ValueError(
                "training diverged to non-finite values; lower learning_rate_init, or scale the data"
            ) from error
        finally:
            e._publish(self.best if self.validation else self.network.get_weights())

    def _descend(self) -> bool:
        """Train at each rate until progress stalls. Returns whether it stalled at the last rate."""
        e, train = self.estimator, self._sparse_epochs if sparse.issparse(self.data.x) else self._dense_epochs
        continues = self.continues
        while e.n_iter_ < self.epochs:
            if continues:
                self.network._model.retune(self._optimizer())
            train(self.epochs - e.n_iter_, {} if continues else {"optimizer": self._optimizer(), "seed": self.seed})
            continues = True
            if e._stalled > e.n_iter_no_change:
                if e.solver != "sgd" or e.learning_rate != "adaptive" or e._rate <= LEAST_ADAPTIVE_RATE:
                    return True
                e._rate, e._stalled = e._rate / ADAPTIVE_DIVISOR, 0
        return False

    def _dense_epochs(self, epochs: int, start: dict[str, Any]) -> None:
        self.network.fit(
            self.data.x,
            self.data.y,
            sample_weight=self.data.weight,
            loss=self.objective.loss,
            epochs=epochs,
            batch_size=self.batch_size,
            shuffle=self.estimator.shuffle,
            callback=lambda _, history: self._record(history.loss[-1]),
            progress=False,
            **start,
        )

    def _sparse_epochs(self, epochs: int, start: dict[str, Any]) -> None:
        """Only one mini-batch is dense at a time."""
        weighted = self.data.weight is not None
        step = self.network.trainer(loss=self.objective.loss, batch_size=self.batch_size, weighted=weighted, **start)
        random = np.random.default_rng([self.seed, self.estimator.t_])
        for _ in range(epochs):
            order = random.permutation(self.rows) if self.estimator.shuffle else np.arange(self.rows)
            batches = map(self.data.take, np.split(order, range(self.batch_size, self.rows, self.batch_size)))
            if self._record(sum(len(y) * step(x.toarray(), y, weight) for x, y, weight in batches) / self.rows):
                return

    def _record(self, cost: float) -> bool:
        """Note an epoch's end, and return whether progress has stalled."""
        e, weights = self.estimator, self.network.get_weights()
        # The penalty belongs to the weights before each step, whose norm is taken to move evenly through the epoch.
        before, self.norm = self.norm, _squared_norm(weights)
        mean_norm = before + (self.norm - before) * (self.batches - 1) / (2 * self.batches)
        e.loss_ = self.objective.reported * cost + self.decay * mean_norm / 2
        e.loss_curve_.append(e.loss_)
        e.n_iter_ += 1
        e.t_ += self.rows
        if e.verbose:
            print(f"Iteration {e.n_iter_}, loss = {e.loss_:.8f}")
        if self.validation is None:
            gain, e.best_loss_ = e.best_loss_ - e.loss_, min(e.best_loss_, e.loss_)
        else:
            score = e._judge(network_outputs(self.network, self.validation.x), self.validation)
            e.validation_scores_.append(score)
            gain = score - e.best_validation_score_
            if gain > 0:
                e.best_validation_score_, self.best = score, weights
            if e.verbose:
                print(f"Validation score: {score:f}")
        e._stalled = 0 if gain >= e.tol else e._stalled + 1
        return bool(e._stalled > e.n_iter_no_change)
