"""GPU tensors in the backend "monarch". NCCL takes one rank on each GPU."""

import sys
import time

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import monarch.actor
from monarch import testing
from monarch.actor import Actor, ActorError, current_rank, endpoint, this_host
from monarch.spmd import setup_torch_elastic_env

cloudpickle.register_pickle_by_value(sys.modules[__name__])

PATIENCE_S = 100
RANKS = min(torch.cuda.device_count(), 2)


class Rank(Actor):
    def __init__(self):
        import monarch.distributed  # noqa: F401

        torch.cuda.set_device(current_rank().rank)
        dist.init_process_group("monarch")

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
def ranks():
    procs = this_host().spawn_procs({"gpus": RANKS}, preload=["torch"])
    setup_torch_elastic_env(procs)
    yield procs.spawn("ranks", Rank)
    procs.stop().get(timeout=PATIENCE_S)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_group_adds_on_the_gpu_and_on_the_cpu(ranks, dtype):
    for device in "cuda", "cpu":
        sums = ranks.add.call(device, dtype).get(timeout=PATIENCE_S).values()
        assert sums == [[RANKS * (RANKS + 1) // 2]] * RANKS


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
def test_gradients_match_those_of_one_process(ranks, wrap):
    ranks.compare_gradients.call(wrap).get(timeout=PATIENCE_S)


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
def test_a_death_ends_a_collective_that_waits_on_the_gpu(ranks, monkeypatch):
    monkeypatch.setattr(monarch.actor, "unhandled_fault_hook", lambda failure: None)
    ranks.add.call("cuda").get(timeout=PATIENCE_S)
    waiting = ranks.slice(gpus=0).add.call_one("cuda")
    time.sleep(0.5)  # the error is the same if it has not begun
    testing.kill(ranks.slice(gpus=1))
    with pytest.raises(ActorError, match=r"rank 1 \("):
        waiting.get(timeout=PATIENCE_S)
