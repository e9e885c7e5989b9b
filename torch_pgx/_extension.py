"""Loads a backend's C++ extension, which exists only where the build found what it needs."""

import importlib
from types import ModuleType

import torch.distributed as dist

_REBUILD = "pip install --no-build-isolation --no-deps --force-reinstall PATH_TO_TORCH_PGX"


def load(
    name: str,
    *,
    if_absent: str = "torch-pgx has not been built. Install a C++ compiler",
    if_broken: str = "It needs the torch that it was built with. Install that torch, or",
) -> ModuleType:
    """That of pgx_`name`. Raises DistBackendError, with the remedy, if it cannot be had."""
    try:
        return importlib.import_module(f"torch_pgx._{name}._native")
    except ModuleNotFoundError:
        raise dist.DistBackendError(
            f"pgx_{name} is not available, because {if_absent}, and build again: {_REBUILD}"
        ) from None
    except ImportError as error:
        raise dist.DistBackendError(
            f"pgx_{name} could not be loaded: {error}. {if_broken} build again: {_REBUILD}"
        ) from error
