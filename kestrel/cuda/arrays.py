"""Other libraries' arrays, in and out through DLPack."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from kestrel.core.arrays import as_numbers
from kestrel.cuda.device import Device
from kestrel.graph.node import Array

Data: TypeAlias = torch.Tensor | Array  # on the device or on the host
DLPACK_CPU, DLPACK_CUDA, DLPACK_MANAGED = 1, 2, 13  # device types


def on_device(device: Device, value: Any, name: str) -> torch.Tensor | None:
    """The same memory as a tensor, ready on the current stream; or None if the value lies on the host."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    kind, index = value.__dlpack_device__()
    if kind == DLPACK_MANAGED:
        raise TypeError(f"{name} lies in CUDA's managed memory, which PyTorch cannot take; copy it to device memory")
    if kind != (DLPACK_CPU if device.interpreted else DLPACK_CUDA):
        return None
    if index != (device.place.index or 0):
        raise ValueError(f"{name} is on cuda:{index}, but the network is on {device.name}")
    if any(stride < 0 for stride in getattr(value, "strides", ())):
        value = value.copy()  # PyTorch has no negative strides
    tensor = value.detach().resolve_neg() if isinstance(value, torch.Tensor) else from_dlpack(value)
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense array of real numbers, but has type {tensor.dtype}, {tensor.layout}")
    return tensor


def accepted(device: Device, value: Any, name: str) -> Data:
    tensor = on_device(device, value, name)
    return as_numbers(value, name) if tensor is None else tensor


def library_of(array: Any) -> Any:
    """The module that makes arrays of this kind."""
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules[type(array).__module__.partition(".")[0]]


def shaped_like(data: Data) -> Array:
    """A host array with this shape and no memory, for the CPU's checks of shapes."""
    return np.broadcast_to(np.float32(0), data.shape) if isinstance(data, torch.Tensor) else data


def overlap(a: Data, b: Data, exactly: bool = False) -> bool:
    """Whether their spans meet, or `exactly`, whether they share an element. Host and GPU share one address space."""
    return (np.shares_memory if exactly else np.may_share_memory)(_footprint(a), _footprint(b))


def _footprint(data: Data) -> Array:
    """An array at a tensor's addresses. It must never be read, since they are not the host's."""
    if not isinstance(data, torch.Tensor):
        return data
    size, address = data.element_size(), data.data_ptr() or 1  # an empty tensor has none, which NumPy refuses
    layout = {"shape": tuple(data.shape), "strides": tuple(size * stride for stride in data.stride())}
    interface = {"version": 3, "typestr": f"|V{size}", "data": (address, True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def repeats_elements(data: Data) -> bool:
    """Whether some axis steps by less than the span of the axes with shorter steps."""
    strides, span = (data.stride(), 1) if isinstance(data, torch.Tensor) else (data.strides, data.itemsize)
    for step, length in sorted(zip(map(abs, strides), data.shape, strict=True)):
        if length > 1 and step < span:
            return 0 not in data.shape
        span += step * (length - 1)
    return False


def copied(device: Device, data: Data, dtype: torch.dtype | None = None) -> Data:
    if isinstance(data, torch.Tensor):
        return device.empty(data.shape, dtype or data.dtype, "a copy of an array").copy_(data)
    return data.copy()
