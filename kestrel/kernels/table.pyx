"""Chooses the kernel module for this processor."""

from cpython.pycapsule cimport PyCapsule_GetPointer

from kestrel.kernels.system cimport (cpu_has_avx2, cpu_has_avx512, cpu_has_avx512vnni, cpu_has_avxvnni, cpu_has_neon,
                                     cpu_has_neondot)

import importlib
import os

cdef const Kernels *active = NULL
cdef str active_name = "", active_integer = ""
cdef dict supported = {"avx512": cpu_has_avx512(), "avx2": cpu_has_avx2(), "neon": cpu_has_neon(), "scalar": True}
# The integer kernels that go with each instruction set, best first.
cdef dict integer_supported = {
    "avx512": {"avx512vnni": cpu_has_avx512vnni(), "avxvnni": cpu_has_avxvnni(), "avx2": True},
    "avx2": {"avxvnni": cpu_has_avxvnni(), "avx2": True},
    "neon": {"neondot": cpu_has_neondot(), "neon": True},
    "scalar": {"scalar": True},
}


cdef const Kernels *active_kernels() noexcept nogil:
    return active


cdef const Kernels *kernels_for(str name) except NULL:
    if name not in available():
        raise ValueError(f"KESTREL_ISA is {name!r}, but this processor runs only {', '.join(available())}")
    return <const Kernels *>PyCapsule_GetPointer(importlib.import_module(f"kestrel.kernels.{name}").table, NULL)


cdef const IntegerKernels *integer_kernels_for(str name) except NULL:
    if name not in integer_available():
        raise ValueError(f"this processor's integer kernels are {', '.join(integer_available())}; got {name!r}")
    module = importlib.import_module(f"kestrel.kernels.integer_{name}")
    return <const IntegerKernels *>PyCapsule_GetPointer(module.table, NULL)


def integer_available():
    """The integer kernels that this processor runs, best first. All give the same bits."""
    names = [name for each in available() for name, found in integer_supported[each].items() if found]
    return sorted(set(names), key=names.index)


def integer_isa():
    return active_integer


def integer_geometry(str name):
    """The lanes in a vector, the columns in a panel, and what a product takes from each activation."""
    cdef const IntegerKernels *kernels = integer_kernels_for(name)
    return kernels.lanes, kernels.panel, kernels.offset


def available():
    """The instruction sets that this processor runs, best first."""
    return [name for name, found in supported.items() if found]


def isa():
    """The instruction set in use: "avx512", "avx2", "neon" or "scalar". KESTREL_ISA chooses one at import.

    >>> isa() in ("avx512", "avx2", "neon", "scalar")
    True
    """
    return active_name


def use(str name, str integer=None):
    """Switch instruction set, for tests, while no other thread is in Kestrel.

    A network keeps the one that it was made with, since its weights are laid out for it.
    """
    global active, active_name, active_integer
    active, active_name = kernels_for(name), name
    active_integer = integer or [each for each, found in integer_supported[name].items() if found][0]


def geometry(str name):
    """The lanes in a vector, the columns in a panel, and the longest product that takes one pass."""
    cdef const Kernels *kernels = kernels_for(name)
    return kernels.lanes, kernels.panel, kernels.depth


use(os.environ.get("KESTREL_ISA", "").strip().lower() or available()[0])
