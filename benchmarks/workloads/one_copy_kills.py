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
KILL_GAP_S, WARM_STEPS = 60, 12
#: Where the kills fall between one snapshot or checkpoint and the next.
PHASES = 1 / 8, 7 / 8, 3 / 8, 5 / 8
STEPS_MAX = 10**6  # never reached
#: A step that takes more than so many times the median has had a pause or a restart in it.
DISTURBED_FACTOR = 1.25


def open_log() -> None:
    _log("steps").touch()
    _log("saves").touch()


def log_step(step: int) -> None:
    """Every rank calls it after the optimizer's step. It does nothing before `open_log`."""
    _append("steps", step)


def log_save(step: int) -> None:
    """Every rank calls it as it begins a snapshot or a checkpoint."""
    _append("saves", step)


def _append(name: str, step: int) -> None:
    if _log(name).exists():
        with _log(name).open("a") as file:
            file.write(f"{step} {os.getpid()} {time.monotonic()}\n")


def _log(name: str) -> Path:
    return Path(os.environ["TMPDIR"], name)


def _entries(name: str = "steps") -> list[tuple[int, int, float]]:
    lines = _log(name).read_text().split("\n")[:-1]
    return [(int(step), int(pid), float(at)) for step, pid, at in map(str.split, lines)]


def _await_step(step: int) -> float:
    """Returns when it was first made."""
    while not (instants := [at for number, _, at in _entries() if number == step]):
        time.sleep(0.2)
    return instants[0]


def _await_save() -> tuple[float, float]:
    """Returns when the next one began, and the usual time from one to the next."""
    now = time.monotonic()
    while True:
        instants = sorted({step: at for step, _, at in reversed(_entries("saves"))}.values())
        if len(instants) > 1 and instants[-1] > now:
            gaps_s = (later - earlier for earlier, later in itertools.pairwise(instants))
            return instants[-1], statistics.median(gaps_s)
        time.sleep(0.1)


def _sleep_until(instant: float) -> None:
    time.sleep(max(instant - time.monotonic(), 0))


def share_lost() -> Samples:
    """Watches a job that is training, and kills the rank that has logged last."""
    began = _await_step(WARM_STEPS)
    for number, phase in enumerate(PHASES):
        _sleep_until(began + (number + 0.25) * KILL_GAP_S)
        saved_at, gap_s = _await_save()
        _sleep_until(saved_at + phase * gap_s)
        os.kill(_entries()[-1][1], signal.SIGKILL)
    _sleep_until(began + len(PHASES) * KILL_GAP_S)
    last = max(step for step, _, _ in _entries()) + 1
    elapsed_s = _await_step(last) - began
    entries = sorted(_entries(), key=lambda entry: entry[1:])
    check(len({pid for _, pid, _ in entries}), 2 * (1 + len(PHASES)))
    pairs = itertools.pairwise(entries)
    times_s = [later[2] - earlier[2] for earlier, later in pairs if earlier[1] == later[1]]
    limit_s = DISTURBED_FACTOR * statistics.median(times_s)
    step_s = statistics.mean(each for each in times_s if each < limit_s)
    return [1 - (last - WARM_STEPS) * step_s / elapsed_s]
