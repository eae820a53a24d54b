"""Finds out whether an optimizer gives the same updates on shards as on whole weights."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from monarch._base.errors import UsageError
from monarch.parallel._optimizers.optimizers import Optimizers
from monarch.parallel._optimizers.state import OptimizerState

_PROBED_ELEMENTS_MAX = 1 << 19  # for all shapes together
_EARLY_STEPS, _STEPS_AROUND = 12, 3
#: Late steps, which are multiples of most periods that people choose.
_LATE_STEPS = 720_720, 9_600_000
_SETTINGS_MAX = 4

Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class OptimizerTraits:
    #: For each parameter that it trains, the state's bytes for each of its own.
    state_ratios: dict[str, float]
    #: A weight whose update depends on its other elements, and one whose update on other weights.
    needs_whole: str
    needs_others: str


def probe_optimizer(
    make: Callable[..., Any],
    wholes: Mapping[str, Any],
    sparse: Collection[str],
    device: torch.device,
) -> OptimizerTraits:
    """Takes two steps with all weights made small, and then many with one of each real shape."""
    small = {
        name: tuple(min(size, 4 if axis < 2 else 1) for axis, size in enumerate(whole.shape))
        for name, whole in wholes.items()
    }
    probe = functools.partial(_Probe, make, wholes, sparse, device)
    with warnings.catch_warnings(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")  # the real one will give them
        first = probe(small, goes_far=False)
        traits = OptimizerTraits(first.state_ratios(), first.needs_whole(), first.needs_others())
        if not traits.state_ratios:
            raise UsageError("the optimizer has no parameter that requires a gradient")
        if traits.needs_others:
            return traits
        real = _one_of_each_shape(first.whole, wholes, traits.state_ratios)
        budget = 16 if traits.needs_whole else _PROBED_ELEMENTS_MAX // len(real)
        reduced = {name: _reduced(shape, budget) for name, shape in real.items()}
        second = probe(reduced, goes_far=True)
        traits.needs_others = second.needs_others()
        traits.needs_whole = traits.needs_whole or second.needs_whole()
        for name in (n for n in real if real[n] != reduced[n] and n not in sparse):
            if not traits.needs_whole and _other_operators(make, wholes, name, reduced[name]):
                traits.needs_whole = name
    return traits


class _Probe:
    """Steps with random gradients: on whole tensors, on their corners, and on half of them."""

    def __init__(
        self,
        make: Callable[..., Any],
        wholes: Mapping[str, Any],
        sparse: Collection[str],
        device: torch.device,
        shapes: Shapes,
        goes_far: bool,
    ) -> None:
        self._make, self._wholes, self._sparse, self._device = make, wholes, sparse, device
        self._goes_far, generator = goes_far, torch.Generator().manual_seed(0)
        self._starts, self._gradients = {}, {}
        for name, shape in shapes.items():
            values = torch.randn(3, *shape, generator=generator, device="cpu")
            values[0] *= 0.01 if goes_far else 1  # so that small updates show in half precision
            values = values.to(device, wholes[name].dtype)
            self._starts[name], self._gradients[name] = values[0], values[1:]
        try:
            self.whole = self._run(shapes, torch.clone)
        except (TypeError, RuntimeError) as error:
            hint = f". {min(sparse)} has sparse gradients" if sparse else ""
            raise UsageError(f"the optimizer cannot take a step: {error}{hint}") from error

    def state_ratios(self) -> dict[str, float]:
        found = _state_of(self.whole).tensors
        return {
            name: sum(t.element_size() for t in found.get(name, {}).values()) / each.element_size()
            for name, each in self.whole.parameters.items()
            if each.requires_grad
        }

    def needs_whole(self) -> str:
        return self._first_changed([*self._starts], lambda each: each[(slice(2),) * each.dim()])

    def needs_others(self) -> str:
        return self._first_changed([*self._starts][::2], torch.clone)

    def _first_changed(self, names: list[str], cut: Callable[[Tensor], Tensor]) -> str:
        """Also by state whose form depends on the shards, and which no other plan could take."""
        other = self._run(names, cut)
        states = _state_of(self.whole), _state_of(other)
        for name, parameter in other.parameters.items():
            whole, start = cut(self.whole.parameters[name]), cut(self._starts[name])
            rounding = 4 * torch.finfo(parameter.dtype).eps if parameter.is_floating_point() else 0
            rounding *= float(whole.abs().max().nan_to_num(1, 1)) if self._goes_far else 1
            is_close = torch.allclose(whole - start, parameter - start, 1e-3, rounding, True)
            if not is_close or any(
                states[0].unsplit_shapes(part) != states[1].unsplit_shapes(part)
                for part in (name, None)
            ):
                return name
        return ""

    def _run(self, names: Collection[str], cut: Callable[[Tensor], Tensor]) -> Optimizers:
        shards = {name: cut(self._starts[name]).clone() for name in names}
        optimizers = Optimizers(self._make, None, self._wholes, shards, self._device)
        for group in (group for each in optimizers.all() for group in each.param_groups):
            if group.get("lr") == 0:  # it may be set later
                group["lr"] = 1e-3
        trained = [name for name in optimizers.parameters if self._wholes[name].requires_grad]

        def take(steps: int) -> None:
            for step in range(steps):
                own = {name: cut(self._gradients[name][step % 2]).clone() for name in trained}
                optimizers.step(
                    {n: each.to_sparse(1) if n in self._sparse else each for n, each in own.items()}
                )

        take(2)
        if self._goes_far:
            with contextlib.suppress(Exception):  # it may not be meant to get so far
                _go_far(optimizers, take)
        return optimizers


def _state_of(optimizers: Optimizers) -> OptimizerState:
    """One whose `state_dict` fails can still train. A save or a switch will give that error."""
    with contextlib.suppress(Exception):
        return optimizers.state(with_attributes=True)
    return OptimizerState((b"", []))


def _go_far(optimizers: Optimizers, take: Callable[[int], None]) -> None:
    """Takes early steps, and then sets whatever has counted them to just before later ones: those
    that the optimizer's settings name, and very late ones."""
    before = {(id(holder), key): number for holder, key, number in _numbers(optimizers)}
    take(steps := _EARLY_STEPS - 2)
    counters, settings = [], set()
    for holder, key, number in _numbers(optimizers):
        if number - before.get((id(holder), key), number) == steps:
            counters.append((holder, key))
        elif number == before.get((id(holder), key)) and _EARLY_STEPS < number < _LATE_STEPS[0]:
            settings.add(int(number))
    now = _EARLY_STEPS
    for late in (*sorted(settings)[:_SETTINGS_MAX], *_LATE_STEPS) if counters else ():
        skipped = max(late - 1 - now, 0)
        for holder, key in counters:
            holder[key] += skipped
        take(_STEPS_AROUND)
        now += skipped + _STEPS_AROUND


