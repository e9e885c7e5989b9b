"""One launch: python -m benchmarks.rank OUTPUT CASE..."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from benchmarks import collectives, models
from benchmarks.peers import Peers


def main() -> None:
    output, *cases = sys.argv[1:]
    peers = Peers()
    rows = list(collectives.run(peers, [case for case in cases if case in collectives.OPERATIONS]))
    if "decode" in cases:
        rows += models.decode(peers)
    if "ddp" in cases:
        rows += models.ddp(peers)
    if peers.rank == 0:
        Path(output).write_text(json.dumps([{"ranks": peers.size, **row} for row in rows]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
