"""`kestrel quantize`: an int8 copy of a model, and what that lost."""

from argparse import Namespace
from collections.abc import Iterable

import numpy as np

from kestrel.cli.data import Data, row_shape
from kestrel.cli.failure import Failure, UsageError
from kestrel.cli.files import check_destination, load_model, output_format, save_model
from kestrel.cli.printing import as_json, lines, wrote
from kestrel.graph.node import Array
from kestrel.network import Network
from kestrel.quantization import quantize
from kestrel.stream import Stream


def _check_finite(data: Data, samples: dict[str, Array], rows: Array) -> None:
    """`quantize` checks this too, but knows neither the file nor the row's place in it."""
    for name, values in samples.items():
        if not (finite := np.isfinite(values)).all():
            shape, index = data.shapes[name], np.unravel_index(finite.argmin(), finite.shape)
            where = f"row {rows[index[shape.index(None)]]}" if None in shape else "it"
            raise Failure(f"{data.paths[name]}: {where} holds {values[index]}, but samples must be finite in float32")


def _states(net: Network, data: Data, stream: Stream, rows: Array) -> dict[str, Array]:
    """The state that each of these frames meets, with the frames first."""
    places = {row: place for place, row in enumerate(rows.tolist())}
    states = {
        name: np.zeros((len(rows), *row_shape(shape)), np.float32)
        for name, shape in net.inputs.items()
        if name not in data.shapes
    }
    for i, frame in enumerate(data.frames(rows[-1])):
        _check_finite(data, {name: values[None] for name, values in frame.items()}, np.array([i]))
        stream.step(frame)
        if i + 1 in places:
            for name, state in stream.state.items():
                states[name][places[i + 1]] = state
    return states


def _samples(net: Network, data: Data, most: int) -> dict[str, Array]:
    rows = np.sort(np.random.default_rng(0).choice(data.count, min(most, data.count), replace=False))
    samples = data.take(rows)
    _check_finite(data, samples, rows)
    if data.stream is None:
        return samples
    samples |= _states(net, data, data.stream, rows)
    return {
        name: np.moveaxis(samples[name], 0, shape.index(None)) if None in shape else samples[name]
        for name, shape in net.inputs.items()
    }


def run(options: Namespace) -> Iterable[str]:
    kind = output_format(options, ["name"])
    if kind == "onnx":
        raise UsageError(f"{options.output}: an int8 model cannot be written as ONNX; write .safetensors or .h")
    net = load_model(options)
    data = Data(net, options)
    check_destination(options.output, [options.model, *data.paths.values()])
    small = quantize(net, _samples(net, data, options.rows), keep_float=options.keep_float)
    facts, report = save_model(small, kind, options), small.report
    assert report is not None
    if options.json:
        layers = [layer._asdict() for layer in report.layers]
        return as_json(facts | {"rows": data.count} | report._asdict() | {"layers": layers, "worst": report.worst})
    chosen = [f"Samples: {report.samples:,} of {data.count:,} rows, at random; --rows takes more"]
    return [*lines(*chosen * (report.samples < data.count), *str(report).splitlines()), *wrote(facts)]
