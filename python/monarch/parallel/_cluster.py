"""The devices and links that a plan is for, whether measured or declared."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from monarch._base.checks import check_int, check_positive
from monarch._base.errors import UsageError
from monarch._native import in_units

DEVICES_MAX = 1 << 17


@dataclass(frozen=True)
class Device:
    """Bytes, and what it reaches per second: operations in a matrix product, and bytes in
    element-wise work. `overhead` is the seconds that torch needs to issue any one operation."""

    name: str
    memory: float
    flops: float
    bandwidth: float
    host: int = 0
    overhead: float = 8e-6
    is_gpu: bool = True
    #: The part of `flops` that is left in float32, if it is a figure for 16 bits.
    float32_share: float = 1

    def __post_init__(self) -> None:
        for name in ("memory", "flops", "bandwidth", "overhead", "float32_share"):
            check_positive(name, getattr(self, name))
        check_int("host", self.host, 0, 2**31)


@dataclass(frozen=True)
class Link:
    """Bytes per second in each direction, and seconds."""

    bandwidth: float
    latency: float = 1e-5

    def __post_init__(self) -> None:
        check_positive("bandwidth", self.bandwidth)
        check_positive("latency", self.latency)


# NVIDIA's data sheets for the SXM parts, in DGX hosts: memory, dense FLOP/s in bfloat16 and in
# float32, memory bandwidth, NVLink in one direction, and one network adapter for each GPU.
_DATA_SHEETS = {
    "A100": (80e9, 312e12, 19.5e12, 2.039e12, 300e9, 25e9),
    "H100": (80e9, 989e12, 67e12, 3.35e12, 450e9, 50e9),
    "H200": (141e9, 989e12, 67e12, 4.8e12, 450e9, 50e9),
}
USABLE = 0.9  # of the memory that is free; the rest is for allocators and workspaces
_REACHED = 0.7  # of a data sheet's speeds


@dataclass(frozen=True)
class Cluster:
    """`inner` is each device's link within its host, and `outer` each host's to the others.
    `links` has the exceptions, by pairs of hosts; `(3, 3)` is the inner link of host 3."""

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
            if strangers := [each for each in given if not isinstance(each, kind)]:
                raise UsageError(
                    f"a Cluster needs a {kind.__name__} in the place of {strangers[0]!r}"
                )
        if absent := {h for pair in self.links for h in pair} - {
            each.host for each in self.devices
        }:
            raise UsageError(f"links names host {min(absent)}, which has no device")

    @classmethod
    def of(cls, description: str) -> "Cluster":
        """From hosts, GPUs on each, and their kind: "128x8xH100", or "2x8xH100 + 1x4xA100"."""
        devices: list[Device] = []
        inner = outer = math.inf
        for term in description.split("+"):
            match = re.fullmatch(r"(?:([1-9]\d*)X)?([1-9]\d*)X(\w+)", "".join(term.upper().split()))
            if not match or match[3] not in _DATA_SHEETS:
                raise UsageError(
                    f"{term.strip()!r} is not hosts x GPUs x kind, as in 128x8xH100. The kinds are "
                    f"{', '.join(_DATA_SHEETS)}"
                )
            hosts, each = int(match[1] or 1), int(match[2])
            check_int("the number of devices", len(devices) + hosts * each, most=DEVICES_MAX)
            memory, half, single, bandwidth, nvlink, adapter = _DATA_SHEETS[match[3]]
            speeds = half * _REACHED, bandwidth * _REACHED
            first = devices[-1].host + 1 if devices else 0
            for host in range(first, first + hosts):
                devices += [
                    Device(match[3], memory * USABLE, *speeds, host, float32_share=single / half)
                ] * each
            inner, outer = min(inner, nvlink * _REACHED), min(outer, adapter * each * _REACHED)
        return cls(devices, Link(inner, 1e-5), Link(outer, 2e-5))

    def capped(self, memory: float | None) -> "Cluster":
        cap = memory or math.inf
        capped = {d: dataclasses.replace(d, memory=min(d.memory, cap)) for d in set(self.devices)}
        return dataclasses.replace(self, devices=[capped[each] for each in self.devices])

    def slowed(self, factors: Sequence[float]) -> "Cluster":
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
    """A number of bytes, or one with a unit, like "24GiB" or "1.5 GB"."""
    if not isinstance(size, str):
        return check_positive(name, size, 1024)
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B", size.strip().upper())
    if not match:
        raise UsageError(f'{name} must be bytes, or a size like "24GiB" or "1.5 GB", not {size!r}')
    unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
    return check_positive(name, float(match[1]) * unit, 1024)
