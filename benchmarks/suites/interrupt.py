"""How long Ctrl-C can go unheeded in training."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import kestrel as ks

from ..options import Options
from ..results import KESTREL, Row, Table
from ..workloads import ConvModel

SIGNAL_SECONDS = 0.002
CASES: dict[str, tuple[Callable[[], ks.Network], int, dict[str, Any]]] = {  # with the rows, and options for `fit`
    "784-128-10, batch 64": (partial(ks.Network, [784, 128, 10]), 60_000, {"batch_size": 64}),
    "784-128-10, batch 600,000": (partial(ks.Network, [784, 128, 10]), 600_000, {}),
    "8-32-32-1 with dropout, batch 2,000,000": (partial(ks.Network, [8, 32, 32, 1], dropout=0.1), 2_000_000, {}),
    "1500-1500-1, batch 16,000": (partial(ks.Network, [1500, 1500, 1], "tanh"), 16_000, {}),
    "1500-1500-1, finite differences": (partial(ks.Network, [1500, 1500, 1]), 2_000, {"gradient": "finite_difference"}),
    f"{ConvModel()}, batch 10,000": (ConvModel().network, 10_000, {}),
}


def _longest_wait(work: Callable[[], object], seconds: float) -> float:
    """Signals come all the time, and the first that is heeded after `seconds` stops the work."""
    heeded = [time.perf_counter()]

    def handler(*_: object) -> None:
        heeded.append(time.perf_counter())
        if heeded[-1] - heeded[0] > seconds:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, SIGNAL_SECONDS, SIGNAL_SECONDS)
    with suppress(KeyboardInterrupt):
        work()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return float(np.diff([*heeded, time.perf_counter()]).max())


def waits(options: Options) -> Table:
    ks.set_threads(1)
    rows = []
    for name in filter(options.wants, CASES if hasattr(signal, "setitimer") else ()):
        make, count, settings = CASES[name]
        net = make()
        (shape,) = net.inputs.values()
        x = np.broadcast_to(np.float32(0.5), (count, *shape[1:]))
        y = np.repeat(net.predict(x[:1]), count, axis=0)
        fit = partial(net.fit, x, y, epochs=10**12, progress=False, **{"batch_size": count} | settings)
        rows.append(Row(name, {KESTREL: _longest_wait(fit, 1 if options.quick else 5)}))
    note = "The longest that a signal waited in the first five seconds of `fit`, which take in the first use of memory."
    return Table("Ctrl-C, one thread", rows, note, ratios=False)
