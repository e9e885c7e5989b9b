"""DDP with other NCCL options in each phase: torchrun --nproc-per-node gpu ddp_nccl_phases.py

While gradients overlap the backward pass, every SM that NCCL takes is lost to compute, so it gets
few, in clusters of 2. Elsewhere the GPU only waits for it, so it gets many, in clusters of 4.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_pgx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()

    device = torch.device(int(os.environ["LOCAL_RANK"]))
    torch.accelerator.set_device_index(device)
    options = torch_pgx.ProcessGroupNCCLX.Options(max_ctas=32, cga_cluster_size=4)
    dist.init_process_group("pgx_nccl", pg_options=options, device_id=device)

    width = arguments.width
    layers = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())
    model = DistributedDataParallel(nn.Sequential(layers, nn.Linear(width, 1)).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 / width)
    torch.manual_seed(dist.get_rank())
    for step in range(arguments.steps):
        inputs = torch.randn(256, width, device=device)
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        # The first such block makes a communicator. Later ones only choose it.
        with torch_pgx.nccl_config(max_ctas=4, cga_cluster_size=2):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"step {step:3}  loss {mean.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
