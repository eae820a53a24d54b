"""Guards are the Python state that a recording depends on. While they hold, a replay is right."""

import contextlib
import functools
import itertools
import operator
import random
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from monarch._torch.dispatch import no_dispatch
from monarch._torch.modules import GLOBAL_MODULE_HOOKS
from monarch._torch.optimizers import GLOBAL_OPTIMIZER_HOOKS
from monarch.tensor_engine._controller.engine import issue_lock
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._replay.call_tracer import CallTracer
from monarch.tensor_engine._replay.guard_collector import (
    BYTES_MAX,
    OBJECTS_MAX,
    GuardCollector,
    PlainValues,
)

_VALUES = bool, int, float, complex, str, bytes, tuple, torch.dtype, torch.device, PlainValues
_GLOBAL_HOOKS = [*GLOBAL_MODULE_HOOKS, *GLOBAL_OPTIMIZER_HOOKS]


def signature(leaf: Any) -> object:
    """Returns what must be equal in two calls' arguments for one recording to serve both."""
    if isinstance(leaf, Tensor):
        if leaf.requires_grad:
            raise ValueError(
                "a replayed step takes no argument that requires a gradient: detach it"
            )
        return leaf._ref.layout.view_key(), leaf.mesh, leaf.stream
    if isinstance(leaf, torch.Tensor):
        raise TypeError(
            "LOCAL_TENSOR: a replayed step takes distributed tensors: see monarch.replicate"
        )
    return type(leaf), leaf if leaf.__hash__ else id(leaf)


def are_alike(ones: Sequence[Any], others: Sequence[Any]) -> bool:
    """Compares two lists of guards: plain values by equality, and all else by identity."""
    if len(ones) != len(others):
        return False
    distinct = itertools.compress(
        zip(ones, others, strict=True), map(operator.is_not, ones, others)
    )
    return all(type(a) is type(b) and type(a) in _VALUES and _equal(a, b) for a, b in distinct)


def _equal(a: Any, b: Any) -> bool:
    return are_alike(a, b) if type(a) is tuple else bool(a == b)


def generator_states() -> list[object]:
    """Returns the states of the controller's global random number generators."""
    numpy = sys.modules.get("numpy.random")
    with no_dispatch():
        return [
            random.getstate(),
            torch.default_generator.get_state().tolist(),
            numpy and repr(numpy.get_state()),
        ]


class ReplayGuards:
    """This finds and reads the guards of one recording.

    They are the variables that the function names, the modules and optimizers that it calls, and
    the tensors that it captures.
    """

    def __init__(self, function: Callable[..., Any], tracer: CallTracer) -> None:
        self._function = function
        self._tracer = tracer
        self._collector = GuardCollector(tracer)
        self._called: dict[int, nn.Module | Optimizer] = {}
        #: Whether it matters where the arguments lie in their storages.
        self.includes_offsets = False
        #: The tensors that the step uses, apart from its arguments.
        self.captured: list[weakref.ref[Any]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds the call that is recorded."""

        def note(called: nn.Module | Optimizer, *arguments: object) -> None:
            if issue_lock.is_held_here():
                self._called[id(called)] = called

        with contextlib.ExitStack() as stack:
            stack.callback(nn.modules.module.register_module_forward_pre_hook(note).remove)
            stack.callback(register_optimizer_step_pre_hook(note).remove)
            for kind in _subclasses(LRScheduler):
                if "step" in vars(kind):
                    stack.callback(setattr, kind, "step", vars(kind)["step"])
                    kind.step = functools.partialmethod(_step_unless_recorded, vars(kind)["step"])
            with self._tracer.tracing():
                yield

    def obstacle(self) -> str:
        """Says why the guards could not be read, or is empty."""
        if not self._collector.is_too_large:
            return ""
        limits = f"{OBJECTS_MAX:,} objects or {BYTES_MAX >> 20} MiB of data"
        return f"it can reach over {limits}, which could change"

    def read(self, arguments: list[Any]) -> list[Any]:
        """Returns the guards' present values, for `are_alike`."""
        return [*self._variables(arguments), *self._gradients()]

    def are_unchanged_since(self, before: list[Any], arguments: list[Any]) -> bool:
        """Tells whether the step has left its own guards alone, as a replay would.

        Gradients do not count, since a replay does replace those.
        """
        now = self._variables(arguments)
        return are_alike(now, before[: len(now)])

    def _variables(self, arguments: list[Any]) -> list[Any]:
        plain = (each for each in arguments if not isinstance(each, Tensor))
        captured = (weak() for weak in self.captured)
        roots = [self._function, *plain, *captured, *self._called.values(), *_GLOBAL_HOOKS]
        found = self._collector.collect(roots)
        if self.includes_offsets:
            tensors = (each for each in arguments if isinstance(each, Tensor))
            found += (tensor._ref.layout.storage_key() for tensor in tensors)
        return found

    def _gradients(self) -> list[int | None]:
        """Gives for each weight None without a gradient, or its id if the step uses it, else 0."""
        tensors = [tensor for weak in self.captured if isinstance(tensor := weak(), Tensor)]
        captured_ids = {tensor._ref.id for tensor in tensors}
        found: list[int | None] = []
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf:
                gradient: Any = tensor.grad
                if gradient is None:
                    found.append(None)
                else:
                    found.append(gradient._ref.id if gradient._ref.id in captured_ids else 0)
        return found


def _subclasses(kind: Any) -> list[Any]:
    return [kind, *(each for child in kind.__subclasses__() for each in _subclasses(child))]


def _step_unless_recorded(scheduler: Any, step: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of each scheduler's `step` while a step is recorded."""
    if issue_lock.is_held_here():
        raise NotImplementedError("a replay would not advance a scheduler: call its step() outside")
    return step(scheduler, *args, **kwargs)
