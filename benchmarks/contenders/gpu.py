"""Kestrel, PyTorch and JAX on a GPU. Inputs and data lie there already, and a turn ends when the GPU is idle."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import torch
from torch.nn import functional

import kestrel as ks

from ..results import KESTREL
from ..timing import Call, fastest
from ..workloads import Array, Examples, Model, Setup
from . import jax as jax_adapter
from .kestrel import network

DEVICE = "cuda"
WAIT = {"finish": "wait()", "answer": "y.float().cpu()"}
full_float32 = partial(jax.default_matmul_precision, "highest")  # PyTorch's default; JAX's is TF32


def _graphed(function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """A replay of the function, and where it leaves its result. It runs three times first, to compile."""
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()
    return graph.replay, result


def _forward(layers: list[list[torch.Tensor]], activation: str, h: torch.Tensor) -> torch.Tensor:
    for i, (weight, bias) in enumerate(layers):
        h = torch.addmm(bias, getattr(functional, activation)(h) if i else h, weight)
    return h


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # past a few shapes it would stop compiling, and run eagerly
    return torch.compile(function, dynamic=False)


def predictions(model: Model, x: Array, precision: str) -> dict[str, Call]:
    dtype, wait = getattr(torch, precision), {"wait": torch.cuda.synchronize}
    tensor = torch.tensor(x, dtype=dtype, device=DEVICE)

    def replayed(function: Callable[[], Any]) -> Call:
        replay, y = _graphed(function)
        return Call("replay()", {"replay": replay, "y": y, "keep": function, **wait}, **WAIT)

    net = network(model).to("cuda", precision)
    out = net.predict(tensor)
    called = Call("net.predict(x, y)", {"net": net, "y": out, **wait}, [tensor], **WAIT)

    layers = [[torch.tensor(array, dtype=dtype, device=DEVICE) for array in layer] for layer in model.layers]
    ways = [replayed(partial(f, layers, model.activation, tensor)) for f in (_compiled(_forward), _forward)]

    @jax.jit
    def forward(layers: Any, h: jax.Array) -> jax.Array:
        for i, (weight, bias) in enumerate(layers):
            h = (getattr(jax.nn, model.activation)(h) if i else h) @ weight + bias
        return h

    arrays, start = jax.tree.map(lambda array: jax.numpy.asarray(array, precision), (model.layers, x))
    names = {"forward": forward, "layers": arrays}
    return {
        KESTREL: replayed(partial(net.predict, tensor, out)),
        f"{KESTREL}, called directly": called,
        "PyTorch": fastest(*ways),
        "JAX": Call("y = forward(layers, x)", names, [start], context=full_float32, finish="y.block_until_ready()"),
    }


def _torch_epochs(setup: Setup, x: torch.Tensor, labels: torch.Tensor) -> Call:
    """The whole step is one graph, with the gather of its rows."""
    layers = [[torch.tensor(a, device=DEVICE, requires_grad=True) for a in layer] for layer in setup.model.layers]
    parameters = [parameter for layer in layers for parameter in layer]
    optimizer = torch.optim.Adam(parameters, setup.rate, fused=True, capturable=DEVICE == "cuda")
    order, turn = torch.randperm(len(x), device=DEVICE).view(-1, setup.batch), torch.zeros(1, device=DEVICE).long()

    @_compiled
    def loss() -> torch.Tensor:
        rows = order[turn % len(order)][0]
        return functional.cross_entropy(_forward(layers, "relu", x[rows]), labels[rows])

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        turn.add_(1)

    replay, _ = _graphed(step)
    answer = "[[tensor.detach().cpu() for tensor in layer] for layer in layers]"
    names = {"replay": replay, "steps": len(order), "layers": layers, "keep": step, "wait": torch.cuda.synchronize}
    return Call("for _ in range(steps): replay()", names, answer=answer, finish="wait()")


def epochs(setup: Setup, examples: Examples) -> dict[str, Call]:
    """The peers shuffle once, outside the timing; Kestrel checks its data and shuffles at each call."""
    x, labels = (torch.tensor(array, device=DEVICE) for array in examples)
    names = {"net": network(setup.model, "softmax").to("cuda"), "adam": ks.Adam(setup.rate), "batch": setup.batch}
    statement = "net.fit(*x, optimizer=adam, epochs=1, batch_size=batch, progress=False)"
    return {
        KESTREL: Call(statement, names, [(x, labels)], "list(zip(net.get_weights()[::2], net.get_weights()[1::2]))"),
        "PyTorch": _torch_epochs(setup, x, labels),
        "JAX": replace(jax_adapter.train(setup, examples, 1, shuffles=False), context=full_float32),
    }
