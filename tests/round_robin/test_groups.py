"""Making and ending round-robin groups, and where their calls go."""

import copy
import ctypes
import gc
import os
import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

import torch_pgx
from tests import jobs
from tests.conformance.operations import OPERATIONS, Case
from tests.conformance.test_frameworks import assert_same_weights, batches, mlp, train
from tests.conformance.test_higher_level import check_functional_calls, functional_calls
from tests.nccl.helpers import needs_doubles, stall
from torch_pgx._lifecycle import Membership
from torch_pgx._round_robin.options import Child, Options
from torch_pgx.testing import Job

pytestmark = pytest.mark.ranks(Job(3, "gloo"))

CPU = torch.device("cpu")
POLICIES = [{}, {"policy": "stripes", "stripe_from": 64}]


def owning(children, timeout=None, **keywords):
    options = Options(children, **keywords)
    return dist.new_group(backend="pgx_round_robin", pg_options=options, timeout=timeout)


def counts(groups):
    return [each._get_backend(CPU)._get_sequence_number_for_group() for each in groups]


def over_pgx_mpi(number, **keywords):
    children = [dist.new_group(backend="pgx_mpi") for _ in range(number)]
    return torch_pgx.round_robin(children, **keywords), children


@pytest.mark.parametrize("keywords", POLICIES, ids=["turns", "stripes"])
@pytest.mark.parametrize("backends", [["gloo", "gloo"], ["gloo", "pgx_mpi"]], ids="+".join)
def test_all_that_gloo_can_do_is_right(backends, keywords):
    group = torch_pgx.round_robin([dist.new_group(backend=each) for each in backends], **keywords)
    names = [name for name in OPERATIONS if "uneven" not in name and name != "gather_single"]
    names += ["all_to_all_single_uneven"]
    names.remove("reduce")  # Gloo changes the other ranks' tensors too
    if torch.__version__ < "2.13":
        names.remove("all_to_all")
    dist.reduce(total := torch.arange(670) * dist.get_rank(), 1, group=group)
    assert dist.get_rank() != 1 or torch.equal(total, torch.arange(670) * 3)
    for name in names:
        for async_op in (False, True, True):
            Case(group, CPU, (670,), root=1, async_op=async_op).start(name).verify()
    check_functional_calls(functional_calls, group, CPU)


@pytest.mark.ranks(Job(2, "gloo"))
@pytest.mark.parametrize("keywords", POLICIES, ids=["turns", "stripes"])
def test_ddp_and_fsdp2_train_over_gloo(rank, keywords):
    group = owning([Child("gloo", interface="lo"), "gloo"], **keywords)
    model, data = mlp(CPU), batches(CPU)
    reference = train(copy.deepcopy(model), data)
    parallel = DistributedDataParallel(copy.deepcopy(model), process_group=group)
    assert_same_weights(train(parallel, data, rank, 2), reference)
    fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    assert_same_weights(train(model, data, rank, 2), reference)


def test_children_take_turns_and_a_refused_call_takes_none(rank):
    group, children = over_pgx_mpi(3)
    for _ in range(4):
        if rank == 0:
            with pytest.raises(ValueError, match="BAND"):
                dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND, group)
        dist.all_reduce(torch.ones(2**17), group=group)
    assert counts(children) == [2, 1, 1]
    dist.barrier(group)
    assert counts(children) == [3, 2, 2]


def test_stripes_follow_the_weights():
    """A fake child multiplies its stripe by the size of the group, and a real one sums it."""
    children = [dist.new_group(backend=each) for each in ("pgx_fake", "pgx_mpi")]
    group = torch_pgx.round_robin(children, policy="stripes", weights=[1, 3], stripe_from=4096)
    dist.all_reduce(tensor := torch.full((1024,), 10.0 ** dist.get_rank()), group=group)
    assert tensor.tolist() == [3 * 10 ** dist.get_rank()] * 256 + [111] * 768
    dist.all_reduce(torch.ones(1023), group=group)
    assert counts(children) == [2, 1]


def test_ranks_cut_alike_when_only_some_are_strided(rank):
    group, _ = over_pgx_mpi(2, policy="stripes", stripe_from=0)
    tensor = torch.ones(1000, 2)[:, 0] if rank == 1 else torch.ones(1000)
    dist.all_reduce(tensor, group=group, async_op=True)
    dist.barrier(group)
    assert tensor.unique().tolist() == [3]
    given = torch.tensor(7.0).expand(1000) if rank == 0 else torch.zeros(1000)
    dist.broadcast(given, 0, group)
    assert given.unique().tolist() == [7]


