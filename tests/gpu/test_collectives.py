"""GPU tensors in the backend "monarch". NCCL takes one rank on each GPU."""

import subprocess
import sys
import time
from datetime import timedelta

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from hosts import PATIENCE_S, run_on
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from monarch import testing
from monarch.actor import Actor, ActorError, current_rank, endpoint
from monarch.spmd import setup_torch_elastic_env

cloudpickle.register_pickle_by_value(sys.modules[__name__])

RANKS = min(torch.cuda.device_count(), 2)
SCRIPT = """
import os, torch, torch.distributed as dist, monarch.distributed

torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group("monarch", device_id=device)
dist.all_reduce(total := torch.ones(1, device=device))
print("the sum is", total.item(), flush=True)
dist.barrier()
"""


class Rank(Actor):
    def __init__(self):
        import monarch.distributed  # noqa: F401

        torch.cuda.set_device(current_rank().rank)
        dist.init_process_group("monarch")

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def add(self, device, dtype=torch.float32):
        total = torch.full([1 << 20], dist.get_rank() + 1, dtype=dtype, device=device)
        dist.all_reduce(total)
        values = total.unique().tolist()
        if error := dist.group.WORLD.errored():
            raise error
        return values

    @endpoint
    def compare_gradients(self, wrap):
        def build():
            torch.manual_seed(0)
            return torch.nn.Linear(8, 8).cuda()

        alone, model, rows = build(), wrap(build()), torch.randn(RANKS, 4, 8).cuda()
        alone(rows).square().mean().backward()
        model(rows[dist.get_rank()]).square().mean().backward()
        for own, expected in zip(model.parameters(), alone.parameters(), strict=True):
            whole = own.grad.full_tensor() if hasattr(own.grad, "full_tensor") else own.grad
            torch.testing.assert_close(whole, expected.grad)


