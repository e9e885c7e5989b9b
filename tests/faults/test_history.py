"""The ring of last calls, and what `check` makes of it."""

import contextlib
import json
import os
import re
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torch_pgx
from tests import jobs, network
from tests.commands import PYTHON, run
from tests.conformance.operations import OPERATIONS, Case
from tests.faults.helpers import (
    FORKED,
    NCCL,
    OVER_GLOO,
    OVER_NCCL,
    all_reduce,
    connected,
    cut,
    meet,
    receive,
    stay_for,
)
from tests.nccl.helpers import stall
from torch_pgx import _findings, tools
from torch_pgx._arguments import UsageError
from torch_pgx._history import diagnosis, reading
from torch_pgx.testing import Job

STORED = Path(__file__).with_name("history-version-1")

# Each test has a default group of its own, and so a folder.
on_every_backend = pytest.mark.ranks(*FORKED, *OVER_GLOO, backend=None)


def diagnose(folder):
    found = diagnosis.diagnose(reading.read(reading.files_in(Path(folder))))
    return found and (found[0]["kind"], found[1], _findings.spell(found[0]))


def files_of(group, folder):
    """Under mpirun, other tests have left their groups on these ranks."""
    named = {path: json.loads(path.read_text())["group"] for path in folder.iterdir()}
    return [path for path, name in named.items() if name == group.group_name]


def after_failure(call):
    with pytest.raises(dist.DistBackendError, match="check --history") as caught:
        call()
    return diagnose(re.search(r"--history (\S+)", str(caught.value))[1])


@on_every_backend
def test_a_timeout_writes_files_that_name_the_late_rank_and_its_last_call(
    device, job, rank, tmp_path
):
    jobs.init(job)
    group = connected(job, device, seconds=0.5)
    if rank != 1:
        kind, ranks, text = after_failure(lambda: all_reduce(group, device))
        assert (kind, ranks) == ("missing", [1])
        assert 'join all_reduce SUM of float32, 32 bytes (collective 2 of group "1")' in text
        assert "rank 1: was still there, and last called all_reduce SUM of float32, 4 bytes" in text
        assert '4 bytes (collective 1 of group "0")' in text
    stay_for(tmp_path, rank, range(3))
    meet(device)


@pytest.mark.ranks(*OVER_NCCL, backend=None)
def test_a_wait_that_only_a_child_knows_of_is_told_as_the_users_call(device, job, rank, tmp_path):
    """The call returns at once, and the round-robin group never hears that its child timed out."""
    jobs.init(job)
    group = connected(job, device)
    all_reduce(group, device)
    meet(device)
    jobs.set_timeout(group, 0.5)
    if rank != 1:
        dist.all_reduce(torch.ones(5, device=device), group=group)
        torch.accelerator.synchronize()
    stay_for(tmp_path / "failed", rank, range(3))
    kind, ranks, text = diagnose(torch_pgx.write_history(tmp_path / str(rank)))
    assert (kind, ranks) == ("missing", [1])
    call = 'all_reduce SUM of float32, 20 bytes (collective 3 of group "1")'
    assert f"did not join {call}.\n  ranks 0, 2: waits for rank 1 in {call}" in text
    stay_for(tmp_path / "read", rank, range(3))


@pytest.mark.ranks(*jobs.mpi(3), jobs.HOSTS[2])
def test_over_mpi_check_names_the_late_rank_from_all_hosts_files(device, job, rank, tmp_path):
    group = connected(job, device, seconds=0.5)
    if rank != 1:
        with pytest.raises(dist.DistBackendError, match="check --history"):
            all_reduce(group, device)
    meet(device)
    folder = torch_pgx.write_history(tmp_path)
    meet(device)
    if rank == 0:
        report = tools.check_history(*files_of(group, folder))
        assert (report["at_fault"], report["ranks"]) == ([1], [0, 1, 2])
        assert "did not join all_reduce SUM of float32, 32 bytes" in report["finding"]["summary"]


