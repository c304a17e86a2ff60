"""Builds the Cython modules: the core once, and the kernels once for each instruction set of the target."""

import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

X86, ARM = ("x86_64", "amd64"), ("aarch64", "arm64")
AVX2_FLAGS = ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mpopcnt"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]

# For each kernel module: the processors that it is built for, the shim's macros, and its flags for GCC or Clang and
# for MSVC. kestrel/kernels/cpu.h checks for every feature that these flags allow.
INSTRUCTION_SETS = {
    "avx2": (X86, ["KS_AVX2"], AVX2_FLAGS, ["/arch:AVX2"]),
    "avx512": (X86, ["KS_AVX512"], AVX512_FLAGS, ["/arch:AVX512"]),
    "neon": (ARM, ["KS_NEON"], [], []),
    "integer_avx2": (X86, ["KS_AVX2"], AVX2_FLAGS, ["/arch:AVX2"]),
    "integer_avxvnni": (X86, ["KS_AVX2", "KS_DOT"], [*AVX2_FLAGS, "-mavxvnni"], ["/arch:AVX2"]),
    "integer_avx512vnni": (X86, ["KS_AVX512"], [*AVX512_FLAGS, "-mavx512vnni"], ["/arch:AVX512"]),
    "integer_neon": (ARM, ["KS_NEON"], [], []),
    "integer_neondot": (ARM, ["KS_NEON", "KS_DOT"], ["-march=armv8.2-a+dotprod"], []),
}

# Contraction is off so that only vfma fuses, and a kernel gives the same bits wherever it is inlined.
GNU_FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv", "-fno-strict-aliasing"]
MSVC_FLAGS = ["/O2", "/fp:precise"]

# A tile's sums stay in registers only if every loop over them is unrolled, and some pass the compilers' usual limits.
# GCC's usual scheduling also loads all of A early, which leaves a NEON tile short of registers.
CLANG_FLAGS = ["-mllvm", "-unroll-threshold=3000"]
GCC_NEON_FLAGS = [
    "--param=max-completely-peeled-insns=2000",
    "--param=max-peel-branches=200",
    "-fsched-pressure",
    "--param=sched-pressure-algorithm=1",
]
# GCC otherwise keeps two copies of each integer sum, one for each vector type that the intrinsics cast it between.
GCC_VNNI_FLAGS = ["-fno-tree-pre"]
# The naive product takes half as long again when its inner loop straddles two cache lines.
MATMUL_FLAGS = ["-falign-loops=32"]

CHECKED = bool(os.environ.get("KESTREL_CHECKED"))  # bounds checks on, for debugging
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": CHECKED,
    "wraparound": False,
    "cdivision": True,
    "binding": False,  # methods are plain C descriptors, the cheapest kind to call
    "auto_pickle": False,
    "freethreading_compatible": True,
    "embedsignature": True,
    "embedsignature.format": "clinic",
}
JOBS = min(os.cpu_count() or 1, 32)  # there are fewer modules than that, and Windows limits a pool of processes


def target_platform() -> str:
    if sys.platform == "darwin":
        # A universal Python would otherwise compile every module for both processors.
        flags = os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}").strip()
        if flags.count("-arch") != 1:
            sys.exit(f"ARCHFLAGS is {flags!r}, but Kestrel is built for one processor: '-arch arm64' or '-arch x86_64'")
        return flags
    return sysconfig.get_platform()


def extension(source: Path) -> Extension:
    macros = [("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION")]
    if source.stem in INSTRUCTION_SETS:
        macros += [(name, "1") for name in INSTRUCTION_SETS[source.stem][1]]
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
        self.parallel = self.parallel or JOBS

    def build_extensions(self) -> None:
        """Cython runs here and not at the top level, so that an sdist and the metadata do not wait for it."""
        made = cythonize(self.extensions, build_dir="build/cython", nthreads=JOBS, compiler_directives=DIRECTIVES)
        for ext, translated in zip(self.extensions, made, strict=True):
            ext.sources, ext.include_dirs, ext.depends = translated.sources, translated.include_dirs, translated.depends
        super().build_extensions()

    def flags(self, module: str) -> list[str]:
        _, _, gnu, msvc = INSTRUCTION_SETS.get(module, ((), [], [], []))
        if self.compiler.compiler_type == "msvc":
            return MSVC_FLAGS + msvc
        if module in INSTRUCTION_SETS and b"clang" in subprocess.check_output([*self.compiler.compiler, "--version"]):
            return GNU_FLAGS + gnu + CLANG_FLAGS
        if module == "matmul":
            return GNU_FLAGS + MATMUL_FLAGS
        return GNU_FLAGS + gnu + GCC_NEON_FLAGS * ("neon" in module) + GCC_VNNI_FLAGS * ("vnni" in module)

    def build_extension(self, ext: Extension) -> None:
        ext.extra_compile_args = self.flags(ext.name.rpartition(".")[2])
        super().build_extension(ext)


if __name__ == "__main__":  # Cython's worker processes import this file
    target = target_platform()
    setup(
        cmdclass={"build_ext": BuildExtensions},
        ext_modules=[
            extension(source)
            for source in sorted(Path("kestrel").rglob("*.pyx"), reverse=True)  # the slow kernel modules start first
            if source.stem not in INSTRUCTION_SETS or target.endswith(INSTRUCTION_SETS[source.stem][0])
        ],
    )