def _numbers(optimizers: Optimizers) -> Iterator[tuple[dict[Any, Any], Any, float]]:
    """Each whole number in their attributes, groups and state, with its dict and its key."""
    holders: dict[int, dict[Any, Any]] = {}
    for each in optimizers.all():
        state = getattr(each, "state", {})
        for holder in vars(each), *each.param_groups, state, *state.values():
            if isinstance(holder, dict):
                holders[id(holder)] = holder
    for holder in holders.values():
        for key, value in holder.items():
            is_number = type(value) in (int, float) or (
                type(value) is Tensor and value.numel() == 1
            )
            if is_number and float(abs(value)).is_integer():
                yield holder, key, float(abs(value))


def _one_of_each_shape(
    optimizers: Optimizers, wholes: Mapping[str, Any], trained: Collection[str]
) -> Shapes:
    """In each group. There are two at least, to show whether one depends on another."""
    groups = (members for groups in optimizers.groups for members in groups)
    found = {
        (number, wholes[name].shape, wholes[name].dtype): name
        for number, members in enumerate(groups)
        for name in members
        if name in trained
    }
    return {name: tuple(wholes[name].shape) for name in (*[*trained][:2], *found.values())}


def _reduced(shape: tuple[int, ...], elements: int) -> tuple[int, ...]:
    sizes = list(shape)
    while math.prod(sizes) > max(elements, 16):
        sizes[sizes.index(max(sizes))] = (max(sizes) + 1) // 2
    return tuple(sizes)


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.add(func)
        return func(*args, **kwargs or {})


def _other_operators(
    make: Callable[..., Any], wholes: Mapping[str, Any], name: str, probed: tuple[int, ...]
) -> bool:
    """Whether a weight that is too large to probe is updated in another way than the one that
    was. A step on the meta device shows that, as far as it gets there."""

    def operators(shape: tuple[int, ...]) -> set[Any]:
        shard = torch.empty(shape, dtype=wholes[name].dtype, device="meta")
        optimizers = Optimizers(make, None, wholes, {name: shard}, shard.device)
        mode = _Operators()
        with contextlib.suppress(Exception), mode:
            for _ in range(2):
                optimizers.step({name: torch.empty_like(shard)})
        return mode.seen

    return operators(wholes[name].shape) != operators(probed)
