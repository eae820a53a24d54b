"""What is measured, on which systems, and the targets.

To add a row, add a `Work` here and a function of the same name to each system's workload file.
A number after a hyphen in the name is that function's argument. A row that is `between_hosts` has
its function in the system's other file, and the number is that of its hosts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from units import digits, in_bytes, mebibytes, percent, seconds


@dataclass(frozen=True)
class System:
    name: str
    title: str
    script: str  # in workloads/
    hosts_script: str  # likewise, for the rows between hosts; empty for a system without any
    colour: str
    is_peer: bool = False  # runs in the peers' interpreter


@dataclass(frozen=True)
class Target:
    text: str
    systems: tuple[str, ...]
    judge: Callable[..., tuple[str, bool]]  # the medians of `systems` -> (what was reached, holds)
    baseline: str = ""  # another row, whose medians are given to `judge` as well


@dataclass(frozen=True)
class Work:
    name: str
    title: str
    targets: tuple[Target, ...]
    floor: str = ""  # what the floor is; empty for a row without one
    without: tuple[str, ...] = ()  # the systems for which the row has no meaning
    unit: Callable[[float], str] = seconds
    rate: Callable[[float], str] | None = None  # a second reading of the median
    note: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    between_hosts: bool = False
    shared_workload: str = ""  # one that runs once, and returns the samples of several rows

    @property
    def workload(self) -> str:
        return self.shared_workload or self.name

    def script(self, system: System) -> str:
        return system.hosts_script if self.between_hosts else system.script

    def applies_to(self, system: System) -> bool:
        if not self.script(system):
            return False
        return bool(self.floor) if system.name == "floor" else system.name not in self.without


def speed(text: str, system: str, factor: float = 1.0) -> Target:
    def judge(ours: float, theirs: float) -> tuple[str, bool]:
        return f"{digits(theirs / ours)}x", theirs / ours >= factor

    return Target(text, ("ours", system), judge)


def times_ray(factor: int) -> Target:
    return speed(f"{factor}x Ray", "ray", factor)


def time_within(text: str, system: str, factor: float) -> Target:
    def judge(ours: float, theirs: float) -> tuple[str, bool]:
        return f"{digits(ours / theirs)}x the time", ours / theirs <= factor

    return Target(text, ("ours", system), judge)


def growth_within(text: str, baseline: str, factor: float) -> Target:
    def judge(large: float, small: float) -> tuple[str, bool]:
        return f"{digits(large / small)}x", large / small <= factor

    return Target(text, ("ours",), judge, baseline)


def bulk_rate(time_s: float) -> str:
    return f"{digits((64 << 20) / time_s / 1e9)} GB/s"


def spawn_rows(function: str, title: str, note: str) -> list[Work]:
    return [
        Work(
            f"{function}-{count}",
            f"{title} of {count} proc{'s' if count > 1 else ''}",
            (time_within("At most twice the bare starts' time", "floor", 2),),
            floor="bare starts",
            without=("torchmonarch", "ray", "ray-graph"),
            note=note if count == 1 else "",
        )
        for count in (1, 8, 16)
    ]


def broadcast_rows(name: str, title: str, unit: Callable[[float], str], note: str) -> list[Work]:
    target = growth_within("At most 1.5x that for 8 hosts", f"{name}-8", 1.5)
    return [
        Work(
            f"{name}-{hosts}",
            f"Broadcast to {hosts} hosts: {title}",
            (target,) if hosts > 8 else (),
            without=("ray",),
            unit=unit,
            note="" if hosts > 8 else note,
            between_hosts=True,
            shared_workload=f"broadcast-{hosts}",
        )
        for hosts in (8, 64)
    ]


def simulated_row(name: str, title: str, *targets: Target, **fields: Any) -> Work:
    return Work(
        name,
        title,
        targets,
        without=("torchmonarch", "ray"),
        between_hosts=True,
        shared_workload="simulation",
        **fields,
    )


SYSTEMS = (
    System("ours", "monarch-cpp", "monarch_actors.py", "monarch_hosts.py", "#d9480f"),
    System("floor", "Floor", "floors.py", "floor_hosts.py", "#868e96"),
    System(
        "torchmonarch",
        "torchmonarch",
        "monarch_actors.py",
        "monarch_hosts.py",
        "#7048a8",
        is_peer=True,
    ),
    System("ray", "Ray", "ray_actors.py", "ray_hosts.py", "#1864ab", is_peer=True),
    System("ray-graph", "Ray compiled", "ray_graphs.py", "", "#3aa6b9", is_peer=True),
)

WORKS = (
    Work(
        "small",
        "Small calls back to back",
        (
            speed("No slower than the socket echo", "floor"),
            times_ray(25),
            speed("10x torchmonarch", "torchmonarch", 10),
            speed("Ahead of Ray's compiled graphs", "ray-graph"),
        ),
        floor="socket echo",
        note="One integer, there and back. The socket echo is Python's pickle over a Unix socket.",
    ),
    Work(
        "busy",
        "Small calls on busy cores",
        (time_within("At most 1.5x the socket echo's time", "floor", 1.5),),
        floor="socket echo",
        note="A spinning process is pinned to every core.",
    ),
    Work("spaced", "Small calls 1 ms apart", (times_ray(8),), floor="socket echo"),
    Work(
        "record",
        "A `__main__` dataclass, both ways",
        (times_ray(15),),
        floor="socket echo",
        note="The socket echo's callee is a fork, so its class travels by name.",
    ),
    Work(
        "awaited",
        "Async endpoint, awaited",
        (times_ray(15),),
        note="The compiled graph is awaited, but its actor's method is synchronous.",
    ),
    Work(
        "in_flight",
        "10,000 calls in flight",
        (times_ray(60),),
        rate=lambda time_s: f"{digits(10_000 / time_s)} calls/s",
        note="The time to send them all and then read every reply. The compiled graph has "
        "only 100 in flight at once, since it needs a buffer for each.",
    ),
    Work("fan_out", "One call to 8 procs", (times_ray(20),), floor="socket echo"),
    Work(
        "tensor",
        "A 64 MiB tensor as an argument",
        (speed("0.7x the speed of memcpy", "floor", 0.7),),
        floor="memcpy",
        rate=bulk_rate,
        note="The callee reads the first and last elements. memcpy writes to warm memory. "
        "Ray has zero-copy torch tensors turned on.",
        # Only here: it makes every Ray process import torch.
        environment={"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"},
    ),
    Work(
        "launch",
        "Launch to first reply",
        (times_ray(10), speed("Ahead of torchmonarch", "torchmonarch")),
        floor="bare interpreter",
        without=("ray-graph",),
        note="From starting Python. The bare interpreter only imports asyncio.",
    ),
    Work(
        "import_time",
        "`import monarch.actor`",
        (Target("Under 100 ms", ("ours",), lambda ours: (seconds(ours), ours < 0.1)),),
        without=("ray", "ray-graph"),
        note="The statement alone, in a new interpreter.",
    ),
    *spawn_rows(
        "first_spawn",
        "First spawn",
        note="In a new controller, from `this_host()` until an actor in every proc has replied. "
        "That includes starting the runtime, the host agent and the template. The bare starts are "
        "as many `python -c` processes, started together, which import only the built-in `time`; "
        "they count until the last has read the clock.",
    ),
    *spawn_rows(
        "later_spawn",
        "Later spawn",
        note="The same in a controller that has spawned before, so its template is warm.",
    ),
    Work(
        "first_step",
        "8 procs to their first optimizer step",
        (speed("20x fresh interpreters", "floor", 20),),
        floor="fresh interpreters",
        without=("ray-graph",),
        note='monarch-cpp forks a warm template (`preload=["torch"]`). The others import torch '
        "in each process. Starting a runtime is not counted.",
    ),
    Work(
        "kill_error",
        "Kill to error in the caller",
        (speed("Ahead of Ray", "ray"), speed("Ahead of torchmonarch", "torchmonarch")),
        without=("ray-graph",),
        note="From SIGKILL of a process that is running a call until that call raises.",
    ),
    Work(
        "restart",
        "Kill to first reply from the replacement, torch preloaded",
        (times_ray(20),),
        without=("torchmonarch", "ray-graph"),
        note="The actor's constructor imports torch. monarch-cpp has `Restart` and "
        '`preload=["torch"]`; Ray has `max_restarts`, and preloads nothing. The caller asks again '
        "at once after the first error, and 10 ms after any other. torchmonarch has no restarts.",
    ),
    Work(
        "idle_cpu",
        "An idle proc: CPU",
        (Target("Under 0.5% of a core", ("ours",), lambda ours: (percent(ours), ours < 0.005)),),
        floor="bare interpreter",
        without=("ray-graph",),
        unit=percent,
        note="The share of one core, over 3 s, of a process that holds one actor.",
    ),
    Work(
        "idle_memory",
        "An idle proc: memory",
        (
            Target(
                "Under 10 MiB above a bare interpreter",
                ("ours", "floor"),
                lambda ours, bare: (mebibytes(ours - bare), ours - bare < 10 << 20),
            ),
        ),
        floor="bare interpreter",
        without=("ray-graph",),
        unit=mebibytes,
        note="Resident set size (RSS), so shared pages count in full. The bare interpreter runs "
        "an empty asyncio loop.",
    ),
    Work(
        "remote_small",
        "Small calls to another host",
        (times_ray(4), speed("Ahead of torchmonarch", "torchmonarch")),
        note="Here and below, hosts are network namespaces on one bridge, which share the "
        "machine's cores; the controller has a namespace of its own. monarch-cpp encrypts. "
        "torchmonarch uses plain TCP, and so does Ray, with a node in each namespace and the actor "
        "pinned to the far one. Every run checks the actor's host name, and that the bytes crossed "
        "the controller's interface.",
        between_hosts=True,
    ),
    Work(
        "remote_tensor",
        "A 64 MiB tensor to another host",
        (speed("At least the rate of the OpenSSL stream", "floor"),),
        floor="OpenSSL stream",
        rate=bulk_rate,
        note="The stream is a C program: TLS 1.3 with AES-128-GCM on a blocking socket, with "
        "read-ahead. It passes all 64 MiB to `SSL_write`, reads into one warm buffer and answers "
        "with a byte. It is bare: OpenSSL writes each 16 KiB record to the socket, and a buffer "
        "between the two would make it faster. Unlike a call, it takes no snapshot. The peers do "
        "not encrypt.",
        environment={"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"},
        between_hosts=True,
    ),
    *broadcast_rows(
        "cast_cpu",
        "controller's CPU time",
        seconds,
        note="For one broadcast of an integer to one proc on each host. The controller is the "
        "script and every helper process on its machine. Broadcasts are 20 ms apart, so that none "
        "are batched. Acknowledgements and heartbeats count; the script's sleeping does not.",
    ),
    *broadcast_rows(
        "cast_bytes",
        "controller's bytes sent",
        in_bytes,
        note="From the same broadcasts, as counted by the controller's interface, with headers.",
    ),
    Work(
        "lossy_burst-4",
        "A burst of calls under 1% packet loss",
        (Target("No error, and no host declared dead", ("ours",), lambda _: ("none", True)),),
        without=("ray",),
        note="The time to send 500 calls of 1 KiB, each to 4 hosts, and read every echo. The "
        "bridge drops packets at random in both directions. Bursts follow each other for 12 s, "
        "longer than `liveness_timeout`. Any error or reported failure fails the row.",
        between_hosts=True,
    ),
    simulated_row(
        "message_cost",
        "A worker's CPU time for one message",
        note="The CPU time of a real worker, without its proc, for each of 10,000 calls in flight, "
        "divided by the 4 messages that it handles for a call. The simulated rows charge this for "
        "every message.",
    ),
    simulated_row(
        "simulated_call-1024",
        "Simulated call to 1,024 procs: latency",
        note="Simulated time, not a measurement: the production protocol code runs in the "
        "simulator, with 8 procs a host and links of 100 µs.",
    ),
    simulated_row(
        "simulated_call-131072",
        "Simulated call to 131,072 procs: latency",
        growth_within("At most 2x that for 1,024 procs", "simulated_call-1024", 2),
    ),
    simulated_row(
        "simulated_sends-1024",
        "Simulated call to 1,024 procs: controller's messages",
        unit=digits,
    ),
    simulated_row(
        "simulated_sends-131072",
        "Simulated call to 131,072 procs: controller's messages",
        growth_within("No more than for 1,024 procs", "simulated_sends-1024", 1),
        unit=digits,
    ),
)
