"""Fixtures and rules for the whole suite."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import kestrel as ks
from kestrel.kernels import table

# Triton reads this once, as it is imported. .ci/gpu sets it to 0, which runs tests/cuda on a GPU.
os.environ.setdefault("TRITON_INTERPRET", "1")

# Every run draws the same examples, and a busy machine fails none of them.
settings.register_profile("kestrel", derandomize=True, deadline=None, database=None)
settings.load_profile("kestrel")


@pytest.fixture(autouse=True)
def seeded_torch():
    """PyTorch's own seed differs in each process."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def set_threads():
    before = ks.threads()
    yield ks.set_threads
    ks.set_threads(before)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and models that lies beside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip(f"needs the real data and models in {folder}")
    return folder


@pytest.fixture(scope="session")
def mnist(shared):
    """All of MNIST as (x, y), (x_test, y_test). Tests share these arrays, so copy before writing."""
    from kestrel import datasets

    return datasets.mnist(shared / "data" / "mnist")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and may skip in CI")


def fail_if_skipped_in_ci(report):
    """In CI a skip is a failure: otherwise a missing dependency turns tests off unseen."""
    strict = os.environ.get("CI") and not os.environ.get("KESTREL_ALLOW_SKIPS")
    if strict and report.skipped and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{path}:{line}: {reason}\nA skip fails when CI is set. KESTREL_ALLOW_SKIPS=1 allows it."


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.get_closest_marker("gpu") is None:
        fail_if_skipped_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    # A module that skips while it is imported has no marks yet, so GPU tests skip in a fixture or with skipif.
    report = yield
    fail_if_skipped_in_ci(report)
    return report


@pytest.fixture(params=table.available())
def isa(request):
    """Runs a test once on each instruction set that this processor has."""
    before = table.isa()
    table.use(request.param)
    yield request.param
    table.use(before)


@pytest.fixture(params=table.integer_available())
def integer_isa(request):
    """Runs a test once on each set of integer kernels that this processor has."""
    table.use(table.isa(), request.param)
    yield request.param
    table.use(table.isa())
