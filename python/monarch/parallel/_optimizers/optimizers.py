"""The user's optimizers and schedulers, over the shards that one rank has."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from monarch._base.errors import UsageError
from monarch.parallel._optimizers.state import OptimizerState, family, put_together, take_apart


class Parameters(list[nn.Parameter]):
    """What the `optimizer` function is given: a list, whose `items()` also has the names."""

    def __init__(self, named: Mapping[str, nn.Parameter]) -> None:
        super().__init__(named.values())
        self._named = named

    def items(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self._named.items())


def _make(make: Callable[..., Any], named: Mapping[str, nn.Parameter]) -> list[Optimizer]:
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


def _like(whole: Any, shape: Any, device: Any) -> nn.Parameter:
    return _parameter(whole, torch.zeros(shape, dtype=whole.dtype, device=device))


def _parameter(whole: Any, values: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(values, whole.requires_grad)
    vars(parameter).update(whole.attributes)
    return parameter


class Optimizers:
    """`wholes` have each parameter's shape, type, `requires_grad` and `attributes`."""

    def __init__(
        self,
        make: Callable[..., Any],
        schedule: Callable[..., Any] | None,
        wholes: Mapping[str, Any],
        shards: Mapping[str, Tensor],
        device: torch.device,
    ) -> None:
        # The groups may depend on shapes, so they come from a call with the whole ones.
        metas = {name: _like(whole, whole.shape, "meta") for name, whole in wholes.items()}
        patterns, names = _make(make, metas), {meta: name for name, meta in metas.items()}
        own = {
            name: _parameter(wholes[name], s.detach()) for name, s in shards.items() if s.numel()
        }
        absent = {
            n: _like(w, [1] * len(w.shape), device) for n, w in wholes.items() if n not in own
        }
        given = {name: own[name] if name in own else absent[name] for name in wholes}
        self._optimizers = _make(make, given)
        self.groups: list[list[list[str]]] = []
        for optimizer, pattern in zip(self._optimizers, patterns, strict=True):
            self.groups.append([[names[p] for p in g["params"]] for g in pattern.param_groups])
            optimizer.param_groups[:] = [
                {key: value for key, value in group.items() if key != "param_names"}
                | {"params": [own[name] for name in members if name in own]}
                for group, members in zip(pattern.param_groups, self.groups[-1], strict=True)
            ]
            for member in family(optimizer):
                for parameter in absent.values():
                    getattr(member, "state", {}).pop(parameter, None)
        self._owners = {
            name: optimizer
            for optimizer, groups in zip(self._optimizers, self.groups, strict=True)
            for members in groups
            for name in members
        }
        self.parameters = {name: each for name, each in own.items() if name in self._owners}
        self._shards, self._device = shards, device
        self._schedulers = [schedule(each) for each in self._optimizers] if schedule else []
        if not all(hasattr(each, "state_dict") for each in self._schedulers):
            raise UsageError(f"scheduler must return one of torch's, not {self._schedulers[0]!r}")
        if any(isinstance(s, torch.optim.lr_scheduler.ReduceLROnPlateau) for s in self._schedulers):
            raise UsageError(
                "a scheduler is stepped with no metric: for a plateau, call set_lr instead"
            )

    @property
    def trained(self) -> set[str]:
        return set(self._owners)

    def step(self, gradients: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = gradients.get(name)
        for each in self._optimizers:
            each.step()
        for name, parameter in self.parameters.items():
            parameter.grad = None
            if parameter.data_ptr() != (shard := self._shards[name].detach()).data_ptr():
                parameter.data = shard.copy_(parameter.data)  # the optimizer had replaced it

    def schedule(self, has_stepped: bool) -> None:
        for each in self._schedulers if has_stepped else ():
            each.step()

    def learning_rates(self) -> list[float]:
        return [float(group.get("lr", 0)) for group in self._all_groups()]

    def set_learning_rates(self, rates: list[float]) -> None:
        groups = self._all_groups()
        if len(rates) not in (1, len(groups)):
            raise UsageError(
                f"the optimizer has {len(groups)} groups, but {len(rates)} rates are given"
            )
        for group, rate in zip(groups, rates * len(groups), strict=False):
            group["lr"] = rate

    def state_of(self, name: str) -> dict[str, Any]:
        """It can be changed."""
        return self._owners[name].state[self.parameters[name]]  # type: ignore[no-any-return]

    def all(self) -> list[Optimizer]:
        """With those that they wrap."""
        return [member for each in self._optimizers for member in family(each)]

    def move_to(self, shards: Mapping[str, Tensor]) -> None:
        """To a new model's, under the same plan."""
        self._shards = shards
        for name, parameter in self.parameters.items():
            parameter.data, parameter.grad = shards[name].detach(), None

    def state(self, with_attributes: bool) -> OptimizerState:
        return take_apart(self._optimizers, self.parameters, with_attributes)

    def load(self, state: OptimizerState) -> None:
        put_together(self._optimizers, self.parameters, state, self._device)

    def settings(self) -> dict[str, Any]:
        """All but the state of parameters. It is the same on every rank."""
        return {
            "kinds": [type(each).__name__ for each in (*self._optimizers, *self._schedulers)],
            "members": self.groups,
            "groups": [{k: v for k, v in g.items() if k != "params"} for g in self._all_groups()],
            "schedulers": [each.state_dict() for each in self._schedulers],
        }

    def adopt(self, settings: Mapping[str, Any]) -> None:
        for scheduler, state in zip(self._schedulers, settings["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        for group, values in zip(self._all_groups(), settings["groups"], strict=True):
            group.update(values)

    def _all_groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.param_groups]
