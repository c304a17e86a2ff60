"""One adapter for each library, imported on first use. An adapter has one or both of:

    predict(model, inputs, threads) -> Call    whose answer is the output for the last input taken
    train(setup, examples, threads) -> Call    one epoch a call; its answer is the (weight, bias) of each layer

Those for model files also have `run(model_bytes, inputs, threads)`, for any model with one input and one output.
`gpu` holds all three contenders on a GPU.
"""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from ..results import KESTREL

MODULES = {
    KESTREL: "kestrel",
    "LiteRT": "litert",
    "ONNX Runtime": "onnxruntime",
    "OpenVINO": "openvino",
    "NumPy": "numpy",
    "PyTorch": "torch",
    "JAX": "jax",
    "scikit-learn": "sklearn",
}


class Entrant(NamedTuple):
    adapter: ModuleType
    threads: int


def lineup(*peers: str, threads: int = 1) -> dict[str, Entrant]:
    """Kestrel, then the named peers."""
    return {name: Entrant(import_module(f".{MODULES[name]}", __name__), threads) for name in (KESTREL, *peers)}
