"""Training data on the GPU, gathered into the staging for many mini-batches at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from kestrel.core import arena, feed, score
from kestrel.core.feed import Domain
from kestrel.cuda.arrays import accepted, copied, shaped_like
from kestrel.cuda.code import Code
from kestrel.cuda.device import Device
from kestrel.cuda.launch import launch
from kestrel.cuda.program import download, upload
from kestrel.cuda.schedule import power_of_two
from kestrel.graph import shapes
from kestrel.graph.compiler import NO_WEIGHTS

KEPT_TYPES = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32")  # any other becomes float32
UPLOADED_AT_ONCE = 2**24  # elements, so that converting them takes little of the host's memory
GATHERED_TILE = 2048  # elements for one program
LARGEST = float(np.finfo(np.float32).max)
SURE_SUM = 1e-3  # a row of probabilities that sums to 1 within this passes the CPU's check


@triton.jit(do_not_specialize=["first", "total", "count", "batch", "mask", "shift", "rounds"])
def _gather(
    out: tl.tensor,
    data: tl.tensor,
    keys: tl.tensor,
    first: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    batch: tl.tensor,
    mask: tl.tensor,
    shift: tl.tensor,
    rounds: tl.tensor,
    step_stride: tl.tensor,
    width: tl.constexpr,
    classes: tl.constexpr,
    height: tl.constexpr,
    length: tl.constexpr,
) -> None:
    """`total` rows from position `first` of the shuffle in core/feed.pyx. With `classes` above 1, labels go one-hot."""
    across = (width + length - 1) // length
    position = tl.program_id(0).to(tl.int64) // across * height + tl.arange(0, height)
    col = tl.program_id(0) % across * length + tl.arange(0, length)[None, :]
    row = tl.where(position < total, first + position, 0)
    moving = position < total
    while tl.max(moving.to(tl.int32)) * rounds > 0:
        moved, i = row, 0
        while i < rounds:  # with NumPy 2.4, Triton 3.6's interpreter takes no range over an argument
            key = tl.load(keys + i)
            i += 1
            moved = (moved * (key >> 24 | 1) + key) & mask
            moved ^= moved >> shift
        row = tl.where(moving, moved, row)
        moving = row >= count
    inside = (position < total)[:, None] & (col < width)
    values = tl.load(data + row[:, None] * (width // classes) + col // classes, inside, 0).to(tl.float32)
    if classes > 1:
        values = (values == col % classes).to(tl.float32)
    tl.store(out + (position // batch * step_stride + position % batch * width)[:, None] + col, values, inside)


def resident(device: Device, value: Any, name: str) -> torch.Tensor:
    """The values on the GPU, with no copy if they are there already."""
    with device.turn():
        data = accepted(device, value, name)
        kind = str(data.dtype).removeprefix("torch.")
        dtype = getattr(torch, kind if kind in KEPT_TYPES else "float32")
        if isinstance(data, torch.Tensor):
            return data if data.dtype == dtype else copied(device, data, dtype)  # type: ignore[return-value]
        tensor = device.empty(data.shape, dtype, name)
        rows = max(1, UPLOADED_AT_ONCE // max(1, math.prod(data.shape[1:])))
        for top in range(0, len(data) if data.ndim else 1, rows):
            part: Any = slice(top, top + rows) if data.ndim else ...
            upload(tensor[part], data[part])
        return tensor


class Order:
    """The shuffle of one epoch, or with no `fields` none."""

    def __init__(self, device: Device, fields: Mapping[str, Any] | None = None) -> None:
        self.numbers = [fields[name] if fields else 0 for name in ("mask", "shift", "rounds")]
        keys = np.array(fields["keys"] if fields else [0], np.uint64).view(np.int64)
        self.keys = resident(device, keys, "a shuffle")


class Feed:
    """The CPU's feed checks the shapes, and finds the fault in any values that a quick look here does not pass."""

    def __init__(
        self,
        device: Device,
        code: Code,
        names: tuple[str, ...],
        domains: tuple[Domain, ...],
        arrays: Sequence[Any] | None = None,
    ) -> None:
        self.device, self.code, self.names, self.domains = device, code, names, domains
        self.in_order = Order(device)
        if arrays is not None:
            self.bind(arrays)

    def bind(self, arrays: Sequence[Any]) -> None:
        self._given = [resident(self.device, *each) for each in zip(arrays, self.names, strict=True)]
        self.count = feed.Feed(self.code.checker, self.names, self.domains, tuple(map(shaped_like, self._given))).count
        self._columns: list[tuple[Any, int]] = []  # the rows, and for labels the count of classes or else 1
        with self.device.turn():
            for tensor, port in zip(self._given, self.code.ports, strict=True):
                axis = shapes.batch_axis(port.shape)
                moved = tensor.movedim(axis, 0) if axis and tensor.ndim == len(port.shape) else tensor
                whole = moved if moved.is_contiguous() else copied(self.device, moved)
                rows = whole.reshape(1 if axis is None else self.count, -1)
                self._columns.append((rows, shapes.size(port.shape) // rows.shape[1]))

    def check(self) -> None:
        with self.device.turn():
            columns = zip(self._columns, self.domains, self.code.ports, strict=True)
            if all(_passes(rows, classes, domain, port.shape) for (rows, classes), domain, port in columns):
                return
            arrays = tuple(map(download, self._given))
        code = self.code.checker
        checker = score.Scorer(code, NO_WEIGHTS, arena.Arena(code.program_bytes(1)), 1, [])
        checker.check(feed.Feed(code, self.names, self.domains, arrays))

    def gather(self, staging: Sequence[torch.Tensor], order: Order, first: int, total: int) -> None:
        """Fill the staging with `total` rows, a mini-batch to each step."""
        batch = self.code.rows
        for out, (rows, classes), port in zip(staging, self._columns, self.code.ports, strict=True):
            width = shapes.size(port.shape)
            length = min(power_of_two(width), GATHERED_TILE // 8)
            height = min(GATHERED_TILE // length, 128)
            if shapes.batch_axis(port.shape) is None:  # every step reads the first step's
                span = [0, 1, 1, 1, 0, 0, 0]
            else:
                span = [first, total, self.count, batch, *order.numbers]
            programs = -(-span[1] // height) * -(-width // length)
            launch(_gather, programs, out, rows, order.keys, *span, out.stride(0), width, classes, height, length)


def _passes(rows: torch.Tensor, classes: int, domain: Domain, shape: shapes.Shape) -> bool:
    least, most = torch.stack(torch.aminmax(rows)).tolist()
    limit = classes - 1 if classes > 1 else 1 if domain >= Domain.PROBABILITY else LARGEST
    if not (least >= (-LARGEST if domain == Domain.REAL else 0) and most <= limit):
        return False
    if classes > 1:
        return not rows.is_floating_point() or not bool(rows.frac().any())
    if domain == Domain.CLASSES:
        sums = rows.view(-1, shapes.length(shape[-1])).sum(1, dtype=torch.float32)
        return bool((sums - 1).abs().max() <= SURE_SUM)
    return True
