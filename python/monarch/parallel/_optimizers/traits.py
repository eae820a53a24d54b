"""`probe_optimizer` finds out if an optimizer updates shards as it would update whole weights."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._torch.dispatch import TorchDispatchMode
from monarch._training.optimizer_shards import OptimizerShards
from monarch.parallel._optimizers.optimizers import Optimizers, WeightSpec

_PROBED_ELEMENTS_MAX = 1 << 19  # for all shapes together
_EARLY_STEPS = 12
#: How many steps are taken around each late one.
_STEPS_AROUND = 3
#: Late steps, which are multiples of most periods that people choose.
_LATE_STEPS = 720_720, 9_600_000
#: How many of the step numbers in an optimizer's settings are visited.
_SETTINGS_MAX = 4

Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class OptimizerTraits:
    """`OptimizerTraits` are what the planner must know about an optimizer."""

    #: For each parameter that it trains, the size of its state divided by its own size.
    state_ratios: dict[str, float]
    #: The weights whose elements are updated from each other, and all others of their groups.
    coupled_within: set[str]
    #: The name of a weight whose update depends on other weights, or "".
    coupled_to_others: str


def probe_optimizer(
    make: Callable[..., Any],
    weights: Mapping[str, WeightSpec],
    sparse: Collection[str],
    device: torch.device,
) -> OptimizerTraits:
    """Takes two steps with all weights made small, and then many with one of each real shape."""
    small = {
        name: tuple(min(size, 4 if axis < 2 else 1) for axis, size in enumerate(whole.shape))
        for name, whole in weights.items()
    }
    probe = functools.partial(_Probe, make, weights, sparse, device)
    with warnings.catch_warnings(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")  # the real one will give them
        first = probe(small, takes_late_steps=False)
        traits = OptimizerTraits(
            first.state_ratios(), first.coupled_within(), first.coupled_to_others()
        )
        if not traits.state_ratios:
            raise UsageError("the optimizer has no parameter that requires a gradient")
        if traits.coupled_to_others:
            return traits
        real = _one_of_each_shape(first.whole, weights, traits.state_ratios)
        budget = _PROBED_ELEMENTS_MAX // len(real)
        reduced = {
            name: _reduced(shape, 16 if name in traits.coupled_within else budget)
            for name, shape in real.items()
        }
        second = probe(reduced, takes_late_steps=True)
        traits.coupled_to_others = second.coupled_to_others()
        traits.coupled_within |= second.coupled_within()
        too_large = [name for name in real if real[name] != reduced[name] and name not in sparse]
        for name in too_large:
            if name not in traits.coupled_within and _uses_other_operators(
                make, weights, name, reduced[name]
            ):
                traits.coupled_within.add(name)
    for members in (members for groups in first.whole.groups for members in groups):
        if traits.coupled_within.intersection(members):  # only one of each shape was probed
            traits.coupled_within.update(each for each in members if each in traits.state_ratios)
    return traits


class _Probe:
    """A `_Probe` compares updates from the same random gradients on whole weights and on parts.

    The parts are a corner of each weight, and every second weight.
    """

    def __init__(
        self,
        make: Callable[..., Any],
        weights: Mapping[str, WeightSpec],
        sparse: Collection[str],
        device: torch.device,
        shapes: Shapes,
        takes_late_steps: bool,
    ) -> None:
        self._make = make
        self._weights = weights
        self._sparse = sparse
        self._device = device
        self._takes_late_steps = takes_late_steps
        self._starts: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        generator = torch.Generator().manual_seed(0)
        for name, shape in shapes.items():
            values = torch.randn(3, *shape, generator=generator, device="cpu")
            if takes_late_steps:
                values[0] *= 0.01  # so that small updates show in half precision
            values = values.to(device, weights[name].dtype)
            self._starts[name] = values[0]
            self._gradients[name] = values[1:]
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

    def coupled_within(self) -> set[str]:
        return {*self._changed([*self._starts], lambda each: each[(slice(2),) * each.dim()])}

    def coupled_to_others(self) -> str:
        return next(self._changed([*self._starts][::2], torch.clone), "")

    def _changed(self, names: list[str], cut: Callable[[Tensor], Tensor]) -> Iterator[str]:
        """Yields the weights that end up different if only `names` are there, each `cut`.

        State whose shapes depend on the shards counts too, since no other plan could take it.
        """
        other = self._run(names, cut)
        states = _state_of(self.whole), _state_of(other)
        for name, parameter in other.parameters.items():
            whole, start = cut(self.whole.parameters[name]), cut(self._starts[name])
            rounding = 4 * torch.finfo(parameter.dtype).eps if parameter.is_floating_point() else 0
            if self._takes_late_steps:
                rounding *= float(whole.abs().max().nan_to_num(1, 1))
            is_close = torch.allclose(whole - start, parameter - start, 1e-3, rounding, True)
            if not is_close or any(
                states[0].unsharded_shapes(part) != states[1].unsharded_shapes(part)
                for part in (name, None)
            ):
                yield name

    def _run(self, names: Collection[str], cut: Callable[[Tensor], Tensor]) -> Optimizers:
        shards = {name: cut(self._starts[name]).clone() for name in names}
        optimizers = Optimizers(self._make, None, self._weights, shards, self._device)
        for group in (group for each in optimizers.all() for group in each.param_groups):
            if group.get("lr") == 0:  # it may be set later
                group["lr"] = 1e-3
        trained = [name for name in optimizers.parameters if self._weights[name].requires_grad]

        def take(steps: int) -> None:
            for step in range(steps):
                own = {name: cut(self._gradients[name][step % 2]).clone() for name in trained}
                optimizers.step(
                    {n: each.to_sparse(1) if n in self._sparse else each for n, each in own.items()}
                )

        take(2)
        if self._takes_late_steps:
            with contextlib.suppress(Exception):  # it may not be meant to get so far
                _take_late_steps(optimizers, take)
        return optimizers


def _state_of(optimizers: Optimizers) -> OptimizerShards:
    """An optimizer whose `state_dict` fails can still train. A save or a switch will raise."""
    with contextlib.suppress(Exception):
        return optimizers.state(with_attributes=True)
    return OptimizerShards((b"", []))


def _take_late_steps(optimizers: Optimizers, take: Callable[[int], None]) -> None:
    """Takes the early steps, and then skips to late ones by setting whatever has counted them.

    The late steps are those that the optimizer's settings name, and `_LATE_STEPS`.
    """
    before = {(id(holder), key): number for holder, key, number in _numbers(optimizers)}
    steps = _EARLY_STEPS - 2  # the probe has taken two
    take(steps)
    counters = []
    settings = set()
    for holder, key, number in _numbers(optimizers):
        if number - before.get((id(holder), key), number) == steps:
            counters.append((holder, key))
        elif number == before.get((id(holder), key)) and _EARLY_STEPS < number < _LATE_STEPS[0]:
            settings.add(int(number))
    if not counters:
        return
    now = _EARLY_STEPS
    for late in (*sorted(settings)[:_SETTINGS_MAX], *_LATE_STEPS):
        skipped = max(late - 1 - now, 0)
        for holder, key in counters:
            holder[key] += skipped
        take(_STEPS_AROUND)
        now += skipped + _STEPS_AROUND


def _numbers(optimizers: Optimizers) -> Iterator[tuple[dict[Any, Any], Any, float]]:
    """Yields each integer in their attributes, groups and state, with its dict and its key."""
    holders: dict[int, dict[Any, Any]] = {}
    for optimizer in optimizers.all():
        state = getattr(optimizer, "state", {})
        for holder in vars(optimizer), *optimizer.param_groups, state, *state.values():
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
    optimizers: Optimizers, weights: Mapping[str, WeightSpec], trained: Collection[str]
) -> Shapes:
    """Picks a weight of each shape and type in each group, and at least two to show dependence."""
    groups = (members for groups in optimizers.groups for members in groups)
    found = {
        (number, weights[name].shape, weights[name].dtype): name
        for number, members in enumerate(groups)
        for name in members
        if name in trained
    }
    return {name: tuple(weights[name].shape) for name in (*[*trained][:2], *found.values())}


def _reduced(shape: tuple[int, ...], elements: int) -> tuple[int, ...]:
    sizes = list(shape)
    while math.prod(sizes) > max(elements, 16):
        sizes[sizes.index(max(sizes))] = (max(sizes) + 1) // 2
    return tuple(sizes)


class _OperatorRecorder(TorchDispatchMode):
    """This mode notes which operators run under it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.add(func)
        return func(*args, **kwargs or {})


def _uses_other_operators(
    make: Callable[..., Any], weights: Mapping[str, WeightSpec], name: str, probed: tuple[int, ...]
) -> bool:
    """Tells whether a weight that is too large to probe is updated otherwise than its smaller copy.

    Steps on the meta device show that, as far as they get there.
    """

    def operators(shape: tuple[int, ...]) -> set[Any]:
        shard = torch.empty(shape, dtype=weights[name].dtype, device="meta")
        optimizers = Optimizers(make, None, weights, {name: shard}, shard.device)
        mode = _OperatorRecorder()
        with contextlib.suppress(Exception), mode:
            for _ in range(2):
                optimizers.step({name: torch.empty_like(shard)})
        return mode.seen

    return operators(weights[name].shape) != operators(probed)
