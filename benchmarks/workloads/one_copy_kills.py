"""Kills a rank of a job with one sharded copy every minute, alike for all systems."""

import itertools
import os
import signal
import statistics
import time
from pathlib import Path

from parallel_models import Job
from sampling import Samples, check

#: Its weights and AdamW's state have 1 GiB.
JOB = Job(layers=7, width=1024, rows=4, length=32)
KILLS, KILL_GAP_S, WARM_STEPS = 4, 60, 12
STEPS_MAX = 10**6  # never reached
#: A step that takes more than so many times the median has had a pause or a restart in it.
DISTURBED_FACTOR = 1.25


def open_log() -> None:
    _log().touch()


def log_step(step: int) -> None:
    """Every rank calls it after the optimizer's step. It does nothing before `open_log`."""
    if _log().exists():
        with _log().open("a") as file:
            file.write(f"{step} {os.getpid()} {time.monotonic()}\n")


def _log() -> Path:
    return Path(os.environ["TMPDIR"], "steps")


def _entries() -> list[tuple[int, int, float]]:
    lines = _log().read_text().split("\n")[:-1]
    return [(int(step), int(pid), float(at)) for step, pid, at in map(str.split, lines)]


def _await_step(step: int) -> float:
    """Returns when it was first made."""
    while not (instants := [at for number, _, at in _entries() if number == step]):
        time.sleep(0.2)
    return instants[0]


def share_lost() -> Samples:
    """Watches a job that is training, and kills the rank that has logged last."""
    began = _await_step(WARM_STEPS)
    for number in range(KILLS):
        time.sleep(began + (number + 0.5) * KILL_GAP_S - time.monotonic())
        os.kill(_entries()[-1][1], signal.SIGKILL)
    time.sleep(began + KILLS * KILL_GAP_S - time.monotonic())
    last = max(step for step, _, _ in _entries()) + 1
    elapsed_s = _await_step(last) - began
    entries = sorted(_entries(), key=lambda entry: entry[1:])
    check(len({pid for _, pid, _ in entries}), 2 * (1 + KILLS))
    pairs = itertools.pairwise(entries)
    times_s = [later[2] - earlier[2] for earlier, later in pairs if earlier[1] == later[1]]
    limit_s = DISTURBED_FACTOR * statistics.median(times_s)
    step_s = statistics.mean(each for each in times_s if each < limit_s)
    return [1 - (last - WARM_STEPS) * step_s / elapsed_s]
