"""python endings.py BACKEND FOLDER prints how two ranks end in each of several scripts.

They are forked, so that torch is imported once, and each goes through the interpreter's whole exit.
"""

import gc
import json
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import torch_pgx  # noqa: F401


def leaves_calls_behind(rank, tensor):
    dist.all_reduce(tensor, async_op=True).get_future().then(lambda _: time.sleep(0.05))
    if tensor.is_cpu:
        dist.irecv(tensor.clone(), 1 - rank)


def raises(rank, tensor):
    if rank == 1:
        raise KeyError("the cause")
    dist.barrier()


def exits_with_3(rank, tensor):
    if rank == 1:
        sys.exit(3)


def forks_workers(rank, tensor):
    global batches  # whose workers are still there at the exit
    batches = DataLoader(range(4), num_workers=2, persistent_workers=True)
    for _ in batches:
        dist.all_reduce(tensor)
    assert tensor.item() == 2**5


def is_interrupted(rank, tensor):
    if rank == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        dist.barrier()
    time.sleep(0.5)


def run(script, rank):
    signal.alarm(30)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    backend, folder = sys.argv[1:]
    store = dist.FileStore(f"{folder}/{script.__name__}", 2)
    backend, _, child = backend.partition("/")
    options = [child] * 2 if child else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=2, pg_options=options)
    device = f"sim:{rank}" if backend == "pgx_nccl" else "cpu"
    dist.all_reduce(tensor := torch.ones(1, device=device))
    tensor.item()
    script(rank, tensor)


gc.freeze()
statuses = {}
for script in (leaves_calls_behind, raises, exits_with_3, forks_workers, is_interrupted):
    processes = []
    for rank in range(2):
        if (process := os.fork()) == 0:
            run(script, rank)
            sys.exit()
        processes.append(process)
    statuses[script.__name__] = [
        os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in processes
    ]
print("STATUSES", json.dumps(statuses))
