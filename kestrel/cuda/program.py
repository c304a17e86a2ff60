"""Code with the device memory that it runs in, and the weights and optimizer state that programs share."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kestrel.core import arena, optimizer
from kestrel.cuda.code import Code
from kestrel.cuda.device import Arena, Device, Launch, Replays
from kestrel.cuda.launch import Launcher
from kestrel.cuda.source import HALT, RECORD, Argument
from kestrel.graph.node import Array


def upload(destination: torch.Tensor, array: Array) -> None:
    """PyTorch takes only aligned, writable arrays in the machine's byte order."""
    with np.errstate(over="ignore"):
        array = np.require(array, str(destination.dtype).removeprefix("torch."), ["C", "A", "W"])
    destination.copy_(torch.from_numpy(array).view(destination.shape))


def download(source: torch.Tensor) -> Array:
    return source.to("cpu", copy=True).numpy()


class OptimizerState:
    """The moments lie on the GPU. The counters stay on the host, where the CPU's code follows the schedule."""

    def __init__(self, settings: Mapping[str, float], weight_bytes: int, block: Arena, held: Array) -> None:
        self.rule, self.rate = int(settings["rule"]), settings["rate"]
        self.native = optimizer.OptimizerState(settings, 0, arena.Arena(optimizer.state_bytes(self.rule, 0)))
        self.header = np.frombuffer(memoryview(self.native.piece), np.uint8)
        self.header[:] = held[: self.header.size]
        self.weight_bytes, self.moments = weight_bytes, block.allocate(held.size - self.header.size)
        self._arena = block
        with block.device.turn():
            upload(self.moments, held[self.header.size :])

    @property
    def piece(self) -> OptimizerState:
        """What `Weights.read` takes."""
        return self


class Weights:
    def __init__(self, device: Device, piece: torch.Tensor) -> None:
        self.device, self.piece, self.writes = device, piece, 0

    def read(self, *states: OptimizerState) -> list[Array]:
        """Copies of the weights and of the states, all from one moment between steps."""
        with self.device.turn():
            return [download(self.piece), *(np.concatenate([each.header, download(each.moments)]) for each in states)]

    def write(self, data: Array | torch.Tensor) -> None:
        with self.device.turn():
            self.writes += 1
            if isinstance(data, torch.Tensor):
                self.piece.copy_(data)
            else:
                upload(self.piece, data)


_launchers: weakref.WeakKeyDictionary[Code, dict[Any, list[Launcher]]] = weakref.WeakKeyDictionary()


class Program:
    @torch.inference_mode(False)  # views that are made in that mode cannot be written to outside it
    def __init__(self, code: Code, weights: Weights, block: Arena, state: OptimizerState | None = None) -> None:
        self.code, self.weights, self.state, self.device, self._arena = code, weights, state, block.device, block
        constants, scratch, totals, records, halt, *staging = map(block.allocate, code.sizes())
        self._regions = {"weights": weights.piece, "constants": constants, "scratch": scratch}
        self.totals, self.halt = totals.view(torch.float64), halt.view(torch.int32)
        self.records = records.view(torch.int32).view(code.steps, -1)
        self.staging = [  # for each port, a row for each step
            piece.view(getattr(torch, port.dtype)).view(code.steps, -1)
            for piece, port in zip(staging, code.ports, strict=True)
        ]
        self.replays = Replays(self.device)
        with self.device.turn():
            upload(constants[: len(code.plan.constants)], np.frombuffer(code.plan.constants, np.uint8))
            self.records.zero_()

    def _tensor(self, key: Argument, ports: Sequence[torch.Tensor], step: int) -> torch.Tensor:
        if isinstance(key, str):
            return {RECORD: self.records[step], HALT: self.halt}[key]
        buffer, moment = key
        if buffer is self.code.totals:
            return self.totals
        if buffer.port is not None:
            return ports[buffer.port]
        region, start = self._regions[buffer.region], buffer.offset
        if self.state and 0 < moment <= optimizer.moment_count(self.state.rule):  # any other is never read
            region, start = self.state.moments, start + (moment - 1) * self.state.weight_bytes
        return region[start : start + buffer.size].view(getattr(torch, buffer.dtype))

    def launches(self, part: str, suited: int, rows: int, ports: Sequence[torch.Tensor], step: int = 0) -> list[Launch]:
        """The "prepare" or "main" kernels whose blocks are `suited` to that many rows."""
        known, rule = _launchers.setdefault(self.code, {}), self.state.rule if self.state else None
        if (part, suited, rule) not in known:
            known[part, suited, rule] = list(map(Launcher, self.code.kernels(getattr(self.code, part), suited, rule)))
        return [
            functools.partial(launcher, rows, [self._tensor(key, ports, step) for key in launcher.kernel.arguments])
            for launcher in known[part, suited, rule]
        ]
