"""This module times a rank's own work, without its waits for other ranks."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch


class BusyTimer:
    """This timer adds up the time in `running` contexts, less that in `paused` ones within them."""

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        #: Times, or CUDA events, at which it has started and stopped, in turn.
        self._marks: list[Any] = []
        self._is_on = False

    @contextlib.contextmanager
    def timing(self, is_on: bool) -> Iterator[None]:
        """Starts a new measurement, if it `is_on`. Outside of one the timer does nothing."""
        if is_on:
            self._marks = []
        self._is_on = is_on
        try:
            yield
        finally:
            self._is_on = False

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self._switched(True)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self._switched(False)

    def seconds(self) -> float:
        spans = zip(self._marks[::2], self._marks[1::2], strict=True)
        if not self._is_gpu:
            return float(sum(stop - start for start, stop in spans))
        torch.cuda.synchronize()
        return float(sum(start.elapsed_time(stop) for start, stop in spans)) / 1e3

    @contextlib.contextmanager
    def _switched(self, running: bool) -> Iterator[None]:
        was_running = len(self._marks) % 2 == 1
        changes = self._is_on and running != was_running
        if changes:
            self._mark()
        try:
            yield
        finally:
            if changes:
                self._mark()

    def _mark(self) -> None:
        if self._is_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())