@pytest.mark.ranks(*NCCL, *OVER_NCCL, backend=None)
def test_a_call_that_a_device_holds_up_is_stalled(device, job, rank, tmp_path):
    jobs.init(job)
    group = connected(job, device)
    all_reduce(group, device)
    meet(device)
    stall(3.5 * (rank == 1))
    dist.all_reduce(torch.ones(5, device=device), group=group)
    stay_for(tmp_path, rank, range(3))
    time.sleep(1)
    kind, ranks, text = diagnose(torch_pgx.write_history(tmp_path / "history" / str(rank)))
    assert (kind, ranks) == ("stalled", [])
    child = " on child 0" * (job.name == "ncclturns")
    assert f'20 bytes (collective 3 of group "1") did not end{child}.\n  ranks 0-2: waits' in text
    stay_for(tmp_path / "read", rank, range(3))


@pytest.mark.ranks(jobs.HOSTS[2])
def test_a_cut_link_is_stalled_long_before_the_timeout(device, job, rank, tmp_path):
    group = connected(job, device)
    with cut(network.RAILS[0], rank == 2):
        work = dist.all_reduce(tensor := torch.ones(8), group=group, async_op=True)
        time.sleep(1)
        folder = torch_pgx.write_history(tmp_path / "history")
        stay_for(tmp_path, rank, range(3))
    work.wait()
    report = tools.check_history(*files_of(group, folder))
    assert (report["finding"]["kind"], report["at_fault"]) == ("stalled", [])
    assert tensor.unique().tolist() == [3]


@pytest.mark.ranks(*FORKED, backend=None)
def test_ranks_that_wait_in_different_groups_are_a_cycle(device, job, rank, tmp_path):
    jobs.init(job)
    first, second = (connected(job, device, seconds=1) for _ in range(2))
    found = after_failure(lambda: all_reduce(second if rank == 2 else first, device))
    assert found[:2] == ("cycle", [0, 1, 2])
    assert re.search(r'rank 2: waits for ranks 0-1 in all_reduce .* of group "2"', found[2])
    stay_for(tmp_path, rank, range(3))


@pytest.mark.ranks(*FORKED, backend=None)
def test_a_chain_of_waits_leads_to_the_rank_that_waits_for_nobody(device, job, rank, tmp_path):
    jobs.init(job)
    group = connected(job, device, seconds=1)
    if rank != 2:
        assert after_failure(lambda: receive(group, device, rank + 1))[:2] == ("missing", [2])
    stay_for(tmp_path, rank, range(3))
    meet(device)


@pytest.mark.ranks(*FORKED, backend=None)
def test_of_two_failures_the_later_is_reported(device, job, rank, tmp_path):
    jobs.init(job)
    for late in (1, 2):
        group = connected(job, device, seconds=0.7)
        if rank != late:
            assert after_failure(partial(all_reduce, group, device))[:2] == ("missing", [late])
        stay_for(tmp_path / str(late), rank, range(3))
        meet(device)
        dist.destroy_process_group(group)


@pytest.mark.ranks(2, backend=None)
def test_a_forked_child_writes_nothing_in_the_ring(job, tmp_path):
    jobs.init(job)
    if (child := os.fork()) == 0:
        with contextlib.suppress(dist.DistBackendError):
            dist.barrier()
        os._exit(0)
    os.waitpid(child, 0)
    dist.barrier()
    (group,) = reading.read(reading.files_in(torch_pgx.write_history(tmp_path / str(child))))
    assert [call.state for call in group.rings[dist.get_rank()].calls] == ["done"]


@pytest.mark.ranks(*jobs.shm(3), signal={2: signal.SIGKILL})
def test_the_last_calls_of_a_killed_neighbour_are_saved(group, device, rank):
    dist.broadcast(torch.ones(3).half(), 1)
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.2)
    kind, ranks, text = after_failure(dist.barrier)
    assert (kind, ranks) == ("missing", [2])
    assert "had exited or left, and last called broadcast of float16, 6 bytes, from rank 1" in text


