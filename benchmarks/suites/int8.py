"""Quantized networks: the MLPerf Tiny models against LiteRT, and perceptrons against int8 and float32 peers."""

import itertools
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np

import kestrel as ks

from ..contenders import kestrel, lineup
from ..options import Options
from ..results import KESTREL, Row, Table
from ..timing import Call, fastest, race
from ..workloads import NETWORKS, Array, Model
from .inference import PEERS, checked_calls

MODELS = ("anomaly_int8", "keyword_int8", "resnet_int8")
PERCEPTRONS = ("digits", "locomotion", "anomaly", "wide")
RUNTIME_INT8, OWN_FLOAT = "ONNX Runtime int8", f"{KESTREL} float32"
SAMPLES, POOL = 512, 32
MOST_STEPS = 3  # that two int8 runtimes' outputs may lie apart, on average
MOST_ERROR = 0.15  # root mean square, over the float64 output's; rounding stays well below it, and a fault far above


def against_litert(options: Options) -> Table:
    from ..contenders import litert

    rng, rows = np.random.default_rng(options.seed), []
    for name in filter(options.wants, MODELS):
        path = options.models / f"{name}.tflite"
        net = ks.load(path)
        (shape,) = net.inputs.values()
        pool = [rng.integers(-128, 128, (1, *shape[1:]), np.int8) for _ in range(POOL)]
        ours, theirs = Call("y = net.predict_int8(x)", {"net": net}, pool), litert.run(path.read_bytes(), pool, 1)
        steps = np.mean([np.abs(ours.result(i).astype(int) - theirs.result(i)) for i in range(POOL)])
        if not steps <= MOST_STEPS:
            raise AssertionError(f"{name}: {steps:.2g} steps from LiteRT on average, expected {MOST_STEPS} at most")
        row = Row(name, race({KESTREL: ours, "LiteRT": theirs}, options.quick), size=1)
        row.remarks["Ratio"] = f"{row.speedup():.2f}x"
        rows.append(row)
    return Table("MLPerf Tiny models, batch 1, one thread", rows, "Both take and return int8.", ratios=False)


def _runtime_int8(model: Model, samples: Array, inputs: list[Array]) -> Call:
    """ONNX Runtime's static quantization, in the fastest of its two formats and two types of activation."""
    from ..contenders import onnx_model, onnxruntime  # first, since it sets what ONNX Runtime reads as it loads

    # isort: split
    import onnx
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    ways = []
    for form, kind in itertools.product(QuantFormat, (QuantType.QUInt8, QuantType.QInt8)):
        with TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            source.write_bytes(onnx_model.serialize(model, len(samples)))
            reader = SimpleNamespace(get_next=iter([{"x": samples}, None]).__next__)
            quantize_static(source, result, reader, quant_format=form, per_channel=True, activation_type=kind)
            quantized = onnx.load(result)
        del quantized.graph.value_info[:]
        for port in (*quantized.graph.input, *quantized.graph.output):
            port.type.tensor_type.shape.dim[0].dim_value = len(inputs[0])
        ways.append(onnxruntime.run(quantized.SerializeToString(), inputs, 1))
    return fastest(*ways)


def over_float_peers(row: Row) -> float:
    return min(map(row.speedup, PEERS))


def perceptrons(options: Options) -> Table:
    rows = []
    for batch, label in itertools.product((1, 32, 4096), PERCEPTRONS):
        if not options.wants(name := f"{label}, batch {batch}"):
            continue
        model = NETWORKS[label]
        inputs, samples = model.inputs(batch, options), model.inputs(SAMPLES, options)[0]
        calls = {
            KESTREL: Call("y = net.predict(x)", {"net": ks.quantize(kestrel.network(model), samples)}, inputs),
            RUNTIME_INT8: _runtime_int8(model, samples, inputs),
        }
        for (who, call), index in itertools.product(calls.items(), (0, -1)):
            expected = model.reference(inputs[index])
            error = np.linalg.norm(call.result(index) - expected) / np.linalg.norm(expected)
            if not error <= MOST_ERROR:
                raise AssertionError(f"{who} on {name}: off by {error:.0%}, expected {MOST_ERROR:.0%} at most")
        floats = checked_calls(model, batch, lineup(*PEERS), options)
        row = Row(name, race(calls | {OWN_FLOAT: floats.pop(KESTREL)} | floats, options.quick), size=batch)
        ratios = row.speedup(RUNTIME_INT8), over_float_peers(row), row.speedup(OWN_FLOAT)
        row.remarks["Over int8, best float32 peer, own float32"] = ", ".join(f"{ratio:.2f}x" for ratio in ratios)
        rows.append(row)
    note = "Floats in and out. The first two columns are int8, and the rest float32."
    return Table("Quantized perceptrons, one thread", rows, note, ratios=False)
