"""soak: random operations from several threads, to show wrong values and leaks."""

import argparse
import gc
import os
import random
import re
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torch_pgx._progress import Progress
from torch_pgx._tools import words
from torch_pgx._tools.ranks import become_rank
from torch_pgx._tools.soak_operations import Operations, Started, WrongValue

_PHASES = 10
_WARM_PHASES = 2  # in which threads start and allocators grow
_MEMORY_SLACK = 2**24  # 17 bytes for each of a million operations

Groups = list[tuple[dist.ProcessGroup, list[int]]]


def run(arguments: argparse.Namespace) -> tuple[dict[str, Any], str, int] | None:
    device = become_rank(arguments, [arguments.backend], least=2)
    options = arguments.children if arguments.backend == "pgx_round_robin" else None
    timeout = timedelta(seconds=arguments.timeout)
    dist.init_process_group(arguments.backend, pg_options=options, timeout=timeout)
    speaks, start, progress = dist.get_rank() == 0, time.monotonic(), Progress("soak")
    operations, censuses = Operations(device), []
    # NCCL can deadlock if several threads call it.
    threads = arguments.threads or (3 if device.type == "cpu" else 1)
    parts = [
        len(range(i, arguments.operations, _PHASES * threads)) for i in range(_PHASES * threads)
    ]
    with ThreadPoolExecutor(threads) as pool:
        for phase in range(_PHASES):
            seeds = [f"{arguments.seed} {phase} {thread}" for thread in range(threads)]
            groups = [_make_groups(seed, timeout) for seed in seeds]
            shares = zip(seeds, groups, parts[phase * threads :], strict=False)
            running = [pool.submit(_drive, operations, *share) for share in shares]
            for done in wait(running, return_when=FIRST_EXCEPTION).done:
                if error := done.exception():
                    dist.distributed_c10d._abort_process_group()  # which ends the other threads
                    return _failure(error, arguments.seed)
            for group, _ in (each for own in groups for each in own):
                dist.destroy_process_group(group)
            censuses.append(_census())
            if speaks:
                progress.show(partial("{}%".format, 100 * (phase + 1) // _PHASES))
    progress.close()
    before, after = censuses[_WARM_PHASES - 1], censuses[-1]
    growth = torch.tensor([after[name] - before[name] for name in after], device=device)
    dist.all_reduce(growth, dist.ReduceOp.MAX)
    dist.destroy_process_group()
    grown = dict(zip(after, growth.tolist(), strict=True))
    flat = grown["memory"] <= _MEMORY_SLACK and grown["threads"] <= 0 and grown["descriptors"] <= 0
    seconds = time.monotonic() - start
    report: dict[str, Any] = {"verdict": "clean" if flat else "leak", "operations": sum(parts)}
    report |= {"threads": threads, "seconds": seconds, "growth": grown}
    text = (
        f"{'Clean' if flat else 'A leak'}: {words.count(sum(parts), 'operation')} in {seconds:.0f} "
        f"s, with no wrong value. The most that a rank gained after the first fifth: "
        f"{grown['memory'] // 1024:,} KiB, {grown['threads']} threads, {grown['descriptors']} "
        "descriptors."
    )
    return (report, text, int(not flat)) if speaks else None


def _make_groups(seed: str, timeout: timedelta) -> Groups:
    """A thread's own: one of all ranks, and two that overlap it and those of other threads."""
    shared, everyone = random.Random(seed), range(dist.get_world_size())
    sizes = [len(everyone), *(shared.randint(2, len(everyone)) for _ in range(2))]
    members = [sorted(shared.sample(everyone, size)) for size in sizes]
    return [(dist.new_group(ranks, timeout), ranks) for ranks in members]


def _drive(operations: Operations, seed: str, groups: Groups, count: int) -> None:
    """All ranks draw the same calls. Each pauses, and waits for them, in an order of its own."""
    rank = dist.get_rank()
    shared, own = random.Random(f"{seed} calls"), random.Random(f"{seed} rank {rank}")
    pending: list[Started] = []
    for number in range(count):
        (group, ranks), draw = shared.choice(groups), operations.draw(shared)
        if own.random() < 0.002:
            time.sleep(own.expovariate(500))
        if rank in ranks:
            pending.append(operations.start(draw, group, own, f"call {number} of seed {seed!r}"))
        while pending and (own.random() < 0.6 or len(pending) > 8):
            pending.pop(own.randrange(len(pending))).verify()
    for each in pending:
        each.verify()


def _census() -> dict[str, int]:
    gc.collect()
    time.sleep(0.05)  # a thread that has been joined can stay in /proc for a moment
    status = Path("/proc/self/status").read_text()
    fields = {name: int(value) for name, value in re.findall(r"^(\w+):\s+(\d+)", status, re.M)}
    return {
        "memory": 1024 * (fields["RssAnon"] + fields["RssShmem"]),
        "threads": fields["Threads"],
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


def _failure(error: BaseException, seed: int) -> tuple[dict[str, Any], str, int]:
    verdict = "wrong" if isinstance(error, WrongValue) else "error"
    text = f"Rank {os.environ['RANK']}, with --seed {seed}: {error}"
    return {"verdict": verdict, "problem": text}, text, 1
