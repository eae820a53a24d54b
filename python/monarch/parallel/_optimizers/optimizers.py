"""`Optimizers` runs the user's optimizers and schedulers on the shards that one rank has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from monarch._base.errors import UsageError
from monarch._training.optimizer_shards import OptimizerShards
from monarch._training.optimizer_state import parameters_of, with_wrapped
from monarch.parallel._optimizers.closures import variables_of


class WeightSpec(Protocol):
    """A `WeightSpec` is what an optimizer may see of a whole weight, apart from its values."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def requires_grad(self) -> bool: ...

    @property
    def attributes(self) -> Mapping[str, Any]: ...


class Parameters(list[nn.Parameter]):
    """`Parameters` is the list that the `optimizer` function is given. `items()` has the names."""

    def __init__(self, named: Mapping[str, nn.Parameter]) -> None:
        super().__init__(named.values())
        self._named = named

    def items(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self._named.items())


def _call_factory(make: Callable[..., Any], named: Mapping[str, nn.Parameter]) -> list[Optimizer]:
    made = make(Parameters(named))
    optimizers = list(made) if isinstance(made, list | tuple) else [made]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise UsageError(
            f"optimizer must return one of torch's Optimizers or several, not {made!r}"
        )
    given = set(named.values())
    for optimizer in optimizers:
        if any(p not in given for group in optimizer.param_groups for p in group["params"]):
            raise UsageError("optimizer must use the parameters that it is given, and no others")
    return optimizers


def _regroup(optimizer: Optimizer, pattern: Optimizer, own: Mapping[Any, Tensor | None]) -> None:
    """Gives an optimizer the groups of `pattern`, with this rank's parameters in them.

    Where a wrapper shares a group with an optimizer inside it, it still does afterwards.
    """
    made: dict[int, dict[str, Any]] = {}
    for member, its_pattern in zip(with_wrapped(optimizer), with_wrapped(pattern), strict=False):
        if not all(each in own for each in parameters_of(its_pattern)):
            continue  # it has copies of the weights
        for group in its_pattern.param_groups:
            settings = {key: value for key, value in group.items() if key != "param_names"}
            held = [own[each] for each in group["params"] if own[each] is not None]
            made.setdefault(id(group), settings | {"params": held})
        member.param_groups[:] = [made[id(group)] for group in its_pattern.param_groups]


def _zeros_for(weight: WeightSpec, shape: Sequence[int], device: torch.device) -> nn.Parameter:
    return _parameter_for(weight, torch.zeros(shape, dtype=weight.dtype, device=device))