@pytest.mark.ranks(*NCCL, *jobs.shm(3), backend=None)
def test_a_rank_that_called_something_else_is_named(device, job, rank, tmp_path):
    jobs.init(job)
    group = connected(job, device, seconds=1)
    with pytest.raises(dist.DistBackendError):
        all_reduce(group, device, 8 + (rank == 1))
    meet(device)
    kind, ranks, text = diagnose(torch_pgx.write_history(tmp_path))
    assert (kind, ranks) == ("mismatch", [1])
    assert "ranks 0, 2: all_reduce SUM of float32, 32 bytes\n  rank 1: all_reduce SUM" in text


@on_every_backend
def test_a_healthy_job_has_no_finding(device, job, rank, tmp_path):
    jobs.init(job)
    for name in OPERATIONS if job.name != "gloo" else ["all_gather", "scatter", "send_and_recv"]:
        Case(dist.group.WORLD, device, root=1).start(name).verify()
    if rank == 0 and job.name != "gloo":
        with pytest.raises(ValueError, match=r"NCCL|BAND"):
            dist.all_reduce(torch.ones(1, device=device), dist.ReduceOp.BAND)
    dist.barrier()
    stay_for(tmp_path / "ended", rank, range(3))
    assert diagnose(torch_pgx.write_history(tmp_path / str(rank))) is None
    stay_for(tmp_path / "read", rank, range(3))


@pytest.mark.ranks(Job(1, None))
def test_the_ring_keeps_the_last_1024_calls(tmp_path):
    with pytest.raises(ValueError, match="no group of torch_pgx is open"):
        torch_pgx.write_history()
    dist.init_process_group("pgx_fake", rank=5, world_size=8, store=torch_pgx.FakeStore())
    for count in range(1500):
        dist.all_reduce(torch.ones(count, dtype=torch.int8))
    (group,) = reading.read(reading.files_in(torch_pgx.write_history()))
    calls = [(call.sequence, call.output_bytes, call.state) for call in group.rings[5].calls]
    assert calls == [(count + 1, count, "done") for count in range(1500 - 1024, 1500)]
    (tmp_path / "file").touch()
    with pytest.raises(dist.DistBackendError, match=r"cannot write .*Not a directory"):
        torch_pgx.write_history(tmp_path / "file")


@pytest.mark.ranks(2, backend=None)
def test_a_folder_that_cannot_be_written_does_not_hide_the_error(device, job, rank, monkeypatch):
    monkeypatch.setenv("TORCH_PGX_HISTORY_DIR", "/proc/absent")
    jobs.init(job)
    group = connected(job, device, seconds=0.05)
    if rank == 0:
        with pytest.raises(
            dist.DistBackendError, match=r"(?s)timed out.*Set TORCH_PGX_HISTORY_DIR"
        ):
            dist.barrier(group)
    dist.barrier()


def test_the_command_and_the_function_read_files_of_version_1():
    status, output = run(PYTHON, "-m", "torch_pgx", "check", "--history", STORED)
    assert status == 1
    assert output.startswith(
        "Rank 2 did not join all_reduce SUM of float32, 16 bytes (collective 2"
    )
    assert "At fault: rank 2." in output
    report = tools.check_history(*sorted(STORED.iterdir())[:2])
    assert (report["verdict"], report["at_fault"], report["ranks"]) == ("finding", [2], [0, 1])
    assert "has no file here" in report["finding"]["places"][-1]["what"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "has version 2"),
        ({"format": "other"}, 'lacks "format"'),
        ({"rank": 3}, "names a rank"),
        ({"members": [0]}, '"members" must be'),
        ({"size": 4}, "other members"),
        ({"written_ns": "now"}, '"written_ns" is missing, or has the wrong type'),
        ({"calls": [{}]}, '"sequence" is missing'),
    ],
)
def test_a_damaged_file_is_named(tmp_path, change, words):
    shutil.copytree(STORED, folder := tmp_path / "torch_pgx-run")
    last = max(folder.iterdir())
    last.write_text(json.dumps(json.loads(last.read_text()) | change))
    with pytest.raises(UsageError, match=f"{last.name}: .*{words}"):
        diagnose(tmp_path)
