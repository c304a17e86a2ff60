"""Runs a job in a child process, because libraries fix their threads and instruction set when they load."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import kestrel as ks

from .machine import cores, gpu
from .options import Options
from .results import Table

# The first two give NumPy a slower kernel than its users get; the last would make start-up compile its sources.
DROPPED = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
THREAD_COUNTS = (
    "KESTREL_THREADS",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "PJRT_NPROC",
    "VECLIB_MAXIMUM_THREADS",
)
AVX2 = {
    "KESTREL_ISA": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",  # NumPy's and scikit-learn's products
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",  # their elementwise loops
    "ATEN_CPU_CAPABILITY": "avx2",  # PyTorch's own kernels
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",  # its products
    "OV_CPU_MAX_ISA": "AVX2",  # OpenVINO's own kernels
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # its products
}
GPU = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TRITON_INTERPRET": "0"}


@dataclass(frozen=True)
class Job:
    key: str  # names the table in the targets and in JSON
    measure: Callable[[Options], Table]
    threads: int = 1
    avx2: bool = False
    needs_models: bool = False
    gpu: bool = False  # and every core, for the compilers

    def obstacle(self, options: Options) -> str | None:
        """Why this machine cannot run the job, if it cannot."""
        if len(cores()) < self.threads:
            return f"it needs {self.threads} cores"
        if self.avx2 and ks.isa() not in ("avx2", "avx512"):
            return "it needs AVX2"
        if self.gpu and not gpu():
            return "it needs an NVIDIA GPU"
        if self.needs_models and not options.models.is_dir():
            return f"it needs the models in {options.models}; name their folder with --models"
        return None

    def run(self, options: Options) -> Table | None:
        """Returns None if the child fails, which then says why on standard error."""
        environment = {name: value for name, value in os.environ.items() if name not in DROPPED}
        environment |= GPU if self.gpu else dict.fromkeys(THREAD_COUNTS, str(self.threads)) | {"JAX_PLATFORMS": "cpu"}
        environment |= AVX2 if self.avx2 else {}
        chosen = cores() if self.gpu else cores()[-self.threads :]  # the first core tends to take the interrupts
        with TemporaryDirectory() as folder:
            path = Path(folder, "exchange")
            path.write_bytes(pickle.dumps((self, options)))
            child = subprocess.run(
                [sys.executable, "-c", f"from {__name__} import serve; serve({str(path)!r})"],
                env=environment,
                preexec_fn=(lambda: os.sched_setaffinity(0, chosen)) if hasattr(os, "sched_setaffinity") else None,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            if child.returncode == 0:
                return pickle.loads(path.read_bytes())
        lines = (line for line in child.stdout.splitlines() if not line.startswith(("INFO: ", "WARNING: [")))
        print(*lines, f"{self.key} failed with status {child.returncode}", sep="\n", file=sys.stderr)
        return None


def serve(path: str) -> None:
    """The child's side: replaces the job in the file with its table."""
    job, options = pickle.loads(Path(path).read_bytes())
    if job.avx2 and ks.isa() != "avx2":
        sys.exit(f"Kestrel chose {ks.isa()}, though KESTREL_ISA asks for avx2")
    try:
        table = job.measure(options)
    except ModuleNotFoundError as error:
        sys.exit(f"{error}; install the peers with: pip install -e '.[benchmark]'")
    Path(path).write_bytes(pickle.dumps(table))
