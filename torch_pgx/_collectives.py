"""Calls of a given kind and size, for the commands that time them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist


def collective(
    kind: str, whole: torch.Tensor, spare: torch.Tensor, group: dist.ProcessGroup | None = None
) -> Callable[..., Any]:
    """A call of that size, which takes `group` and `async_op`. `spare` is as large as `whole`."""
    part = spare[: len(whole) // dist.get_world_size(group)]
    # torch 2.13 renamed these.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    calls: dict[str, Callable[..., Any]] = {
        "all_reduce": partial(dist.all_reduce, whole),
        "all_gather": partial(gather, whole, part),
        "reduce_scatter": partial(scatter, part, whole),
        "broadcast": partial(dist.broadcast, whole, group_src=0),
        "reduce": partial(dist.reduce, whole, group_dst=0),
        "all_to_all": partial(dist.all_to_all_single, whole, spare[: len(whole)]),
    }
    return partial(calls[kind], group=group)
