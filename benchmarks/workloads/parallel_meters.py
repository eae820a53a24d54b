"""This module measures what a proc holds, what it sends, and for how long it communicates."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from monarch._native import Verb
from monarch.actor import Actor, endpoint
from monarch.distributed._cpu import CpuGroup

from sampling import check

# DDP's hook calls the first of these, and FSDP2 the others since torch 2.13.
_GLOO_CALLS = "all_reduce", "all_gather_single", "reduce_scatter_single"


class Reading(NamedTuple):
    """This is what a meter has seen of one step's communication."""

    sent_bytes: float  # on our backend
    communicating_s: float
    gathered_bytes: float  # the part of the first that is in all-gathers


@functools.cache
def compile_counter() -> Path:
    library = Path(tempfile.mkdtemp()) / "tensor_bytes.so"
    source, home = Path(__file__).with_name("tensor_bytes.cpp"), Path(torch.__file__).parent
    options = "-std=c++20", "-O2", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"
    subprocess.run(["g++", *options, source, "-lc10", "-o", library], check=True)
    return library


def bytes_sent(verb: Verb, inputs: Any, outputs: Any, ranks: int) -> float:
    """Returns the bytes that one rank would send for this collective in a ring."""
    given, taken = (sum(each.nbytes for each in tensors) for tensors in (inputs, outputs))
    others = (ranks - 1) / ranks
    return {
        Verb.ALL_REDUCE: 2 * others * taken,
        Verb.ALL_GATHER: others * taken,
        Verb.REDUCE_SCATTER: others * given,
        Verb.ALL_TO_ALL: others * given,
        Verb.BROADCAST: others * taken,
        Verb.SEND: given,
        Verb.RECEIVE: 0,
        Verb.BARRIER: 0,
    }[verb]


class Meter(Actor):
    """A meter must be its proc's first actor, since it cannot count tensors that exist already."""

    def __init__(self, counter: Path) -> None:
        self._take_peak = ctypes.CDLL(str(counter)).take_peak_bytes
        self._take_peak.restype = ctypes.c_size_t
        self._patches = contextlib.ExitStack()
        self._check_counter()

    @endpoint
    def take_peak_bytes(self) -> int:
        """Returns the most bytes that were in tensors at once since the last call."""
        return self._take_peak()

    @endpoint
    def watch(self, backend: str) -> None:
        """Until `read`, every collective runs to its end in the call that starts it."""
        self._sent_bytes = self._communicating_s = self._gathered_bytes = 0.0
        if backend == "gloo":
            patches = [(dist, name, getattr(dist, name)) for name in _GLOO_CALLS]
        else:
            patches = [
                (CpuGroup, "run", self._counted(CpuGroup.run)),
                (CpuGroup, "start", self._counted(_ending_at_once(CpuGroup.start))),
                (CpuGroup, "wait", CpuGroup.wait),
            ]
        for owner, name, call in patches:
            self._patches.enter_context(mock.patch.object(owner, name, self._timed(call)))

    @endpoint
    def read(self) -> Reading:
        self._patches.close()
        check(self._communicating_s > 0, True)
        return Reading(self._sent_bytes, self._communicating_s, self._gathered_bytes)

    def _counted(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def counted(
            group: CpuGroup, verb: Verb, inputs: Any, outputs: Any, *rest: Any, **more: Any
        ):
            sent = bytes_sent(verb, inputs, outputs, len(group.routes))
            self._sent_bytes += sent
            self._gathered_bytes += sent if verb is Verb.ALL_GATHER else 0
            return call(group, verb, inputs, outputs, *rest, **more)

        return counted

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = call(*args, **kwargs)
            self._communicating_s += time.perf_counter() - start
            return result

        return timed

    def _check_counter(self) -> None:
        """Tries an older tensor, a temporary one, and freeing on another thread."""
        held = [torch.empty(1000, dtype=torch.uint8)]
        self._take_peak()
        torch.empty(500, dtype=torch.uint8)
        freeing = threading.Thread(target=held.clear)
        freeing.start()
        freeing.join()
        check([self._take_peak(), self._take_peak()], [1500, 0])


def _ending_at_once(start: Callable[..., Any]) -> Callable[..., Any]:
    def run(group: CpuGroup, verb: Verb, *args: Any, **kwargs: Any) -> Any:
        task = start(group, verb, *args, **kwargs)
        if verb not in (Verb.SEND, Verb.RECEIVE):  # two ranks may both send before they receive
            group.native.wait(task.operation, None)
        return task

    return run
