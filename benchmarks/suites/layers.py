"""Random small convolutional and recurrent networks."""

import numpy as np

from ..contenders import kestrel
from ..options import Options
from ..results import KESTREL, Table
from ..timing import Call
from ..workloads import pool_size
from .models import PEER, checked_row

EACH_KIND = 10
BATCHES = (1, 64)


def random_networks(options: Options) -> Table:
    from ..contenders import onnxruntime
    from ..contenders.onnx_layers import random_cnn, random_recurrent

    rng, rows = np.random.default_rng(options.seed), []
    chains = [make(rng) for make in (random_cnn, random_recurrent) for _ in range(3 if options.quick else EACH_KIND)]
    for batch in BATCHES:
        for chain in chains:
            if options.wants(name := f"{chain.label}, batch {batch}"):
                shape = chain.input_shape(batch)
                pool = list(rng.standard_normal((pool_size(shape), *shape), np.float32))
                calls = {
                    KESTREL: Call("y = net.predict(x)", {"net": kestrel.imported(chain.serialize(1))}, pool),
                    PEER: onnxruntime.run(chain.serialize(batch), pool, 1),
                }
                rows.append(checked_row(name, calls, options, batch * chain.flops, batch))
    note = (
        f"Seed {options.seed}. Both load the same ONNX graph, with Conv in NCHW and time-major LSTM and GRU. "
        "A name starts with the input's shape, and each network ends in a dense layer. ONNX Runtime uses I/O binding."
    )
    return Table("Random convolutional and recurrent networks, one thread", rows, note)