def _parameter_for(weight: WeightSpec, values: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(values, weight.requires_grad)
    vars(parameter).update(weight.attributes)
    return parameter


class Optimizers:
    """`Optimizers` are the user's optimizers and schedulers, made for one rank's shards.

    They have the same groups on every rank, but each group lists only the weights held here.
    """

    def __init__(
        self,
        make: Callable[..., Any],
        schedule: Callable[..., Any] | None,
        weights: Mapping[str, WeightSpec],
        shards: Mapping[str, Tensor],
        device: torch.device,
    ) -> None:
        # The groups may depend on shapes, so they come from a call with the whole ones.
        meta = torch.device("meta")
        wholes = {name: _zeros_for(weight, weight.shape, meta) for name, weight in weights.items()}
        patterns = _call_factory(make, wholes)
        names = {whole: name for name, whole in wholes.items()}
        own = {
            name: _parameter_for(weights[name], shard.detach())
            for name, shard in shards.items()
            if shard.numel()
        }
        # The user's function sees every name. A weight that is not held here has one element.
        absent = {
            name: _zeros_for(weight, [1] * len(weight.shape), device)
            for name, weight in weights.items()
            if name not in own
        }
        given = {name: own[name] if name in own else absent[name] for name in weights}
        self._optimizers = _call_factory(make, given)
        #: The names of the whole model's parameters, by optimizer and by group.
        self.groups: list[list[list[str]]] = []
        for optimizer, pattern in zip(self._optimizers, patterns, strict=True):
            self.groups.append([[names[p] for p in g["params"]] for g in pattern.param_groups])
            _regroup(optimizer, pattern, {whole: own.get(name) for whole, name in names.items()})
            for member in with_wrapped(optimizer):
                for parameter in absent.values():
                    getattr(member, "state", {}).pop(parameter, None)
        self._owners = {
            name: optimizer
            for optimizer, groups in zip(self._optimizers, self.groups, strict=True)
            for members in groups
            for name in members
        }
        self.parameters = {name: each for name, each in own.items() if name in self._owners}
        self._shards = shards
        self._device = device
        self._schedulers = [schedule(each) for each in self._optimizers] if schedule else []
        if not all(hasattr(each, "state_dict") for each in self._schedulers):
            raise UsageError(f"scheduler must return one of torch's, not {self._schedulers[0]!r}")
        if any(isinstance(s, torch.optim.lr_scheduler.ReduceLROnPlateau) for s in self._schedulers):
            raise UsageError(
                "a scheduler is stepped with no metric: for a plateau, call set_lr instead"
            )
        self.variables = variables_of(self._optimizers, self._schedulers)

    @property
    def trained(self) -> set[str]:
        return set(self._owners)

    def step(self, gradients: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = gradients.get(name)
        for optimizer in self._optimizers:
            optimizer.step()
        for name, parameter in self.parameters.items():
            parameter.grad = None
            shard = self._shards[name].detach()
            if parameter.data_ptr() != shard.data_ptr():  # the optimizer has replaced its data
                parameter.data = shard.copy_(parameter.data)

    def schedule(self, has_stepped: bool) -> None:
        if has_stepped:
            for scheduler in self._schedulers:
                scheduler.step()

    def learning_rates(self) -> list[float]:
        return [float(group.get("lr", 0)) for group in self._all_groups()]

    def set_learning_rates(self, rates: list[float]) -> None:
        groups = self._all_groups()
        if len(rates) not in (1, len(groups)):
            raise UsageError(
                f"the optimizer has {len(groups)} groups, but {len(rates)} rates are given"
            )
        if len(rates) == 1:
            rates = rates * len(groups)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def live_state_of(self, name: str) -> dict[str, Any]:
        """Returns the optimizer's own dict for a parameter, so that a change to it counts."""
        return self._owners[name].state[self.parameters[name]]  # type: ignore[no-any-return]

    def all(self) -> list[Optimizer]:
        """Lists the optimizers, and those that they wrap."""
        return [member for each in self._optimizers for member in with_wrapped(each)]

    def move_to(self, shards: Mapping[str, Tensor]) -> None:
        """Points the parameters at the shards of a new model under the same plan."""
        self._shards = shards
        for name, parameter in self.parameters.items():
            parameter.data = shards[name].detach()
            parameter.grad = None

    def state(self, with_attributes: bool) -> OptimizerShards:
        return OptimizerShards.of(self._optimizers, self.parameters, with_attributes)

    def load(self, state: OptimizerShards) -> None:
        state.load_into(self._optimizers, self.parameters, self._device)

    def settings(self) -> dict[str, Any]:
        """Returns all but the parameters' state, for a checkpoint. Every rank's is the same."""
        return {
            "kinds": [type(each).__name__ for each in (*self._optimizers, *self._schedulers)],
            "members": self.groups,
            "groups": [{k: v for k, v in g.items() if k != "params"} for g in self._all_groups()],
            "schedulers": [each.state_dict() for each in self._schedulers],
        }

    def load_settings(self, settings: Mapping[str, Any]) -> None:
        for scheduler, state in zip(self._schedulers, settings["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        for group, values in zip(self._all_groups(), settings["groups"], strict=True):
            group.update(values)

    def _all_groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.param_groups]
