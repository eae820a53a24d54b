"""This module has a model in the controller that stands for the one on the procs.

Its attributes and its tensors' values can be read and changed as in one process: `send` gives the
changes to the procs, and `receive` takes theirs. A change to what the plan was made from, such as a
new module or hook, is refused.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from monarch._base.errors import UsageError
from monarch._torch.dynamo import compiled_module_type
from monarch.parallel._model.attributes import AttributeBaseline, AttributeChanges
from monarch.parallel._model.python_values import plain_values, variables_by_module
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._transformers.remote_tensors import OnRanks, RemoteTensors

RETIRED = (
    "train() has made a new model with model_init, and this one has no weights: use trainer.model"
)

_CPU = torch.device("cpu")
_WRAPPERS = nn.parallel.DistributedDataParallel, nn.DataParallel, compiled_module_type()
#: Where a module keeps its parameters, buffers, submodules and hooks.
_REGISTRIES = frozenset(key for key, each in vars(nn.Module()).items() if isinstance(each, dict))


class RemoteModel:
    """A `RemoteModel` tracks the edits to `model`, and exchanges them with the procs.

    The function in `pickled_build` has made `model`, with deferred weights.
    """

    def __init__(self, model: nn.Module, pickled_build: bytes, on_ranks: OnRanks) -> None:
        self.model = model
        self._pickled_build = pickled_build
        self._on_ranks = on_ranks
        self.tensors = RemoteTensors(model, self._on_ranks_unless_retired)
        self._parameters = dict(model.named_parameters())
        self._trainable = {name for name, each in self._parameters.items() if each.requires_grad}
        self._structure = _structure(model)
        self._baseline = AttributeBaseline(model)
        self._frozen: set[str] = set()
        self._is_retired = False
        #: What `send` has found changed: each name, and the object that was changed.
        self.history: dict[str, Any] = {}

    def builder(self) -> Callable[[], nn.Module]:
        """Returns a function that makes the model in training mode, with its present attributes.

        That is for the plan. The edits must still be sent, since deferred tensors take no changes.
        """
        self.edits()  # raises now, before anything has started
        return functools.partial(_build, self._pickled_build, self._changes())

    def edits(self) -> dict[str, Any]:
        """Returns what has changed since `send`: each name, and the object that was changed."""
        structure = _structure(self.model)
        if structure.keys() != self._structure.keys():
            added = [key[0] for key in structure if key not in self._structure]
            removed = [key[0] for key in self._structure if key not in structure]
            raise UsageError(
                f"{(added or removed)[0]} has changed, but the procs cannot take other modules, "
                "parameters, buffers, hooks, methods, classes or globals. Do that in model_init, "
                "and keep what changes in an attribute of the model"
            )
        found = dict.fromkeys(self.tensors.edited(), self.model)
        found |= {f"{name}.requires_grad": self.model for name in self.frozen() ^ self._frozen}
        return found | self._baseline.edited_objects()

    def frozen(self) -> set[str]:
        """Names the parameters that were built to be trained, and need no gradient now."""
        trained = {name for name, each in self._parameters.items() if each.requires_grad}
        if late := trained - self._trainable:
            raise UsageError(
                f"{min(late)} was frozen when training was planned, so it cannot be trained. Leave "
                "it trainable in model_init, and freeze it in a callback's on_train_begin"
            )
        return self._trainable - trained

    def keep_frozen(self) -> None:
        """Fixes that the parameters that are frozen now can never be trained."""
        self._trainable -= self.frozen()

    def send(self) -> None:
        edits = self.edits()
        if not edits:
            return
        self.history |= edits
        self._frozen = self.frozen()
        if changes := self._changes():
            self._on_ranks(functools.partial(_adopt, changes))
            self._baseline = AttributeBaseline(self.model)
        self.tensors.send()

    def receive(self, changes: list[AttributeChanges | None]) -> None:
        """Takes the changes that `changes_on` has given on each rank."""
        for each in filter(None, changes):
            # A change may be inside an object that the procs could not send.
            with contextlib.suppress(LookupError):
                self._baseline.adopt(each, _CPU)
        if any(changes):
            self._structure = _structure(self.model)
            self._baseline = AttributeBaseline(self.model)
        self.tensors.invalidate()

    def has(self, subject: Any) -> bool:
        """Returns whether an attribute leads to this object."""
        return self._baseline.reaches(subject)

    def retire(self) -> None:
        self._is_retired = True

    def _on_ranks_unless_retired(self, function: Callable[[TrainingEngine], Any]) -> list[Any]:
        if self._is_retired:
            raise UsageError(RETIRED)
        return self._on_ranks(function)

    def _changes(self) -> AttributeChanges:
        changes = self._baseline.changes()
        if changes.unportable:
            raise UsageError(f"{changes.unportable[0]} cannot be pickled for the procs")
        return changes


def _structure(model: nn.Module) -> dict[tuple[str, int], Any]:
    """Returns all that a plan rests on, by name and identity.

    That is whatever is code, holds weights or is a setting outside the modules.
    """
    found: dict[tuple[str, int], Any] = {}
    kinds = set()
    for name, module in model.named_modules():
        kinds.add(type(module))
        prefix = f"model.{name}." if name else "model."
        found[f"the class of {prefix[:-1]}", id(type(module))] = None
        for key, value in vars(module).items():
            if key not in _REGISTRIES:
                if callable(value):
                    found[prefix + key, id(value)] = value
            elif value:
                for member, each in value.items():
                    label = member if isinstance(member, str) else f"{key}[{member}]"
                    found[prefix + label, id(each)] = each
    for kind in {base for each in kinds for base in each.__mro__}:
        for key, value in vars(kind).items():
            if type(value) in (bool, int, float, str) and not key.startswith("_"):
                found[f"{kind.__name__}.{key}", hash(repr(value))] = None
    variables = {each.key: each for own in variables_by_module(model).values() for each in own}
    for each in variables.values():
        found[f"the variable {each.name}", hash(repr(plain_values(each.get())))] = None
    return found


def _build(pickled_build: bytes, changes: AttributeChanges) -> nn.Module:
    model: nn.Module = pickle.loads(pickled_build)()
    needs = {parameter: parameter.requires_grad for parameter in model.parameters()}
    inner: Any = model  # without the wrappers that `DeferredModel` takes off
    while isinstance(inner, _WRAPPERS):
        (inner,) = inner.children()
    if changes:
        AttributeBaseline(inner).adopt(changes, _CPU)
    model.train()
    for parameter, requires_grad in needs.items():  # which a model's own `train` may change
        parameter.requires_grad_(requires_grad)
    return model


def _adopt(changes: AttributeChanges, engine: TrainingEngine) -> None:
    AttributeBaseline(engine.partition.model).adopt(changes, engine.device)


def changes_on(engine: TrainingEngine) -> AttributeChanges | None:
    """Returns what has changed since the engine's `watch`."""
    baseline, engine.watched = engine.watched, None
    return None if baseline is None else baseline.changes(engine.partition.own_modules())
