"""The rows for actors on one host."""

from table.model import Target, Work, rate_of, speed, time_within, times_ray
from units import digits, mebibytes, percent, seconds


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
        rate=rate_of(64 << 20),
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
)
