"""The hardware and the software that a run measures."""

import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import kestrel as ks

PACKAGES = ("numpy", "ai-edge-litert", "onnxruntime", "openvino", "torch", "triton", "jax", "scikit-learn")
CPUS = Path("/sys/devices/system/cpu")


def _read(path: Path) -> str:
    """Empty on systems that have no such file."""
    return path.read_text().strip() if path.exists() else ""


def cores() -> list[int]:
    """One logical CPU from each physical core that this process may use."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return list({_read(CPUS / f"cpu{i}/topology/thread_siblings_list") or i: i for i in allowed}.values())


def gpu() -> str:
    """The name and driver of each NVIDIA GPU, or nothing."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    run = subprocess.run(command, capture_output=True, text=True) if shutil.which(command[0]) else None
    return "; ".join(run.stdout.splitlines()) if run and not run.returncode else ""


def describe() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", _read(Path("/proc/cpuinfo")))
    cpu = [model[1] if model else platform.processor() or platform.machine(), f"{len(cores())} cores"]
    for cache in sorted(CPUS.glob("cpu0/cache/index*")):
        if _read(cache / "type") != "Instruction":
            cpu.append(f"L{_read(cache / 'level')} {_read(cache / 'size')}")
    versions = []
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return {
        "CPU": ", ".join(cpu),
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "Kestrel": f"{ks.__version__}, {ks.isa()}",
        "Peers": ", ".join(versions),
    }
