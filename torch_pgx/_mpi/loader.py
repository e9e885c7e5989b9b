"""Loads the C++ extension, which exists only where the build found MPI."""

import importlib
from types import ModuleType

import torch.distributed as dist

_NAME = "torch_pgx._mpi._native"
_REBUILD = "pip install --no-build-isolation --no-deps --force-reinstall PATH_TO_TORCH_PGX"


def native() -> ModuleType:
    """The extension module. Raises DistBackendError, with the remedy, if it cannot be had."""
    try:
        return importlib.import_module(_NAME)
    except ModuleNotFoundError:
        raise dist.DistBackendError(
            "pgx_mpi is not available, because no MPI was found when torch-pgx was built. Install "
            "one (Debian and Ubuntu: apt-get install libopenmpi-dev openmpi-bin), see that mpicc "
            f"is on PATH, and build again: {_REBUILD}"
        ) from None
    except ImportError as error:
        raise dist.DistBackendError(
            f"pgx_mpi could not be loaded: {error}. It needs the MPI and the torch that it was "
            "built with. Install that MPI (Debian and Ubuntu: apt-get install openmpi-bin), or "
            f"build again: {_REBUILD}"
        ) from error
