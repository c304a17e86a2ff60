"""Chooses the kernel module for this processor."""

from cpython.pycapsule cimport PyCapsule_GetPointer

from kestrel.kernels.system cimport cpu_has_avx2, cpu_has_avx512, cpu_has_neon

import importlib
import os

cdef const Kernels *active = NULL
cdef str active_name = ""
cdef dict supported = {"avx512": cpu_has_avx512(), "avx2": cpu_has_avx2(), "neon": cpu_has_neon(), "scalar": True}


cdef const Kernels *active_kernels() noexcept nogil:
    return active


cdef const Kernels *kernels_for(str name) except NULL:
    if name not in available():
        raise ValueError(f"KESTREL_ISA is {name!r}, but this processor runs only {', '.join(available())}")
    return <const Kernels *>PyCapsule_GetPointer(importlib.import_module(f"kestrel.kernels.{name}").table, NULL)


def available():
    """The instruction sets that this processor runs, best first."""
    return [name for name, found in supported.items() if found]


def isa():
    """The instruction set in use: "avx512", "avx2", "neon" or "scalar". KESTREL_ISA chooses one at import.

    >>> isa() in ("avx512", "avx2", "neon", "scalar")
    True
    """
    return active_name


def use(str name):
    """Switch instruction set. A network keeps the one that it was made with, since its weights are laid out for it."""
    global active, active_name
    active, active_name = kernels_for(name), name


def geometry(str name):
    """The lanes in a vector, the columns in a panel, and the longest product that takes one pass."""
    cdef const Kernels *kernels = kernels_for(name)
    return kernels.lanes, kernels.panel, kernels.depth


use(os.environ.get("KESTREL_ISA", "").strip().lower() or available()[0])
