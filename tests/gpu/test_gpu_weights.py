"""WeightStore between models on a GPU, and `monarch status` on NCCL."""

import os

import torch
import torch.distributed as dist
from hosts import Probe, run_on

from monarch._inspection.client import diagnosis
from monarch._inspection.client.job_client import JobClient
from monarch._runtime import process
from monarch.actor import current_rank
from monarch.rdma import WeightStore
from monarch.spmd import setup_torch_elastic_env


def test_a_version_has_what_was_queued_on_the_publishers_stream(spawn_procs):
    def publish(store):
        with torch.cuda.stream(torch.cuda.Stream()):
            weight = torch.zeros(1024, 1024, device="cuda")
            torch.cuda._sleep(500_000_000)
            return store.publish({"weight": weight.add_(3)}).get()

    def pull(store):
        model = torch.nn.Linear(1024, 1024, bias=False, device="cuda", dtype=torch.bfloat16)
        return store.pull(model).get(), model.weight.unique().tolist()

    store, probes = WeightStore(), spawn_procs({"ends": 2}).spawn("probes", Probe)
    assert run_on(probes.slice(ends=0), publish, store) == [1]
    assert run_on(probes.slice(ends=1), pull, store) == [(1, [3])]
    store.close().get()


def test_a_rank_that_is_missing_from_nccls_all_reduce_is_named(spawn_procs):
    def join():
        own = {"HOSTID": f"rank{current_rank().rank}", "SOCKET_IFNAME": "lo", "IB_DISABLE": "1"}
        os.environ.update({f"NCCL_{name}": value for name, value in own.items()})
        dist.init_process_group("nccl")
        return add()

    def add():
        dist.all_reduce(ones := torch.ones((), device="cuda"))
        return ones.item()

    setup_torch_elastic_env(procs := spawn_procs({"ranks": 2}))
    probes, job = procs.spawn("probes", Probe), JobClient.own(process.current().runtime)
    assert run_on(probes, join) == [2, 2]
    waiting = probes.slice(ranks=0).run.call_one(add)
    while not (found := [p for p in diagnosis.examine(job)[1] if p.kind == "collective"]):
        pass
    assert [(proc.rank, "gpu_bytes" in proc.program) for proc in found[0].culprits] == [(1, True)]
    assert run_on(probes.slice(ranks=1), add) == [waiting.get()]
