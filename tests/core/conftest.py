"""Fixtures for the core's tests, which need only NumPy, pytest and Hypothesis."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import kestrel as ks


@pytest.fixture(scope="session")
def python():
    """Runs source in a new interpreter, with these environment variables, and returns what it printed."""

    def run(source, fails=False, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("KESTREL_")}
        path = os.pathsep.join([str(Path(ks.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = {**inherited, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **variables}
        command = [sys.executable, "-c", textwrap.dedent(source)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == int(fails), done.stderr
        return (done.stderr if fails else done.stdout).strip()

    return run


@pytest.fixture(scope="session", params=["end", "start"])
def fenced(request):
    """Copies an array so that it ends, or starts, at a page that kills the process when touched."""
    if os.name != "posix":
        pytest.skip("needs mprotect")
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def copy(array):
        page = mmap.PAGESIZE
        inner = -(-array.nbytes // page) * page
        memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
        for fence in (0, page + inner):
            assert protect(memory.ctypes.data + fence, page, 0) == 0
        start = page + (inner - array.nbytes if request.param == "end" else 0)
        result = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        result[...] = array
        return result

    return copy