@pytest.mark.parametrize("backend", ["gloo", "pgx_mpi"])
def test_unwaited_calls_on_overlapping_memory_keep_their_order(rank, backend):
    group, tensor = owning([backend] * 2), torch.ones(400_000)
    time.sleep(0.05 * rank)
    dist.all_reduce(tensor, group=group, async_op=True)
    dist.all_reduce(tensor, group=group, async_op=True)
    dist.all_gather_single(gathered := torch.zeros(3), tensor[-1:], group)
    assert gathered.tolist() == [9, 9, 9]


def test_a_late_wait_does_not_undo_a_later_call():
    """Gloo's reduce-scatter copies its result in wait(), and does so in every one."""
    group, part = owning(["gloo"] * 2), torch.zeros(4)
    work = dist.reduce_scatter_single(part, torch.ones(12), group=group, async_op=True)
    dist.all_reduce(part, group=group)
    work.wait()
    assert part.tolist() == [9] * 4
    dist.reduce_scatter_single(part, torch.ones(12), group=group, async_op=True)
    dist.barrier(group)
    assert part.tolist() == [3] * 4


@pytest.mark.parametrize("keywords", POLICIES, ids=["turns", "stripes"])
def test_a_callback_can_start_a_call_on_the_same_tensor(rank, keywords):
    """Gloo completes a handle only after the callbacks of its future."""
    group, tensor = owning(["gloo"] * 2, **keywords), torch.ones(1000)
    time.sleep(0.05 * rank)
    first = dist.all_reduce(tensor, group=group, async_op=True).get_future()
    first.then(lambda _: dist.all_reduce(tensor, group=group, async_op=True)).wait().wait()
    assert tensor.unique().tolist() == [9]


def test_a_striped_output_may_be_another_ranks_part_of_the_input():
    whole = torch.tensor([1.0, 10.0, 100.0]).repeat_interleave(256)
    dist.reduce_scatter_single(whole[256:512], whole, group=owning(["gloo"] * 2, **POLICIES[1]))
    assert whole[256:512].unique().tolist() == [3 * 10 ** dist.get_rank()]


@pytest.mark.parametrize("count", [1, 1000])
def test_an_all_gathers_future_holds_the_output_on_every_route(count):
    group, output = owning(["gloo"] * 2, **POLICIES[1]), torch.zeros(3 * count)
    work = dist.all_gather_single(output, torch.ones(count), group, async_op=True)
    assert [each.tolist() for each in work.get_future().wait()] == [[1] * 3 * count]


def test_a_handle_that_never_completes_keeps_no_later_tensor_alive():
    group, storages = owning(["gloo"] * 2), []
    dist.reduce_scatter_single(torch.ones(1), torch.ones(3), group=group, async_op=True)
    for _ in range(30):
        storages.append(StorageWeakRef((tensor := torch.ones(9)).untyped_storage()))
        work = dist.all_reduce(tensor, group=group, async_op=True)
        while not work.is_completed():
            pass
        dist.all_reduce(tensor, group=group, async_op=True)
    assert sum(not each.expired() for each in storages) < 10
    dist.barrier(group)


@pytest.mark.ranks(Job(3, "gloo"), timeout=30)
def test_an_abort_does_not_wait_for_gloo(rank):
    group = owning(["gloo"] * 2)
    if rank == 0:
        dist.all_reduce(torch.ones(1), group=group, async_op=True)
        group.abort()
    dist.barrier()
    dist.destroy_process_group(group)


def test_the_error_of_a_striped_call_names_the_child_that_failed(rank):
    children = [dist.new_group(backend="gloo") for _ in range(2)]
    group = torch_pgx.round_robin(children, **POLICIES[1])
    if rank == 0:
        children[1]._get_backend(CPU)._set_default_timeout(timedelta(milliseconds=100))
        with pytest.raises(dist.DistBackendError, match=r"child 1: .*Timed out"):
            dist.all_reduce(torch.ones(1024), group=group)
    else:
        dist.all_reduce(torch.ones(512), group=children[0])
    dist.barrier()


