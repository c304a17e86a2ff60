"""The kernels compile to machine code for an H100, and fit it: compile_only refuses any that does not."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_forward_and_backward_kernels_compile_for_sm_90(torch, tmp_path):
    work = ["primitives", "policy", "training", "adam"]
    output = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("compile_only.py"), "90", *work],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
    )
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["work"] for kernel in kernels} == set(work)
    assert all(kernel["target"].startswith("sm_90") for kernel in kernels)
    assert {kernel["work"] for kernel in kernels if kernel["tensor_cores"]} == {"policy", "training", "adam"}
