"""From a kernel's text to its launch."""

from __future__ import annotations

import hashlib
import linecache
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from kestrel.cuda import primitives
from kestrel.cuda.source import Kernel

STAGES = 3  # of a product's loads that are under way at once

_functions: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _jit(text: str) -> Any:
    """Triton reads a function's source through `inspect`, which finds it in the line cache."""
    function = _functions.get(text)
    if function is None:
        name = f"<kestrel kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "primitives": primitives}
        exec(compile(text, name, "exec"), scope)
        function = _functions[text] = triton.jit(scope["kernel"], do_not_specialize=["rows"])
        weakref.finalize(function, linecache.cache.pop, name, None)
    return function


def launch(function: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """No multiply is fused unasked: softmax needs a * b - max(a * b) to be 0, and fused it is the rounding error."""
    with np.errstate(all="ignore"):  # the interpreter computes in NumPy, past a value's edges too
        function[(programs,)](*arguments, enable_fp_fusion=False, **options)


class Launcher:
    """Triton compiles the kernel at its first launch, and keeps the result on disk."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.function, self.stages = kernel, _jit(kernel.text), STAGES

    def __call__(self, rows: int, arguments: Sequence[torch.Tensor]) -> None:
        kernel = self.kernel
        try:
            launch(
                self.function, kernel.programs(rows), rows, *arguments, num_warps=kernel.warps, num_stages=self.stages
            )
        except triton.OutOfResources:  # of shared memory, on a GPU with little; nothing has run
            if self.stages == 1:
                raise
            self.stages -= 1
            self(rows, arguments)