@needs_doubles
@pytest.mark.ranks(*jobs.nccl(2))
def test_torchs_nccl_gets_its_place_and_a_copy_of_its_options(device, rank, monkeypatch):
    """A CPU build of torch lacks the class, so pgx_nccl stands in behind its constructor."""
    made = []

    def construct(store, rank, size, options):
        made.append(options)
        place = Membership(store, rank, size, options._timeout, options.group_name, [])
        return torch_pgx.ProcessGroupNCCLX(place, options)

    construct.Options = torch_pgx.ProcessGroupNCCLX.Options
    monkeypatch.setattr(dist, "ProcessGroupNCCL", construct, raising=False)
    monkeypatch.setitem(dist.Backend.backend_capability, "nccl", [device.type])
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    with pytest.raises(dist.DistBackendError, match="built without NCCL"):
        owning(["nccl"])
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    given, timeout = construct.Options(max_ctas=4), timedelta(seconds=77)
    group = owning([Child("nccl", given), "nccl"], timeout)
    assert [(each.config.max_ctas, each._timeout) for each in made] == [
        (4, timeout),
        (None, timeout),
    ]
    assert (made[0].group_name, given.group_name) == (f"{group.group_name}.0", "")
    for name in ("all_reduce", "all_gather_single", "batch_isend_irecv"):
        Case(group, device).start(name).verify()


def test_a_barrier_covers_every_child(rank):
    group, tensors = owning(["gloo"] * 3), [torch.ones(10**6) for _ in range(3)]
    for tensor in tensors:
        dist.all_reduce(tensor, group=group, async_op=True)
    dist.barrier(group, async_op=True).get_future().wait()
    assert [tensor.unique().tolist() for tensor in tensors] == [[3]] * 3


def test_messages_match_whatever_else_each_rank_has_sent(rank):
    group = owning(["gloo"] * 2)
    for peer, tag in [(1, 0), (2, 0), (2, 1), (2, 0), (1, 3)]:
        if rank == 0:
            dist.send(torch.tensor(10 * peer + tag), peer, group, tag)
        elif rank == peer:
            assert dist.recv(inbox := torch.tensor(0), None, group, tag) == 0
            assert inbox == 10 * peer + tag
        dist.all_reduce(torch.ones(1), group=group)


def test_a_non_member_gets_no_group_and_later_groups_still_meet(job, rank):
    members = [2, 0]
    group = torch_pgx.round_robin([jobs.new_group_in_order(job, members) for _ in range(2)])
    assert (group == dist.GroupMember.NON_GROUP_MEMBER) == (rank == 1)
    if rank != 1:
        assert dist.get_process_group_ranks(group) == members
        Case(group, CPU).start("all_gather").verify()
    Case(dist.new_group(), CPU).start("all_reduce").verify()


def test_each_rank_can_name_the_children_of_its_own_part(rank):
    parts = [dist.new_subgroups_by_enumeration([[0], [1, 2]])[0] for _ in range(2)]
    dist.all_reduce(total := torch.tensor(rank), group=torch_pgx.round_robin(parts))
    assert total == (3 if rank else 0)


def test_bad_children_are_named(rank):
    whole, pair, gone = dist.new_group(), dist.new_group([0, 1]), dist.new_group()
    with pytest.raises(ValueError, match="list of children is empty"):
        torch_pgx.round_robin([])
    with pytest.raises(ValueError, match="different members"):
        torch_pgx.round_robin([whole, pair])
    with pytest.raises(TypeError, match="must be a list"):
        torch_pgx.round_robin(whole)
    group = torch_pgx.round_robin([whole, gone])
    dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group(gone)
    with pytest.raises(ValueError, match="child 1 has been destroyed"):
        torch_pgx.round_robin([whole, gone])
    with pytest.raises(dist.DistBackendError, match=r"child 1 \(group .*\) was destroyed"):
        dist.all_reduce(torch.ones(1), group=group)
    with pytest.raises(TypeError, match="`pg_options` must name the children"):
        dist.new_group(backend="pgx_round_robin")
    with pytest.raises(dist.DistBackendError, match=r"rank 2 has the children.*the same"):
        owning(["gloo"] * (2 + rank // 2))
    with pytest.raises(dist.DistBackendError, match="on rank 1, there is no network interface"):
        owning([Child("gloo", interface="absent" if rank == 1 else "lo")])
    dist.destroy_process_group(group)
    Case(whole, CPU).start("all_reduce").verify()  # a child that was lent lives on


@pytest.mark.ranks(Job(1, None))
@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"children": ["ucc"]}, "must be one of gloo"),
        ({"policy": "striped"}, "`policy` must be"),
        ({"weights": [1]}, 'need policy="stripes"'),
        ({"policy": "stripes", "weights": [1, 2]}, "must be 1 positive numbers"),
        ({"policy": "stripes", "weights": [0]}, "positive numbers"),
        ({"stripe_from": "1M"}, "`stripe_from` must be"),
    ],
)
def test_bad_options_are_named_and_good_ones_pickle(keywords, words):
    with pytest.raises(ValueError, match=words):
        Options(**{"children": ["gloo"]} | keywords)
    good = Options([Child("gloo", interface="lo")], policy="stripes", weights=[2.5])
    assert repr(pickle.loads(pickle.dumps(good))) == repr(good)


