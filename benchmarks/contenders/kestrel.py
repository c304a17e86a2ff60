"""Kestrel, called the plain way."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import kestrel as ks

from ..timing import Call
from ..workloads import Array, ConvModel, Examples, Model, Setup


@contextmanager
def _using(threads: int) -> Iterator[None]:
    ks.set_threads(threads)
    yield


def network(model: Model, output: str = "linear") -> ks.Network:
    net = ks.Network(list(model.sizes), activation=model.activation, output=output, seed=0)
    net.set_weights([array for layer in model.layers for array in layer])
    return net


def imported(model_bytes: bytes) -> ks.Network:
    with TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(model_bytes)
        return ks.load(Path(folder, "model.onnx"))


# Where a copy of the weights lands in the cache moves a time by up to a fifth, so one and two threads share a copy.
_shared_network = lru_cache(maxsize=1)(network)


def predict(model: Model, inputs: list[Array], threads: int) -> Call:
    return Call("y = net.predict(x)", {"net": _shared_network(model)}, inputs, context=partial(_using, threads))


def train(setup: Setup, examples: Examples, threads: int) -> Call:
    net = setup.model.network() if isinstance(setup.model, ConvModel) else network(setup.model, "softmax")
    start = {"optimizer": getattr(ks, setup.optimizer)(setup.rate), "seed": 0}

    def epoch(x: Array, labels: Array) -> None:
        net.fit(x, labels, loss="cross_entropy", epochs=1, batch_size=setup.batch, progress=False, **start)
        start.clear()  # later epochs continue the optimizer and the shuffle

    layers = "list(zip(net.get_weights()[::2], net.get_weights()[1::2]))"
    return Call("epoch(*x)", {"epoch": epoch, "net": net}, [examples], layers, partial(_using, threads))
