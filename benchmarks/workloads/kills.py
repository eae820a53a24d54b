"""How soon a caller learns that its callee was killed, and how soon it has a new one."""

import os
import signal
import time
from collections.abc import Callable

from sampling import Samples, repeat

SETTLE_S = 0.1  # lets the callee begin its call, and lets every process fall asleep
RETRY_GAP_S = 0.01  # for a system that refuses calls during a restart


def time_to_error(pid: int, wait: Callable[[], object], expected: type[Exception]) -> float:
    """`wait` is for a call that the process `pid` never answers."""
    time.sleep(SETTLE_S)
    start = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    try:
        wait()
    except expected:
        return time.perf_counter() - start
    raise AssertionError("a killed callee answered")


def time_replacements(ask_pid: Callable[[], int], expected: type[Exception]) -> Samples:
    def once() -> float:
        old = ask_pid()
        time.sleep(SETTLE_S)
        start = time.perf_counter()
        os.kill(old, signal.SIGKILL)
        gap_s = 0.0
        while True:
            try:
                if ask_pid() != old:
                    return time.perf_counter() - start
            except expected:
                time.sleep(gap_s)
                gap_s = RETRY_GAP_S

    return repeat(once)
