"""The command that starts an MPI job on this host."""

import os
import shutil

import torch.distributed as dist

from torch_pgx._mpi import job


def mpirun(ranks: int) -> list[str]:
    """The words before the program. Its processes are unbound, and may outnumber the cores."""
    open_mpi = job.is_open_mpi()
    program = shutil.which("mpiexec") or shutil.which("mpirun")
    if program is None:
        raise dist.DistBackendError(
            "pgx_mpi: neither mpiexec nor mpirun is on PATH. Install MPI's launcher (Debian and "
            "Ubuntu: apt-get install openmpi-bin). On one host torchrun works without it."
        )
    words = [program, "-n", str(ranks)]
    if open_mpi:
        words += ["--host", f"localhost:{ranks}", "--oversubscribe", "--bind-to", "none"]
        if ranks > len(os.sched_getaffinity(0)):
            words += ["--mca", "mpi_yield_when_idle", "1"]
        if os.geteuid() == 0:
            words.append("--allow-run-as-root")
    return words
