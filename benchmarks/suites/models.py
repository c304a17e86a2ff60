"""Imported ONNX models at batch 1."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import kestrel as ks

from ..contenders import kestrel
from ..options import Options
from ..results import KESTREL, Row, Table
from ..timing import Call, race
from ..workloads import NETWORKS, POOL_INPUTS, check

MODELS = ("go1_policy", "tron1_policy", "godot_ppo", "godot_sac")
PEER, BY_HAND = "ONNX Runtime", "Built by hand"


def _row(name: str, net: ks.Network, calls: dict[str, Call], options: Options) -> Row:
    """Kestrel's answers are checked against the other column's."""
    ours, theirs = calls.values()
    for index in (0, -1):
        check(f"{KESTREL} on {name}", ours.result(index), theirs.result(index))
    flops = 2 * sum(weight.size for weight in net.get_weights() if weight.ndim > 1)
    return Row(name, race(calls, options.quick), flops, 1)


def against_onnx_runtime(options: Options) -> Table:
    from ..contenders import onnxruntime

    rng, rows = np.random.default_rng(options.seed), []
    for name in filter(options.wants, MODELS):
        path = options.models / f"{name}.onnx"
        net = ks.load(path)
        shapes = onnxruntime.input_shapes(path.read_bytes())
        (first, shape), *others = shapes.items()
        pool = [rng.standard_normal(shape, np.float32) for _ in range(POOL_INPUTS // 4)]
        rest = {other: np.zeros(size, np.float32) for other, size in others}
        if len(net.inputs) == len(net.outputs) == 1:
            ours = Call("y = net.predict(x)", {"net": net}, pool)
        else:
            feeds = [{first: x} | rest for x in pool]
            ours = Call("y = net.run(x)", {"net": net}, feeds, f"y[{next(iter(net.outputs))!r}]")
        rows.append(_row(name, net, {KESTREL: ours, PEER: onnxruntime.run(path.read_bytes(), pool, 1, rest)}, options))
    return Table("Imported models, batch 1, one thread", rows, "ONNX Runtime uses I/O binding.")


def against_hand_built(options: Options) -> Table:
    from ..contenders.onnx_model import serialize

    rows = []
    for label, model in NETWORKS.items():
        if options.wants(name := f"{label}, imported"):
            with TemporaryDirectory() as folder:
                Path(folder, "model.onnx").write_bytes(serialize(model, 1))
                net = ks.load(Path(folder, "model.onnx"))
            inputs = model.inputs(1, options)
            calls = {
                KESTREL: Call("y = net.predict(x)", {"net": net}, inputs),
                BY_HAND: kestrel.predict(model, inputs, 1),
            }
            rows.append(_row(name, net, calls, options))
    return Table("An imported perceptron and the same one built by hand, batch 1", rows)
