"""JAX, with a whole epoch under `lax.scan` in one jitted function. Its threads follow the process's affinity."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..timing import Call
from ..workloads import Examples, Setup

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def _loss(layers: Any, h: jax.Array, labels: jax.Array) -> jax.Array:
    for i, (weight, bias) in enumerate(layers):
        h = (jax.nn.relu(h) if i else h) @ weight + bias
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


def train(setup: Setup, examples: Examples, threads: int) -> Call:
    layers = jax.tree.map(jnp.asarray, setup.model.layers)
    zeros = jax.tree.map(jnp.zeros_like, layers)
    update, start = {"SGD": (_sgd, (layers,)), "Adam": (_adam, (layers, zeros, zeros, jnp.float32(0)))}[setup.optimizer]
    current = list(start)
    rng = np.random.default_rng(0)

    @jax.jit
    def steps(state: Any, x: jax.Array, labels: jax.Array, order: jax.Array) -> Any:
        def step(state: Any, rows: jax.Array) -> tuple[Any, None]:
            return update(setup.rate, jax.grad(_loss)(state[0], x[rows], labels[rows]), *state), None

        whole = len(x) - len(x) % setup.batch
        state, _ = jax.lax.scan(step, state, order[:whole].reshape(-1, setup.batch))
        return step(state, order[whole:])[0] if whole < len(x) else state

    def epoch(x: jax.Array, labels: jax.Array) -> None:
        order = rng.permutation(len(x)).astype(np.int32)  # `jax.random.permutation` sorts, which is slower on a CPU
        current[:] = jax.block_until_ready(steps(tuple(current), x, labels, order))

    arrays = jnp.asarray(examples.x), jnp.asarray(examples.labels, jnp.int32)
    return Call("epoch(*x)", {"epoch": epoch, "current": current}, [arrays], "current[0]")