@pytest.mark.ranks(Job(4, None))
def test_a_mesh_under_a_round_robin_default_group_gets_such_children():
    dist.init_process_group("pgx_round_robin", pg_options=["gloo", "pgx_mpi"])
    group = init_device_mesh("cpu", (2, 2)).get_group(1)
    assert [each.name() for each in group._get_backend(CPU)._owned] == ["gloo", "pgx_mpi"]
    Case(group, CPU).start("all_reduce").verify()


@pytest.mark.ranks(Job(1, None))
def test_fake_children_need_no_peers():
    where = {"rank": 3, "world_size": 1024, "store": torch_pgx.FakeStore()}
    dist.init_process_group("pgx_round_robin", pg_options=["pgx_fake"] * 2, **where)
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor == 1024


@pytest.mark.parametrize("how", ["timeout", "future", "abort", "destroy"])
def test_an_end_reaches_every_owned_child(rank, how):
    group = owning(["pgx_mpi"] * 3)
    backend = group._get_backend(CPU)
    children = list(backend._owned)
    if rank == 0:
        backend._set_default_timeout(timedelta(milliseconds=50))
        receive = dist.irecv(torch.ones(1), 1, group, tag=2)
        if how in ("timeout", "future"):
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            with pytest.raises(dist.DistBackendError, match="timed out after 50 ms"):
                (work if how == "timeout" else work.get_future()).wait()
            while how == "future" and not children[-1]._failed:  # a callback ends them
                time.sleep(0.001)
        else:
            group.abort() if how == "abort" else dist.destroy_process_group(group)
        assert [each._failed for each in children] == [True] * 3
        with pytest.raises(
            dist.DistBackendError, match=r"aborted|destroyed|child 0 failed.*timed out"
        ):
            receive.wait()
        with pytest.raises(dist.DistBackendError, match="can no longer be used"):
            group.barrier()
    dist.barrier()


def test_a_gloo_timeout_ends_the_group(rank):
    group = owning(["gloo"] * 2)
    if rank == 0:
        group._get_backend(CPU)._set_default_timeout(timedelta(milliseconds=100))
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.all_reduce(torch.ones(1), group=group)
        with pytest.raises(dist.DistBackendError, match="no longer be used: child 0 failed"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


@pytest.mark.ranks(Job(1, "gloo"), timeout=300)
def test_a_thousand_groups_leave_no_thread_descriptor_or_memory():
    class Heap(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Heap

    def census():
        gc.collect()
        # Not the resident size, which counts library pages that the kernel drops and reads again.
        heap = mallinfo2()
        used = heap.fields[4] + heap.fields[7]  # hblkhd and uordblks
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), used

    for turn in range(1100):
        group = owning(["gloo", "pgx_mpi"], policy="stripes", stripe_from=0)
        dist.all_reduce(torch.ones(2**14), group=group, async_op=True)
        dist.destroy_process_group(group)
        if turn == 99:
            before = census()
    after = census()
    assert (after[0] <= before[0], after[1] <= before[1]) == (True, True)
    assert after[2] - before[2] < 2**22  # a leaked tensor a round would be 64 MiB


@needs_doubles
@pytest.mark.ranks(*jobs.nccl(2))
def test_nccl_children_run_one_at_a_time(device, rank):
    """Rank 0's first call is held up on its stream. The second must not overtake it."""
    group = torch_pgx.round_robin([dist.new_group(), dist.new_group()])
    for _ in range(2):
        dist.all_reduce(torch.ones(1, device=device), group=group)
    for async_op in (False, True):
        first, second = torch.ones(2, 1, device=device).unbind()
        torch.accelerator.synchronize()
        with torch.Stream(device):
            stall()
            earlier = dist.all_reduce(first, group=group, async_op=async_op)
        dist.all_reduce(second, group=group)
        assert (second.item(), first.item()) == (2, 2)
        assert earlier is None or earlier.is_completed()
