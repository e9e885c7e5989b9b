"""A rank's side of `run`: it sets what torchrun would, then runs the script."""

import json
import os
import sys

import torch.distributed as dist

from torch_pgx._launch import cores
from torch_pgx._mpi.loader import native
from torch_pgx._mpi.rendezvous import open_venue
from torch_pgx._script import Script, torchrun_environment


def main() -> None:
    plan = json.loads(sys.argv[1])
    venue = open_venue(dist.default_pg_timeout)
    rank, size = native().world_rank(), native().world_size()
    if plan["cpus"] is not None:
        cores.bind(plan["cpus"][rank])
    os.environ.update(
        torchrun_environment(rank, size, size),
        MASTER_ADDR=venue.address,
        MASTER_PORT=str(venue.port),
        # The store is already up, so rank 0 must connect to it like the others.
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    Script(plan["argv"], plan["module"]).run_as_main()


if __name__ == "__main__":
    main()
