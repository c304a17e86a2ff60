"""A network whose weights, activations and training lie on a GPU."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kestrel import checks
from kestrel.checkpoint import capture, restore
from kestrel.cuda import open_back_end
from kestrel.model import Model
from kestrel.network import LabelledNetwork, Network

if TYPE_CHECKING:
    from kestrel.cuda.forward import Executor


class GpuNetwork(Network):
    """Made by `Network.to`. Only prediction differs here; training goes through the model's back end."""

    _executor: Executor

    def _bind(self, model: Model, lender: Network | None = None) -> None:
        """Contexts share one executor: a network's work on the GPU is in one order, whoever starts it."""
        from kestrel.cuda.forward import Executor

        self._model, self._arena = model, model.arena
        self._executor = (
            vars(lender)["_executor"]
            if lender
            else Executor(model.code, model.weights, model.arena, model.graph.labelled)
        )

    def predict(self, x: Any, out: Any = None) -> Any:
        graph = self._model.graph
        if len(graph.inputs) == len(graph.outputs) == 1 and not isinstance(x, Mapping):
            return self._executor.predict(x, out)
        return self._predict_several(x, out)

    def _port_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return self._executor.names

    def run(self, inputs: Mapping[str, Any], out: dict[str, Any] | None = None) -> dict[str, Any]:
        return self._executor.run(inputs, out)


class LabelledGpuNetwork(LabelledNetwork, GpuNetwork):
    pass


def moved(network: Network, device: object, precision: str) -> Network:
    """The copy goes by way of a checkpoint. `device` may also be a torch.device, which prints as its name."""
    place = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if place is None:
        raise ValueError(f"device must be 'cpu', 'cuda' or one such as 'cuda:1'; got {device!r}")
    on_cpu, old = place[0] == "cpu", network._model
    allowed = dict.fromkeys(["float32"] if on_cpu else ["float32", "float16"])
    checks.choice(precision, f"precision on {place[0]}", allowed)
    back_end = None if on_cpu else open_back_end(old.graph, int(place[1]) if place[1] else None, precision)
    model = restore(capture(old, True), back_end)
    # A file holds neither a custom loss nor which object the optimizer is, by which `fit` knows to continue it.
    model.losses = dict(old.losses)
    if model.run and old.run and model.run.optimizer.describe() == old.run.optimizer.describe():
        model.run.optimizer = old.run.optimizer
    copy = (Network if isinstance(network, GpuNetwork) else type(network))._of(model)
    vars(copy).update(network._attributes())
    return copy
