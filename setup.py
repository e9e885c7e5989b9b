"""Builds the C++ backends against the torch that is installed."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup

try:
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths
except ImportError:
    sys.exit(
        "torch-pgx is compiled against the torch that you use. Install torch first, then run:\n"
        "  pip install setuptools ninja && pip install --no-build-isolation ."
    )

ROOT = Path(__file__).resolve().parent

COMPILE_FLAGS = [
    "-O3",
    "-g0",
    "-Wall",
    "-fvisibility=hidden",
    "-fno-plt",
    # A fused multiply-add rounds differently, and results must not depend on the processor.
    "-ffp-contract=off",
    # The C interface of MPI is all that is used.
    "-DOMPI_SKIP_MPICXX",
    "-DMPICH_SKIP_MPICXX",
    # ninja does not track system headers, so this is what rebuilds everything for another torch.
    f"-DPGX_TORCH_VERSION={torch.__version__}",
]


def files(pattern: str, *folders: str) -> list[str]:
    paths = (path for folder in folders for path in (ROOT / "csrc" / folder).glob(pattern))
    return sorted(str(path.relative_to(ROOT)) for path in paths)


def mpi_flags() -> list[str] | None:
    """Ask MPI's compiler wrapper for its flags. Returns None if there is no MPI."""
    wrapper = shutil.which(os.environ.get("MPICC", "mpicc"))
    if wrapper is None:
        return None
    shown = subprocess.run([wrapper, "-show"], capture_output=True, text=True, check=False)
    flags = shlex.split(shown.stdout)[1:]
    # Debian's openmpi-bin has the wrapper, and only libopenmpi-dev has the header.
    probe = subprocess.run(
        [wrapper, "-E", "-x", "c", "-"], input=b"#include <mpi.h>", capture_output=True, check=False
    )
    return flags if shown.returncode == 0 and probe.returncode == 0 else None


def extensions() -> list[Extension]:
    flags = mpi_flags()
    if flags is None:
        print("torch-pgx: no MPI found (mpicc and mpi.h), so pgx_mpi is left out.", file=sys.stderr)
        return []
    includes = [flag[2:] for flag in flags if flag.startswith("-I")] + include_paths()
    libraries = [flag[2:] for flag in flags if flag.startswith("-L")]
    return [
        CppExtension(
            "torch_pgx._mpi._native",
            sources=files("*.cpp", "core", "shm", "mpi"),
            depends=files("*.h", "core", "shm", "mpi"),
            include_dirs=[str(ROOT / "csrc")],
            extra_compile_args=COMPILE_FLAGS + [f"-isystem{path}" for path in includes],
            extra_link_args=[flag for flag in flags if not flag.startswith("-I")],
            runtime_library_dirs=libraries,
        )
    ]


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildExtension})
