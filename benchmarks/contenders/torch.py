"""PyTorch in eager mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn import functional

from ..timing import Call, fastest
from ..workloads import Array, Examples, Model, Setup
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


def train(setup: Setup, examples: Examples, threads: int) -> Call:
    torch.set_num_threads(threads)
    torch.manual_seed(0)

    def way(kind: str, data: Examples) -> Call:
        layers = [[torch.tensor(array, requires_grad=True) for array in layer] for layer in setup.model.layers]
        parameters = [parameter for layer in layers for parameter in layer]
        optimizer = getattr(torch.optim, setup.optimizer)(parameters, lr=setup.rate, **{kind: True})

        def epoch(x: torch.Tensor, labels: torch.Tensor) -> None:
            for rows in torch.randperm(len(x)).split(setup.batch):
                h = x.index_select(0, rows)
                for i, (weight, bias) in enumerate(layers):
                    h = torch.addmm(bias, h.relu_() if i else h, weight)
                optimizer.zero_grad()
                functional.cross_entropy(h, labels.index_select(0, rows)).backward()
                optimizer.step()

        tensors = torch.from_numpy(data.x), torch.tensor(data.labels, dtype=torch.int64)
        answer = "[(weight.detach(), bias.detach()) for weight, bias in layers]"
        return Call(
            "epoch(*x)", {"epoch": epoch, "layers": layers, "kind": kind}, [tensors], answer, _flushing_denormals
        )

    trial = fastest(*(way(kind, examples.head(16 * setup.batch)) for kind in ("fused", "foreach")))
    return way(trial.names["kind"], examples)
