"""This module has an optimizer in the controller, with groups and their settings but no state.

Schedulers and callbacks change those settings. The procs' optimizers, which the same code has made,
take them before each update.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn
from torch.optim import Optimizer

from monarch._base.errors import UsageError
from monarch._torch.optimizers import STEPPED_FLAG
from monarch._training.equality import are_equal
from monarch._training.tensor_tree import dumps, loads
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._transformers.remote_tensors import RemoteTensor

#: Makes a rank's optimizer from its parameters, by name.
Maker = Callable[[Mapping[str, nn.Parameter]], Optimizer]
Groups = list[dict[str, Any]]

_MEMBERS = "params", "param_names"


class RemoteOptimizer:
    """A `RemoteOptimizer` tracks the settings of `optimizer`, and replaces its `step`."""

    def __init__(self, optimizer: Any, step: Callable[[], None]) -> None:
        if hasattr(optimizer, "eval"):
            raise UsageError(
                f"{type(optimizer).__name__} cannot be used: it has other weights for evaluation"
            )
        self.optimizer = optimizer
        optimizer.step = lambda closure=None: step()
        optimizer.state = _AbsentState()
        self._members = self._present_members()
        self._attributes = self._present_attributes()
        self._sent = copy.deepcopy(_settings(optimizer.param_groups))

    def forget(self) -> None:
        """Has all settings sent again, because those of the procs have changed."""
        self._sent = [{} for _ in self._members]

    def edits(self) -> Groups:
        """Returns the settings that have changed since the procs last reported theirs."""
        if self._present_members() != self._members:
            raise UsageError(
                "the optimizer's groups cannot get other parameters in training. Put all of them "
                "in at the start, and freeze some in on_train_begin"
            )
        attributes = self._present_attributes()
        for name in {*attributes, *self._attributes}:
            if not are_equal(attributes.get(name), self._attributes.get(name)):
                raise UsageError(
                    f"the optimizer's {name} has changed, but only its param_groups' settings "
                    "reach the procs. Set it in create_optimizer"
                )
        return [
            {k: v for k, v in group.items() if not (k in sent and are_equal(v, sent[k]))}
            for group, sent in zip(_settings(self.optimizer.param_groups), self._sent, strict=True)
        ]

    def adopt(self, groups: Groups) -> None:
        """Takes the settings of the procs' optimizer, which may change them in its step."""
        for own, group in zip(self.optimizer.param_groups, _settings(groups), strict=False):
            own.update(group)
        self._sent = copy.deepcopy(_settings(self.optimizer.param_groups))

    def state_dict(self) -> dict[str, Any]:
        with mock.patch.object(self.optimizer, "state", {}):
            return Optimizer.state_dict(self.optimizer)

    def _present_members(self) -> list[list[int]]:
        return [[*map(id, group["params"])] for group in self.optimizer.param_groups]

    def _present_attributes(self) -> dict[str, Any]:
        """Copies the attributes, and the first level of containers such as those of its hooks."""
        return {
            name: copy.copy(value) if isinstance(value, dict | list | set) else value
            for name, value in vars(self.optimizer).items()
            if name not in ("param_groups", "defaults", "step", STEPPED_FLAG)
        }


class _AbsentState:
    """An `_AbsentState` replaces the optimizer's `state`, and refuses every use."""

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise UsageError(
            "the optimizer's state is on the procs: use it in the optimizer's own step, or write "
            "it with trainer.parallel.save"
        )

    __getitem__ = __setitem__ = __delitem__ = __contains__ = __iter__ = __len__ = _refuse
    clear = get = items = keys = pop = setdefault = update = values = _refuse


def _settings(groups: Groups) -> Groups:
    """Returns the settings, but none that was computed here from parameters without values."""
    return [
        {k: v for k, v in group.items() if k not in _MEMBERS and not getattr(v, "is_meta", False)}
        for group in groups
    ]


def settings_on(engine: TrainingEngine) -> Groups:
    assert engine.optimizers
    return _settings(engine.optimizers._all_groups())


def edit_on(engine: TrainingEngine, edits: Groups) -> None:
    assert engine.optimizers
    for group, edit in zip(engine.optimizers._all_groups(), edits, strict=False):
        group.update(edit)


def record_construction(kind: Any, create: Callable[[], Any]) -> Maker:
    """Calls `create`, which makes one optimizer of that class, and returns a `Maker` for more.

    The maker gives the class the same arguments. Unlike that of `record_method`, it spares the
    procs the import of the Trainer.
    """
    initialise = kind.__init__
    calls = []

    @functools.wraps(initialise)
    def recording(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        calls.append(_pickled((args, kwargs), None))
        initialise(optimizer, *args, **kwargs)

    with mock.patch.object(kind, "__init__", recording):
        create()
    return functools.partial(_call_class, _pickled(kind, None), calls[0])


def record_method(trainer: Any, create: Callable[[], Any]) -> Maker:
    """Calls `create`, a method of the trainer, and returns a `Maker` that calls it too.

    The maker does so on a copy of the trainer that has only the attributes that `create` has used.
    """
    attributes = vars(trainer) | {"create_optimizer": create}
    used = set()
    kind = type(trainer)

    def recording(each: Any, name: str) -> Any:
        used.add(name)
        return object.__getattribute__(each, name)

    with mock.patch.object(kind, "__getattribute__", recording):
        create()
    needed = {name: attributes[name] for name in used & attributes.keys() | {"create_optimizer"}}
    return functools.partial(_call_trainer, _pickled(kind, None), _pickled(needed, trainer))


def _pickled(value: Any, trainer: Any) -> bytes:
    """Pickles a value with references in the place of the model's tensors and of `trainer`."""

    def reference_to(each: Any) -> Any:
        if isinstance(each, RemoteTensor):
            return each._remote[1], tuple(each.shape), each.dtype
        if trainer is not None and each is trainer:
            return ()
        return None

    try:
        return dumps(value, reference_to)
    except (TypeError, AttributeError, RuntimeError) as error:
        raise UsageError(
            f"the procs make the optimizer too, so all that it is made from must pickle: {error}"
        ) from error


def _unpickled(pickled: bytes, parameters: Mapping[str, nn.Parameter], trainer: Any = None) -> Any:
    def look_up(key: Any) -> Any:
        if not key:
            return trainer
        name, shape, dtype = key
        if name in parameters:
            return parameters[name]
        return torch.empty(shape, dtype=dtype, device="meta")  # a buffer

    return loads(pickled, look_up)


def _call_class(kind: bytes, arguments: bytes, parameters: Mapping[str, nn.Parameter]) -> Any:
    args, kwargs = _unpickled(arguments, parameters)
    return _unpickled(kind, parameters)(*args, **kwargs)


def _call_trainer(kind: bytes, attributes: bytes, parameters: Mapping[str, nn.Parameter]) -> Any:
    trainer = object.__new__(_unpickled(kind, parameters))
    vars(trainer).update(_unpickled(attributes, parameters, trainer))
    trainer.create_optimizer()
    return trainer.optimizer


class _Idle(Optimizer):
    """This optimizer's parameters get gradients, which count in the norm, and no updates."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


def for_procs(make: Maker, idle: list[str]) -> Callable[[Any], list[Optimizer]]:
    """Returns the `optimizer` for `parallelize`. `idle` names what is trainable but in no group."""
    return functools.partial(_make_all, make, idle)


def _make_all(make: Maker, idle: list[str], parameters: Any) -> list[Optimizer]:
    named = dict(parameters.items())
    optimizers = [make(named)]
    if idle:
        optimizers.append(_Idle([named[name] for name in idle], {}))
    return optimizers
