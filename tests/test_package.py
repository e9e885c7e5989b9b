"""Importing and installing the package, and its example."""

import re
import shutil

import pytest

import torch_pgx
from tests.commands import PYTHON, ROOT, RUN, run

IMPORT = """
import torch
import torch.distributed as dist
defaults = dict(dist.Backend.default_device_backend_map)
import torch_pgx
names = {"pgx", "pgx_fake", "pgx_mpi", "pgx_nccl", "pgx_round_robin"}
assert names <= set(dist.Backend.backend_list)
assert dist.Backend.default_device_backend_map == defaults
assert "libmpi" not in open("/proc/self/maps").read()
assert "_native" not in open("/proc/self/maps").read()
assert not torch.cuda.is_initialized()
"""


USE_EACH = """
for name in ("pgx_mpi", "pgx_nccl", "pgx"):
    try:
        dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)
    except dist.DistBackendError as error:
        print(error)
dist.barrier()
dist.all_reduce(torch.ones(1), group=dist.new_group(backend="pgx_fake"))
"""


def test_importing_registers_the_backend_and_nothing_else():
    assert run(PYTHON, "-c", IMPORT) == (0, "")


@pytest.mark.slow
def test_without_mpi_and_nccl_the_package_installs_and_says_what_is_missing(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
    install = ["install", "--no-build-isolation", "--no-deps", "--no-index", "--target", site]
    absent = {"MPICC": "absent", "NCCL_INCLUDE_DIR": "absent"}
    status, output = run(PYTHON, "-m", "pip", *install, source, env=absent)
    assert status == 0, output

    status, output = run(PYTHON, "-c", IMPORT + USE_EACH, cwd=site)
    assert status == 0, output
    assert re.search("pgx_mpi is not available.*libopenmpi-dev", output)
    assert re.search("pgx_nccl is not available.*NCCL_INCLUDE_DIR", output)
    assert "uses Gloo for CPU tensors" in output


@pytest.mark.skipif(not torch_pgx.is_mpi_available(), reason="built without MPI")
def test_the_example_learns_and_matches_gloo(tmp_path):
    """On a small model of the same family with a byte tokenizer, so that nothing is downloaded."""
    import transformers

    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=384, n_embd=128, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    status, output = run(*RUN, "-n", 2, "examples/train_distilgpt2.py", "--model", tmp_path)
    assert status == 0, output
    losses = [
        tuple(map(float, pair)) for pair in re.findall(r"^ +\d+ +(\S+) +(\S+)$", output, re.M)
    ]
    assert len(losses) == 20
    assert losses[-1][0] < losses[0][0] - 0.5
    assert all(ours == pytest.approx(gloo, abs=2e-4) for ours, gloo in losses)
