"""Actors run TorchFT's lighthouse, and keep its replicas training through three kinds of fault.

    scripts/run_with_torchft.sh torchft examples/torchft_replicas.py

TorchFT decides who takes part in a step, and heals a replica that is behind. It starts no process:
the supervisor replaces a replica that has died or hangs. See docs/torchft.md.
"""

import asyncio
import hashlib
import logging
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torchft import coordination

from monarch import testing
from monarch.actor import (
    Actor,
    ActorError,
    Endpoint,
    MeshFailure,
    ProcMesh,
    SupervisionError,
    concurrent_endpoint,
    endpoint,
    this_host,
    this_proc,
)
from monarch.config import configure, configured
from monarch.distributed.torchft import ProcessGroupTorchFT
from monarch.spmd import setup_torch_elastic_env_async

CALM_STEPS = 10  # with all replicas, before each fault and before the end
STARTS_MAX = 4  # for each replica
START_TIMEOUT_S = 120


@dataclass
class Job:
    replica_class: type[Actor]  # made from an index and `arguments`, with an endpoint `train`
    replicas: int
    faults: list[tuple[Callable[[ProcMesh], None], int]]  # each with the index of its victim
    silence_max_s: float  # must exceed what a healthy replica may spend waiting for a hung one
    preload: list[str]
    ranks: int = 1  # in each replica
    arguments: tuple[Any, ...] = ()


class Lighthouse(Actor):
    def __init__(self, min_replicas: int) -> None:
        # Named through its module: this actor travels by value, which that class cannot do.
        self.server = coordination.LighthouseServer(
            "127.0.0.1:0", min_replicas, join_timeout_ms=4000, heartbeat_timeout_ms=2000
        )

    @endpoint
    def address(self) -> str:
        return self.server.address()


@dataclass
class Life:
    """One start of a replica."""

    procs: ProcMesh
    step: int = 0  # the last that it has committed
    reports: int = 0


class Supervisor(Actor):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.lives: dict[int, Life] = {}
        self.losses: dict[int, float] = {}
        self.last_step = sys.maxsize

    def __supervise__(self, failure: MeshFailure) -> bool:
        return failure.mesh_name.startswith("replica")  # `keep_alive` sees its call fail

    @concurrent_endpoint
    async def run(self, lighthouse: str, report: Endpoint) -> list[list[str]]:
        """The digest of each rank's weights, by replica."""
        keepers = (self.keep_alive(i, lighthouse, report) for i in range(self.job.replicas))
        *digests, _ = await asyncio.gather(*keepers, self.inject_faults())
        first, last = min(self.losses), max(self.losses)
        print(f"loss {self.losses[first]:.3f} at step {first}, {self.losses[last]:.3f} at {last}")
        return digests

    @endpoint
    async def report(self, index: int, step: int, loss: float) -> bool:
        """Every rank calls this after every step, and learns whether to go on."""
        life = self.lives[index]
        if step > life.step + 1:
            print(f"replica {index} healed from step {life.step} to {step}")
        life.step = step
        life.reports += 1
        self.losses.setdefault(step, loss)
        return step < self.last_step

    async def keep_alive(self, index: int, lighthouse: str, report: Endpoint) -> list[str]:
        job, name = self.job, f"replica{index}"
        for _ in range(STARTS_MAX):
            procs = this_host().spawn_procs({"ranks": job.ranks}, name=name, preload=job.preload)
            life = self.lives[index] = Life(procs)
            try:
                await setup_torch_elastic_env_async(procs)
                replica = procs.spawn(name, job.replica_class, index, *job.arguments)
                return await self.watch(life, replica.train.call(lighthouse, report).as_asyncio())
            except (ActorError, SupervisionError, TimeoutError) as error:
                print(f"replica {index} is replaced: {error}")
                await procs.stop()
        raise RuntimeError(f"replica {index} has failed {STARTS_MAX} times")

    async def watch(self, life: Life, training: asyncio.Future[Any]) -> list[str]:
        while True:
            reports = life.reports
            patience_s = self.job.silence_max_s if reports else START_TIMEOUT_S
            for _ in range(round(patience_s)):
                if (await asyncio.wait([training], timeout=1))[0]:
                    return training.result().values()
                if life.reports > reports:
                    break
            else:
                training.cancel()
                raise TimeoutError(f"it has been silent for {patience_s} s")

    async def inject_faults(self) -> None:
        for fault, index in self.job.faults:
            await self.until_all_reach(self.leading_step() + CALM_STEPS)
            victim = self.lives[index]
            print(f"injecting {fault.__name__} into replica {index} at step {victim.step}")
            fault(victim.procs)
            while self.lives[index] is victim:
                await asyncio.sleep(0.05)
        await self.until_all_reach(self.leading_step() + 1)
        self.last_step = self.leading_step() + CALM_STEPS

    async def until_all_reach(self, step: int) -> None:
        while any(life.step < step for life in self.lives.values()):
            await asyncio.sleep(0.05)

    def leading_step(self) -> int:
        return max(life.step for life in self.lives.values())


