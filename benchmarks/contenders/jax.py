"""JAX, with a whole epoch under `lax.scan` in one jitted function. Its threads follow the process's affinity.

Convolutions can be slower inside a scan, so a CNN also tries a Python loop over a jitted step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..timing import Call, fastest
from ..workloads import ConvModel, Examples, Setup

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def _pooled_convolution(h: jax.Array, weight: jax.Array) -> jax.Array:
    h = jax.lax.conv_general_dilated(h, weight, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    half = h.shape[1] // 2  # by a reshape, since the gradient of `reduce_window` is slow on a CPU
    return h[:, : 2 * half, : 2 * half].reshape(len(h), half, 2, half, 2, -1).max((2, 4))


def _loss(layers: Any, h: jax.Array, labels: jax.Array, seed: jax.Array) -> jax.Array:
    h = h.reshape(-1, ConvModel.SIDE, ConvModel.SIDE, 1) if layers[0][0].ndim == 4 else h
    for i, (weight, bias) in enumerate(layers):
        h = jax.nn.relu(h) if i else h
        if h.ndim > weight.ndim:
            h, share = h.reshape(len(h), -1), 1 - ConvModel.DROPOUT
            h = h * jax.random.bernoulli(jax.random.key(seed), share, h.shape) / share
        h = (_pooled_convolution(h, weight) if weight.ndim == 4 else h @ weight) + bias
    return -jnp.take_along_axis(jax.nn.log_softmax(h), labels[:, None], axis=1).mean()


def _sgd(rate: float, gradients: Any, layers: Any) -> tuple[Any, ...]:
    return (jax.tree.map(lambda p, g: p - rate * g, layers, gradients),)


def _adam(rate: float, gradients: Any, layers: Any, first: Any, second: Any, steps: jax.Array) -> tuple[Any, ...]:
    steps += 1
    first = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, first, gradients)
    second = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, second, gradients)
    size = rate * jnp.sqrt(1 - BETA2**steps) / (1 - BETA1**steps)
    layers = jax.tree.map(lambda p, m, v: p - size * m / (jnp.sqrt(v) + EPSILON), layers, first, second)
    return layers, first, second, steps


def train(setup: Setup, examples: Examples, threads: int, shuffles: bool = True) -> Call:
    layers = jax.tree.map(jnp.asarray, setup.model.layers)
    zeros = jax.tree.map(jnp.zeros_like, layers)
    update, start = {"SGD": (_sgd, (layers,)), "Adam": (_adam, (layers, zeros, zeros, jnp.float32(0)))}[setup.optimizer]
    rng = np.random.default_rng(0)

    def step(state: Any, x: jax.Array, labels: jax.Array, rows: jax.Array) -> Any:
        return update(setup.rate, jax.grad(_loss)(state[0], x[rows], labels[rows], rows[0]), *state)

    one_step = jax.jit(step)

    @jax.jit
    def scanned(state: Any, x: jax.Array, labels: jax.Array, order: jax.Array) -> Any:
        whole = len(x) - len(x) % setup.batch
        batches = order[:whole].reshape(-1, setup.batch)
        state, _ = jax.lax.scan(lambda state, rows: (step(state, x, labels, rows), None), state, batches)
        return step(state, x, labels, order[whole:]) if whole < len(x) else state

    def looped(state: Any, x: jax.Array, labels: jax.Array, order: Any) -> Any:
        for first in range(0, len(x), setup.batch):
            state = one_step(state, x, labels, order[first : first + setup.batch])
        return state

    def way(steps: Any, data: Examples) -> Call:
        current = list(start)
        fixed = None if shuffles else jnp.asarray(rng.permutation(len(data.x)), jnp.int32)

        def epoch(x: jax.Array, labels: jax.Array) -> None:
            # `jax.random.permutation` sorts, which is slower.
            order = rng.permutation(len(x)).astype(np.int32) if shuffles else fixed
            current[:] = jax.block_until_ready(steps(tuple(current), x, labels, order))

        arrays = jnp.asarray(data.x), jnp.asarray(data.labels, jnp.int32)
        return Call("epoch(*x)", {"epoch": epoch, "current": current, "steps": steps}, [arrays], "current[0]")

    if not isinstance(setup.model, ConvModel):
        return way(scanned, examples)
    trial = fastest(*(way(steps, examples.head(4 * setup.batch)) for steps in (scanned, looped)))
    return way(trial.names["steps"], examples)
