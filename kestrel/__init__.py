"""Train small neural networks and run them fast, in a fixed amount of memory.

>>> import kestrel as ks
>>> net = ks.Network([2, 8, 1], activation="tanh", output="sigmoid", seed=0)
>>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
>>> history = net.fit(x, y, optimizer=ks.Adam(0.05), epochs=300, progress=False)
>>> net.predict(x).round().ravel()
array([0., 1., 1., 0.], dtype=float32)
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

try:
    from kestrel.kernels.table import isa
except ModuleNotFoundError as error:
    if error.name != "kestrel.kernels.table":
        raise
    raise ImportError(
        f"Kestrel's compiled modules are not built for this Python in {__path__[0]}. Run `pip install -e .` in the "
        "checkout to build them there; or, if a wheel is installed, start Python outside the checkout."
    ) from None

from kestrel import threadpools
from kestrel.core.arena import Arena
from kestrel.core.matmul import matmul
from kestrel.core.matrix import Matrix
from kestrel.core.pool import set_threads, threads
from kestrel.errors import DivergenceError, FormatError
from kestrel.gradcheck import gradcheck
from kestrel.graph.node import Node
from kestrel.loading import load
from kestrel.losses import Huber
from kestrel.network import Network
from kestrel.optimizers import SGD, Adam, AdamW, CosineDecay, StepDecay

if TYPE_CHECKING:
    from kestrel import datasets
    from kestrel.estimators import MLPClassifier as MLPClassifier
    from kestrel.estimators import MLPRegressor as MLPRegressor
    from kestrel.export import export_c
    from kestrel.functions import (
        concatenate,
        dropout,
        elu,
        exp,
        gelu,
        hard_sigmoid,
        hard_swish,
        leaky_relu,
        log,
        log_softmax,
        maximum,
        minimum,
        relu,
        relu6,
        selu,
        sigmoid,
        silu,
        softmax,
        softplus,
        sqrt,
        tanh,
    )
    from kestrel.history import History
    from kestrel.interop import export_onnx, from_sklearn, from_torch
    from kestrel.layers import (
        GRU,
        LSTM,
        AveragePool1D,
        AveragePool2D,
        BatchNorm,
        Conv1D,
        Conv2D,
        Dense,
        Dropout,
        Flatten,
        GlobalAveragePool,
        GlobalMaxPool,
        Input,
        LayerNorm,
        MaxPool1D,
        MaxPool2D,
        Pad,
        PReLU,
    )
    from kestrel.quantization import quantize
    from kestrel.value import Value

# The estimators are left out, so that `import *` does not need scikit-learn.
__all__ = [
    "GRU",
    "LSTM",
    "SGD",
    "Adam",
    "AdamW",
    "Arena",
    "AveragePool1D",
    "AveragePool2D",
    "BatchNorm",
    "Conv1D",
    "Conv2D",
    "CosineDecay",
    "Dense",
    "DivergenceError",
    "Dropout",
    "Flatten",
    "FormatError",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "History",
    "Huber",
    "Input",
    "LayerNorm",
    "Matrix",
    "MaxPool1D",
    "MaxPool2D",
    "Network",
    "Node",
    "PReLU",
    "Pad",
    "StepDecay",
    "Value",
    "concatenate",
    "datasets",
    "dropout",
    "elu",
    "exp",
    "export_c",
    "export_onnx",
    "from_sklearn",
    "from_torch",
    "gelu",
    "gradcheck",
    "hard_sigmoid",
    "hard_swish",
    "isa",
    "leaky_relu",
    "load",
    "log",
    "log_softmax",
    "matmul",
    "maximum",
    "minimum",
    "quantize",
    "relu",
    "relu6",
    "selu",
    "set_threads",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "sqrt",
    "tanh",
    "threads",
]

# Names whose modules load on first use: the module, and the attribute in it or None for the module itself.
# So do the public names that are neither here nor imported above, which are functions and layers.
_LAZY: dict[str, tuple[str, str | None]] = {
    "datasets": ("kestrel.datasets", None),
    "export_c": ("kestrel.export", "export_c"),
    "History": ("kestrel.history", "History"),
    "Value": ("kestrel.value", "Value"),
    "quantize": ("kestrel.quantization", "quantize"),
    **{name: ("kestrel.interop", name) for name in ("export_onnx", "from_sklearn", "from_torch")},
    **{name: ("kestrel.estimators", name) for name in ("MLPClassifier", "MLPRegressor")},
}

threadpools.register()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY and name not in __all__:
            raise AttributeError(f"module 'kestrel' has no attribute {name!r}")
        module, attribute = _LAZY.get(name, ("kestrel.functions" if name.islower() else "kestrel.layers", name))
        loaded = importlib.import_module(module)
        globals()[name] = getattr(loaded, attribute) if attribute else loaded
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
