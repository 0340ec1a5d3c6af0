"""Builds the C++ core and its Cython face. Everything else is declared in pyproject.toml."""

import os
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, setup

# Fused multiply-add would make results differ between processors.
flags = ["-O3", "-g0", "-ffp-contract=off", "-Wall", "-Wextra", "-Wpedantic", "-pthread"]
if os.environ.get("SHARDWRIGHT_WERROR"):
    flags.append("-Werror")


def joined(sources: list[str]) -> str:
    """One file that includes them all, as pybind11 costs far more to compile than any of them."""
    path = Path("build/bindings.cpp")
    text = "".join(f'#include "{source.removeprefix("csrc/")}"\n' for source in sources)
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    return str(path)


bindings = sorted(glob("csrc/bindings/*.cpp"))
kernels = sorted({*glob("csrc/**/*.cpp", recursive=True)} - {*bindings})
core = Pybind11Extension(
    "shardwright._core",
    [joined(bindings), *kernels],
    depends=[*bindings, *sorted(glob("csrc/**/*.h*", recursive=True))],
    include_dirs=["csrc"],
    cxx_std=20,
    extra_compile_args=flags,
    extra_link_args=["-pthread"],
)

# It links nothing: it takes the kernels from the core when it is imported.
native = Extension(
    "shardwright.kernels.native",
    ["pysrc/shardwright/kernels/native.pyx"],
    include_dirs=["csrc"],
)

ParallelCompile("SHARDWRIGHT_BUILD_JOBS").install()
setup(ext_modules=[core, *cythonize([native], build_dir="build", quiet=True)])
