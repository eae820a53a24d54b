"""GPU tensors go to NCCL, which shares the group's fate. Fake tensors and a stand-in play both."""

import concurrent.futures
import contextlib
import os
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hosts import PATIENCE_S
from torch._C._distributed_c10d import ErrorType
from torch._subclasses.fake_tensor import FakeTensorMode

from monarch._native import Shape, Slice
from monarch.distributed import ProcessGroupMonarch, _gpu
from monarch.tensor_engine._worker import environment


class Nccl:
    """Notes the calls that it gets, and batches and connects as `ProcessGroupNCCL.cpp` does."""

    supports_coalescing = True
    may_connect = threading.Event()  # until then its first operation blocks, and ignores an abort

    def __init__(self, store, *rest):
        self.store, self.calls, self.ended = store, [], threading.Event()
        self.error, self.connected, self.connecting = ErrorType.SUCCESS, [], threading.Event()
        self._depth, self._has_unrecorded = 0, False

    def __getattr__(self, name):
        def operation(tensors, *arguments):
            first = tensors[0] if isinstance(tensors, list) else tensors
            if first.dtype is torch.uint8:
                self.connecting.set()
                assert self.may_connect.wait(PATIENCE_S)
                return self.connected.append(name)
            self.calls.append(name)
            self._has_unrecorded = self._depth > 0
            return None if self._depth else Work(name)

        return operation

    def _start_coalescing(self, device):
        self.calls.append("start")
        self._depth += 1

    def _end_coalescing(self, device):
        """Any end records what came before it, but only the outermost launches it."""
        self.calls.append("end")
        self._depth -= 1
        has_work, self._has_unrecorded = self._has_unrecorded, False
        return Work("too early" if self._depth else "batch") if has_work else None

    def _get_backend(self, device):
        return self

    def _is_initialized(self):
        return False

    def get_error(self):
        return self.error

    def abort(self):
        self.calls.append("abort")
        self.ended.set()

    def shutdown(self):
        self.calls.append("shutdown")
        self.ended.set()


class Work(dist.Work):
    def __init__(self, name):
        super().__init__()
        self.name, self.was_awaited = name, False

    def wait(self, timeout=None):
        self.was_awaited = True
        return True


@pytest.fixture
def made(monkeypatch):
    """The stand-ins so far."""
    made = []
    Nccl.may_connect.set()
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
    assert pair[0].allreduce([on_gpu]).name == "allreduce"
    assert pair[0].all_gather_single(on_gpu, on_gpu).name == "_allgather_base"
    assert pair[0].send([on_gpu], 1, 0).name == "send"
    pair[0].shutdown()
    assert [nccl.calls for nccl in made] == [["allreduce", "_allgather_base", "send", "shutdown"]]
    assert made[0].connected == ["allreduce", "send"]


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


