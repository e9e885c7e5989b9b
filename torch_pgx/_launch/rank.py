"""A rank's side of `run`: it sets what torchrun would, then runs the script."""

import json
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

import torch.distributed as dist

from torch_pgx._launch import cores
from torch_pgx._mpi.loader import native
from torch_pgx._mpi.rendezvous import Venue, open_venue


def _torchrun_environment(venue: Venue, rank: int) -> dict[str, object]:
    size = native().world_size()
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": rank,
        "LOCAL_WORLD_SIZE": size,
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": size,
        "MASTER_ADDR": venue.address,
        "MASTER_PORT": venue.port,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # The store is already up, so rank 0 must connect to it like the others.
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }


def main() -> None:
    plan = json.loads(sys.argv[1])
    venue = open_venue(dist.default_pg_timeout)
    rank = native().world_rank()
    if plan["cpus"] is not None:
        cores.bind(plan["cpus"][rank])
    os.environ.update(
        {key: str(value) for key, value in _torchrun_environment(venue, rank).items()}
    )
    sys.argv = plan["argv"]
    _run_as_main(sys.argv[0], plan["module"])


def _run_as_main(target: str, is_module: bool) -> None:
    # runpy's public functions take __main__ away again when the script ends, and then its threads
    # and exit handlers cannot pickle its classes.
    module = sys.modules["__main__"] = ModuleType("__main__")
    if is_module:
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        return
    path = module.__file__ = os.path.abspath(target)
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))


if __name__ == "__main__":
    main()