@pytest.fixture
def ranks(spawn_procs):
    procs = spawn_procs({"gpus": RANKS})
    setup_torch_elastic_env(procs)
    return procs.spawn("ranks", Rank)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_group_adds_on_the_gpu_and_on_the_cpu(ranks, dtype):
    for device in "cuda", "cpu":
        sums = ranks.add.call(device, dtype).get(timeout=PATIENCE_S).values()
        assert sums == [[RANKS * (RANKS + 1) // 2]] * RANKS


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
def test_gradients_match_those_of_one_process(ranks, wrap):
    ranks.compare_gradients.call(wrap).get(timeout=PATIENCE_S)


def results_of_every_collective(device, is_async):
    rank, results = dist.get_rank(), {}

    def own(size=4):
        return torch.arange(size, dtype=torch.float32, device=device) + 100 * rank + 1

    def blank(size=4):
        return torch.zeros(size, device=device)

    def each(make, only_on_root=False):
        return None if only_on_root and rank else [make() for _ in range(RANKS)]

    calls = {
        dist.all_reduce: [own()],
        dist.broadcast: [own(), 0],
        dist.all_gather: [each(blank), own()],
        dist.all_gather_into_tensor: [blank(4 * RANKS), own()],
        dist.reduce_scatter: [blank(), each(own)],
        dist.reduce_scatter_tensor: [blank(), own(4 * RANKS)],
        dist.all_to_all: [each(blank), each(own)],
        dist.all_to_all_single: [blank(4 * RANKS), own(4 * RANKS)],
        dist.gather: [own(), each(blank, only_on_root=True), 0],
        dist.scatter: [blank(), each(own, only_on_root=True), 0],
        dist.reduce: [own(), 0],
        dist.barrier: [],
    }
    for collective, arguments in calls.items():
        work = collective(*arguments, async_op=is_async)
        if is_async:
            work.wait()
        if rank == 0 or collective is not dist.reduce:
            results[collective.__name__] = arguments
    return results


@pytest.mark.parametrize("is_async", [False, True])
def test_every_collective_gives_on_the_gpu_what_it_gives_on_the_cpu(ranks, is_async):
    on_gpu, on_cpu = (
        run_on(ranks, results_of_every_collective, device, is_async) for device in ("cuda", "cpu")
    )
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=0)


def test_a_batch_passes_tensors_round_a_ring(ranks):
    def pass_on():
        rank = dist.get_rank()
        sent, taken = torch.full([4], rank + 1, device="cuda"), torch.full([4], 0, device="cuda")
        send = dist.P2POp(dist.isend, sent, (rank + 1) % RANKS)
        receive = dist.P2POp(dist.irecv, taken, (rank - 1) % RANKS)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        return taken.tolist()

    assert run_on(ranks, pass_on) == [[(rank - 1) % RANKS + 1] * 4 for rank in range(RANKS)]


@pytest.mark.parametrize("how", ["functional", "coalesced", "compiled", "in a new group"])
def test_torchs_other_ways_to_a_collective_reach_the_gpu(ranks, how):
    def add():
        def double_the_sum(tensor):
            return functional.all_reduce(tensor, "sum", dist.group.WORLD) * 2

        one = torch.ones(4, device="cuda")
        if how == "functional":
            return double_the_sum(one).tolist()
        if how == "compiled":
            return torch.compile(double_the_sum, backend="aot_eager", fullgraph=True)(one).tolist()
        other = one.clone()
        if how == "coalesced":
            with dist._coalescing_manager(device=one.device, async_ops=True) as works:
                dist.all_reduce(one)
                dist.all_reduce(other)
            works.wait()
        else:
            dist.all_reduce(one, group=dist.new_group())
            dist.all_reduce(other)
        return (one + other).tolist()

    assert run_on(ranks, add) == [[2 * RANKS] * 4] * RANKS


def test_objects_are_gathered_beside_a_gpu(ranks):
    def gather():
        dist.all_gather_object(everyones := [None] * RANKS, dist.get_rank())
        return everyones

    assert run_on(ranks, gather) == [list(range(RANKS))] * RANKS


def test_a_barrier_waits_for_the_current_stream(ranks):
    def is_idle_after_a_barrier():
        dist.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda._sleep(1 << 30)
        dist.barrier()
        return torch.cuda.current_stream().query()

    assert run_on(ranks, is_idle_after_a_barrier) == [True] * RANKS


def test_an_aborted_group_refuses_gpu_tensors_until_it_forms_again(ranks, tmp_path):
    def abort_and_reform():
        group, total = dist.group.WORLD, torch.ones(1, device="cuda")
        group.set_timeout(timedelta(seconds=PATIENCE_S))
        torch.cuda._sleep(1 << 30)
        dist.all_reduce(total.clone(), async_op=True)
        group.abort()
        with pytest.raises(dist.DistBackendError, match="aborted the group"):
            dist.all_reduce(total)
        group.reform(dist.FileStore(str(tmp_path / "store"), -1), group.rank(), RANKS)
        dist.all_reduce(total)
        dist.destroy_process_group()
        return total.item()

    ranks.add.call("cuda").get(timeout=PATIENCE_S)
    assert run_on(ranks, abort_and_reform) == [RANKS] * RANKS


@pytest.mark.parametrize("end", ["dist.destroy_process_group()", "", "1 / 0"])
def test_a_script_under_torchrun_ends_however_it_leaves_the_group(tmp_path, end):
    (script := tmp_path / "script.py").write_text(SCRIPT + end)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [sys.executable, *launch, f"--nproc-per-node={RANKS}", script],
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert f"the sum is {RANKS}" in result.stdout, result.stderr
    assert (result.returncode != 0) == (end == "1 / 0"), result.stderr
    assert "SIG" not in result.stderr.replace("SIGTERM", ""), result.stderr


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
def test_a_death_ends_a_collective_that_waits_on_the_gpu(ranks, faults):
    ranks.add.call("cuda").get(timeout=PATIENCE_S)
    waiting = ranks.slice(gpus=0).add.call_one("cuda")
    time.sleep(0.5)  # the error is the same if it has not begun
    testing.kill(ranks.slice(gpus=1))
    with pytest.raises(ActorError, match=r"rank 1 \("):
        waiting.get(timeout=PATIENCE_S)


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
def test_a_batchs_work_orders_the_stream_after_a_late_sender(ranks):
    def exchange():
        rank = dist.get_rank()
        dist.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda._sleep(rank << 30)
        sent, taken = torch.full([4], rank + 1, device="cuda"), torch.full([4], 0, device="cuda")
        operations = [
            dist.P2POp(dist.isend, sent, 1 - rank),
            dist.P2POp(dist.irecv, taken, 1 - rank),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        return taken.tolist()

    assert run_on(ranks, exchange) == [[2] * 4, [1] * 4]


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
def test_a_death_ends_a_wait_for_nccl_to_connect(ranks, faults):
    waiting = ranks.slice(gpus=0).add.call_one("cuda")
    time.sleep(2)  # the error is the same if it has not begun
    testing.kill(ranks.slice(gpus=1))
    with pytest.raises(ActorError, match=r"rank 1 \("):
        waiting.get(timeout=PATIENCE_S)


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
@pytest.mark.timeout(300)
def test_a_collective_times_out_on_the_gpu_and_its_process_lives_on(ranks):
    def go_on_alone():
        dist.group.WORLD.reform(dist.HashStore(), 0, 1)
        end = time.monotonic() + 75  # by default NCCL's watchdog kills after 60 s
        while time.monotonic() < end:
            dist.all_reduce(total := torch.ones(1, device="cuda"))
            assert total.item() == 1

    ranks.add.call("cuda").get(timeout=PATIENCE_S)
    first = ranks.slice(gpus=0)
    run_on(first, lambda: dist.group.WORLD.set_timeout(timedelta(seconds=2)))
    with pytest.raises(ActorError, match="waited 2 s for an operation on its GPU"):
        first.add.call_one("cuda").get(timeout=PATIENCE_S)
    first.run.call_one(go_on_alone).get(timeout=75 + PATIENCE_S)
