"""Train small neural networks and run them fast, in a fixed amount of memory.

>>> import kestrel as ks
>>> net = ks.Network([2, 8, 1], activation="tanh", output="sigmoid", seed=0)
>>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
>>> history = net.fit(x, y, optimizer=ks.Adam(0.05), epochs=300, progress=False)
>>> net.predict(x).round().ravel()
array([0., 1., 1., 0.], dtype=float32)
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

try:
    from kestrel.core.pool import set_threads, threads
    from kestrel.kernels.table import isa
except ModuleNotFoundError as error:
    if error.name not in ("kestrel.core.pool", "kestrel.kernels.table"):
        raise
    raise ImportError(
        f"Kestrel's compiled modules are not built for this Python in {__path__[0]}. Run `pip install -e .` in the "
        "checkout to build them there; or, if a wheel is installed, start Python outside the checkout."
    ) from None
except ValueError as error:  # about KESTREL_THREADS or KESTREL_ISA
    # `kestrel` and `python -m kestrel` import the package before `cli` can turn an error into one line.
    if {"kestrel", "kestrel.exe", "-mkestrel"} & set(map(os.path.basename, sys.orig_argv[-len(sys.argv) :][:1])):
        sys.exit(f"kestrel: {error}")
    raise

from kestrel import threadpools
from kestrel.core.arena import Arena
from kestrel.core.matmul import matmul
from kestrel.core.matrix import Matrix
from kestrel.errors import DivergenceError, FormatError
from kestrel.graph.node import Node
from kestrel.loading import load
from kestrel.network import Network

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
    from kestrel.gradient_check import gradcheck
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
    from kestrel.losses import Huber
    from kestrel.optimizers import SGD, Adam, AdamW, CosineDecay, StepDecay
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

# Modules that load on first use, and the public names that each gives.
_LAZY = {
    "estimators": "MLPClassifier MLPRegressor",
    "export": "export_c",
    "functions": "concatenate dropout elu exp gelu hard_sigmoid hard_swish leaky_relu log log_softmax maximum minimum "
    "relu relu6 selu sigmoid silu softmax softplus sqrt tanh",
    "gradient_check": "gradcheck",
    "history": "History",
    "interop": "export_onnx from_sklearn from_torch",
    "layers": "AveragePool1D AveragePool2D BatchNorm Conv1D Conv2D Dense Dropout Flatten GlobalAveragePool "
    "GlobalMaxPool GRU Input LayerNorm LSTM MaxPool1D MaxPool2D Pad PReLU",
    "losses": "Huber",
    "optimizers": "Adam AdamW CosineDecay SGD StepDecay",
    "quantization": "quantize",
    "value": "Value",
}

threadpools.register()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "datasets":
            return importlib.import_module("kestrel.datasets")
        for module, names in _LAZY.items():
            if name in names.split():
                return globals().setdefault(name, getattr(importlib.import_module(f"kestrel.{module}"), name))
        raise AttributeError(f"module 'kestrel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
