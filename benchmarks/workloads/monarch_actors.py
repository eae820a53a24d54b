"""The workloads on Monarch's API, for both monarch-cpp and torchmonarch."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monarch.actor import Actor, endpoint, this_host

import processes
import sampling
import tasks
from sampling import Samples, check, time_calls

WARM_SPAWNS = 7


@dataclass
class Record:
    step: int
    name: str = "loss"
    value: float = 0.25


class Worker(Actor):
    @endpoint
    def echo(self, value: Any) -> Any:
        return value

    @endpoint
    def add_ends(self, tensor: Any) -> float:
        return tasks.add_ends(tensor)

    @endpoint
    def step(self) -> bool:
        return tasks.first_optimizer_step()

    @endpoint
    def pid(self) -> int:
        return os.getpid()


class AsyncWorker(Actor):
    @endpoint
    async def echo(self, value: int) -> int:
        return value


def spawn(count: int = 1, actor: type[Actor] = Worker) -> Any:
    return this_host().spawn_procs({"procs": count}).spawn("workers", actor)


def small(**conditions: Any) -> Samples:
    worker = spawn()
    return time_calls(lambda i: worker.echo.call_one(i).get(), **conditions)


def busy() -> Samples:
    return small(load=processes.busy_cores)


def spaced() -> Samples:
    return small(gap_s=tasks.GAP_S)


def record() -> Samples:
    worker = spawn()
    return time_calls(lambda i: worker.echo.call_one(Record(i)).get(), Record)


def awaited() -> Samples:
    worker = spawn(actor=AsyncWorker)
    return asyncio.run(sampling.time_awaits(lambda i: worker.echo.call_one(i)))


def in_flight() -> Samples:
    worker = spawn()

    def batch(_: int) -> list[int]:
        futures = [worker.echo.call_one(i) for i in range(tasks.IN_FLIGHT)]
        return [future.get() for future in futures]

    return time_calls(batch, lambda _: list(range(tasks.IN_FLIGHT)))


def fan_out() -> Samples:
    workers = spawn(tasks.PROCS)
    return time_calls(
        lambda i: list(workers.echo.call(i).get().values()), lambda i: [i] * tasks.PROCS
    )


def tensor() -> Samples:
    worker = spawn()
    return tasks.time_tensor_calls(lambda value: worker.add_ends.call_one(value).get())


def launch() -> Samples:
    return sampling.time_launches(str(Path(__file__).with_name("monarch_launch.py")))


def first_step() -> Samples:
    def once(**options: Any) -> float:
        start = time.perf_counter()
        procs = this_host().spawn_procs({"procs": tasks.PROCS}, **options)
        moved = list(procs.spawn("workers", Worker).step.call().get().values())
        elapsed = time.perf_counter() - start
        check(moved, [True] * tasks.PROCS)
        procs.stop().get()
        return elapsed

    if os.environ["BENCH_SYSTEM"] == "torchmonarch":  # it has no template to warm
        spawn().pid.call_one().get()
        return [once()]
    once(preload=["torch"])
    return [once(preload=["torch"]) for _ in range(WARM_SPAWNS)]


def idle_cpu() -> Samples:
    return processes.cpu_share(spawn().pid.call_one().get())


def idle_memory() -> Samples:
    return processes.resident_bytes(spawn().pid.call_one().get())


if __name__ == "__main__":
    sampling.main(globals())
