"""Builds and tests a copy of the tree for each torch and each MPI: make test-matrix"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Debian's suffix for each MPI's programs, its library, and mpi4py's name for that.
MPIS = {"openmpi": ("libmpi.so.40", "libmpi.so.40"), "mpich": ("libmpich.so.12", "libmpi.so.12")}


def environment_for(torch, folder):
    venv = folder / f"torch-{torch}"
    if not (venv / "ready").exists():
        lines = (ROOT / "requirements-dev.txt").read_text().splitlines()
        wanted = [line for line in lines if not line.startswith(("#", "torch=="))]
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", f"torch=={torch}", *wanted], check=True)
        (venv / "ready").touch()
    return venv


def copy_tree(tree):
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT)
    for name in listed.decode().splitlines():
        if (ROOT / name).exists():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, tree / name)


def passes(torch, mpi, folder, words):
    venv, tree = environment_for(torch, folder), folder / f"torch-{torch}-{mpi}"
    copy_tree(tree)
    (programs := tree / "build" / "bin").mkdir(parents=True, exist_ok=True)
    for name in ("mpicc", "mpiexec"):
        (programs / name).write_text(f'#!/bin/sh\nexec {name}.{mpi} "$@"\n')
        (programs / name).chmod(0o755)
    library, alias = MPIS[mpi]
    (programs / alias).unlink(missing_ok=True)
    (programs / alias).symlink_to(next(Path("/usr/lib").glob(f"*/{library}")))
    env = {**os.environ, "MPI4PY_LIBMPI": alias, "LD_LIBRARY_PATH": str(programs)}
    env["MAX_JOBS"] = str(os.cpu_count())
    env["PATH"] = os.pathsep.join([str(programs), str(venv / "bin"), env["PATH"]])
    site = next(venv.glob("lib/python*/site-packages"))
    (site / "torch_pgx.pth").write_text(f"{tree}\n")
    commands = [
        ["setup.py", "--quiet", "build_ext", "--inplace"],
        ["-c", "import torch_pgx; assert torch_pgx.is_mpi_available()"],
        ["-m", "pytest", "-q", "-n", "2", "--dist", "loadgroup", "-m", "not slow", *words],
    ]
    python = venv / "bin/python"
    return all(subprocess.call([python, *each], cwd=tree, env=env) == 0 for each in commands)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other words go to pytest.")
    parser.add_argument("--torch", action="append", help="default: 2.13.0 and 2.14.1")
    parser.add_argument("--mpi", action="append", choices=MPIS, help="default: both")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "matrix")
    options, words = parser.parse_known_args()
    pairs = itertools.product(options.torch or ["2.13.0", "2.14.1"], options.mpi or MPIS)
    results = {pair: passes(*pair, options.folder.absolute(), words) for pair in pairs}
    for (torch, mpi), passed in results.items():
        print(f"torch {torch}, {mpi}: {'passed' if passed else 'FAILED'}")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
