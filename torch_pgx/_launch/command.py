"""The parent's side of `run`: it plans the cores, then becomes mpirun."""

import argparse
import json
import os
import sys

from torch_pgx._arguments import positive
from torch_pgx._launch import cores
from torch_pgx._launch.mpirun import mpirun


def describe(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Start a script written for torchrun as an MPI job on this host, with RANK, LOCAL_RANK "
        "and the rest set, and the allowed cores shared out by NUMA node."
    )
    parser.add_argument("-n", "--nproc", type=positive, required=True, help="number of ranks")
    parser.add_argument("--no-bind", action="store_true", help="let every rank use every core")
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m")
    parser.add_argument("script", help="the script, or with -m the module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    parser.set_defaults(action=_run)


def _run(arguments: argparse.Namespace) -> None:
    if not arguments.module and not os.path.isfile(arguments.script):
        sys.exit(f"torch_pgx run: {arguments.script} is not a file.")
    shares = cores.share_out(cores.topology(), arguments.nproc)
    plan = {
        "cpus": None if arguments.no_bind else [sum(share, ()) for share in shares],
        "module": arguments.module,
        # Inside the plan, because mpirun gives a meaning to some words, such as ":".
        "argv": [arguments.script, *arguments.arguments],
    }
    environment = {"OMP_NUM_THREADS": str(cores.threads_for(shares)), **os.environ}
    # An outer torchrun is not this job's launcher.
    environment.pop("TORCHELASTIC_RUN_ID", None)
    words = mpirun(arguments.nproc)
    words += [sys.executable, "-u", "-m", "torch_pgx._launch.rank", json.dumps(plan)]
    os.execve(words[0], words, environment)
