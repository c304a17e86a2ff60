"""A forward pass as straight-line source over preallocated buffers, for the array libraries."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..workloads import Array, Model


def unroll(
    model: Model, batch: int, dense: str, activation: str, wrap: Callable[[Array], Any]
) -> tuple[str, dict[str, Any]]:
    """Returns source that takes `x` to `y`, and its arrays passed through `wrap`.

    The templates name the layer's input {x}, weight {w}, bias {b}, output {h} and a spare buffer {t}.
    """
    lines, names, source = [], {}, "x"
    for i, (weight, bias) in enumerate(model.layers, start=1):
        last = i == len(model.layers)
        fields = {"w": f"w{i}", "b": f"b{i}", "h": "y" if last else f"h{i}", "t": f"t{i}"}
        buffers = (np.empty((batch, len(bias)), np.float32) for _ in "ht")
        names.update(zip(fields.values(), map(wrap, (weight, bias[None], *buffers)), strict=True))
        lines.append((dense if last else f"{dense}; {activation}").format(x=source, **fields))
        source = fields["h"]
    return "\n".join(lines), names
