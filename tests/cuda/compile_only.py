"""Compiles the kernels of some work for a GPU that is not there, and prints what each needs of it as JSON.

    TRITON_INTERPRET=0 python -m tests.cuda.compile_only 90 policy training

Launches go through Triton's own specialisation and compiler, down to machine code, but nothing runs.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import kestrel as ks
from kestrel.cuda import device, source
from kestrel.graph.node import OPS, apply

SHARED_BYTES = {"80": 163 * 1024, "86": 99 * 1024, "89": 99 * 1024, "90": 227 * 1024}  # for one program


def predict(sizes, activation, rows, precision="float32"):
    gpu = ks.Network(sizes, activation, seed=0).to("cuda", precision)
    gpu.predict(torch.empty(rows, sizes[0], dtype=getattr(torch, precision)))


def fit(sizes, batch, optimizer, **options):
    gpu = ks.Network(sizes, output="softmax", seed=0, **options).to("cuda")
    x, y = np.zeros((2 * batch, sizes[0]), np.float32), np.zeros(2 * batch, int)
    gpu.fit(x, y, optimizer=optimizer, batch_size=batch, epochs=1, progress=False)
    return gpu, x, y


def primitives():
    """Each one, with both ways of folding and a product for each row."""
    a, b = ks.Input(5, "a"), ks.Input(300, "b")
    total = a.apply("argmax").apply("to_float")
    for op, rules in OPS.items():
        if rules.elementwise and not rules.formula and rules.takes == "float32":
            with contextlib.suppress(ValueError):
                total = apply(op, total)
            with contextlib.suppress(ValueError):
                total = apply(op, total, a)
    outer = a.reshape(-1, 5, 1) @ a.reshape(-1, 1, 5)
    net = ks.Network.from_graph([a, b], [total, total.apply("argmax"), b.max(1), outer, ks.Dense(1)(a)])
    net.to("cuda").run({"a": np.zeros(5), "b": np.zeros(300)})


def training():
    gpu, x, y = fit([20, 16, 3], 600, ks.SGD(0.1, 0.9, nesterov=True, clip_norm=1), dropout=0.1)
    gpu.evaluate(x, y)


def random_graphs():
    from tests.graph.recipes import Recipe

    for seed in range(int(os.environ.get("KESTREL_GPU_GRAPHS", 6))):
        recipe = Recipe([seed, 9])
        gpu, rows = ks.Network.from_graph(recipe.inputs, recipe.outputs).to("cuda"), recipe.pick((1, 40, 700))
        x, y = recipe.draw(recipe.inputs, rows), recipe.draw(recipe.outputs, rows)
        gpu.run(x)
        gpu.fit(x, y, loss=lambda output, target: abs(output - target), batch_size=rows, epochs=1, progress=False)


WORK = {
    "random": random_graphs,
    "primitives": primitives,
    "policy": lambda: [predict([48, 300, 64, 12], "elu", 4096, precision) for precision in ("float32", "float16")],
    "training": training,
    "adam": lambda: fit([784, 128, 10], 64, ks.Adam()),
    "long-positions": mock.patch.object(source, "LONG", 1)(lambda: fit([20, 300, 3], 600, ks.Adam(), dropout=0.1)),
    "large-adam": lambda: fit([64, 64, 64, 64, 10], 16384, ks.Adam()),
    **{
        f"{name}-{precision}": lambda case=case, precision=precision: predict(*case, precision)
        for precision in ("float32", "float16")
        for name, case in {
            "small-64x4": ([64] * 5, "relu", 4096),
            "large-64x4": ([64] * 5, "relu", 2**16),
            "locomotion": ([48, 512, 256, 128, 12], "elu", 4096),
            "large-locomotion": ([48, 512, 256, 128, 12], "elu", 2**15),
            "128x3": ([100, 128, 128, 128, 4], "tanh", 2**16),
            "wide": ([1000, 1024, 333, 200, 7], "tanh", 2**14),
        }.items()
    },
}


def needs(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "target": re.search(r"\.target (\w+)", kernel.asm["ptx"])[1],
        "warps": kernel.metadata.num_warps,
        "registers": registers,
        "spilled": stack,
        "shared": kernel.metadata.shared,
        "tensor_cores": "wgmma" if "wgmma" in kernel.asm["ptx"] else "mma" if "mma.sync" in kernel.asm["ptx"] else None,
    }


def main(capability, *names):
    target, compiled = GPUTarget("cuda", int(capability), 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )

    def launcher(function, grid):
        def compile_only(*arguments, **options):
            kernel = function.warmup(*arguments, grid=grid, **options)
            if kernel.metadata.shared > (limit := SHARED_BYTES[capability]):  # as when a GPU loads the kernel
                raise triton.OutOfResources(kernel.metadata.shared, limit, "shared memory")
            if kernel.hash not in compiled:
                compiled[kernel.hash] = kernel
                print(json.dumps({"work": name, "programs": grid[0], **needs(kernel)}), flush=True)

        return compile_only

    host_memory = SimpleNamespace(knobs=SimpleNamespace(runtime=SimpleNamespace(interpret=True)))
    with (
        mock.patch.object(triton.JITFunction, "__getitem__", launcher),
        mock.patch.object(device, "triton", host_memory),
    ):
        for name in names or WORK:
            WORK[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
