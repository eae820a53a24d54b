"""A supervisor keeps a pool of workers alive through crashes, and finishes every job.

The runtime replaces a dead proc, but never sends a call again: only the program knows whether that
is safe. These jobs can be repeated, so the supervisor puts an interrupted one back in the queue.
"""

import asyncio
import os
import signal
from collections import deque

from monarch.actor import Actor, MeshFailure, Restart, SupervisionError, endpoint, this_host


class Worker(Actor):
    @endpoint
    def square(self, number: int, attempt: int) -> int:
        if number % 7 == 3 and attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)  # stands in for a crash in native code
        return number * number


class Supervisor(Actor):
    def __init__(self, size: int) -> None:
        self.pool_size = size
        self.restarts = 0
        restart = Restart(max_restarts=5, within=60, on_restart=self.count_restart)
        procs = this_host().spawn_procs({"workers": size}, name="pool", restart=restart)
        self.workers = procs.spawn("workers", Worker)

    def count_restart(self, failure: MeshFailure) -> None:
        self.restarts += 1

    @endpoint
    async def run(self, numbers: list[int]) -> dict[int, int]:
        jobs = deque((number, 1) for number in numbers)
        results: dict[int, int] = {}

        async def feed(worker: Worker) -> None:
            while jobs:
                number, attempt = jobs.popleft()
                try:
                    results[number] = await worker.square.call_one(number, attempt)
                except SupervisionError:
                    if attempt == 3:
                        raise
                    # The next call to this worker waits for its replacement.
                    jobs.append((number, attempt + 1))

        await asyncio.gather(*(feed(self.workers.slice(workers=i)) for i in range(self.pool_size)))
        return results

    @endpoint
    async def restart_count(self) -> int:
        return self.restarts


def main() -> None:
    supervisor = this_host().spawn_procs(name="supervisor").spawn("supervisor", Supervisor, 3)
    results = supervisor.run.call_one(list(range(30))).get()
    restarts = supervisor.restart_count.call_one().get()
    print(f"{len(results)} jobs done through {restarts} restarts; total {sum(results.values())}")


if __name__ == "__main__":
    main()
