"""The spread of single calls at batch 1."""

from dataclasses import replace
from time import perf_counter_ns

import numpy as np

from ..contenders import lineup
from ..options import Options
from ..results import Row, Table
from ..timing import Call, turns
from ..workloads import NETWORKS
from .inference import checked_calls

PERCENTILES = {"Median": 50, "99th": 99, "99.9th": 99.9}
ROUNDS, CALLS = 10, 2000  # puts twenty samples beyond the 99.9th percentile


def _nanoseconds(call: Call) -> list[int]:
    """Times each call of one turn."""
    samples: list[int] = []
    statement = f"start = clock()\n{call.statement}\nrecord(clock() - start)"
    replace(call, statement=statement, names=call.names | {"clock": perf_counter_ns, "record": samples.append}).turn(
        CALLS
    )
    return samples[-CALLS:]


def percentiles(options: Options) -> Table:
    clock_cost = np.median(_nanoseconds(Call("pass", {})))
    rows = []
    for label, model in NETWORKS.items():
        if not options.wants(f"{label}, batch 1"):
            continue
        calls = checked_calls(model, 1, lineup("LiteRT", "ONNX Runtime"), options)
        samples: dict[str, list[int]] = {name: [] for name in calls}
        for name in turns(list(calls), 1 if options.quick else ROUNDS):
            samples[name] += _nanoseconds(calls[name])
        for name, times in samples.items():
            seconds = {column: float(np.percentile(times, q) - clock_cost) / 1e9 for column, q in PERCENTILES.items()}
            spread = {"99th over median": f"{seconds['99th'] / seconds['Median']:.2f}x"}
            rows.append(Row(f"{label}, {name}", seconds, remarks=spread))
    note = f"Each call is timed alone, less the {clock_cost:.0f} ns that reading the clock takes."
    return Table("Jitter at batch 1, one thread", rows, note, ratios=False)
