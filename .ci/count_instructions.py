"""Prints the instructions in one `predict`, NEON beside scalar. `count-instructions` runs this under qemu."""

import os
from pathlib import Path

import numpy as np

import kestrel as ks
from benchmarks.workloads import NETWORKS
from kestrel.kernels import table

CALLS = 4


def instructions_so_far():
    os.getppid()  # the signal that instruction_counter.c waits for
    return int(Path(os.environ["INSTRUCTION_COUNT_FILE"]).read_text())


def instructions_in(calls, net, x, out):
    start = instructions_so_far()
    for _ in range(calls):
        net.predict(x, out)
    return instructions_so_far() - start


def instructions_a_call(model, batch, isa):
    """The difference between two runs of calls, which leaves out the cost of counting."""
    table.use(isa)
    net = ks.Network(model.sizes, activation=model.activation)
    net.set_weights([array for layer in model.layers for array in layer])
    x = np.random.default_rng(0).standard_normal((batch, model.sizes[0]), np.float32)
    out = net.predict(x)
    np.testing.assert_allclose(out, model.reference(x), atol=1e-4)
    instructions_in(1, net, x, out)  # warms the interpreter's caches
    return (instructions_in(1 + CALLS, net, x, out) - instructions_in(1, net, x, out)) // CALLS


def main():
    ks.set_threads(1)
    print("| Network | Batch | Scalar | NEON | Scalar / NEON | Multiply-adds for each NEON instruction |")
    print("|---|---|---|---|---|---|")
    for name in ("tiny", "policy", "locomotion", "anomaly"):
        model = NETWORKS[name]
        for batch in (1, 32):
            scalar, neon = (instructions_a_call(model, batch, isa) for isa in ("scalar", "neon"))
            work = batch * model.flops / 2
            print(f"| {name} | {batch} | {scalar:,} | {neon:,} | {scalar / neon:.1f} | {work / neon:.2f} |")


if __name__ == "__main__":
    main()
