"""The workloads on Ray's compiled graphs. Compiling is never timed."""

import asyncio
import os
from collections import deque
from dataclasses import dataclass
from typing import Any

import ray
from ray.dag import InputNode, MultiOutputNode

import processes
import sampling
import tasks
from ray_actors import spawn
from sampling import Samples, time_calls

WINDOW = 100  # a graph keeps a buffer for each call in flight, and stalls with 10,000


@dataclass
class Record:
    step: int
    name: str = "loss"
    value: float = 0.25


def compile_call(worker: Any, method: str = "echo", **options: Any) -> Any:
    with InputNode() as argument:
        return getattr(worker, method).bind(argument).experimental_compile(**options)


def small(**conditions: Any) -> Samples:
    graph = compile_call(spawn())
    return time_calls(lambda i: graph.execute(i).get(), **conditions)


def busy() -> Samples:
    return small(load=processes.busy_cores)


def spaced() -> Samples:
    return small(gap_s=tasks.GAP_S)


def record() -> Samples:
    graph = compile_call(spawn())
    return time_calls(lambda i: graph.execute(Record(i)).get(), Record)


def awaited() -> Samples:
    async def run() -> Samples:
        graph = compile_call(spawn(), enable_asyncio=True)

        async def call(i: int) -> Any:
            return await (await graph.execute_async(i))

        return await sampling.time_awaits(call)

    return asyncio.run(run())


def in_flight() -> Samples:
    graph = compile_call(spawn(), _max_inflight_executions=WINDOW, _buffer_size_bytes=4096)

    def batch(_: int) -> list[int]:
        pending: deque[Any] = deque()
        replies = []
        for i in range(tasks.IN_FLIGHT):
            if len(pending) == WINDOW:
                replies.append(pending.popleft().get())
            pending.append(graph.execute(i))
        return replies + [reference.get() for reference in pending]

    return time_calls(batch, lambda _: list(range(tasks.IN_FLIGHT)))


def fan_out() -> Samples:
    workers = [spawn() for _ in range(tasks.PROCS)]
    with InputNode() as argument:
        outputs = MultiOutputNode([worker.echo.bind(argument) for worker in workers])
    graph = outputs.experimental_compile()
    return time_calls(lambda i: ray.get(graph.execute(i)), lambda i: [i] * tasks.PROCS)


def tensor() -> Samples:
    # One call at a time needs one buffer, which then stays warm.
    graph = compile_call(
        spawn(), "add_ends", _max_inflight_executions=1, _buffer_size_bytes=2 * tasks.TENSOR_BYTES
    )
    return tasks.time_tensor_calls(lambda value: graph.execute(value).get())


if __name__ == "__main__":
    sampling.main(globals())
    os._exit(0)  # Ray's shutdown is slow, and its processes end with the PID namespace
