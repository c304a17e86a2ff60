"""These tests run the generated kernels in Triton's interpreter, or with TRITON_INTERPRET=0 on a GPU."""

import os

import numpy as np
import pytest

from .watch import watch


@pytest.fixture
def torch(monkeypatch):
    pytest.importorskip("triton")
    watch(monkeypatch)
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture
def place(torch):
    """Where PyTorch's tensors count as being on the device."""
    return "cpu" if os.environ["TRITON_INTERPRET"] == "1" else "cuda"


@pytest.fixture
def close(torch):
    """The error, relative to the largest value, must be under what the docs promise."""

    def check(ours, theirs, tolerance=1e-5, scale=0):
        if isinstance(theirs, dict):
            assert list(ours) == list(theirs)
            ours, theirs = list(ours.values()), list(theirs.values())
        for a, b in zip(ours, theirs, strict=True) if isinstance(theirs, list) else [(ours, theirs)]:
            a = a.cpu().numpy() if isinstance(a, torch.Tensor) else a
            assert np.shape(a) == np.shape(b)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(initial=scale))

    return check


def pytest_generate_tests(metafunc):
    if "gpu_seed" in metafunc.fixturenames:
        metafunc.parametrize("gpu_seed", range(int(os.environ.get("KESTREL_GPU_GRAPHS", 6))))
