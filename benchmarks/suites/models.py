"""Imported ONNX models at batch 1."""

from collections.abc import Sequence

import numpy as np

import kestrel as ks
from kestrel.graph import shapes

from ..contenders import kestrel
from ..options import Options
from ..results import KESTREL, Row, Table
from ..timing import Call, race
from ..workloads import NETWORKS, POOL_INPUTS, check, pool_size

POLICIES = ("go1_policy", "tron1_policy", "godot_ppo", "godot_sac")
VISION_AND_AUDIO = ("mnist_cntk", "dtln_1", "silero_vad")
PEER, BY_HAND = "ONNX Runtime", "Built by hand"
COPIES = 7
NOTE = "ONNX Runtime uses I/O binding."


def checked_row(name: str, calls: dict[str, Call], options: Options, flops: int, batch: int = 1) -> Row:
    """Kestrel's answers are checked against the other column's."""
    ours, theirs = calls.values()
    for index in (0, -1):
        check(f"{KESTREL} on {name}", ours.result(index), theirs.result(index))
    return Row(name, race(calls, options.quick), flops, batch)


def _flops(net: ks.Network) -> int:
    """Of one row: a weight is used once at each position of a product's or a convolution's result."""
    nodes = (node for node in net._model.graph.nodes if node.op in ("matmul", "conv", "depthwise"))
    return sum(2 * shapes.size(node.shape[:-1]) * shapes.size(node.inputs[1].shape) for node in nodes)


def _against_onnx_runtime(names: Sequence[str], options: Options) -> list[Row]:
    from ..contenders import onnxruntime

    rng, rows = np.random.default_rng(options.seed), []
    for name in filter(options.wants, names):
        path = options.models / f"{name}.onnx"
        net = ks.load(path)
        (first, shape), *others = onnxruntime.input_shapes(path.read_bytes()).items()
        pool = [rng.standard_normal(shape, np.float32) for _ in range(min(pool_size(shape), POOL_INPUTS // 4))]
        # A state of zeros would let Kestrel skip its product, which no frame but the first allows.
        rest = {other: rng.uniform(-1, 1, size).astype(np.float32) for other, size in others}
        if len(net.inputs) == len(net.outputs) == 1:
            ours = Call("y = net.predict(x)", {"net": net}, pool)
        else:
            feeds = [{first: x} | rest for x in pool]
            ours = Call("y = net.run(x)", {"net": net}, feeds, f"y[{next(iter(net.outputs))!r}]")
        calls = {KESTREL: ours, PEER: onnxruntime.run(path.read_bytes(), pool, 1, rest)}
        rows.append(checked_row(name, calls, options, _flops(net)))
    return rows


def policies(options: Options) -> Table:
    return Table("Imported policies, batch 1, one thread", _against_onnx_runtime(POLICIES, options), NOTE)


def vision_and_audio(options: Options) -> Table:
    rows = _against_onnx_runtime(VISION_AND_AUDIO, options)
    return Table("Imported vision and audio models, batch 1, one thread", rows, NOTE)


def against_hand_built(options: Options) -> Table:
    from ..contenders.onnx_model import serialize

    rows = []
    for label, model in NETWORKS.items():
        if options.wants(name := f"{label}, imported"):
            inputs = model.inputs(1, options)
            pairs = [
                {
                    KESTREL: Call("y = net.predict(x)", {"net": kestrel.imported(serialize(model, 1))}, inputs),
                    BY_HAND: kestrel.predict(model, inputs, 1),
                }
                for _ in range(COPIES)
            ]
            times = [checked_row(name, calls, options, model.flops).seconds for calls in pairs]
            rows.append(Row(name, {side: min(each[side] for each in times) for side in times[0]}, model.flops, 1))
    note = (
        f"The best of {COPIES} copies each: where weights that nearly fill a cache land in it moves a time by a fifth."
    )
    return Table("An imported perceptron and the same one built by hand, batch 1", rows, note)
