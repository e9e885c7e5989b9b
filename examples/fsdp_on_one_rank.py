"""Rank 3 of an FSDP job of 1,024 ranks, alone in this process: python fsdp_on_one_rank.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import torch_pgx


def main() -> None:
    dist.init_process_group("pgx_fake", rank=3, world_size=1024, store=torch_pgx.FakeStore())
    mesh = init_device_mesh("cpu", (1024,))
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    for step in range(3):
        loss = model(torch.randn(8, 1024)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  loss {loss.item():.4f}")

    shards = [each for each in model.parameters() if isinstance(each, DTensor)]
    own = sum(shard.to_local().numel() for shard in shards)
    print(f"This rank holds {own:,} of {sum(shard.numel() for shard in shards):,} parameters.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
