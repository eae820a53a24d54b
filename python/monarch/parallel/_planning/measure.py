"""Finds each rank's device, and measures the devices and the links between them."""

import contextlib
import dataclasses
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from monarch._base.errors import UsageError
from monarch._groups.groups import Groups, gather
from monarch._native import machine_identity
from monarch.parallel._cluster import USABLE, Cluster, Device, Link

_EQUAL_WITHIN = 1.4  # a smaller difference in speed may be noise
_GLANCE_S, _LONG_LOOK_S = 0.015, 0.15
_MESSAGE_S = 0.02
_VECTORS, _ROUNDS = 24, 24


def take_device(world: Any, wanted: str) -> torch.device:
    """The procs of a machine that see the same GPUs take one each, and share its cores."""
    visible = [os.environ.get(f"{kind}_VISIBLE_DEVICES") for kind in ("CUDA", "HIP", "ROCR")]
    cores = sorted(os.sched_getaffinity(0))
    machine, count = machine_identity(), torch.cuda.device_count() if wanted == "auto" else 0
    seen = gather(world, (machine, visible, cores, count > 0))
    if "OMP_NUM_THREADS" not in os.environ:
        crowd = sum(each[0] == machine and each[2] == cores for each in seen)
        torch.set_num_threads(max(len(cores) // crowd, 1))
    if len({each[3] for each in seen}) > 1:
        raise UsageError('some of the procs have GPUs and some have none: give device="cpu"')
    device = torch.device("cpu" if wanted == "auto" else wanted)
    if count:
        sharers = [rank for rank, each in enumerate(seen) if each[:2] == (machine, visible)]
        if len(sharers) > count:
            raise UsageError(
                f"each proc needs a GPU of its own, but this host has {count} for {len(sharers)}. "
                'Use fewer procs, or device="cpu"'
            )
        device = torch.device("cuda", sharers.index(world.rank()))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def measure(
    groups: Groups, world: Any, device: torch.device, dtype: torch.dtype, copies: int = 1
) -> Cluster:
    """All ranks work at once, as they will in training. `copies` of the mesh share its memory."""
    host = next(rank for rank, route in enumerate(world.routes()) if route != "tls")
    seen = gather(world, (host, machine_identity()))
    hosts, machines = zip(*seen, strict=True)
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        memory = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        name, memory = "CPU", _free_memory() // (machines.count(machine_identity()) * copies)

    for seconds in (_GLANCE_S, _LONG_LOOK_S):
        flops, bandwidth, overhead = _speeds(world, device, dtype, seconds)
        own = Device(name, memory * USABLE, flops, bandwidth, host, overhead, device.type == "cuda")
        devices = _without_noise(gather(world, own))
        if len({each.flops for each in devices}) == len({each.name for each in devices}):
            break

    def link(label: str, *ends: int) -> dict[tuple[int, int], Link]:
        members = [rank for rank, each in enumerate(hosts) if each in ends]
        if host not in ends or len(members) == 1:
            return {}
        group = world if len(members) == len(hosts) else groups.form(f"link {label}", members)
        return {(min(ends), max(ends)): _link(group, device)}

    links, ring = link("within", host), sorted(set(hosts))
    # Each host with its neighbours: the even pairs at once, then the odd, then the ring's ends.
    pairs = [(str(n % 2), ring[n], ring[n + 1]) for n in range(len(ring) - 1)]
    for label, *ends in sorted(pairs) + [("ends", ring[0], ring[-1])] * (len(ring) > 2):
        links |= link(label, *ends)
    for others in gather(world, links):
        links |= others
    inner = _typical([each for (one, other), each in links.items() if one == other])
    outer = _typical([each for (one, other), each in links.items() if one != other])
    slow = {
        (one, other): each
        for (one, other), each in links.items()
        if each.bandwidth * _EQUAL_WITHIN < (inner if one == other else outer).bandwidth
    }
    return Cluster(devices, inner, outer, slow, _jitter(world, device, dtype))


def _free_memory() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(fields["MemAvailable"].split()[0]) * 1024
    own = Path("/proc/self/cgroup").read_text().splitlines()[-1].split(":", 2)[2]
    group = Path("/sys/fs/cgroup" + own)
    for folder in (group, *group.parents):
        with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
            used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            free = min(free, int((folder / "memory.max").read_text()) - int(used["anon"]))
    return max(free, 1)


def _seconds_each(work: Callable[[], object], device: torch.device, seconds: float) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    began, count = now(), 0
    while not count or now() - began < seconds:
        work()
        count += 1
    return (now() - began) / count


def _speeds(world: Any, device: torch.device, dtype: torch.dtype, seconds: float) -> list[float]:
    side, elements = (4096, 1 << 24) if device.type == "cuda" else (384, 1 << 19)
    matrix = torch.full((side, side), 1 / side, dtype=dtype, device=device)
    # In turn, so that they come from memory and not from a cache, as weights do.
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
    return [2 * side**3 / product, passes * 4 * elements / addition, issuing / (8 * 18)]


def _jitter(world: Any, device: torch.device, dtype: torch.dtype) -> float:
    """In each round the slowest counts, beside its own mean, so that a slow device adds nothing."""
    side = 4096 if device.type == "cuda" else 384
    matrix, own = torch.full((side, side), 1 / side, dtype=dtype, device=device), []
    world.barrier().wait()
    for _ in range(_ROUNDS):
        own.append(_seconds_each(lambda: matrix @ matrix @ matrix, device, 0))
    times = torch.tensor(gather(world, own), device="cpu")
    return float((times / times.mean(1, keepdim=True)).amax(0).mean() - 1)


def _without_noise(devices: list[Device]) -> list[Device]:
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


def _link(group: Any, device: torch.device) -> Link:
    def timed(elements: int, repeats: int) -> float:
        tensor = torch.zeros(elements, device=device)
        times = [
            _seconds_each(lambda: dist.all_reduce(tensor, group=group), device, 0)
            for _ in range(repeats)
        ]
        return float(max(gather(group, statistics.median_low(times))))

    size = group.size()
    latency = timed(1, 9)
    elements, most = 1 << 16, 1 << (25 if device.type == "cuda" else 22)
    while (seconds := timed(elements, 3)) < _MESSAGE_S and elements < most:
        elements *= 8
    sent = 2 * 4 * elements * (size - 1) / size
    return Link(sent / max(seconds - latency, seconds / 2), latency / (size - 1).bit_length())


def _typical(links: Sequence[Link]) -> Link:
    ranked = sorted(links, key=lambda each: each.bandwidth)
    return ranked[len(ranked) // 2] if ranked else Link(1e12)
