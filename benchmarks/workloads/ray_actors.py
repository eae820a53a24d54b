"""The workloads on Ray's plain actors, without the dashboard, task events or log forwarding."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError

import kills
import processes
import sampling
import tasks
from sampling import Samples, check, time_calls


@dataclass
class Record:
    step: int
    name: str = "loss"
    value: float = 0.25


class Worker:
    def echo(self, value: Any) -> Any:
        return value

    def add_ends(self, tensor: Any) -> float:
        return tasks.add_ends(tensor)

    def step(self) -> bool:
        return tasks.first_optimizer_step()

    def pid(self) -> int:
        return os.getpid()

    def hang(self) -> None:
        time.sleep(3600)


class TorchWorker(Worker):
    def __init__(self) -> None:
        import torch  # noqa: F401


class AsyncWorker:
    async def echo(self, value: int) -> int:
        return value


def start() -> None:
    if not ray.is_initialized():
        ray.init(address="local", include_dashboard=False, log_to_driver=False)


def spawn(actor: type = Worker, **options: Any) -> Any:
    start()
    # num_cpus=0 lets eight actors start on a machine with fewer cores.
    return ray.remote(num_cpus=0, enable_task_events=False, **options)(actor).remote()


def small(**conditions: Any) -> Samples:
    worker = spawn()
    return time_calls(lambda i: ray.get(worker.echo.remote(i)), **conditions)


def busy() -> Samples:
    return small(load=processes.busy_cores)


def spaced() -> Samples:
    return small(gap_s=tasks.GAP_S)


def record() -> Samples:
    worker = spawn()
    return time_calls(lambda i: ray.get(worker.echo.remote(Record(i))), Record)


def awaited() -> Samples:
    worker = spawn(AsyncWorker)
    return asyncio.run(sampling.time_awaits(lambda i: worker.echo.remote(i)))


def in_flight() -> Samples:
    worker = spawn()
    return time_calls(
        lambda _: ray.get([worker.echo.remote(i) for i in range(tasks.IN_FLIGHT)]),
        lambda _: list(range(tasks.IN_FLIGHT)),
    )


def fan_out() -> Samples:
    workers = [spawn() for _ in range(tasks.PROCS)]
    return time_calls(
        lambda i: ray.get([worker.echo.remote(i) for worker in workers]),
        lambda i: [i] * tasks.PROCS,
    )


def tensor() -> Samples:
    worker = spawn()
    return tasks.time_tensor_calls(lambda value: ray.get(worker.add_ends.remote(value)))


def launch() -> Samples:
    return sampling.time_launches(str(Path(__file__).with_name("ray_launch.py")))


def first_step() -> Samples:
    start()
    began = time.perf_counter()
    workers = [spawn() for _ in range(tasks.PROCS)]
    moved = ray.get([worker.step.remote() for worker in workers])
    elapsed = time.perf_counter() - began
    check(moved, [True] * tasks.PROCS)
    return [elapsed]


def kill_error() -> Samples:
    def once() -> float:
        worker = spawn()
        pid = ray.get(worker.pid.remote())
        call = worker.hang.remote()
        return kills.time_to_error(pid, lambda: ray.get(call), RayActorError)

    return sampling.repeat(once)


def restart() -> Samples:
    worker = spawn(TorchWorker, max_restarts=-1)
    return kills.time_replacements(lambda: ray.get(worker.pid.remote()), RayActorError)


def idle_cpu() -> Samples:
    worker = spawn()
    return processes.cpu_share(ray.get(worker.pid.remote()))


def idle_memory() -> Samples:
    worker = spawn()
    return processes.resident_bytes(ray.get(worker.pid.remote()))


if __name__ == "__main__":
    sampling.main(globals())
    os._exit(0)  # Ray's shutdown is slow, and its processes end with the PID namespace
