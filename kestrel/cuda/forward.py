"""Prediction. A contiguous array on the GPU is used where it lies; any other goes through the arena in tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kestrel.core.forward import check_names, count_rows
from kestrel.cuda.arrays import Data, accepted, copied, library_of, on_device, overlap, repeats_elements, shaped_like
from kestrel.cuda.code import Code
from kestrel.cuda.device import Arena, Launch, remember, start
from kestrel.cuda.program import Program, Weights, upload
from kestrel.cuda.source import LONG
from kestrel.graph import shapes
from kestrel.graph.plan import Port

SUITED_ROWS = (256, 4096, 16384)  # the kernels come in versions for batches from each of these up
DIRECT = {"float32": (torch.float32, torch.float16), "int32": (torch.int32,)}  # types that kernels read and write


def _identity(tensors: Sequence[torch.Tensor]) -> Hashable:
    return tuple([(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors])


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_neg()


def _is_direct(data: Data, port: Port) -> bool:
    return isinstance(data, torch.Tensor) and data.dtype in DIRECT[port.dtype] and data.is_contiguous()


def _batch_first(data: Data, port: Port, count: int) -> Any:
    """A view with a first axis for the rows, of which a port with no batch has one."""
    axis = shapes.batch_axis(port.shape)
    if axis is None or count < 0:
        return data[None]
    return data if not axis else data.movedim(axis, 0) if isinstance(data, torch.Tensor) else np.moveaxis(data, axis, 0)


class Executor(Program):
    def __init__(self, code: Code, weights: Weights, block: Arena, on_host: Sequence[str] = ()) -> None:
        """The outputs named in `on_host` are NumPy arrays whatever the inputs are."""
        super().__init__(code, weights, block)
        self._on_host, self._prepared_at = on_host, -1
        self.names = tuple(port.name for port in code.plan.inputs), tuple(port.name for port in code.plan.outputs)
        self._known: dict[Hashable, Hashable] = {}  # for tensors that have passed the checks, the key of their replay
        self._results: dict[Hashable, tuple[torch.Size, torch.dtype]] = {}  # for such an input
        widest = max(shapes.size(port.shape) for port in code.ports)
        self._direct_rows = code.rows if code.plan.scratch_bytes else max(code.rows, LONG // widest)

    def predict(self, x: Any, out: Any) -> Any:
        """For a plan with one input and one output."""
        if _is_plain(x) and (out is None or (_is_plain(out) and not out.requires_grad)):
            with self.device.turn():
                if out is None and (like := self._results.get(_identity([x]))):
                    out = self.device.empty(*like, "the result")
                replay = None if out is None else self.replays.find(self._known.get(_identity([x, out])))
                if replay and self._prepared_at == self.weights.writes:
                    replay()
                    torch.autograd.graph.increment_version(out)
                    return out
                (result,) = self._run([x], [out], ("x", "out"))
                if out is None and isinstance(result, torch.Tensor):
                    remember(self._results, _identity([x]), (result.shape, result.dtype))
                return result
        return self._run([x], [out], ("x", "out"))[0]

    def run(self, inputs: Mapping[str, Any], out: dict[str, Any] | None) -> dict[str, Any]:
        input_names, output_names = self.names
        check_names(inputs, input_names, "input", True)
        check_names({} if out is None else out, output_names, "output", False)
        labels = [*(f"input {name!r}" for name in input_names), *(f"out[{name!r}]" for name in output_names)]
        given = [None if out is None else out.get(name) for name in output_names]
        results = self._run([inputs[name] for name in input_names], given, tuple(labels))
        if out is not None and all(array is not None for array in given):
            return out
        return dict(zip(output_names, results, strict=True))

    def _run(self, inputs: Sequence[Any], outs: Sequence[Any], labels: tuple[str, ...]) -> list[Any]:
        device, plan = self.device, self.code.plan
        with device.turn():
            sources = [accepted(device, *each) for each in zip(inputs, labels, strict=False)]
            count = count_rows(self.code.checker, list(map(shaped_like, sources)), labels)
            like = next((x for x, data in zip(inputs, sources, strict=True) if isinstance(data, torch.Tensor)), None)
            half = self.code.half and all(data.dtype == torch.float16 for data in sources)
            results = [
                self._new(port, count, like is not None, half) if out is None else self._out(out, port, count, label)
                for out, port, label in zip(outs, plan.outputs, labels[len(inputs) :], strict=True)
            ]
            for (i, a), (j, b) in itertools.combinations(enumerate(results, len(inputs)), 2):
                if overlap(a, b, exactly=True):
                    raise ValueError(f"{labels[j]} overlaps {labels[i]}; each output needs memory of its own")
            arrays = [copied(device, x) if any(overlap(x, y) for y in results) else x for x in sources] + results
            self._compute(arrays, count, all(a is b for a, b in zip(arrays, sources, strict=False)))
            # PyTorch's work is ordered by the stream. Other libraries have streams that it cannot see, and may free or
            # reuse an array as soon as this returns.
            pairs = zip([*inputs, *outs], [*sources, *results], strict=True)
            if any(isinstance(data, torch.Tensor) and not isinstance(x, torch.Tensor | None) for x, data in pairs):
                device.wait()
            return [self._returned(out, result, like) for out, result in zip(outs, results, strict=True)]

    def _new(self, port: Port, count: int, on_gpu: bool, half: bool) -> Data:
        if not on_gpu or port.name in self._on_host:
            return np.empty(_shape(port, count), port.dtype)
        dtype = torch.float16 if half and port.dtype == "float32" else getattr(torch, port.dtype)
        return self.device.empty(_shape(port, count), dtype, "the result")

    def _out(self, out: Any, port: Port, count: int, label: str) -> Data:
        tensor = on_device(self.device, out, label)
        if tensor is None and not isinstance(out, np.ndarray):
            raise TypeError(f"{label} must be a NumPy array or an array on the GPU, got {type(out).__name__}")
        data: Data = out if tensor is None else tensor
        types = [port.dtype] + ["float16"] * (self.code.half and tensor is not None and port.dtype == "float32")
        if str(data.dtype).removeprefix("torch.") not in types:
            raise TypeError(f"{label} has type {data.dtype}, but must be {' or '.join(types)}")
        if tuple(data.shape) != _shape(port, count):
            raise ValueError(f"{label} has shape {tuple(data.shape)}, but the result has {_shape(port, count)}")
        if tensor is None:
            writable = out.flags.writeable
        else:  # DLPack hands over JAX's arrays, which never change, like any others
            frozen = getattr(out, "requires_grad", False) or library_of(out).__name__.startswith("jax")
            writable = not frozen and min(getattr(out, "strides", ()), default=0) >= 0
        if not writable or repeats_elements(data):
            raise ValueError(f"{label} cannot be written to: it is read-only, repeated, reversed or needs a gradient")
        return data

    @staticmethod
    def _returned(out: Any, result: Data, like: Any) -> Any:
        if isinstance(out, torch.Tensor):
            torch.autograd.graph.increment_version(out)
        if out is not None:
            return out
        foreign = isinstance(result, torch.Tensor) and not isinstance(like, torch.Tensor)
        return library_of(like).from_dlpack(result) if foreign else result

    def _compute(self, arrays: Sequence[Any], count: int, as_given: bool) -> None:
        if self._prepared_at != self.weights.writes:
            start(self.launches("prepare", 1, 1, ()))
            if not self.device.capturing:  # the caller's graph has them, but may never run
                self._prepared_at = self.weights.writes
        ports, first_output = self.code.ports, len(self.code.plan.inputs)
        views = [_batch_first(data, port, count) for data, port in zip(arrays, ports, strict=True)]
        count = abs(count) if any(self.code.batched) else 1
        if count and all(map(_is_direct, views, ports)):
            key = self._launch(views, count)
            if as_given:
                remember(self._known, _identity(arrays), key)
            return
        # An empty batch runs one row, for the outputs that have no batch axis.
        for top in range(0, max(count, 1), self.code.rows):
            parts = self._tile(views, top, self.code.rows)
            tensors = [
                part if len(part) and _is_direct(part, port) else staging[0]
                for part, port, staging in zip(parts, ports, self.staging, strict=True)
            ]
            staged = [(i, part, tensors[i]) for i, part in enumerate(parts) if tensors[i] is not part]
            for i, part, tensor in staged:
                if i < first_output:
                    _move(tensor[: math.prod(part.shape)].view(part.shape), part)
            self._launch(tensors, max(min(count - top, self.code.rows), 1))
            for i, part, tensor in staged:
                if i >= first_output:
                    _move(part, tensor[: math.prod(part.shape)].view(part.shape))

    def _tile(self, views: Sequence[Any], top: int, rows: int) -> list[Any]:
        return [
            view[top : top + rows] if batched else view for view, batched in zip(views, self.code.batched, strict=True)
        ]

    def _launch(self, tensors: Sequence[torch.Tensor], count: int) -> Hashable:
        """Any number of rows, if no tensor is the staging."""
        suited = max(rows for rows in SUITED_ROWS if rows <= max(count, SUITED_ROWS[0]))

        def launches() -> Iterator[Launch]:
            for top in range(0, count, self._direct_rows):
                tile = self._tile(tensors, top, self._direct_rows) if top else tensors
                yield from self.launches("main", suited, min(count - top, self._direct_rows), tile)

        key = count, *[(tensor.data_ptr(), tensor.dtype) for tensor in tensors]
        self.replays.run(key, launches())
        return key


def _shape(port: Port, count: int) -> tuple[int, ...]:
    return tuple(count if dim is None else dim for dim in shapes.public(port.shape) if dim is not None or count >= 0)


def _move(destination: Data, source: Data) -> None:
    if not isinstance(destination, torch.Tensor):
        destination[...] = source.numpy(force=True)  # type: ignore[union-attr]
    elif isinstance(source, torch.Tensor):
        destination.copy_(source)
    else:
        upload(destination, source)
