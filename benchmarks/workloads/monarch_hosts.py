"""The workloads between hosts on Monarch's API, for both monarch-cpp and torchmonarch."""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import monarch.actor
from monarch._src.actor.bootstrap import attach_to_workers
from monarch.actor import Actor, enable_transport, endpoint

import clusters
import processes
import sampling
import tasks
from namespaces import Namespace, Network
from sampling import Samples, check, time_calls

CAST_ROUNDS = 5
CASTS_PER_ROUND = 40
CAST_GAP_S = 0.02
BURST_CALLS = 500
BURST_CALL_BYTES = 1024
LOSS_PERCENT = 1
LOSS_S = 12
WORKER_MESSAGES_PER_CALL = 4  # the call and its reply, each in and out
SIMULATOR = Path(__file__).resolve().parents[2] / "build" / "dev" / "monarch-scale"
SIMULATED_PROCS = (1024, 131_072)
SIMULATED_PROCS_PER_HOST = 8

WORKER_LOOP = """
import sys
from monarch.actor import run_worker_loop_forever
run_worker_loop_forever(ca="trust_all_connections", address=sys.argv[1])
"""


class Worker(Actor):
    def __init__(self) -> None:
        self.notes: list[int] = []

    @endpoint
    def echo(self, value: Any) -> Any:
        return value

    @endpoint
    def add_ends(self, tensor: Any) -> float:
        return tasks.add_ends(tensor)

    @endpoint
    def note(self, value: int) -> None:
        self.notes.append(value)

    @endpoint
    def take_notes(self) -> list[int]:
        notes, self.notes = self.notes, []
        return notes

    @endpoint
    def host_name(self) -> str:
        return socket.gethostname()

    @endpoint
    def pid(self) -> int:
        return os.getpid()


def address(host: Namespace) -> str:
    return f"tcp://{host.address}:{clusters.PORT}"


def start_workers(network: Network) -> None:
    is_ours = os.environ["BENCH_SYSTEM"] == "ours"
    program = ["-m", "monarch", "worker", "--address"] if is_ours else ["-c", WORKER_LOOP]
    clusters.serve(network.hosts, lambda host: [sys.executable, *program, address(host)])


def spawn(network: Network) -> Any:
    """One actor on each host."""
    enable_transport("tcp")
    hosts = attach_to_workers(ca="trust_all_connections", workers=[*map(address, network.hosts)])
    workers = hosts.spawn_procs({"procs": 1}).spawn("workers", Worker)
    check(list(workers.host_name.call().get().values()), [host.name for host in network.hosts])
    return workers


def cpu_time_s(pids: list[int]) -> float:
    return sum(map(processes.cpu_time_s, pids))


def remote_small(network: Network) -> Samples:
    worker = spawn(network)
    return clusters.crossing(
        network, tasks.PACKET_BYTES_MIN, lambda: time_calls(lambda i: worker.echo.call_one(i).get())
    )


def remote_tensor(network: Network) -> Samples:
    worker = spawn(network)
    return clusters.crossing(
        network,
        tasks.TENSOR_BYTES,
        lambda: tasks.time_tensor_calls(lambda value: worker.add_ends.call_one(value).get()),
    )


def broadcast(network: Network) -> dict[str, Samples]:
    workers, count = spawn(network), len(network.hosts)

    def once() -> tuple[float, float]:
        pids = network.controller.pids()
        sent, used_s = -network.controller.bytes_sent(), -cpu_time_s(pids)
        for i in range(CASTS_PER_ROUND):
            workers.note.broadcast(i)
            before_s = time.thread_time()
            time.sleep(CAST_GAP_S)
            used_s -= time.thread_time() - before_s
        used_s += cpu_time_s(pids)
        sent += network.controller.bytes_sent()
        notes = list(workers.take_notes.call().get().values())
        check(notes, [list(range(CASTS_PER_ROUND))] * count)
        return used_s / CASTS_PER_ROUND, sent / CASTS_PER_ROUND

    once()
    times_s, sizes = zip(*(once() for _ in range(CAST_ROUNDS)), strict=True)
    return {f"cast_cpu-{count}": list(times_s), f"cast_bytes-{count}": list(sizes)}


def lossy_burst(network: Network) -> Samples:
    failures: list[object] = []
    monarch.actor.unhandled_fault_hook = failures.append
    workers = spawn(network)
    values = [os.urandom(BURST_CALL_BYTES) for _ in range(BURST_CALLS)]
    samples: Samples = []
    network.set_loss(LOSS_PERCENT)
    while sum(samples) < LOSS_S:
        start = time.perf_counter()
        futures = [workers.echo.call(value) for value in values]
        replies = [list(future.get().values()) for future in futures]
        samples.append(time.perf_counter() - start)
        check(replies, [[value] * len(network.hosts) for value in values])
    check(failures, [])
    if network.packets_lost() == 0:
        raise AssertionError("no packet was lost")
    return samples


def message_cost(network: Network) -> Samples:
    worker = spawn(network)
    proc = worker.pid.call_one().get()
    pids = [pid for pid in network.hosts[0].pids() if pid != proc]

    def once() -> float:
        before_s = cpu_time_s(pids)
        futures = [worker.echo.call_one(i) for i in range(tasks.IN_FLIGHT)]
        check([future.get() for future in futures], list(range(tasks.IN_FLIGHT)))
        return (cpu_time_s(pids) - before_s) / tasks.IN_FLIGHT / WORKER_MESSAGES_PER_CALL

    return sampling.repeat(once)


def simulation(network: Network) -> dict[str, Samples]:
    rows = {"message_cost": message_cost(network)}
    cost_ns = round(statistics.median(rows["message_cost"]) * 1e9)
    for procs in SIMULATED_PROCS:
        command = [str(SIMULATOR), str(procs // SIMULATED_PROCS_PER_HOST), str(cost_ns)]
        figures = json.loads(subprocess.check_output(command))
        print(*command, figures, flush=True)
        check(figures["replies"], procs)
        rows[f"simulated_call-{procs}"] = [figures["latency_s"]]
        rows[f"simulated_sends-{procs}"] = [figures["controller_messages"]]
    return rows


if __name__ == "__main__":
    clusters.main(globals(), start_workers)