@pytest.fixture
def world():
    dist.init_process_group("monarch", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_batch_reaches_nccl_as_one_and_its_work_is_nccls(made, world, on_gpu):
    for _ in range(2):
        operations = [dist.P2POp(dist.isend, on_gpu, 0), dist.P2POp(dist.irecv, on_gpu, 0)]
        assert [work.name for work in dist.batch_isend_irecv(operations)] == ["batch"]
    assert made[0].calls == ["start", "send", "recv", "end"] * 2


def test_a_batch_inside_torchs_own_ends_with_that(made, world, on_gpu):
    """From 2.14 on, `batch_isend_irecv` opens one itself."""
    operations = [dist.P2POp(dist.isend, on_gpu, 0), dist.P2POp(dist.irecv, on_gpu, 0)]
    world._start_coalescing(on_gpu.device)
    dist.batch_isend_irecv(operations)
    assert world._end_coalescing(on_gpu.device).name == "batch"
    assert made[0].calls == ["start", "send", "recv", "end"]


def test_a_batch_on_the_gpu_also_waits_for_its_tensors_on_the_cpu(made, pair, on_gpu):
    pair[0]._start_coalescing(on_gpu.device)
    pair[0].send([on_gpu], 1, 0)
    pair[0].recv([taken := torch.zeros(2)], 1, 0)
    work = pair[0]._end_coalescing(on_gpu.device)
    assert not work.is_completed()
    pair[1].send([torch.ones(2)], 0, 0)
    assert work.wait() and work._on_gpu.was_awaited and taken.tolist() == [1, 1]


def test_nccls_watchdog_is_told_to_leave_the_process_alive(monkeypatch):
    def construct(*arguments):
        raise LookupError(os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"])

    construct.Options = lambda: construct
    monkeypatch.setattr(dist, "ProcessGroupNCCL", construct, raising=False)
    monkeypatch.setattr(_gpu, "is_available", lambda: True)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    before = dict(os.environ)
    with pytest.raises(LookupError, match="0"):
        _gpu.make_nccl_group(dist.HashStore(), 0, 1, timedelta(seconds=1), None)
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    "error, message", [(ErrorType.TIMEOUT, "waited .* on its GPU"), (ErrorType.COMM_ERROR, "COMM")]
)
def test_what_nccls_watchdog_reports_ends_the_group_on_every_rank(
    made, pair, on_gpu, error, message
):
    for group in pair:
        group.allreduce([on_gpu])
    made[0].error = error
    for group, nccl in zip(pair, made, strict=True):
        assert nccl.ended.wait(PATIENCE_S) and nccl.calls == ["allreduce", "abort"]
        with pytest.raises(dist.DistBackendError, match=f"rank 0 .*{message}"):
            group.allreduce([on_gpu])


@contextlib.contextmanager
def stuck_in_connecting():
    Nccl.may_connect.clear()
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            yield thread
    finally:
        Nccl.may_connect.set()


@pytest.mark.parametrize("method, arguments", [("allreduce", ()), ("recv", (1, 0))])
@pytest.mark.parametrize("aborter", [0, 1])
def test_an_abort_ends_a_wait_for_nccl_to_connect(
    made, pair, on_gpu, wait_until, method, arguments, aborter
):
    with stuck_in_connecting() as thread:
        stuck = thread.submit(getattr(pair[0], method), [on_gpu], *arguments)
        wait_until(lambda: made and made[0].connecting.is_set())
        pair[aborter].abort()
        with pytest.raises(dist.DistBackendError, match=f"rank {aborter} .* aborted the group"):
            stuck.result(PATIENCE_S)
        pair[0].reform(dist.HashStore(), 0, 1)
    wait_until(lambda: made[0].calls == ["abort", "abort"])  # the second, once it has connected
    assert pair[0].allreduce([on_gpu]).name == "allreduce"


def test_the_groups_time_out_ends_a_wait_for_nccl_to_connect(made, pair, on_gpu):
    pair[0].set_timeout(timedelta(seconds=0.1))
    with stuck_in_connecting(), pytest.raises(dist.DistBackendError, match="for NCCL to connect"):
        pair[0].allreduce([on_gpu])


@pytest.mark.parametrize(
    "variables, is_amd, is_driver_started, visible",
    [
        ({"ROCR_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}, True, False, 1),
        ({}, False, True, 8),
        ({}, False, False, 1),
    ],
    ids=["AMD under Slurm", "NVIDIA after is_available", "NVIDIA"],
)
def test_distributed_tensors_take_the_gpu_of_their_local_rank(
    monkeypatch, variables, is_amd, is_driver_started, visible
):
    """Torch's own counting runs over a made-up node of 8. A driver reads the variable only once."""
    seen = list(range(8)) if is_driver_started else []

    def count_of_the_driver():
        seen[:] = seen or map(int, os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        return len(seen)

    monkeypatch.setattr(torch.version, "hip", "6.4" if is_amd else None)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", count_of_the_driver, raising=False)
    stand_ins = {
        "_is_compiled": lambda: True,
        "_raw_device_count_nvml": lambda: 8,
        "_raw_device_count_amdsmi": lambda: 8,
        "_cached_device_count": None,
        "_initialized": False,
        "init": lambda: setattr(torch.cuda, "_initialized", True),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    with mock.patch.dict(os.environ, variables, clear=True):
        environment.set_rank_variables(
            Shape(["gpus"], Slice(offset=0, sizes=[8], strides=[1])), 3, 8
        )
        index = environment.own_gpu()
        assert count_of_the_driver() == visible and seen[index] == 3


@pytest.mark.skipif(_gpu.is_available(), reason="needs a torch without NCCL")
def test_without_nccl_a_gpu_tensor_is_refused_and_the_group_goes_on(pair, on_gpu):
    with pytest.raises(RuntimeError, match="only where torch has a GPU, and NCCL or RCCL"):
        pair[0].allreduce([on_gpu])
    assert pair[0].errored() is None
