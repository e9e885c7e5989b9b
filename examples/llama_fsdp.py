"""An ordinary torchrun script for CUDA: a model of Llama 3 8B's shape under FSDP2, on random data.

Plan it on any machine:

    python -m torch_pgx plan --world-size 1024 --rank 3 --steps 2 --fake-tensors llama_fsdp.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HIDDEN, HEADS, KEY_HEADS = 128_256, 4096, 14_336, 32, 8
HEAD = WIDTH // HEADS


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_and_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        result: Tensor = checkpoint(self.compute, x, angles, use_reentrant=False)
        return result

    def compute(self, x: Tensor, angles: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        query, key, value = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        mixed = functional.scaled_dot_product_attention(
            rotate(query, angles), rotate(key, angles), value, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class Llama(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        rates = 500_000 ** -(torch.arange(0, HEAD, 2, device=tokens.device) / HEAD)
        angles = torch.arange(tokens.size(1), device=tokens.device).outer(rates)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles)
        logits: Tensor = self.head(x)
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--length", type=int, default=8192, help="tokens for each rank and step")
    options = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))

    with torch.device("meta"):
        model = Llama(options.layers)
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (model.embedding, *model.blocks, model.head, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    model.to_empty(device="cuda")
    for weight in model.parameters():
        nn.init.constant_(weight, 1 / WIDTH)
    print(f"{sum(weight.numel() for weight in model.parameters()):,} parameters")

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for step in range(100_000):
        tokens = torch.randint(VOCABULARY, (1, options.length + 1), device="cuda")
        loss = functional.cross_entropy(model(tokens[:, :-1])[0].float(), tokens[0, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