def supervise(job: Job) -> bool:
    """Runs the job, and says whether its replicas have ended with the same weights."""
    configure(host_spawn_ready_timeout=f"{START_TIMEOUT_S}s")  # for the imports
    os.environ.setdefault("RUST_LOG", "WARN")  # or TorchFT's servers log every request
    procs = this_host().spawn_procs(name="lighthouse", preload=job.preload)
    lighthouse = procs.spawn("lighthouse", Lighthouse, job.replicas - 1)
    supervisor = this_proc().spawn("supervisor", Supervisor, job)
    address = lighthouse.address.call_one().get()
    with configured(stop_actor_timeout="1s", process_exit_timeout="1s"):  # a hung proc never obeys
        digests = supervisor.run.call_one(address, supervisor.report).get()
    for index, ranks in enumerate(digests):
        print(f"replica {index} has weights {' '.join(ranks)}")
    equal = all(ranks == digests[0] for ranks in digests)
    print("the weights are equal" if equal else "the weights differ")
    return equal


def digest(tensors: Iterable[torch.Tensor]) -> str:
    content = b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(content).hexdigest()[:16]


class Replica(Actor):
    """Learns a fixed function. Each replica has first weights and samples of its own."""

    def __init__(self, index: int) -> None:
        torch.set_num_threads(1)
        logging.disable(logging.INFO)
        dist.init_process_group("monarch")  # within the replica; TorchFT needs its store
        self.index = index
        self.model = torch.nn.Sequential(
            torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8)
        )
        self.adam = torch.optim.Adam(self.model.parameters(), lr=0.01)

    def save(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "adam": self.adam.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.adam.load_state_dict(state["adam"])

    @endpoint
    def train(self, lighthouse: str, report: Endpoint) -> str:
        manager = torchft.Manager(
            pg=ProcessGroupTorchFT(timeout=timedelta(seconds=4)),
            state_dict=self.save,
            load_state_dict=self.load,
            min_replica_size=1,
            lighthouse_addr=lighthouse,
            replica_id=f"replica{self.index}",
        )
        optimizer = torchft.Optimizer(manager, self.adam)
        while True:
            optimizer.zero_grad()  # asks for a quorum
            inputs = torch.randn(32, 8)
            loss = torch.nn.functional.mse_loss(self.model(inputs), inputs.flip(1).sin())
            loss.backward()
            # Not through torchft.DistributedDataParallel, which raises if an all-reduce fails.
            for work in [manager.allreduce(weight.grad) for weight in self.model.parameters()]:
                work.wait()
            optimizer.step()  # does nothing if the step has failed
            if not report.call_one(self.index, manager.current_step(), loss.item()).get():
                return digest(self.model.parameters())


def hold_gil(procs: ProcMesh) -> None:
    testing.hold_gil(procs, seconds=3600)


def main() -> None:
    faults = [(testing.kill, 0), (testing.crash, 1), (hold_gil, 2)]
    job = Job(Replica, replicas=3, faults=faults, silence_max_s=15, preload=["torch", "torchft"])
    sys.exit(0 if supervise(job) else 1)


if __name__ == "__main__":
    main()
