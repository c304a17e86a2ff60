"""The network: a graph, its weights and its activations in one arena."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from kestrel import checks
from kestrel.checkpoint import capture, restore
from kestrel.core.arena import Arena
from kestrel.core.forward import Executor
from kestrel.graph import file, shapes
from kestrel.graph.model import Graph
from kestrel.graph.node import Array, Parameter
from kestrel.model import Model

# What a process that only loads and predicts does not need is imported on first use, to keep its start short.
if TYPE_CHECKING:
    from kestrel.core.backprop import Trainer
    from kestrel.graph.integer_ends import IntegerEnds
    from kestrel.history import Evaluation, History
    from kestrel.layers import Activation, Ends
    from kestrel.losses import Loss
    from kestrel.optimizers import Optimizer
    from kestrel.report import Report
    from kestrel.stream import Stream
    from kestrel.summary import Summary
    from kestrel.training import Callback

Data: TypeAlias = ArrayLike | Mapping[str, ArrayLike]
Losses: TypeAlias = "Loss | Mapping[str, Loss] | None"
ClassWeights: TypeAlias = Sequence[float] | Mapping[Any, float] | None


def _initialised(graph: Graph, seed: int | None) -> Model:
    generator = np.random.default_rng(None if seed is None else checks.whole(seed, "seed", 0))
    return Model(graph, [p.initial(generator, p.shape) for p in graph.parameters.values() if isinstance(p, Parameter)])


def _unpickle(kind: type[Network], metadata: dict[str, str], tensors: dict[str, Array], *place: str) -> Network:
    network = kind._of(restore(file.Contents(metadata, tensors)))
    return network.to(*place) if place else network


class Network(Executor):
    """A multilayer perceptron with these `sizes`, inputs first; `from_graph` makes any other network.

    `activation` follows each hidden layer, then `dropout`; `output` follows the last. Each is a name or a function.

    >>> net = Network([784, 128, 10], output="softmax", seed=0)
    >>> net.predict(np.zeros((5, 784))).shape
    (5, 10)
    """

    report: Report | None = None  # what `quantize` measured, on the network that it returns

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation = "relu",
        output: Activation = "linear",
        *,
        seed: int | None = None,
        init: str = "xavier",
        dropout: float = 0.0,
    ) -> None:
        from kestrel import layers

        model = _initialised(layers.stack(sizes, activation, output, init, dropout), seed)
        self._bind(model)

    @classmethod
    def from_graph(cls, inputs: Ends, outputs: Ends, *, seed: int | None = None) -> Self:
        """The network between `inputs` and `outputs`. Each is a node, a list of them, or a dict that names them.

        >>> import kestrel as ks
        >>> x = ks.Input(4)
        >>> Network.from_graph(x, x + ks.relu(ks.Dense(4)(x)), seed=0).layers
        ['dense0']
        """
        from kestrel import layers

        return cls._of(_initialised(layers.connect(inputs, outputs), seed))

    @classmethod
    def _of(cls, model: Model, lender: Network | None = None) -> Self:
        kind: Any = LabelledNetwork if model.graph.labelled else cls
        if model.back_end.device != "cpu":
            from kestrel import gpu

            kind = gpu.LabelledGpuNetwork if model.graph.labelled else gpu.GpuNetwork
        network: Self = kind.__new__(kind)
        network._bind(model, lender)
        return network

    def _bind(self, model: Model, lender: Network | None = None) -> None:
        arena: Arena = model.arena
        if lender is not None:
            arena = Arena(model.code.program_bytes(model.slots, borrows=True) + model.levels_bytes)
        Executor.__init__(self, model.code, model.weights, arena, model.slots, lender)
        self._model, self._arena = model, arena
        if model.levels:  # in place of the method, so that a call has no Python frame
            vars(self)["predict_int8"] = model.levels.executor(self, model.weights, arena, model.slots).predict

    def context(self) -> Self:
        """A network with the same weights and its own activations, so that two threads predict at once.

        >>> net = Network([4, 2], seed=0)
        >>> workers = [net.context() for _ in range(4)]
        """
        return self._of(self._model, self)

    def to(self, device: str, precision: str = "float32") -> Network:
        """A copy, with its training state, on "cuda", "cuda:N" or "cpu". docs/gpu.md describes the GPU.

        With `precision="float16"`, a GPU rounds the two sides of each product to float16 when it predicts.

        >>> Network([4, 2], seed=0).to("cpu").device
        'cpu'
        """
        from kestrel.gpu import moved

        return moved(self, device, precision)

    @property
    def device(self) -> str:
        """Where it runs: "cpu", or a GPU such as "cuda:0"."""
        return self._model.back_end.device

    def _integer_ends(self) -> IntegerEnds:
        """Raises ValueError, with the reason, unless the network is fully integer."""
        from kestrel.graph.integer_ends import integer_ends

        return self._model.levels.ends if self._model.levels else integer_ends(self._model.graph)

    def predict_int8(self, q: Data, out: Any = None) -> Any:
        """For a fully integer network: int8 levels in and out, as `predict` takes them or, in dicts, as `run` does.

        >>> import kestrel as ks
        >>> small = ks.quantize(Network([2, 3], seed=0), [[0, 1], [1, -1]])
        >>> scale, zero_point = small.input_scales["input"]
        >>> small.predict_int8([zero_point, zero_point + round(0.5 / scale)]).dtype
        dtype('int8')
        """
        self._integer_ends()  # a network that passes has the compiled call bound over this method
        return vars(self)["predict_int8"](q, out)

    @property
    def input_scales(self) -> Mapping[str, tuple[float, int]]:
        """For `predict_int8`, each input's scale and zero point: a real value is scale * (level - zero_point)."""
        return dict(self._integer_ends().input_scales)

    @property
    def output_scales(self) -> Mapping[str, tuple[float, int]]:
        """The same for each output."""
        return dict(self._integer_ends().output_scales)

    def stream(self, state: Mapping[str, str]) -> Stream:
        """Runs the network a frame at a time. `state` names, for each output that is state, the input that it feeds.

        >>> import kestrel as ks
        >>> x, h = ks.Input(3, "frame"), ks.Input(8, "h")
        >>> y, new_h = ks.GRU(8).with_state(x, h)
        >>> net = Network.from_graph([x, h], {"y": ks.Dense(1)(y), "new_h": new_h}, seed=0)
        >>> net.stream({"new_h": "h"}).step([1, 2, 3]).shape
        (1,)
        """
        from kestrel.stream import Stream

        return Stream(self, self._model.graph, state)

    @property
    def arena(self) -> Arena:
        """The block that holds the weights and activations; for a context, its activations."""
        return self._arena

    @property
    def arena_bytes(self) -> int:
        return self._arena.capacity

    @property
    def inputs(self) -> dict[str, tuple[int | None, ...]]:
        """The shape of each input, with None for the batch."""
        return {name: shapes.public(node.shape) for name, node in self._model.graph.inputs.items()}

    @property
    def outputs(self) -> dict[str, tuple[int | None, ...]]:
        """The shape of each output, with None for the batch."""
        return {name: shapes.public(node.shape) for name, node in self._model.graph.outputs.items()}

    @property
    def layers(self) -> list[str]:
        """The names of the layers that have weights, in the order of `get_weights`."""
        return list(self._model.graph.layers)

    @property
    def classes(self) -> Array | None:
        """The label of each output column, for an imported classifier that had them. `fit` takes these labels."""
        return np.array(self._model.graph.classes) if self._model.graph.classes else None

    def summary(self) -> Summary:
        """A table of the layers and the memory, as text.

        >>> "Parameters: 58" in Network([4, 8, 2], seed=0).summary()
        True
        """
        from kestrel.summary import summarise

        return summarise(self._model, self.arena_bytes)

    def __repr__(self) -> str:
        graph = self._model.graph
        size = "quantized" if graph.quantized else f"{graph.parameter_count:,} parameters"
        place = "" if self.device == "cpu" else f", on {self._model.back_end.description}"
        return f"<Network {self.inputs} -> {self.outputs}, {size}{place}>"

    def get_weights(self) -> list[Array]:
        """Copies of the parameters, [W0, b0, W1, b1, ...], with each W shaped (inputs, outputs).

        >>> [w.shape for w in Network([4, 8, 2], seed=0).get_weights()]
        [(4, 8), (8,), (8, 2), (2,)]
        """
        return self._model.layout.unpack(self._model.weights.read()[0])

    def set_weights(self, weights: Sequence[ArrayLike]) -> None:
        """Replace every parameter, or none if one has the wrong shape or is not finite.

        >>> net = Network([2, 1])
        >>> net.set_weights([[[1], [2]], [3]])
        >>> net.predict([1, 1])
        array([6.], dtype=float32)
        """
        self._model.weights.write(self._model.packed(list(weights)))

    def freeze(self, *layers: str | int) -> None:
        """Keep these layers, by name or position, as they are in later training; with none given, all layers.

        >>> Network([4, 8, 2], seed=0).freeze(0)
        """
        self._model.frozen |= self._parameters_of(layers)

    def unfreeze(self, *layers: str | int) -> None:
        """Let these layers train again; with none given, all layers.

        >>> Network([4, 8, 2], seed=0).unfreeze("dense0")
        """
        self._model.frozen -= self._parameters_of(layers)

    def _parameters_of(self, chosen: Sequence[str | int]) -> set[str]:
        known, names = self._model.graph.layers, self.layers
        for layer in chosen:
            if layer not in (known if isinstance(layer, str) else range(-len(names), len(names))):
                raise ValueError(f"there is no layer {layer!r}; the layers are {names}")
        return {name for layer in chosen or names for name in known[layer if isinstance(layer, str) else names[layer]]}

    def fit(
        self,
        x: Data,
        y: Data,
        *,
        loss: Losses = None,
        optimizer: Optimizer | None = None,
        epochs: int = 10,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        gradient: str = "backprop",
        sample_weight: ArrayLike | None = None,
        class_weight: ClassWeights = None,
        validation: tuple[Any, ...] | None = None,
        patience: int | None = None,
        restore_best: bool = False,
        callback: Callback | None = None,
        progress: bool = True,
    ) -> History:
        """Train for `epochs` passes over the data. docs/training.md describes each option.

        The loss, optimizer, batch size, shuffle and seed that are not given continue from the last `fit`. At first
        they are the loss that suits the output, Adam(1e-3), 32, True and 0.

        >>> net = Network([1, 1], seed=0)
        >>> history = net.fit([[0], [1]], [1, 3], epochs=5, progress=False)
        >>> history.loss[-1] < history.loss[0]
        True
        """
        from kestrel import training

        return training.fit(
            self._model,
            self._model.objective(loss, y, sample_weight is not None, class_weight),
            (x, y, sample_weight),
            optimizer=optimizer,
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            gradient=gradient,
            validation=validation,
            patience=patience,
            restore_best=restore_best,
            callback=callback,
            progress=progress,
        )

    def trainer(
        self,
        *,
        loss: Losses = None,
        optimizer: Optimizer | None = None,
        batch_size: int = 32,
        seed: int | None = None,
        gradient: str = "backprop",
        weighted: bool = False,
        class_weight: ClassWeights = None,
    ) -> Trainer:
        """A function that takes one step on up to `batch_size` rows, or one row, and returns their cost before it.

        With `weighted` it takes a weight for each row as well. A schedule counts each step as an epoch. It trains
        the layers that are not frozen when it is made.

        >>> step = Network([2, 1], seed=0).trainer(loss="mse", batch_size=8)
        >>> step([[1, 2]], [3]) > step([[1, 2]], [3])
        True
        """
        from kestrel import training

        objective = self._model.objective(loss, None, weighted, class_weight)
        return training.trainer(self._model, objective, optimizer, batch_size, gradient, seed)

    def evaluate(self, x: Data, y: Data, *, loss: Losses = None, sample_weight: ArrayLike | None = None) -> Evaluation:
        """The loss on this data, with dropout off, and a classifier's accuracy.

        >>> Network([2, 2], output="softmax", seed=0).evaluate([[0, 0], [0, 0]], [0, 1]).accuracy
        0.5
        """
        from kestrel import training

        objective = self._model.objective(loss, y, sample_weight is not None)
        arrays, rows = training.as_arrays(self._model, objective, x, y, sample_weight)
        return training.evaluate(self._model, objective, arrays, rows)

    def gradients(
        self,
        x: Data,
        y: Data,
        *,
        loss: Losses = None,
        gradient: str = "backprop",
        sample_weight: ArrayLike | None = None,
    ) -> list[Array]:
        """The gradient of the loss on all of this data, with dropout off, in the order of `get_weights`.

        >>> [g.shape for g in Network([2, 1], seed=0).gradients([[1, 2]], [3])]
        [(2, 1), (1,)]
        """
        from kestrel import training

        objective = self._model.objective(loss, y, sample_weight is not None)
        arrays, rows = training.as_arrays(self._model, objective, x, y, sample_weight)
        return training.gradients(self._model, objective, arrays, rows, gradient)

    def save(self, path: str | os.PathLike[str], *, checkpoint: bool = True) -> None:
        """Write a safetensors file, atomically. As a checkpoint it holds all that a later `fit` needs to continue.

        >>> Network([2, 1], seed=0).save("model.safetensors", checkpoint=False)
        """
        file.write(capture(self._model, checkpoint), path)

    def __reduce__(self) -> tuple[Callable[..., Network], tuple[Any, ...], dict[str, Any]]:
        back_end = self._model.back_end
        kind, *place = (type(self),) if self.device == "cpu" else (Network, back_end.device, back_end.precision)
        return _unpickle, (kind, *capture(self._model, True), *place), self._attributes()

    def _attributes(self) -> dict[str, Any]:
        """Those that a copy takes along."""
        made = ("_model", "_arena", "_executor", "predict_int8")
        return {name: value for name, value in vars(self).items() if name not in made}


class LabelledNetwork(Network):
    """A network with outputs that are class labels. The plan computes their indices, which are looked up here."""

    def _bind(self, model: Model, lender: Network | None = None) -> None:
        super()._bind(model, lender)
        self._labels = np.array(model.graph.classes)

    def predict(self, x: Data, out: Array | None = None) -> Any:
        results = self._predict_several(x, out)
        return results[0] if isinstance(results, tuple) and len(results) == 1 else results

    def run(self, inputs: Mapping[str, ArrayLike], out: dict[str, Array] | None = None) -> dict[str, Array]:
        labelled = self._model.graph.labelled
        if out is not None and not set(labelled).isdisjoint(out):
            raise ValueError(f"{labelled} hold class labels, which cannot be written to out")
        results = super().run(inputs, out)
        return results | {name: np.asarray(self._labels[results[name]]) for name in labelled}
