"""PyTorch in eager mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn import functional

from ..timing import Call, fastest
from ..workloads import Array, ConvModel, Examples, Model, Setup
from .unrolled import unroll

ACTIVATIONS = {"relu": "{h}.relu_()", "tanh": "{h}.tanh_()", "elu": "elu_({h})"}


def predict(model: Model, inputs: list[Array], threads: int) -> Call:
    torch.set_num_threads(threads)
    dense = "addmm({b}, {x}, {w}, out={h})"
    with torch.inference_mode():
        statement, names = unroll(model, len(inputs[0]), dense, ACTIVATIONS[model.activation], torch.tensor)
        pool = [torch.from_numpy(x) for x in inputs]
    return Call(statement, names | {"addmm": torch.addmm, "elu_": functional.elu_}, pool, "y", torch.inference_mode)


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Adam's moments decay into denormals for pixels that are seldom lit."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _forward(layers: list[list[torch.Tensor]], h: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
    if layers[0][0].ndim == 4:
        h = h.view(-1, ConvModel.SIDE, ConvModel.SIDE, 1).permute(0, 3, 1, 2).contiguous(memory_format=layout)
    for i, (weight, bias) in enumerate(layers):
        if weight.ndim == 4:
            h = functional.max_pool2d(functional.conv2d(h, weight, bias), 2).relu_()
        elif h.ndim == 4:
            h = torch.addmm(bias, functional.dropout(h.permute(0, 2, 3, 1).flatten(1), ConvModel.DROPOUT), weight)
        else:
            h = torch.addmm(bias, h.relu_() if i else h, weight)
    return h


def _parameter(array: Array, layout: torch.memory_format) -> torch.Tensor:
    tensor = torch.tensor(array)
    return (tensor.permute(3, 2, 0, 1).clone(memory_format=layout) if array.ndim == 4 else tensor).requires_grad_()


def train(setup: Setup, examples: Examples, threads: int) -> Call:
    torch.set_num_threads(threads)
    torch.manual_seed(0)

    def way(kind: str, layout: torch.memory_format, data: Examples) -> Call:
        layers = [[_parameter(array, layout) for array in layer] for layer in setup.model.layers]
        parameters = [parameter for layer in layers for parameter in layer]
        optimizer = getattr(torch.optim, setup.optimizer)(parameters, lr=setup.rate, **{kind: True})

        def epoch(x: torch.Tensor, labels: torch.Tensor) -> None:
            for rows in torch.randperm(len(x)).split(setup.batch):
                logits = _forward(layers, x.index_select(0, rows), layout)
                optimizer.zero_grad()
                functional.cross_entropy(logits, labels.index_select(0, rows)).backward()
                optimizer.step()

        tensors = torch.from_numpy(data.x), torch.tensor(data.labels, dtype=torch.int64)
        answer = "[((w.permute(2, 3, 1, 0) if w.ndim == 4 else w).detach(), b.detach()) for w, b in layers]"
        names = {"epoch": epoch, "layers": layers, "kind": kind, "layout": layout}
        return Call("epoch(*x)", names, [tensors], answer, _flushing_denormals)

    layouts = [torch.contiguous_format, torch.channels_last][: 1 + isinstance(setup.model, ConvModel)]
    sample = examples.head(16 * setup.batch)
    trial = fastest(*(way(kind, layout, sample) for kind in ("fused", "foreach") for layout in layouts))
    return way(trial.names["kind"], trial.names["layout"], examples)
