"""Load from other processes, and what an idle process costs."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sampling import Samples

SETTLE_S = 1.0
IDLE_WINDOW_S = 3.0


@contextmanager
def busy_cores() -> Iterator[None]:
    """Pins a spinning process to every core, so that the scheduler cannot leave one free."""
    with ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(spinner.kill)
            os.sched_setaffinity(spinner.pid, {core})
        yield


def cpu_time_s(pid: int) -> float:
    """What all the threads of `pid` have used."""
    return time.clock_gettime((~pid << 3) | 2)  # clock_getcpuclockid(); /proc counts 10 ms ticks


def cpu_share(pid: int) -> Samples:
    """The fraction of one core that all the threads of `pid` use."""
    time.sleep(SETTLE_S)
    used, start = cpu_time_s(pid), time.monotonic()
    time.sleep(IDLE_WINDOW_S)
    return [(cpu_time_s(pid) - used) / (time.monotonic() - start)]


def resident_bytes(pid: int) -> Samples:
    """The resident set size (RSS) of `pid`, in which shared pages count in full."""
    time.sleep(SETTLE_S)
    with open(f"/proc/{pid}/smaps_rollup") as file:
        return [int(line.split()[1]) * 1024 for line in file if line.startswith("Rss:")]
