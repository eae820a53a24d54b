"""The rows for actors on several hosts, real and simulated."""

from collections.abc import Callable
from typing import Any

from table.model import Target, Work, growth_within, rate_of, speed, times_ray
from units import digits, in_bytes, seconds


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


WORKS = (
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
        rate=rate_of(64 << 20),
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
