"""Other libraries' arrays, in and out through DLPack."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from kestrel.core.arrays import as_numbers
from kestrel.cuda.device import Device
from kestrel.graph.node import Array

Data: TypeAlias = torch.Tensor | Array  # on the device or on the host
DLPACK_CPU, DLPACK_CUDA = (1,), (2, 13)  # device types; 13 is CUDA's managed memory


def on_device(device: Device, value: Any, name: str) -> torch.Tensor | None:
    """The same memory as a tensor, ready on the current stream; or None if the value lies on the host."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    kind, index = value.__dlpack_device__()
    if kind not in (DLPACK_CPU if device.interpreted else DLPACK_CUDA):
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


def may_overlap(a: Data, b: Data) -> bool:
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
    return a.data_ptr() < _end(b) and b.data_ptr() < _end(a)


def _end(tensor: torch.Tensor) -> int:
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())


def copied(device: Device, data: Data, dtype: torch.dtype | None = None) -> Data:
    if isinstance(data, torch.Tensor):
        return device.empty(data.shape, dtype or data.dtype, "a copy of an array").copy_(data)
    return data.copy()
