"""This module chooses each rank's device, and measures the devices and the links between them."""

import dataclasses
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from monarch._base.errors import UsageError
from monarch._base.memory import free_memory
from monarch._groups.groups import Groups, gather
from monarch._native import machine_identity
from monarch.parallel._cluster import USABLE_MEMORY, Cluster, Device, Link

_EQUAL_WITHIN = 1.4  # a smaller difference in speed may be noise
#: Devices are timed briefly, and again for longer if two of one kind then seem to differ.
_SHORT_TIMING_S, _LONG_TIMING_S = 0.015, 0.15
#: The message that measures a link's bandwidth grows until it takes this long.
_MESSAGE_S = 0.02
_VECTORS, _ROUNDS = 24, 24


class _ProcResources(NamedTuple):
    """This tells which GPUs and cores a proc may use."""

    machine: str
    visible_devices: list[str | None]
    cores: list[int]
    has_gpus: bool


def choose_device(world: Any, wanted: str) -> torch.device:
    """Chooses this rank's device, and sets its number of threads.

    The procs of a machine that see the same GPUs take one each, and they share its cores.
    """
    visible = [os.environ.get(f"{kind}_VISIBLE_DEVICES") for kind in ("CUDA", "HIP", "ROCR")]
    cores = sorted(os.sched_getaffinity(0))
    machine = machine_identity()
    gpu_count = torch.cuda.device_count() if wanted == "auto" else 0
    procs: list[_ProcResources] = gather(
        world, _ProcResources(machine, visible, cores, gpu_count > 0)
    )
    if "OMP_NUM_THREADS" not in os.environ:
        on_same_cores = sum(each.machine == machine and each.cores == cores for each in procs)
        torch.set_num_threads(max(len(cores) // on_same_cores, 1))
    if len({each.has_gpus for each in procs}) > 1:
        raise UsageError('some of the procs have GPUs and some have none: give device="cpu"')
    device = torch.device("cpu" if wanted == "auto" else wanted)
    if gpu_count:
        sharers = [
            rank
            for rank, proc in enumerate(procs)
            if proc.machine == machine and proc.visible_devices == visible
        ]
        if len(sharers) > gpu_count:
            raise UsageError(
                f"each proc needs a GPU of its own, but this host has {gpu_count} for "
                f'{len(sharers)}. Use fewer procs, or device="cpu"'
            )
        device = torch.device("cuda", sharers.index(world.rank()))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def measure(
    groups: Groups, world: Any, device: torch.device, dtype: torch.dtype, copies: int = 1
) -> Cluster:
    """Measures the cluster, with all ranks at work at once, as they will be in training.

    `copies` is the number of replicas of the mesh that share its machines' memory.
    """
    # A host is named by its lowest rank. Only ranks on other hosts are reached through TLS.
    host = next(rank for rank, route in enumerate(world.routes()) if route != "tls")
    seen = gather(world, (host, machine_identity()))
    hosts, machines = zip(*seen, strict=True)
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        memory = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        name = "CPU"
        memory = free_memory() // (machines.count(machine_identity()) * copies)

    for seconds in (_SHORT_TIMING_S, _LONG_TIMING_S):
        flops, bandwidth, overhead = _speeds(world, device, dtype, seconds)
        own = Device(
            name, memory * USABLE_MEMORY, flops, bandwidth, host, overhead, device.type == "cuda"
        )
        devices = _without_noise(gather(world, own))
        speeds, kinds = {each.flops for each in devices}, {each.name for each in devices}
        if len(speeds) == len(kinds):  # all devices of one kind are equally fast
            break

    def link(label: str, *ends: int) -> dict[tuple[int, int], Link]:
        """Measures the link between these hosts, or within one, if this rank is at an end."""
        members = [rank for rank, each in enumerate(hosts) if each in ends]
        if host not in ends or len(members) == 1:
            return {}
        group = world if len(members) == len(hosts) else groups.form(f"link {label}", members)
        return {(min(ends), max(ends)): _measure_link(group, device)}

    links = link("within", host)
    # Each host measures with its neighbours in a ring: all even pairs at once, then all odd ones,
    # and then the ring's two ends.
    ring = sorted(set(hosts))
    pairs = sorted((str(n % 2), ring[n], ring[n + 1]) for n in range(len(ring) - 1))
    if len(ring) > 2:
        pairs.append(("ends", ring[0], ring[-1]))
    for label, *ends in pairs:
        links |= link(label, *ends)
    for others in gather(world, links):
        links |= others
    inner = _median_link([each for (one, other), each in links.items() if one == other])
    outer = _median_link([each for (one, other), each in links.items() if one != other])
    slow = {
        (one, other): each
        for (one, other), each in links.items()
        if each.bandwidth * _EQUAL_WITHIN < (inner if one == other else outer).bandwidth
    }
    return Cluster(devices, inner, outer, slow, _jitter(world, device, dtype))


def _seconds_each(work: Callable[[], object], device: torch.device, seconds: float) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    began = now()
    count = 0
    while not count or now() - began < seconds:
        work()
        count += 1
    return (now() - began) / count


def _speeds(world: Any, device: torch.device, dtype: torch.dtype, seconds: float) -> list[float]:
    """Returns a `Device`'s flops, bandwidth and overhead, each timed for `seconds` in a round."""
    side, elements = (4096, 1 << 24) if device.type == "cuda" else (384, 1 << 19)
    matrix = torch.full((side, side), 1 / side, dtype=dtype, device=device)
    # The vectors are used in turn, so that they come from memory and not from a cache, as weights
    # do.
    vectors = itertools.cycle([torch.ones(elements, device=device) for _ in range(_VECTORS)])
    small = torch.ones(4, 4, device=device, requires_grad=True)
    layer = torch.nn.Sequential(torch.nn.LayerNorm(4, device=device), torch.nn.GELU())

    def chain() -> None:
        value = small
        for _ in range(8):  # 18 operations each, with the backward pass
            value = value + torch.nn.functional.linear(layer(value), small)
        value.sum().backward()  # type: ignore[no-untyped-call]

    rounds = []
    for _ in range(4):
        world.barrier().wait()
        works = lambda: matrix @ matrix, lambda: next(vectors) + next(vectors), chain
        rounds.append([_seconds_each(work, device, seconds) for work in works])
    product, addition, issuing = map(statistics.mean, zip(*rounds[1:], strict=True))
    passes = 3 if device.type == "cuda" else 2  # a CPU writes each sum to the same cached block
    flops = 2 * side**3 / product
    bandwidth = passes * 4 * elements / addition
    seconds_per_operation = issuing / (8 * 18)
    return [flops, bandwidth, seconds_per_operation]


def _jitter(world: Any, device: torch.device, dtype: torch.dtype) -> float:
    """Returns the share of time that ranks would lose by waiting for the slowest in each round.

    Each rank's times are relative to its own mean, so that a steadily slow device adds nothing.
    """
    side = 4096 if device.type == "cuda" else 384
    matrix = torch.full((side, side), 1 / side, dtype=dtype, device=device)
    own = []
    world.barrier().wait()
    for _ in range(_ROUNDS):
        own.append(_seconds_each(lambda: matrix @ matrix @ matrix, device, 0))
    times = torch.tensor(gather(world, own), device="cpu")
    return float((times / times.mean(1, keepdim=True)).amax(0).mean() - 1)


def _without_noise(devices: list[Device]) -> list[Device]:
    """Gives devices of one kind their median speeds, unless one is clearly slower or faster."""
    usual = {}
    for name in {each.name for each in devices}:
        alike = [each for each in devices if each.name == name]
        speeds = ((each.flops, each.bandwidth, each.overhead, each.memory) for each in alike)
        usual[name] = [statistics.median_high(column) for column in zip(*speeds, strict=True)]

    def smoothed(device: Device) -> Device:
        flops, bandwidth, overhead, _ = usual[device.name]
        if 1 / _EQUAL_WITHIN < device.flops / flops < _EQUAL_WITHIN:
            return dataclasses.replace(device, flops=flops, bandwidth=bandwidth, overhead=overhead)
        return device

    return [*map(smoothed, devices)]


def _measure_link(group: Any, device: torch.device) -> Link:
    def timed(elements: int, repeats: int) -> float:
        tensor = torch.zeros(elements, device=device)
        times = [
            _seconds_each(lambda: dist.all_reduce(tensor, group=group), device, 0)
            for _ in range(repeats)
        ]
        return float(max(gather(group, statistics.median_low(times))))

    size = group.size()
    latency = timed(1, 9)
    elements = 1 << 16
    most = 1 << (25 if device.type == "cuda" else 22)
    while (seconds := timed(elements, 3)) < _MESSAGE_S and elements < most:
        elements *= 8
    # An all-reduce sends each rank's share of the floats twice, in about log2(size) rounds.
    sent_bytes = 2 * 4 * elements * (size - 1) / size
    rounds = (size - 1).bit_length()
    return Link(sent_bytes / max(seconds - latency, seconds / 2), latency / rounds)


def _median_link(links: Sequence[Link]) -> Link:
    ranked = sorted(links, key=lambda each: each.bandwidth)
    return ranked[len(ranked) // 2] if ranked else Link(1e12)
