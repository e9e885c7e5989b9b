import torch.distributed as dist
import torch.distributed._functional_collectives as functional

# The tests use the names of torch 2.13, and `make test-gpu` runs them from 2.11 up.
for module, name, old_name in [
    (dist, "all_gather_single", "all_gather_into_tensor"),
    (dist, "reduce_scatter_single", "reduce_scatter_tensor"),
    (functional, "all_gather_single", "all_gather_tensor"),
    (functional, "reduce_scatter_single", "reduce_scatter_tensor"),
    (functional, "all_gather_single_coalesced", "all_gather_into_tensor_coalesced"),
    (functional, "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
]:
    if not hasattr(module, name):
        setattr(module, name, getattr(module, old_name))
