"""How every system is timed. Runs in each system's interpreter, so it imports little.

A workload is a function that returns samples, where smaller is better. Every reply is checked,
outside the timed span.
"""

import json
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

Samples = list[float]

WARM_UP_S = 0.7
MEASURE_S = 2.0
SAMPLES_MIN = 3
LAUNCHES = 3
TURNS = 4


def check(reply: object, expected: object) -> None:
    if reply != expected:
        raise AssertionError(f"wrong reply: {reply!r:.80}, expected {expected!r:.80}")


def time_calls(
    call: Callable[[int], Any],
    expect: Callable[[int], Any] = lambda i: i,
    *,
    gap_s: float = 0.0,
    load: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Samples:
    """Seconds for each `call(i)` after a warm-up. The gap between calls is not counted."""

    def phase(duration_s: float, count_min: int) -> Samples:
        samples: Samples = []
        deadline = time.perf_counter() + duration_s
        while (i := len(samples)) < count_min or time.perf_counter() < deadline:
            if gap_s:
                time.sleep(gap_s)
            start = time.perf_counter()
            reply = call(i)
            samples.append(time.perf_counter() - start)
            check(reply, expect(i))
        return samples

    check(call(0), expect(0))  # waits for the callee to start, which is not warming up
    with load():
        phase(WARM_UP_S, 0)
        return phase(MEASURE_S, SAMPLES_MIN)


async def time_awaits(call: Callable[[int], Awaitable[int]]) -> Samples:
    """Seconds for each `await call(i)` after a warm-up."""

    async def phase(duration_s: float, count_min: int) -> Samples:
        samples: Samples = []
        deadline = time.perf_counter() + duration_s
        while (i := len(samples)) < count_min or time.perf_counter() < deadline:
            start = time.perf_counter()
            reply = await call(i)
            samples.append(time.perf_counter() - start)
            check(reply, i)
        return samples

    check(await call(0), 0)
    await phase(WARM_UP_S, 0)
    return await phase(MEASURE_S, SAMPLES_MIN)


def repeat(once: Callable[[], float]) -> Samples:
    """For work that times itself. The first result, which fills the caches, is dropped."""
    once()
    samples: Samples = []
    deadline = time.perf_counter() + MEASURE_S
    while len(samples) < SAMPLES_MIN or time.perf_counter() < deadline:
        samples.append(once())
    return samples


def take_turns(
    systems: list[str],
    once: Callable[[str], Samples],
    now: Callable[[str], float] = lambda system: time.perf_counter(),
) -> dict[str, Samples]:
    """Like `repeat` for each `once(system)`, but in turns, so that drift slows them all alike."""

    def turn(system: str, duration_s: float) -> Samples:
        deadline = now(system) + duration_s
        once(system)  # finds the caches as another system left them
        samples = once(system)
        while now(system) < deadline:
            samples += once(system)
        return samples

    for system in systems:
        turn(system, WARM_UP_S)
    samples: dict[str, Samples] = {system: [] for system in systems}
    for system in systems * TURNS:
        samples[system] += turn(system, MEASURE_S / TURNS)
    return samples


def printed_by(*arguments: str) -> float:
    """The number that `python *arguments` prints last."""
    return float(subprocess.check_output([sys.executable, *arguments], text=True).split()[-1])


def time_launches(*arguments: str) -> Samples:
    """Seconds from starting `python *arguments` to the `time.monotonic()` that it prints last."""
    samples: Samples = []
    for _ in range(1 + LAUNCHES):
        start = time.monotonic()
        samples.append(printed_by(*arguments) - start)
    return samples[1:]  # the first fills the page cache


def main(workloads: dict[str, Any]) -> None:
    """`python FILE WORK OUTPUT` writes samples as JSON. The work `name-8` is `name(8)`."""
    work, output = sys.argv[1:]
    function, *numbers = work.split("-")
    samples = workloads[function](*map(int, numbers))
    with open(output, "w") as file:
        json.dump(samples, file)
