"""Faster backends for torch.distributed. Importing this package registers them."""

import importlib as _importlib
from typing import TYPE_CHECKING, Any

import torch as _torch
import torch.distributed as _dist

from torch_pgx import _creators, _extension
from torch_pgx._lifecycle import write_history as write_history
from torch_pgx._mpi import rendezvous as _rendezvous
from torch_pgx._mpi.loader import is_mpi_available as is_mpi_available
from torch_pgx._nccl.library import is_nccl_available as is_nccl_available
from torch_pgx._prepared import prepare as prepare

if TYPE_CHECKING:
    from torch_pgx._fake.group import FakeStore as FakeStore
    from torch_pgx._fake.group import ProcessGroupFake as ProcessGroupFake
    from torch_pgx._mpi.group import ProcessGroupMPIX as ProcessGroupMPIX
    from torch_pgx._nccl.group import ProcessGroupNCCLX as ProcessGroupNCCLX
    from torch_pgx._nccl.switch import nccl_config as nccl_config
    from torch_pgx._round_robin.group import ProcessGroupRoundRobin as ProcessGroupRoundRobin
    from torch_pgx._round_robin.group import round_robin as round_robin

__version__ = "0.1.0"

_extension.require_same_torch()

# Parts of torch take a listed device for one that exists. Counting does not start CUDA.
_present = ["cpu", "cuda"] if _torch.cuda.device_count() else ["cpu"]
for _name, _creator, _devices in [
    ("pgx_mpi", _creators.pgx_mpi, _present),
    ("pgx_nccl", _creators.pgx_nccl, ["cuda"]),
    ("pgx", _creators.pgx, _present),
    ("pgx_fake", _creators.pgx_fake, _present),
    ("pgx_round_robin", _creators.pgx_round_robin, _present),
]:
    _dist.Backend.register_backend(_name, _creator, extended_api=True, devices=_devices)
# torch 2.14 also goes by this in a group with several backends. See `Managed._type`.
_dist.Backend.backend_type_map.update(
    pgx_mpi=_dist.ProcessGroup.BackendType.MPI, pgx_nccl=_dist.ProcessGroup.BackendType.NCCL
)
_dist.register_rendezvous_handler("mpi", _rendezvous.handle)

# Loaded on first use, so that the package imports where a backend was not built.
_HOMES = {
    "FakeStore": "_fake.group",
    "ProcessGroupFake": "_fake.group",
    "ProcessGroupMPIX": "_mpi.group",
    "ProcessGroupNCCLX": "_nccl.group",
    "ProcessGroupRoundRobin": "_round_robin.group",
    "nccl_config": "_nccl.switch",
    "round_robin": "_round_robin.group",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
