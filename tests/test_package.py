"""Importing and installing the package, and its example."""

import re
import shutil

import pytest

import torch_pgx
from tests.commands import PYTHON, ROOT, RUN, run

IMPORT = """
import torch.distributed as dist
defaults = dict(dist.Backend.default_device_backend_map)
import torch_pgx
assert "pgx_mpi" in dist.Backend.backend_list
assert dist.Backend.default_device_backend_map == defaults
assert "libmpi" not in open("/proc/self/maps").read()
"""


def test_importing_registers_the_backend_and_nothing_else():
    assert run(PYTHON, "-c", IMPORT) == (0, "")


def test_without_mpi_the_package_installs_and_says_what_is_missing(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
    install = ["install", "--no-build-isolation", "--no-deps", "--no-index", "--target", site]
    status, output = run(PYTHON, "-m", "pip", *install, source, env={"MPICC": "absent"})
    assert status == 0, output

    use = 'dist.init_process_group("pgx_mpi", store=dist.HashStore(), rank=0, world_size=1)'
    status, output = run(PYTHON, "-c", IMPORT + use, cwd=site)
    assert status == 1
    assert re.search("DistBackendError: pgx_mpi is not available.*libopenmpi-dev", output)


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
