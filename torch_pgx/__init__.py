"""Faster backends for torch.distributed. Importing this package registers them."""

from typing import TYPE_CHECKING, Any

import torch.distributed as _dist

from torch_pgx._mpi import connect as _connect
from torch_pgx._mpi import loader as _loader
from torch_pgx._mpi import rendezvous as _rendezvous

if TYPE_CHECKING:
    from torch_pgx._mpi._native import ProcessGroupMPIX as ProcessGroupMPIX

__version__ = "0.1.0"

_dist.Backend.register_backend("pgx_mpi", _connect.create, extended_api=True, devices=["cpu"])
_dist.register_rendezvous_handler("mpi", _rendezvous.handle)


def is_mpi_available() -> bool:
    """Whether pgx_mpi was built and its MPI library loads. Does not start MPI."""
    try:
        _loader.native()
    except _dist.DistBackendError:
        return False
    return True


def __getattr__(name: str) -> Any:
    # On first use, so that the package imports where there is no MPI.
    if name == "ProcessGroupMPIX":
        return _loader.native().ProcessGroupMPIX
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
