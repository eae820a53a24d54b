"""The workloads on Monarch's API, for both monarch-cpp and torchmonarch."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import monarch.actor
from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError
from monarch.actor import Actor, endpoint, this_host

import kills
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

    @endpoint
    def hang(self) -> None:
        time.sleep(3600)


class TorchWorker(Worker):
    def __init__(self) -> None:
        import torch  # noqa: F401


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


def import_time() -> Samples:
    code = "from time import monotonic as now; t = now(); import monarch.actor; print(now() - t)"
    return sampling.repeat(lambda: sampling.printed_by("-c", code))


def first_spawn(count: int) -> Samples:
    script = str(Path(__file__).with_name("monarch_spawn.py"))
    return sampling.repeat(lambda: sampling.printed_by(script, str(count)))


def later_spawn(count: int) -> Samples:
    def once() -> float:
        start = time.perf_counter()
        procs = this_host().spawn_procs({"procs": count})
        replies = procs.spawn("workers", Worker).echo.call(7).get().values()
        elapsed = time.perf_counter() - start
        check(replies, [7] * count)
        procs.stop().get()
        return elapsed

    return sampling.repeat(once)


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


def kill_error() -> Samples:
    monarch.actor.unhandled_fault_hook = lambda failure: None

    def once() -> float:
        worker = spawn()
        pid = worker.pid.call_one().get()
        return kills.time_to_error(pid, worker.hang.call_one().get, SupervisionError)

    return sampling.repeat(once)


def restart() -> Samples:
    policy = monarch.actor.Restart(max_restarts=1000)
    procs = this_host().spawn_procs(preload=["torch"], restart=policy)
    worker = procs.spawn("worker", TorchWorker)
    return kills.time_replacements(lambda: worker.pid.call_one().get(), SupervisionError)


def idle_cpu() -> Samples:
    return processes.cpu_share(spawn().pid.call_one().get())


def idle_memory() -> Samples:
    return processes.resident_bytes(spawn().pid.call_one().get())


if __name__ == "__main__":
    sampling.main(globals())
