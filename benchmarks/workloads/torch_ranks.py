"""One rank of the workloads on `torch.distributed`. It has a group for each backend."""

import copy
import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import monarch.distributed  # noqa: F401
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import sampling
import tasks
from sampling import Samples, check

BACKENDS = {"ours": "monarch", "gloo": "gloo"}
LAYERS = 8
WIDTH = 1024
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 4
LEARNING_RATE = 0.001
GRADIENT_ERROR_MAX = 1e-3  # of the gradient's norm; sums in another order round differently
WARM_STEPS = 3  # DDP rebuilds its buckets in the second
STEPS = 25

Rows = dict[str, dict[str, Samples]]  # by system, then by row


class Cost(NamedTuple):
    times_s: Samples
    sent_bytes: float  # by all ranks


class Team:
    """The ranks as one system's group joins them. Every rank gets the same answers from it."""

    def __init__(self, system: str, remote: bool) -> None:
        # The floor needs a group only to start its ranks together.
        self.group = dist.new_group(backend=BACKENDS.get(system, "gloo"))
        self.remote = remote
        self.uses_network = system == "gloo" or (system == "ours" and remote)
        if system == "ours":
            routes = ["tls" if remote else "shared_memory"] * dist.get_world_size()
            routes[dist.get_rank()] = "copy"
            check(self.group.routes(), routes)

    def now(self) -> float:
        return self._combine([time.monotonic()], dist.ReduceOp.MAX)[0]

    def measure(self, call: Callable[[], object], count: int, bytes_each: int) -> Cost:
        """Calls back to back. Each lasts from when the last rank begins it until the last ends it.

        Their bytes must appear on the interface if, and only if, the route leads there.
        """
        before = bytes_sent()
        dist.barrier(self.group)
        instants = [time.monotonic()]  # one clock for all, as the hosts share a machine
        for _ in range(count):
            call()
            instants.append(time.monotonic())
        # No rank gets past this before all have finished, so its checks take no core from them.
        instants = self._combine(instants, dist.ReduceOp.MAX)
        op = dist.ReduceOp.SUM if self.remote else dist.ReduceOp.MAX  # one host, one counter
        (sent,) = self._combine([bytes_sent() - before], op)
        if (sent >= count * bytes_each) != self.uses_network:
            raise AssertionError(f"{sent:.0f} bytes were sent for {count} calls of {bytes_each}")
        return Cost([end - start for start, end in itertools.pairwise(instants)], sent)

    def _combine(self, values: list[float], op: dist.ReduceOp.RedOpType) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, op, self.group)
        return tensor.tolist()


def bytes_sent() -> int:
    counters = Path("/proc/net/dev").read_text()
    return int(counters.partition(f"{os.environ['GLOO_SOCKET_IFNAME']}:")[2].split()[8])


def time_all_reduces(teams: dict[str, Team], size_bytes: int, burst: int) -> dict[str, Samples]:
    ranks = dist.get_world_size()
    pattern = (torch.arange(size_bytes // 4, dtype=torch.int32) % 251).float()
    own = pattern + dist.get_rank()
    # Exact, as long as the number of ranks is a power of two.
    expected = (pattern * ranks + sum(range(ranks))) * float(ranks) ** (burst - 1)
    tensor = torch.empty_like(own)

    def once(system: str) -> Samples:
        team = teams[system]
        tensor.copy_(own)
        cost = team.measure(lambda: dist.all_reduce(tensor, group=team.group), burst, size_bytes)
        check(torch.equal(tensor, expected), True)
        return cost.times_s

    return sampling.take_turns(list(teams), once, lambda system: teams[system].now())


def all_reduce(teams: dict[str, Team]) -> Rows:
    rows: Rows = {system: {} for system in teams}
    for name, shape in tasks.ALL_REDUCES.items():
        for system, samples in time_all_reduces(teams, *shape).items():
            rows[system][f"all_reduce_{name}-{dist.get_world_size()}"] = samples
    return rows


def remote_all_reduce(teams: dict[str, Team]) -> Rows:
    found = time_all_reduces(teams, *tasks.ALL_REDUCES["64m"])
    row = f"remote_all_reduce-{dist.get_world_size()}"
    return {system: {row: samples} for system, samples in found.items()}


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)

    def step(self, inputs: Tensor, targets: Tensor) -> None:
        self.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(inputs), targets).backward()
        self.optimizer.step()

    def check_against(self, plain: "Trainer") -> None:
        for own, whole in zip(self.model.parameters(), plain.model.parameters(), strict=True):
            found, expected = own.grad, whole.grad
            if isinstance(found, DTensor):
                found = found.to_local()
                expected = expected.chunk(dist.get_world_size())[dist.get_rank()]
            if not (error := torch.dist(found, expected) / expected.norm()) < GRADIENT_ERROR_MAX:
                raise AssertionError(f"a gradient differs from one process's by {error:.2g}")


def replicate(model: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    return DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)


def shard(model: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


def time_steps(
    name: str, wrap: Callable[[nn.Module, dist.ProcessGroup], nn.Module], teams: dict[str, Team]
) -> Rows:
    """The systems train in step, so that each has the plain model's gradients to match."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(LAYERS))
    )
    plain = Trainer(model)
    trainers = {
        system: plain if system == "floor" else Trainer(wrap(copy.deepcopy(model), team.group))
        for system, team in teams.items()
    }
    costs: dict[str, list[Cost]] = {system: [] for system in teams}
    for _ in range(WARM_STEPS + STEPS):
        batch = torch.randn(2, ranks, WIDTH)
        for system, trainer in trainers.items():
            examples = batch if trainer is plain else batch[:, rank : rank + 1]
            step = functools.partial(trainer.step, *examples)
            costs[system].append(teams[system].measure(step, 1, MODEL_BYTES))
        if "floor" not in teams:
            plain.step(*batch)
        for trainer in trainers.values():
            if trainer is not plain:
                trainer.check_against(plain)
    return {
        system: {
            f"{name}-{ranks}": [cost.times_s[0] for cost in steps[WARM_STEPS:]],
            f"{name}_bytes-{ranks}": [cost.sent_bytes for cost in steps[WARM_STEPS:]],
        }
        for system, steps in costs.items()
    }


WORKLOADS: dict[str, Callable[[dict[str, Team]], Rows]] = {
    "all_reduce": all_reduce,
    "remote_all_reduce": remote_all_reduce,
    "ddp": functools.partial(time_steps, "ddp", replicate),
    "fsdp": functools.partial(time_steps, "fsdp", shard),
    "remote_ddp": functools.partial(time_steps, "remote_ddp", replicate),
    "remote_fsdp": functools.partial(time_steps, "remote_fsdp", shard),
}


def main() -> None:
    work, output = sys.argv[1:]
    name = work.partition("-")[0]
    dist.init_process_group("gloo")
    systems = os.environ["BENCH_SYSTEM"].split("+")
    rows = WORKLOADS[name]({system: Team(system, name.startswith("remote_")) for system in systems})
    dist.barrier()
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
