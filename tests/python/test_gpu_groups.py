"""GPU tensors go to NCCL, which shares the group's fate. Fake tensors and a stand-in play both."""

import concurrent.futures
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hosts import PATIENCE_S
from torch._subclasses.fake_tensor import FakeTensorMode

from monarch.distributed import ProcessGroupMonarch, _gpu


class Nccl:
    """Notes the calls that it gets."""

    def __init__(self, store, *rest):
        self.store, self.calls, self.ended = store, [], threading.Event()

    def __getattr__(self, name):
        def method(*arguments):
            self.calls.append(name)
            if name in ("abort", "shutdown"):
                self.ended.set()
            return name

        return method


@pytest.fixture
def made(monkeypatch):
    """The stand-ins so far."""
    made = []
    monkeypatch.setattr(
        _gpu, "make_nccl_group", lambda *arguments: made.append(Nccl(*arguments)) or made[-1]
    )
    return made


@pytest.fixture
def pair():
    store, timeout = dist.HashStore(), timedelta(seconds=PATIENCE_S)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        groups = list(
            threads.map(lambda rank: ProcessGroupMonarch(store, rank, 2, timeout), (0, 1))
        )
    yield groups
    for group in groups:
        group.shutdown()


@pytest.fixture
def on_gpu():
    with FakeTensorMode():
        tensor = torch.empty(4, device="cuda")
    return tensor


def test_nccl_starts_with_the_first_gpu_tensor_and_ends_in_good_order(made, pair, on_gpu):
    assert not made
    assert pair[0].allreduce([on_gpu]) == "allreduce"
    assert pair[0].all_gather_single(on_gpu, on_gpu) == "_allgather_base"
    assert pair[0].send([on_gpu], 1, 0) == "send"
    pair[0].shutdown()
    assert [nccl.calls for nccl in made] == [["allreduce", "_allgather_base", "send", "shutdown"]]


def test_an_abort_on_one_rank_aborts_nccl_on_another(made, pair, on_gpu):
    pair[0].allreduce([on_gpu])
    pair[1].abort()
    assert made[0].ended.wait(PATIENCE_S)
    with pytest.raises(dist.DistBackendError, match=r"rank 1 .* aborted the group"):
        pair[0].allreduce([on_gpu])
    assert made[0].calls == ["allreduce", "abort"]


def test_nccl_finds_no_keys_of_an_earlier_forming(made, on_gpu):
    store = dist.HashStore()
    group = ProcessGroupMonarch(store, 0, 1)
    group.allreduce([on_gpu])
    made[0].store.set("unique id", "stale")
    group.reform(store, 0, 1)
    group.allreduce([on_gpu])
    group.shutdown()
    assert not made[1].store.check(["unique id"])


def test_a_batch_of_sends_and_receives_reaches_nccl_as_one(made, pair, on_gpu):
    class Operation(dist.P2POp):
        def __new__(cls, op):
            return object.__new__(cls)

        def __init__(self, op):
            self.op, self.tensor, self.group = op, on_gpu, pair[0]

    dist.distributed_c10d._check_p2p_op_list([Operation(dist.isend), Operation(dist.irecv)])
    works = pair[0].send([on_gpu], 1, 0), pair[0].recv([on_gpu], 1, 0)
    assert works == (None, "_end_coalescing")
    assert made[0].calls == ["_start_coalescing", "send", "recv", "_end_coalescing"]


@pytest.mark.skipif(_gpu.is_available(), reason="needs a torch without NCCL")
def test_without_nccl_a_gpu_tensor_is_refused_and_the_group_goes_on(pair, on_gpu):
    with pytest.raises(RuntimeError, match="only where torch has a GPU, and NCCL or RCCL"):
        pair[0].allreduce([on_gpu])
    assert pair[0].errored() is None
