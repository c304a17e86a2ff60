"""Conditions that make other engines many times slower: denormal numbers, and more threads than cores."""

import subprocess
import sys

import numpy as np

import kestrel as ks

from ..options import Options
from ..results import Row, Table
from ..timing import Call, race
from ..workloads import NETWORKS

USUAL, STRAINED = "Usual", "Strained"
DENORMAL = 1e-40
EPOCH = "net.fit(x, y, epochs=1, batch_size=128, progress=False)"
TRAINING = f"""
import numpy as np, kestrel as ks, sys
ks.set_threads(int(sys.argv[1]))
x = np.random.default_rng(0).standard_normal((12_800, 784), np.float32)
net, y = ks.Network([784, 512, 256, 10], output="softmax", seed=0), x[:, :10].argmax(1)
for _ in range(10): {EPOCH}
"""


def _two_processes(threads: int) -> None:
    for process in [subprocess.Popen([sys.executable, "-c", TRAINING, str(threads)]) for _ in range(2)]:
        if process.wait():
            raise RuntimeError("a training process failed")


def _prediction(inputs: float, weights: float) -> Call:
    net = ks.Network(NETWORKS["policy"].sizes, "tanh", seed=0)
    net.set_weights([w * weights for w in net.get_weights()])
    x = np.random.default_rng(0).standard_normal((32, NETWORKS["policy"].sizes[0])) * inputs
    return Call("net.predict(x)", {"net": net}, [x.astype(np.float32)])


def _adam(inputs: float) -> Call:
    """Inputs of 1e-19 give the first layer gradients whose squares, and so its second moments, are denormal."""
    x = np.random.default_rng(0).standard_normal((1280, 256), np.float32)
    return Call(
        EPOCH, {"net": ks.Network([256, 64, 10], "tanh", seed=0), "y": x[:, :10].copy()}, [x * np.float32(inputs)]
    )


def slowdowns(options: Options) -> Table:
    ks.set_threads(1)
    pairs = {
        "Denormal inputs": (_prediction(1, 1), _prediction(DENORMAL, 1)),
        "Denormal weights": (_prediction(1, 1), _prediction(1, DENORMAL)),
        "Denormal Adam moments": (_adam(1), _adam(1e-19)),
        "Two processes train on two cores, with two threads each instead of one": tuple(
            Call("run(x)", {"run": _two_processes}, [threads]) for threads in (1, 2)
        ),
    }
    rows = [
        Row(name, race(dict(zip((USUAL, STRAINED), pair, strict=True)), options.quick))
        for name, pair in pairs.items()
        if options.wants(name)
    ]
    return Table("Under strain", rows, ratios=False)
