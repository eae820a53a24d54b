"""The Python state that a recorded step depends on. While it is the same, a replay is right."""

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
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_pre_hook,
)

from monarch.tensor_engine._controller.engine import turns
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._replay.call_tracer import Trace
from monarch.tensor_engine._replay.guard_collector import (
    BYTES_MAX,
    OBJECTS_MAX,
    GuardCollector,
    PlainValues,
)

_VALUES = bool, int, float, complex, str, bytes, tuple, torch.dtype, torch.device, PlainValues
_GLOBAL_HOOKS = [
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_backward_pre_hooks,
    nn.modules.module._global_backward_hooks,
    _global_optimizer_pre_hooks,
    _global_optimizer_post_hooks,
]


def signature(leaf: Any) -> object:
    """Of an argument."""
    if isinstance(leaf, Tensor):
        if leaf.requires_grad:
            raise ValueError(
                "a replayed step takes no argument that requires a gradient: detach it"
            )
        return leaf._ref.layout[:6], leaf.mesh, leaf.stream
    if isinstance(leaf, torch.Tensor):
        raise TypeError(
            "LOCAL_TENSOR: a replayed step takes distributed tensors: see monarch.replicate"
        )
    return type(leaf), leaf if leaf.__hash__ else id(leaf)


def are_alike(ones: Sequence[Any], others: Sequence[Any]) -> bool:
    if len(ones) != len(others):
        return False
    distinct = itertools.compress(
        zip(ones, others, strict=True), map(operator.is_not, ones, others)
    )
    return all(type(a) is type(b) and type(a) in _VALUES and _equal(a, b) for a, b in distinct)


def _equal(a: Any, b: Any) -> bool:
    return are_alike(a, b) if type(a) is tuple else bool(a == b)


def generator_states() -> list[object]:
    numpy = sys.modules.get("numpy.random")
    with torch._C._DisableTorchDispatch():
        return [
            random.getstate(),
            torch.default_generator.get_state().tolist(),
            numpy and repr(numpy.get_state()),
        ]


class ReplayGuards:
    """The variables that the function names, the modules and optimizers that it calls, and the
    tensors that it captures."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.trace = Trace()
        self._reach = GuardCollector(self.trace)
        self._objects: dict[int, nn.Module | Optimizer] = {}
        self.has_offsets = False  # it matters where the arguments lie in their storages
        self.tensors: list[weakref.ref[Any]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def note(caller: Any, *arguments: object) -> None:
            if turns.is_held_here():
                self._objects[id(caller)] = caller

        with contextlib.ExitStack() as stack:
            stack.callback(nn.modules.module.register_module_forward_pre_hook(note).remove)
            stack.callback(register_optimizer_step_pre_hook(note).remove)
            for kind in _subclasses(LRScheduler):
                if "step" in vars(kind):
                    stack.callback(setattr, kind, "step", vars(kind)["step"])
                    kind.step = functools.partialmethod(_step_unless_recorded, vars(kind)["step"])
            with self.trace.watching():
                yield

    def obstacle(self) -> str:
        """Why its state cannot be listed, if so."""
        limits = f"{OBJECTS_MAX:,} objects or {BYTES_MAX >> 20} MiB of data"
        return f"it can reach over {limits}, which could change" * self._reach.is_too_large

    def state(self, arguments: list[Any]) -> list[Any]:
        return [*self._variables(arguments), *self._gradients()]

    def is_unchanged(self, state: list[Any], arguments: list[Any]) -> bool:
        """By the step itself, which a replay would not do. But it does replace gradients."""
        return are_alike(now := self._variables(arguments), state[: len(now)])

    def _variables(self, arguments: list[Any]) -> list[Any]:
        roots = self._function, *(each for each in arguments if not isinstance(each, Tensor))
        captured = (weak() for weak in self.tensors)
        found = self._reach.state([*roots, *captured, *self._objects.values(), *_GLOBAL_HOOKS])
        if self.has_offsets:
            found += (each._ref.layout[6:] for each in arguments if isinstance(each, Tensor))
        return found

    def _gradients(self) -> list[Any]:
        tensors = [each for weak in self.tensors if isinstance(each := weak(), Tensor)]
        captured = {each._ref.id for each in tensors}
        gradients = (each.grad for each in tensors if each.requires_grad and each.is_leaf)
        return [g if g is None else g._ref.id in captured and g._ref.id for g in gradients]  # type: ignore[attr-defined]


def _subclasses(kind: Any) -> list[Any]:
    return [kind, *(each for child in kind.__subclasses__() for each in _subclasses(child))]


def _step_unless_recorded(scheduler: Any, step: Any, /, *args: Any, **kwargs: Any) -> Any:
    if turns.is_held_here():
        raise NotImplementedError("a replay would not advance a scheduler: call its step() outside")
    return step(scheduler, *args, **kwargs)
