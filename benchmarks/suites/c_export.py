"""Exported C against emlearn's C for the same network, both compiled at -O2."""

import ctypes
import os
import shlex
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import kestrel as ks

from ..options import Options
from ..results import KESTREL, Row, Table
from ..timing import Call, race
from ..workloads import NETWORKS, Model, check

COMPILER = os.environ.get("CC", "cc")
FLOPS_A_CALL = 10**6  # at least, so that the cost of a call from Python does not count
NOTE = (
    f"One row at a time, in a loop in C, built with `{COMPILER} -O2`. emlearn has no ELU, so that network is left out."
)

LOOP = """
void run(const float *rows, float *results, int count)
{
    for (int i = 0; i < count; i++)
        predict(rows + i * INPUTS, results + i * OUTPUTS);
}
"""
OURS = """
#define MODEL_IMPLEMENTATION
#include "model.h"
static float arena[MODEL_ARENA_BYTES / sizeof(float)];
static void predict(const float *x, float *y) { model_predict(x, y, arena); }
"""
THEIRS = """
static void predict(const float *x, float *y) { eml_net_regress(&net, x, INPUTS, y, OUTPUTS); }
"""


def _sources(model: Model, folder: Path) -> dict[str, str]:
    from emlearn.net import c_generate_net_loadable

    net = ks.Network(model.sizes, model.activation)
    net.set_weights([array for layer in model.layers for array in layer])
    ks.export_c(net, folder / "model.h")
    weights, biases = zip(*model.layers, strict=True)
    activations = [model.activation] * (len(weights) - 1) + ["identity"]
    return {KESTREL: OURS, "emlearn": c_generate_net_loadable(activations, weights, biases, "net") + THEIRS}


def _row(name: str, model: Model, options: Options) -> Row:
    from emlearn import includedir

    count = -(-FLOPS_A_CALL // model.flops)
    batches, calls = model.inputs(count, options), {}
    results = np.empty((count, model.sizes[-1]), np.float32)
    flags = ["-O2", "-shared", "-fPIC", "-fno-semantic-interposition", "-I", includedir]
    flags += [f"-DINPUTS={model.sizes[0]}", f"-DOUTPUTS={model.sizes[-1]}"]
    with TemporaryDirectory() as folder:
        for i, (who, source) in enumerate(_sources(model, Path(folder)).items()):
            Path(folder, f"{i}.c").write_text(source + LOOP)
            subprocess.run([*shlex.split(COMPILER), *flags, f"{i}.c", "-lm", "-o", f"{i}.so"], cwd=folder, check=True)
            names = {"run": ctypes.CDLL(f"{folder}/{i}.so").run, "out": ctypes.c_void_p(results.ctypes.data)}
            pointers = [ctypes.c_void_p(batch.ctypes.data) for batch in batches]
            calls[who] = Call(f"run(x, out, {count})", names | {"y": results}, pointers)
            results.fill(np.nan)
            check(f"{who} on {name}", calls[who].result(), model.reference(batches[0]))
    seconds = {who: each / count for who, each in race(calls, options.quick).items()}
    return Row(f"{name}, {model}", seconds, model.flops, 1)


def against_emlearn(options: Options) -> Table:
    chosen = {name: model for name, model in NETWORKS.items() if model.activation != "elu" and options.wants(name)}
    return Table("Exported C on the host", [_row(name, model, options) for name, model in chosen.items()], NOTE)
