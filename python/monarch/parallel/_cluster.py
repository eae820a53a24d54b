"""This module describes the devices and links that a plan is for, whether measured or declared."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from monarch._base.checks import check_int, check_positive
from monarch._base.errors import UsageError
from monarch._native import in_units

DEVICES_MAX = 1 << 17


@dataclass(frozen=True)
class Device:
    """A device is one GPU or one proc's share of a CPU, as the planner sees it.

    `memory` is in bytes. `flops` is what it reaches in a matrix product, and `bandwidth` the bytes
    per second that it reaches in element-wise work. `overhead` is the seconds that torch needs to
    issue any one operation.
    """

    name: str
    memory: float
    flops: float
    bandwidth: float
    host: int = 0
    overhead: float = 8e-6
    is_gpu: bool = True
    #: The fraction of `flops` that it reaches in float32, if `flops` is a figure for 16 bits.
    float32_share: float = 1

    def __post_init__(self) -> None:
        for name in ("memory", "flops", "bandwidth", "overhead", "float32_share"):
            check_positive(name, getattr(self, name))
        check_int("host", self.host, 0, 2**31)


@dataclass(frozen=True)
class Link:
    """A link has a bandwidth, in bytes per second in each direction, and a latency in seconds."""

    bandwidth: float
    latency: float = 1e-5

    def __post_init__(self) -> None:
        check_positive("bandwidth", self.bandwidth)
        check_positive("latency", self.latency)


class _DataSheet(NamedTuple):
    """This has a GPU's figures in its maker's host of eight, which has an adapter for each."""

    #: As its driver reports it, which is less than the name suggests.
    memory_mib: int
    #: Dense FLOP/s in bfloat16 and in float32.
    half_flops: float
    single_flops: float
    #: Bytes a second: of its memory, and in one direction to its neighbours and to other hosts.
    bandwidth: float
    inner: float
    outer: float


_DATA_SHEETS = {
    "A100": _DataSheet(81_920, 312e12, 19.5e12, 2.039e12, 300e9, 25e9),
    "H100": _DataSheet(81_559, 989e12, 67e12, 3.35e12, 450e9, 50e9),
    "H200": _DataSheet(143_771, 989e12, 67e12, 4.8e12, 450e9, 50e9),
    "B200": _DataSheet(183_359, 2250e12, 75e12, 7.7e12, 900e9, 50e9),
    "MI300X": _DataSheet(196_592, 1307e12, 163.4e12, 5.3e12, 448e9, 50e9),
    "MI325X": _DataSheet(262_128, 1307e12, 163.4e12, 6e12, 448e9, 50e9),
    "MI355X": _DataSheet(294_896, 2517e12, 157.3e12, 8e12, 537.6e9, 50e9),
}
#: The fraction of free memory that a plan may use. The rest is for allocators and workspaces.
USABLE_MEMORY = 0.9
#: The fractions of a data sheet's speeds that real work reaches.
_FLOPS_REACHED, _BANDWIDTH_REACHED, _LINK_REACHED = 0.7, 0.9, 0.8


@dataclass(frozen=True)
class Cluster:
    """A cluster is a set of devices and the links between them.

    `inner` is each device's link within its host, and `outer` is each host's link to the others.
    `links` has the exceptions, by pairs of hosts; `(3, 3)` is the inner link of host 3.
    """

    devices: Sequence[Device]
    inner: Link
    outer: Link
    links: Mapping[tuple[int, int], Link] = field(default_factory=dict)
    #: The share of their time that ranks lose by waiting, when they meet every few milliseconds.
    jitter: float = 0

    def __post_init__(self) -> None:
        check_int("the number of devices", len(self.devices), most=DEVICES_MAX)
        links = self.inner, self.outer, *self.links.values()
        for kind, given in ((Device, self.devices), (Link, links)):
            for item in given:
                if not isinstance(item, kind):
                    raise UsageError(f"a Cluster needs a {kind.__name__} in the place of {item!r}")
        linked_hosts = {host for pair in self.links for host in pair}
        if absent := linked_hosts - {device.host for device in self.devices}:
            raise UsageError(f"links names host {min(absent)}, which has no device")

    @classmethod
    def of(cls, description: str) -> "Cluster":
        """Describes GPU hosts from their data sheets: "128x8xH100", or "2x8xH100 + 1x4xA100".

        Each term gives the number of hosts, the number of GPUs on each, and their kind.
        """
        devices: list[Device] = []
        inner = outer = math.inf
        for term in description.split("+"):
            match = re.fullmatch(r"(?:([1-9]\d*)X)?([1-9]\d*)X(\w+)", "".join(term.upper().split()))
            if not match or match[3] not in _DATA_SHEETS:
                raise UsageError(
                    f"{term.strip()!r} is not hosts x GPUs x kind, as in 128x8xH100. The kinds are "
                    f"{', '.join(_DATA_SHEETS)}"
                )
            hosts, gpus = int(match[1] or 1), int(match[2])
            check_int("the number of devices", len(devices) + hosts * gpus, most=DEVICES_MAX)
            memory_mib, half, single, bandwidth, nvlink, adapter = _DATA_SHEETS[match[3]]
            speeds = half * _FLOPS_REACHED, bandwidth * _BANDWIDTH_REACHED
            first = devices[-1].host + 1 if devices else 0
            for host in range(first, first + hosts):
                gpu = Device(
                    match[3],
                    memory_mib * 2**20 * USABLE_MEMORY,
                    *speeds,
                    host,
                    float32_share=single / half,
                )
                devices += [gpu] * gpus
            inner = min(inner, nvlink * _LINK_REACHED)
            outer = min(outer, adapter * gpus * _LINK_REACHED)
        return cls(devices, Link(inner, 1e-5), Link(outer, 2e-5))

    def capped(self, memory: float | None) -> "Cluster":
        """Returns a copy in which no device has more than `memory` bytes."""
        cap = memory or math.inf
        capped = {d: dataclasses.replace(d, memory=min(d.memory, cap)) for d in set(self.devices)}
        return dataclasses.replace(self, devices=[capped[each] for each in self.devices])

    def slowed(self, factors: Sequence[float]) -> "Cluster":
        """Returns a copy in which each device is slower by its factor."""
        devices = [
            dataclasses.replace(
                d, flops=d.flops / by, bandwidth=d.bandwidth / by, overhead=d.overhead * by
            )
            for d, by in zip(self.devices, factors, strict=True)
        ]
        return dataclasses.replace(self, devices=devices)

    def __str__(self) -> str:
        kinds = collections.Counter(
            f"{each.name} ({in_units(each.memory)}, {each.flops / 1e9:,.0f} GFLOP/s)"
            for each in self.devices
        )
        words = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
        if (hosts := len({each.host for each in self.devices})) == 1:
            return f"{words} on one host"
        between = [link for (one, other), link in self.links.items() if one != other]
        slowest = min(link.bandwidth for link in (self.outer, *between))
        return f"{words} on {hosts} hosts, with {in_units(slowest)}/s or more between them"


def bytes_in(name: str, size: object) -> float:
    """Parses a number of bytes, or a size with a unit, such as "24GiB" or "1.5 GB"."""
    if not isinstance(size, str):
        return check_positive(name, size, 1024)
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B", size.strip().upper())
    if not match:
        raise UsageError(f'{name} must be bytes, or a size like "24GiB" or "1.5 GB", not {size!r}')
    unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
    return check_positive(name, float(match[1]) * unit, 1024)
