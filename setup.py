"""Builds the Cython modules: the core once, and the kernels once for each instruction set of the target."""

import os
import platform
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BIT_FLAGS = ["-mbmi", "-mbmi2", "-mpopcnt"]
# Without these GCC keeps a NEON tile's sums on the stack: it loads all of A early, and finds the loop that stores the
# tile too long to unroll. Clang needs neither, and ignores them with a warning.
NEON_FLAGS = ["-fno-schedule-insns", "--param=max-completely-peeled-insns=2000", "--param=max-peel-branches=200"]

# For each kernel module: the processors that it is built for, and its flags for GCC or Clang and for MSVC.
# kestrel/kernels/cpu.h checks for every feature that these flags allow.
INSTRUCTION_SETS = {
    "avx2": (("x86_64", "amd64"), ["-mavx2", "-mfma", *BIT_FLAGS], ["/arch:AVX2"]),
    "avx512": (
        ("x86_64", "amd64"),
        ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", *BIT_FLAGS],
        ["/arch:AVX512"],
    ),
    "neon": (("aarch64", "arm64"), NEON_FLAGS, []),
}

# Contraction is off so that only vfma fuses, and a kernel gives the same bits wherever it is inlined.
GNU_FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv", "-fno-strict-aliasing"]
MSVC_FLAGS = ["/O2", "/fp:precise"]

CHECKED = bool(os.environ.get("KESTREL_CHECKED"))  # bounds checks on, for debugging


def target_platform() -> str:
    if sys.platform == "darwin":
        # A universal Python would otherwise compile every module for both processors.
        return os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}").strip()
    return sysconfig.get_platform()


def extension(source: Path) -> Extension:
    macros = [("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION")]
    if source.stem in INSTRUCTION_SETS:
        macros.append((f"KS_{source.stem.upper()}", "1"))
    return Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        include_dirs=["kestrel/kernels", numpy.get_include()],
        define_macros=macros,
        depends=[header.as_posix() for header in sorted(Path("kestrel").rglob("*.h"))],
    )


class BuildExtensions(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extension(self, ext: Extension) -> None:
        _, gnu, msvc = INSTRUCTION_SETS.get(ext.name.rpartition(".")[2], ((), [], []))
        ext.extra_compile_args = MSVC_FLAGS + msvc if self.compiler.compiler_type == "msvc" else GNU_FLAGS + gnu
        super().build_extension(ext)


target = target_platform()
sources = [
    source
    for source in sorted(Path("kestrel").rglob("*.pyx"), reverse=True)  # the slow kernel modules start first
    if source.stem not in INSTRUCTION_SETS or target.endswith(INSTRUCTION_SETS[source.stem][0])
]

setup(
    cmdclass={"build_ext": BuildExtensions},
    ext_modules=cythonize(
        [extension(source) for source in sources],
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": CHECKED,
            "wraparound": False,
            "cdivision": True,
            "binding": False,  # methods are plain C descriptors, the cheapest kind to call
            "auto_pickle": False,
            "embedsignature": True,
            "embedsignature.format": "clinic",
        },
    ),
)
