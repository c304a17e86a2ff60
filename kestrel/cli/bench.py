"""`kestrel bench`: the latency and throughput of a model's calls from Python, with nothing allocated in them."""

import array
import functools
import itertools
import math
from argparse import Namespace
from collections.abc import Callable, Iterable
from time import perf_counter_ns
from typing import Any

import numpy as np

import kestrel
from kestrel.cli.data import Data, is_batched, row_shape
from kestrel.cli.failure import UsageError
from kestrel.cli.files import load_model
from kestrel.cli.printing import as_json, lines
from kestrel.graph.node import Array
from kestrel.network import Network
from kestrel.text import table

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}
MOST_CALLS = 2**22  # whose times are kept
WARM_UP_SHARE = 0.1  # of the time that is measured
# The kernels skip zeros, and a processor would learn where they lie in one repeated batch, so calls take turns with
# several: up to this many, and no more than fit in the cache.
MOST_BATCHES, BATCHES_ELEMENTS = 64, 2**16


def _batches(net: Network, data: Data | None, size: int) -> list[dict[str, Array]]:
    width = size * sum(math.prod(row_shape(shape)) for shape in net.inputs.values())
    count = max(min(MOST_BATCHES, BATCHES_ELEMENTS // width), 1)
    if data is None:
        generator = np.random.default_rng(0)
        shapes = {name: [dim or size for dim in shape] for name, shape in net.inputs.items()}
        return [{name: generator.standard_normal(shapes[name], np.float32) for name in shapes} for _ in range(count)]
    batches = (
        data.frames(min(count, data.count))
        if data.row_by_row
        else (data.take(np.arange(i * size, (i + 1) * size) % data.count) for i in range(count))
    )
    return [{name: np.array(rows, order="C") for name, rows in batch.items()} for batch in batches]


def _times(call: Callable[[Any, Any], Any], inputs: list[Any], out: Any, seconds: float) -> Array:
    """Of each call, in nanoseconds."""
    times, clock = array.array("q"), perf_counter_ns
    deadline = clock() + seconds * 1e9
    for x in itertools.islice(itertools.cycle(inputs), MOST_CALLS):
        start = clock()
        call(x, out)
        end = clock()
        times.append(end - start)
        if end > deadline:
            break
    return np.frombuffer(times, np.int64)


def _measure(net: Network, batches: list[dict[str, Array]], size: int, seconds: float) -> dict[str, Any]:
    outputs = {name: y for name, y in net.run(batches[0]).items() if name not in net._model.graph.labelled}
    timed = functools.partial(_times, net.run, batches, outputs)
    if len(net.inputs) == len(net.outputs) == len(outputs) == 1:
        (source,), (out,) = net.inputs, outputs.values()
        timed = functools.partial(_times, net.predict, [batch[source] for batch in batches], out)
    timed(seconds * WARM_UP_SHARE)
    times = timed(seconds)
    latency = np.percentile(times, list(PERCENTILES.values()), method="higher") / 1000
    return {
        "batch": size,
        "calls": len(times),
        "latency_us": dict(zip(PERCENTILES, latency.tolist(), strict=True)),
        "rows_per_second": size * len(times) * 1e9 / max(int(times.sum()), 1),
    }


def run(options: Namespace) -> Iterable[str]:
    if not options.data and (options.key or options.reshape or options.subtract or options.divide):
        raise UsageError("--key, --reshape, --subtract and --divide are for a file of rows, and none is given")
    if options.threads:
        kestrel.set_threads(options.threads)  # first, since a network plans scratch for the threads that there are
    net = load_model(options)
    sizes = options.batch or ([1, 32] if is_batched(net) else [1])
    if max(sizes) > 1 and not is_batched(net):
        raise ValueError("it has no batch axis, so --batch can only be 1")
    data = Data(net, options) if options.data else None
    results = [_measure(net, _batches(net, data, size), size, options.seconds) for size in sizes]
    if options.json:
        facts = {"model": options.model, "data": options.data, "isa": kestrel.isa(), "threads": kestrel.threads()}
        return as_json(facts | {"results": results})
    rows = [
        [
            f"{result['batch']:,}",
            f"{result['calls']:,}",
            *(f"{microseconds:,.2f}" for microseconds in result["latency_us"].values()),
            f"{result['rows_per_second']:,.0f}",
        ]
        for result in results
    ]
    return lines(
        f"{options.model} on {', '.join(options.data) or 'random rows'}, in microseconds a call",
        f"Instruction set: {kestrel.isa()}; threads: {kestrel.threads()}",
        *table([["Batch", "Calls", *PERCENTILES, "Rows a second"], *rows], left=0),
    )
