"""The jobs that the suite runs on. A new backend joins the conformance suite by adding to them."""

import torch
import torch.distributed as dist

import torch_pgx
from torch_pgx._mpi.loader import native
from torch_pgx.testing import Job

# Small enough that tensors of a few kilobytes cross every boundary of the algorithms.
TINY_PART = 256


def _options(**fields):
    return torch_pgx.ProcessGroupMPIX.Options(**fields) if torch_pgx.is_mpi_available() else None


_TINY = _options(_max_part=TINY_PART)
_MPI = _options(shared_memory=False)
_TINY_MPI = _options(shared_memory=False, _max_part=TINY_PART)


def shm(*sizes):
    return [Job(size, name="shm") for size in sizes]


def tiny_shm(*sizes):
    return [Job(size, options=_TINY, name="tinyshm") for size in sizes]


def mpi(*sizes):
    return [Job(size, options=_MPI, launcher="mpirun", name="plain") for size in sizes]


def tiny_mpi(*sizes):
    return [Job(size, options=_TINY_MPI, launcher="mpirun", name="tinyplain") for size in sizes]


def both(*sizes):
    return shm(*sizes) + mpi(*sizes)


FULL = both(1, 2, 3, 4)
SHRUNK = tiny_shm(2, 3, 4) + tiny_mpi(3)
WIDE = both(7, 16)


def thresholds(job):
    """Sizes in bytes at which the job's backend changes what it does."""
    size = job.world_size
    cap = job.options._max_part if job.options else 0
    if job.launcher == "fork":
        layout = native().layout(size, cap)
        sizes = [layout[key] for key in ("one_shot", "eager", "packet", "part", "slot", "ring")]
        sizes += [32 * layout["slot"]] if cap else []  # where a broadcast reaches full steps
        return sorted({64, *sizes, size * layout["part"], 2 * layout["slot"]})
    part = cap or 512 * 1024
    sizes = [4000, min(part, 65536 // size), part, size * part]
    # The last ones are a broadcast's chunk and, when shrunk, the most in one MPI message.
    return sorted({*sizes, 4 * part, 8 * cap or part})


def new_group(job, ranks=None, timeout=None):
    """A group like the job's default one. A short timeout holds only once the ranks have met."""
    group = dist.new_group(ranks, pg_options=job.options)
    if timeout is not None:
        backend_of(group)._set_default_timeout(timeout)
    return group


def backend_of(group):
    return group._get_backend(torch.device("cpu"))
